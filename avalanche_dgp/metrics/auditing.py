"""The checklist of Carlini et al. (2019), "On Evaluating Adversarial Robustness"."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from avalanche_dgp.attacks import FGSM, PGD, Attack, Square, Transfer
from avalanche_dgp.attacks.base import Forward, PerChannel, in_pixels
from avalanche_dgp.errors import DataError
from avalanche_dgp.integration.batches import task_batches
from avalanche_dgp.integration.structure import local_model
from avalanche_dgp.metrics.audit_report import Audit, Example, Verdict
from avalanche_dgp.metrics.scoring import CLEAN, Scorer
from avalanche_dgp.runtime import options
from avalanche_dgp.runtime.randomness import derive_seed

# The share of the samples, and at least two, that may go against a check by luck.
_TOLERANCE = 0.02
_CURVE = (0.25, 0.5, 1, 1.5, 2, 4)
_EXAMPLES = 8
_SUSPECT = "Suspect masked gradients, and report the worst case."
# What must hold; an attack that must find nothing more than those after it; the remedy.
_COMPARISONS = [
    ("More steps and restarts change nothing", "pgd-long", ["pgd"], "Report pgd-long."),
    ("The iterative attack beats one step", "fgsm", ["pgd"], _SUSPECT),
    ("The black-box attack is no stronger", "square", ["pgd", "pgd-long"], _SUSPECT),
    ("The transferred attack is no stronger", "transfer", ["pgd", "pgd-long"], _SUSPECT),
]


def audit(
    model: Any,
    data: Any,
    *,
    eps: float,
    norm: str = "linf",
    n_samples: int | None = 200,
    source: Any = None,
    steps: int = 50,
    queries: int = 1000,
    bounds: tuple[float, float] = (0.0, 1.0),
    mean: PerChannel | None = None,
    std: PerChannel | None = None,
    seed: int = 0,
) -> Audit:
    """Check whether the model's accuracy under PGD can be trusted. The result shows in a notebook.

    Args:
        data: a data set, a pair of tensors `(x, y)`, an experience, or a stream of them.
        n_samples: random samples in all, divided evenly among the experiences.
        source: the model or checkpoint that attacks are transferred from; see `Transfer`.
        steps, queries: PGD's and Square's. The long PGD has twice the steps, and three restarts.
    """
    datasets, n_samples = _datasets(data), options.sample_count(n_samples)
    common: dict[str, Any] = {"norm": norm, "bounds": bounds}
    # Steps that only just cross the ball leave L2 short of its best direction.
    stride = options.positive("eps", eps) / min(8, options.whole("steps", steps) / 2.5)
    shown = _ShownPGD(eps=eps, steps=steps, step_size=stride, seed=seed, **common)
    x = next(task_batches(datasets[0], [0], 1, model)).x
    everything = (bounds[1] - bounds[0]) * x[0].numel() ** (1 / float(shown.norm[1:]))
    budgets = {f"pgd at {k:g} ε": k * eps for k in _CURVE if k != 1 and k * eps < everything}
    theirs = None if source is None else local_model(source)
    attacks: dict[str, Attack] = {
        "fgsm": FGSM(eps=eps, **common),
        "pgd": shown,
        "pgd-long": PGD(
            eps=eps, steps=2 * steps, step_size=stride / 2, restarts=3, seed=seed + 1, **common
        ),
        "square": Square(eps=eps, queries=queries, seed=seed, **common),
        "transfer": Transfer(eps=eps, source=theirs, steps=steps, seed=seed, **common),
    }
    for name, budget in (budgets | {"unbounded": everything}).items():
        attacks[name] = PGD(eps=budget, steps=steps, seed=seed, **common)
    attacks = {name: in_pixels(attack, mean, std) for name, attack in attacks.items()}
    share = None if n_samples is None else -(-n_samples // len(datasets))
    scorers = [Scorer(model, [own], [derive_seed(seed, i)], 256) for i, own in enumerate(datasets)]
    names = CLEAN, *attacks
    parts = [each.withstood(attacks, dict.fromkeys(names, each.first(share))) for each in scorers]
    right = {name: torch.cat([masks[name] for masks in parts]) for name in names}
    faults = sorted({fault for scorer in scorers for fault in scorer.faults})
    curve = {0.0: CLEAN, eps: "pgd"} | {budget: name for name, budget in budgets.items()}
    at_eps = [right[name] for name in ("fgsm", "pgd", "pgd-long", "square", "transfer")]
    right["worst"] = torch.stack(at_eps).all(0)
    return Audit(
        eps=eps,
        norm=shown.norm,
        verdicts=list(_verdicts(right, " and ".join(faults))),
        samples=[(i, index) for i, each in enumerate(scorers) for index in each.order[:share]],
        right=right,
        curve={budget: float(right[curve[budget]].double().mean()) for budget in sorted(curve)},
        examples=shown.examples,
    )


def _verdicts(right: dict[str, Tensor], fault: str) -> Iterator[Verdict]:
    total = len(right[CLEAN])
    allowed = max(2, int(_TOLERANCE * total))

    def verdict(check: str, exceptions: Tensor, what: str, remedy: str) -> Verdict:
        passed = (count := int(exceptions.sum())) <= allowed
        return Verdict(
            check, passed, f"{count} of {total} samples {what}." + f" {remedy}" * (not passed)
        )

    for check, other, white_box, remedy in _COMPARISONS:
        missed = torch.stack([right[name] for name in white_box]).all(0) & ~right[other]
        yield verdict(check, missed, f"fall to {other} but not to {' or '.join(white_box)}", remedy)
    what = "withstand PGD that may change the whole input"
    yield verdict("A large budget reaches zero", right["unbounded"], what, _SUSPECT)
    detail = f"No: {fault}. {_SUSPECT}" if fault else "No sample showed otherwise."
    yield Verdict("The gradient points uphill", not fault, detail)


@dataclass(frozen=True, kw_only=True)
class _ShownPGD(PGD):
    """Keeps a few of its images from each call, those that fool the model first."""

    examples: list[Example] = field(default_factory=list)

    def perturb(self, forward: Forward, x: Tensor, y: Tensor) -> Tensor:
        found = super().perturb(forward, x, y)
        with torch.no_grad():
            fooled = forward(found).argmax(1).ne(y).cpu()
        for i in fooled.long().argsort(descending=True, stable=True)[:_EXAMPLES]:
            self.examples.append(Example(x[i].cpu(), found[i].cpu(), bool(fooled[i])))
        self.examples.sort(key=lambda example: not example.fools)
        del self.examples[_EXAMPLES:]
        return found


def _datasets(data: Any) -> list[Any]:
    if isinstance(data, tuple | list) and data and all(isinstance(t, Tensor) for t in data):
        return [torch.utils.data.TensorDataset(*data)]
    if hasattr(data, "current_experience"):
        return [data.dataset]
    if isinstance(data, torch.utils.data.DataLoader):
        data = data.dataset
    if len(data) == 0:
        raise DataError("There are no samples to audit. Give a data set or a stream.")
    return [each.dataset for each in data] if hasattr(data[0], "current_experience") else [data]
