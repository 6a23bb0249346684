"""Avalanche's own models on three MNIST streams, with and without a plugin at its defaults."""

import argparse
import json
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from avalanche.benchmarks import PermutedMNIST, RotatedMNIST, SplitMNIST
from avalanche.models import MTSimpleMLP, SimpleCNN, SimpleMLP, SlimResNet18
from avalanche.training import Naive
from avalanche.training.plugins import ReplayPlugin
from torchvision import transforms

import avalanche_dgp as dgp
from avalanche_dgp.attacks import PGD
from avalanche_dgp.attacks.base import in_pixels
from avalanche_dgp.harness.run import provenance
from avalanche_dgp.integration.batches import random_subset
from avalanche_dgp.metrics import measure_robustness
from avalanche_dgp.runtime.randomness import seed_everything

MODELS: dict[str, Any] = {
    "SimpleMLP": SimpleMLP,
    "MTSimpleMLP": MTSimpleMLP,
    "SimpleCNN": SimpleCNN,
    "SlimResNet18": partial(SlimResNet18, 10, nf=10),
}
STREAMS: dict[str, Any] = {
    "Permuted": partial(PermutedMNIST, 3),
    "Rotated": partial(RotatedMNIST, 3),
    "Split": partial(SplitMNIST, 5),
}
METHODS: dict[str, Any] = {
    "none": list,
    "dgp": lambda: [dgp.DGPPlugin()],
    "soft-dgp": lambda: [dgp.SoftDGPPlugin()],
    "router": lambda: [dgp.SoftDGPPlugin(), dgp.TaskRouterPlugin()],
    "replay": lambda: [ReplayPlugin(500)],
    "replay+dgp": lambda: [ReplayPlugin(500), dgp.DGPPlugin()],
    "replay+soft-dgp": lambda: [ReplayPlugin(500), dgp.SoftDGPPlugin()],
}
RADIUS = 0.1
SCALING: dict[str, Any] = {"mean": 0.1307, "std": 0.3081}


class Cell(NamedTuple):
    model: str
    stream: str
    has_labels: bool

    @property
    def methods(self) -> list[str]:
        by_hand = self.stream == "Rotated" and not self.has_labels
        rehearsing = [name for name in METHODS if name.startswith("replay") and self == REHEARSED]
        return ["none", "dgp", "soft-dgp", *["router"] * by_hand, *rehearsing]


REHEARSED = Cell("SimpleMLP", "Split", False)
CELLS = [
    cell
    for cell in map(Cell._make, product(MODELS, STREAMS, (True, False)))
    if cell.has_labels or cell.model != "MTSimpleMLP"
]


@cache
def run(
    cell: Cell, method: str, root: Path, seed: int = 0, size: int = 2000, validation: bool = False
) -> dict[str, float]:
    """Mean accuracy at the end, and what the earlier tasks have lost under attack, in percent."""
    steps = [transforms.Normalize(**SCALING)]
    if "MLP" not in cell.model:  # these take colour images of 32 × 32
        steps = [transforms.Pad(2), *steps, lambda x: x.expand(3, -1, -1)]
    both = dict.fromkeys(("train_transform", "eval_transform"), transforms.Compose(steps))
    benchmark = STREAMS[cell.stream](
        return_task_id=cell.has_labels, seed=seed, dataset_root=root, **both
    )
    seed_everything(seed)
    model = MODELS[cell.model]().to(memory_format=torch.channels_last)  # faster on a CPU
    if method == "router":
        model = dgp.TaskRouter(dgp.per_task_first_layer(model))
    defence = dgp.AdversarialTrainingPlugin(PGD(eps=RADIUS, steps=2), **SCALING)
    strategy = Naive(
        model=model,
        optimizer=torch.optim.Adam(model.parameters(), lr=0.001),
        train_mb_size=32,
        train_epochs=2,
        plugins=[defence, *METHODS[method]()],
        evaluator=None,
    )

    def score(dataset: Any) -> list[float]:
        attacks = {"pgd": in_pixels(PGD(eps=RADIUS, steps=10), **SCALING)}
        sizes = {"clean": size // 4, "pgd": size // 10}
        counts = measure_robustness(strategy, dataset, attacks, n_samples=sizes)
        return [100 * counts[name].accuracy for name in sizes]

    learnt, tests = [], []
    for experience, test in zip(benchmark.train_stream, benchmark.test_stream, strict=True):
        whole = experience.dataset
        order = random_subset(len(whole), None, "stock", seed)
        experience.dataset = whole.subset(order[:size])
        tests.append(whole.subset(order[size : 2 * size]) if validation else test.dataset)
        strategy.train(experience)
        learnt.append(score(tests[-1]))
    final = torch.tensor([*map(score, tests[:-1]), learnt[-1]])
    (clean, pgd), lost = final.mean(0).tolist(), (torch.tensor(learnt) - final)[:-1, 1].mean()
    return {"clean": clean, "pgd": pgd, "lost": float(lost)}


def _equal(cell: Cell, method: str) -> Cell:
    """Without a plugin, a plain model never sees the task labels, so one run serves two cells."""
    is_blind = method == "none" and cell.model != "MTSimpleMLP"
    return cell._replace(has_labels=False) if is_blind else cell


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="data")
    parser.add_argument("--out", type=Path, default=Path("runs/stock-matrix"))
    parser.add_argument("--models", nargs="+", default=[*MODELS], choices=MODELS)
    parser.add_argument("--streams", nargs="+", default=[*STREAMS], choices=STREAMS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--validation", action="store_true", help="score on unused training data")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    for seed, cell in product(options.seeds, CELLS):
        path = options.out / f"{'-'.join(map(str, (*cell, seed))).lower()}.json"
        if cell.model in options.models and cell.stream in options.streams and not path.exists():
            about = {"seed": seed, "validation": options.validation}
            scores = {m: run(_equal(cell, m), m, options.data, **about) for m in cell.methods}
            about |= {"commit": provenance.commit(), "scores": scores}
            path.write_text(json.dumps(cell._asdict() | about) + "\n")
            print(
                cell, {m: [round(v, 1) for v in s.values()] for m, s in scores.items()}, flush=True
            )


if __name__ == "__main__":
    main()
