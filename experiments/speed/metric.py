"""The robustness metric, against calling the attack and scoring its output directly."""

from collections.abc import Iterator

import torch
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin

from avalanche_dgp import FastLoaderPlugin
from avalanche_dgp.attacks import FGSM, PGD, Attack, AutoAttack
from avalanche_dgp.benchmarks import ImageData, Images, permuted_benchmark
from avalanche_dgp.metrics import adversarial_accuracy_metrics
from avalanche_dgp.models import MLP

from .setups import Ratio, generated_data, in_turns, seconds

CASES = {
    "FGSM": (FGSM(eps=0.001), 10240),
    "PGD-20": (PGD(eps=0.001), 2048),
    "quick AutoAttack": (AutoAttack(eps=0.001, version="quick"), 64),
}


def measure(rounds: int) -> Iterator[Ratio]:
    for name, (attack, size) in CASES.items():
        times = _compare(attack, size, rounds)
        added = times["with"] - times["without"]
        yield Ratio(f"Metric, {name}, MLP", "the attack alone", added, times["direct"], "s", 1.1)


def _compare(attack: Attack, size: int, rounds: int) -> dict[str, float]:
    torch.manual_seed(0)
    model, data = MLP().eval(), generated_data((1, 28, 28), size)
    x = torch.stack([sample[0] for sample in permuted_benchmark(data, 1).test_stream[0].dataset])
    # The metric skips what the model gets wrong anyway. With these labels it can skip nothing.
    y = model(x, 0).argmax(1)
    y[:10] = torch.arange(10)
    images = Images(data.test.x, y)
    stream = permuted_benchmark(ImageData(images, images, data.classes), 1).test_stream

    def evaluation(metrics: list) -> float:
        strategy = Naive(
            model=model,
            optimizer=torch.optim.SGD(model.parameters()),
            eval_mb_size=256,
            plugins=[FastLoaderPlugin()],
            evaluator=EvaluationPlugin(*metrics),
        )
        return seconds(lambda: strategy.eval(stream))

    def direct() -> None:
        for inputs, labels in zip(x.split(256), y.split(256), strict=True):
            adversarial = attack(lambda z: model(z, 0), inputs, labels)
            with torch.no_grad():
                model(adversarial, 0).argmax(1).eq(labels).sum()

    contenders = {
        "with": lambda: evaluation(adversarial_accuracy_metrics(attack)),
        "without": lambda: evaluation([]),
        "direct": lambda: seconds(direct),
    }
    return in_turns(contenders, 2 * rounds + 1)
