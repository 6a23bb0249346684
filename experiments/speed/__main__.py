"""Measures avalanche-dgp beside an unprojected step and a textbook baseline, on one thread."""

import argparse
import json
import warnings
from pathlib import Path

import torch
from threadpoolctl import threadpool_limits

from avalanche_dgp.harness.run import provenance
from avalanche_dgp.runtime.storage import write_text

from . import (
    adversarial_epoch,
    attack,
    epoch,
    lora,
    memory_update,
    metric,
    scaling,
    small,
    steps,
    whole_run,
)

PARTS = ["steps", "trgp", "dropout", "update", "epoch", "adversarial", "metric", "attack"]
PARTS += ["sieve", "soft", "small", "replay", "scaling", "long", "ogd", "lora", "run"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--data", type=Path, help="MNIST and CIFAR-100; else images are generated")
    parser.add_argument("--out", type=Path, default=Path("runs/speed.json"))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    threadpool_limits(1)
    parts = {
        "steps": steps.measure(options.rounds),
        "trgp": steps.measure_trgp(options.rounds),
        "soft": steps.measure_soft(options.rounds),
        "small": small.measure_soft(options.rounds),
        "replay": small.measure_moment_replay(options.rounds),
        "lora": lora.measure(options.rounds),
        "dropout": steps.measure_dropout(options.rounds),
        "adversarial": adversarial_epoch.measure(options.rounds, options.data),
        "attack": attack.measure(options.data, options.out.parent / "speed", "MLP"),
        "sieve": attack.measure(options.data, options.out.parent / "speed", "AlexNet"),
        "update": memory_update.measure(options.rounds),
        "epoch": epoch.measure(options.rounds, options.data),
        "metric": metric.measure(options.rounds),
        "scaling": scaling.measure(),
        "long": scaling.measure_long_stream(),
        "run": whole_run.measure(options.data),
        "ogd": scaling.measure_ogd(),
    }
    record = json.loads(options.out.read_text("utf-8")) if options.out.exists() else {}
    hardware = provenance.hardware(torch.device("cpu"))
    # Parts that were measured earlier on this hardware stay.
    measured = record.get("parts", {}) if record.get("hardware") == hardware else {}
    for name in options.only:
        ratios = []
        for ratio in parts[name]:
            value, unit, target = ratio.ours / ratio.other, ratio.unit, ""
            if ratio.limit is not None:
                target = f", target {ratio.limit:.3g} {'met' if value <= ratio.limit else 'MISSED'}"
            amounts = f"{ratio.ours:.4g} {unit}, {ratio.against} {ratio.other:.4g} {unit}"
            print(f"{ratio.work}: {amounts}; ratio {value:.2f}{target}", flush=True)
            ratios.append(ratio._asdict())
        measured[name] = {"commit": provenance.commit(), "ratios": ratios}
        in_order = {part: measured[part] for part in PARTS if part in measured}
        record = {"hardware": hardware, "versions": provenance.versions(), "parts": in_order}
        write_text(options.out, json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
