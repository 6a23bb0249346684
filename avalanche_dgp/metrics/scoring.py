"""Finds which samples a model gets right, clean and under each attack."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from avalanche_dgp.attacks.base import Attack, Forward, ball, budget_of, check_input, threat_of
from avalanche_dgp.attacks.gradient import FGSM, log_odds, nan_gradient_error
from avalanche_dgp.attacks.hastened import hastened
from avalanche_dgp.errors import DataError, DivergenceError, IncompatibleError
from avalanche_dgp.integration.adapter import ActiveLogits, predicting
from avalanche_dgp.integration.batches import Batch, Samples, random_subset, task_batches
from avalanche_dgp.integration.structure import local_model
from avalanche_dgp.layers.cut import input_of, is_scaled_input
from avalanche_dgp.layers.stem import fast_stems
from avalanche_dgp.metrics.masking import (
    GradientCheck,
    require_own_predictions,
    require_running_statistics,
)
from avalanche_dgp.models.per_task import PerTask
from avalanche_dgp.models.router import TaskRouter
from avalanche_dgp.models.routes import Routes
from avalanche_dgp.models.task_routing import NO_LABEL
from avalanche_dgp.runtime.distributed import on_all_ranks, own_share
from avalanche_dgp.runtime.modes import constant_weights, differentiable, evaluating
from avalanche_dgp.runtime.randomness import private_randomness

CLEAN, CERTIFIED = "clean", "-route-certified"
# For "clean" and for each attack, one truth value a sample.
Masks = dict[str, Tensor]


class Scorer:
    """Works on a seeded random order of each data set, taken in turns. A mask covers the start.

    Attributes:
        owners: the data set of each place in that order.
        faults: the ways in which the model's gradient was found to mislead.
    """

    def __init__(
        self, model: Any, datasets: Sequence[Samples], seeds: Sequence[int], batch_size: int
    ) -> None:
        if not all(sizes := [len(dataset) for dataset in datasets]):
            raise DataError("There are no samples to evaluate. Leave this experience out.")
        self._model, self._seed, self._batch_size = model, seeds[0], batch_size
        self._dataset = reduce(lambda earlier, later: earlier.concat(later), datasets)
        self._network: Any = local_model(model)
        self._routed_layers = [m for m in self._network.modules() if isinstance(m, PerTask)]
        self._logits: dict[Any, ActiveLogits] = {}
        self._checks: dict[Any, GradientCheck] = defaultdict(GradientCheck)
        places = sorted(
            (rank, owner, sum(sizes[:owner]) + index)
            for owner, seed in enumerate(seeds)
            for rank, index in enumerate(random_subset(sizes[owner], None, "evaluation", seed))
        )
        self._ranks, self.owners, order = torch.tensor(places).T
        self.order: list[int] = order.tolist()
        self.faults: set[str] = set()

    def first(self, n_samples: int | None) -> Tensor:
        """That many of each data set."""
        return torch.ones(int((self._ranks < (n_samples or math.inf)).sum()), dtype=torch.bool)

    @differentiable()
    def withstood(self, attacks: Mapping[str, Attack], due: Masks) -> Masks:
        """Of the samples that are `due` under each name, those that stay right."""
        if attacks:
            require_running_statistics(self._network)
        parts = on_all_ranks(lambda: self._own_share(attacks, due))
        self.faults |= {fault for _, faults in parts for fault in faults}
        names = dict.fromkeys(name for right, _ in parts for name in right)
        return {n: torch.stack([r[n] for r, _ in parts if n in r]).any(0) for n in names}

    def _own_share(self, attacks: Mapping[str, Attack], due: Masks) -> tuple[Masks, list[str]]:
        network, order = self._network, torch.tensor(self.order)
        # By the data set's index.
        wanted: Masks = defaultdict(lambda: torch.zeros(len(order), dtype=torch.bool))
        right = {name: wanted[name].clone() for name in due}
        for name, mask in due.items():
            wanted[name][order[: len(mask)]] = mask
        indices = order[torch.stack([*wanted.values()]).any(0)[order]].tolist()
        with (
            constant_weights(network),
            fast_stems(network),
            evaluating(network),
            predicting(self._model),
            private_randomness("robustness", self._seed),
        ):
            loaded = task_batches(self._dataset, own_share(indices), self._batch_size, self._model)
            for batch in (part for whole in loaded for part in whole.for_attacks()):
                batch = batch._replace(y=batch.classes("Accuracy under attack"))
                own = {name: wanted[name][batch.places] for name in due}
                for name, mask in self._on_batch(batch, attacks, own).items():
                    right.setdefault(name, wanted[name].clone())[batch.places] = mask
        right = {n: m[order[: len(due[n.removesuffix(CERTIFIED)])]] for n, m in right.items()}
        return right, [check.fault for check in self._checks.values() if check.fault]

    def _on_batch(self, batch: Batch, attacks: Mapping[str, Attack], due: Masks) -> Masks:
        network, call = self._network, batch.call(self._network)
        if isinstance(network, TaskRouter) and network.n_routes and network.pinned_route is None:
            return self._on_every_route(batch, attacks, due, network, None, lambda x: x)
        for layer in self._routed_layers:
            among = layer.routes_of(NO_LABEL if call.task is None else call.task)
            if layer.routes is not None and among[1:]:
                is_known = is_scaled_input(layer, call, batch.x[:2])
                at_the_layer = partial(input_of, layer, call) if is_known else None
                return self._on_every_route(batch, attacks, due, layer.routes, among, at_the_layer)
        return self._on_one_task(batch, attacks, due)

    def _on_one_task(
        self, batch: Batch, attacks: Mapping[str, Attack], due: Masks, route: int | None = None
    ) -> Masks:
        if is_new := (key := (batch.task, route)) not in self._logits:
            self._logits[key] = ActiveLogits.find(self._network, batch.task, batch.x, batch.extras)
        logits = self._logits[key].given(batch.extras)
        if len(logits.units) == 0:  # a head that is not trained yet gets nothing right
            return {name: torch.zeros_like(mask) for name, mask in due.items()}
        if is_new and attacks:
            require_own_predictions(logits, batch.x)
        y, on_all = logits.labels(batch.y), {n: a for n, a in attacks.items() if due[n].all()}
        predictions, early = _clean_pass(logits, batch.x, y, on_all)
        right = {name: mask & predictions.eq(y).cpu() for name, mask in due.items()}
        for name, attack in attacks.items():
            chosen = right[name].clone()
            if name not in early and not chosen.all():
                check_input(attack, batch.x)  # even where no sample is left to attack
            if chosen.any() and len(logits.units) > 1:
                members = slice(None) if chosen.all() else chosen
                x, labels = batch.x[members], y[members]
                quick = hastened(attack, len(x), self._batch_size)
                found = early[name][members] if name in early else _run(quick, logits, x, labels)
                if not found.sum().isfinite():
                    raise nan_gradient_error()
                with torch.no_grad():  # a tie, as of saturated outputs, is no win
                    right[name][chosen] = (
                        log_odds(_checked(logits(found)), labels).lt(0).all(1).cpu()
                    )
        if attacks and len(logits.units) > 1:
            survivors = torch.stack([right[name] for name in attacks]).any(0)
            self._checks[key].add(logits, batch.x, y, survivors)
        return right

    def _on_every_route(
        self,
        batch: Batch,
        attacks: Mapping[str, Attack],
        due: Masks,
        routes: Routes,
        among: list[int] | None,
        routed_input: Forward | None,
    ) -> Masks:
        """Each route is attacked in the whole ball, wherever it is taken: the safe side."""
        correct = _predict(batch.call(self._network), batch.x).eq(batch.y).cpu()
        right = {name: mask & correct for name, mask in due.items()}
        for name, attack in attacks.items():
            if (budget := budget_of(attack)) is None:
                raise no_budget_error(name, attack, "the routes within its reach are unknown")
            check_input(attack, batch.x)
            if not due[name].any():
                continue
            reach = torch.tensor(
                [[r in (among or ()) for r in range(routes.n_routes)]] * len(correct)
            )
            if routed_input is not None:  # or else the ball's shape at the router is unknown
                low, high = map(routed_input, ball(attack, batch.x))
                reach = routes.reachable(low, high, budget.norm, among).cpu()
            right[name + CERTIFIED] = reach.sum(1) == 1
            for route in range(routes.n_routes):
                if (members := right[name] & reach[:, route]).any():
                    part, every = batch.select(members), members[members]
                    with routes.pinned(route):
                        found = self._on_one_task(part, {name: attack}, {name: every}, route)
                    right[name][members] = found[name]
        return right


def no_budget_error(name: str, attack: Attack, consequence: str) -> IncompatibleError:
    if threat := threat_of(attack):
        return IncompatibleError(
            f"The attack {name!r} has the threat {threat!r} and no ball in L∞, L2 or L1, so "
            f"{consequence}. Leave it out for this model."
        )
    return IncompatibleError(
        f"The attack {name!r} states no budget, so {consequence}. State it, as in "
        "LibraryAttack(attack=your_attack, eps=8/255)."
    )


@torch.enable_grad()
def _run(attack: Attack, logits: ActiveLogits, x: Tensor, y: Tensor) -> Tensor:
    found = attack(logits, x.clone(), y)
    if not isinstance(found, Tensor) or found.shape != x.shape:
        raise IncompatibleError("An attack must return a tensor shaped like its input.")
    return found


def _clean_pass(
    logits: ActiveLogits, x: Tensor, y: Tensor, attacks: Mapping[str, Attack]
) -> tuple[Tensor, dict[str, Tensor]]:
    """The clean predictions. FGSM's only forward pass gives them too, so it comes along here."""
    outputs: list[Tensor] = []

    def noting(inputs: Tensor) -> Tensor:
        outputs.append(_checked(logits(inputs)))
        return outputs[-1]

    for name, attack in attacks.items():
        if type(attack) is FGSM and attack.eps > 0 and len(logits.units) > 1:
            adversarial = attack(noting, x, y.clamp(min=0))
            return outputs[0].argmax(1), {name: adversarial}
    return _predict(logits, x), {}


@torch.no_grad()
def _predict(logits: Forward, x: Tensor) -> Tensor:
    return _checked(logits(x)).argmax(1)


def _checked(output: Tensor) -> Tensor:
    if not output.isfinite().all():
        raise DivergenceError(
            "The model's output is NaN or infinite, so no accuracy can be given. Check the data "
            "for NaN, or train again with a lower learning rate or IGR weight."
        )
    return output
