"""The README's example with and without soft DGP, on data that needs no download."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from avalanche_dgp.harness.config.files import load_whole_config
from avalanche_dgp.runtime.storage import PathLike

_SETTINGS = {"dataset": "digits", "attacks": ["pgd"], "epochs": 8, "batch_size": 32}
_SETTINGS |= {"model_options.hidden": [256]}


def demo(out: PathLike, settings: Mapping[str, Any], device: str) -> None:
    configs = [
        load_whole_config("class-split-mnist", {**_SETTINGS, **settings, "method": method})
        for method in ("sgd", "soft-dgp")
    ]
    print("Learning digits two at a time, without a plugin (sgd) and with soft DGP.")

    import torch
    from threadpoolctl import threadpool_limits

    from avalanche_dgp.harness.report import draw_figures, group_results, terminal_report
    from avalanche_dgp.harness.run.runner import run

    # On a busy machine, threads wait for each other far longer than so small a model computes.
    torch.set_num_threads(1)
    with threadpool_limits(1):
        groups = group_results([run(config, out=out, device=device) for config in configs])
    plot = Path(out).expanduser() / "demo.png"
    next(draw_figures(groups)).figure.savefig(plot, dpi=130)
    print(f"\n{terminal_report(groups, notes=False)}")
    print("ACC is the mean accuracy at the end, in percent; BWT is its change since each task")
    print("was learnt. The pgd columns are the robust figures: accuracy under attack.")
    print(f"Plot: {plot}")
