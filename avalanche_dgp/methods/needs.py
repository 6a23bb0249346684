"""What a stream needs beside a projection, judged at its first experience."""

from typing import NamedTuple

import torch
from avalanche.models import MultiTaskModule
from torch import Tensor, nn

from avalanche_dgp.core.discriminant import ClassMoments
from avalanche_dgp.core.mixture import LEAST_SAMPLES
from avalanche_dgp.errors import IncompatibleError
from avalanche_dgp.integration import online
from avalanche_dgp.integration.batches import first_samples
from avalanche_dgp.integration.plugin import Strategy, class_names
from avalanche_dgp.integration.replay import rehearses, trains_old_classes
from avalanche_dgp.integration.structure import base_model, is_routed, per_task_modules
from avalanche_dgp.integration.summaries import distinct_by_class, rows_of
from avalanche_dgp.layers.cut import is_scaled_input
from avalanche_dgp.layers.linear_map import end_candidates
from avalanche_dgp.layers.tracing import called_modules
from avalanche_dgp.methods.closed_head import ClosedFormHeadPlugin
from avalanche_dgp.models.network import Network
from avalanche_dgp.models.per_task import PerTask
from avalanche_dgp.projection.planning import Setup, plan_of
from avalanche_dgp.projection.state import ProjectionState
from avalanche_dgp.projection.survey import are_classes
from avalanche_dgp.runtime.modes import evaluating
from avalanche_dgp.runtime.randomness import private_randomness

HEAD, REPLAY, MASKS = "a closed-form head", "moment replay", "a mask for each task label"
# Gaussians stand in for the inputs if they classify this share of held-out ones.
_STAND_IN = 0.95
# These keep a rate for each weight, or call a part of the model without a task label.
_NEED_THE_SAME_LAYERS = {"SupervisedMetaLearningTemplate", "LFLPlugin", "ICaRL", "SCR"}
_SAMPLES, _COMPONENTS, _MOST_VALUES = 2000, 64, 4096


class Needs(NamedTuple):
    # The layer that gets copies, and whether far-off inputs earn one as a new label does.
    first_layer: str = ""
    splits: bool = False
    # HEAD, REPLAY, MASKS or nothing, and the measurement behind that choice.
    new_classes: str = ""
    gaussians: float | None = None
    # The strategy rehearses by itself, so the projection should leave it room.
    yields: bool = False


def for_new_classes(strategy: Strategy, may_replay: bool) -> tuple[str, float | None]:
    has_head = any(isinstance(plugin, ClosedFormHeadPlugin) for plugin in strategy.plugins)
    if has_head or rehearses(strategy) or is_routed(base_model(strategy)):
        return "", None
    try:
        ClosedFormHeadPlugin().head_of(strategy)
    except IncompatibleError:
        return "", None
    classes = distinct_by_class(strategy, None, "needs")
    if min(map(len, classes.values())) < LEAST_SAMPLES:
        return "", None
    x, extras = (batch := first_samples(strategy, 2)).x, batch.extras
    is_plain = x.is_floating_point() and not extras and x[0].numel() <= _MOST_VALUES
    may_replay &= not any(
        getattr(plugin, "masks_old_classes", False) for plugin in strategy.plugins
    )
    if not (may_replay and is_plain and len(classes) > 1):
        return HEAD, None
    accuracy = _accuracy_of_gaussians(strategy, [*classes.values()])
    return REPLAY if accuracy >= _STAND_IN else HEAD, accuracy


def can_mask(strategy: Strategy) -> bool:
    """Whether the output holds the logits of one shared head, which are safe to mask."""
    model, loss = base_model(strategy), strategy._criterion
    batch = first_samples(strategy, 2).select(slice(2))
    is_plain = isinstance(loss, nn.CrossEntropyLoss) and not loss.label_smoothing
    if isinstance(model, MultiTaskModule) or not is_plain:
        return False
    with evaluating(model), torch.no_grad(), private_randomness("needs"):
        output = batch.call(model).output(batch.x.clone())
    return isinstance(output, Tensor) and are_classes(output)


def _accuracy_of_gaussians(strategy: Strategy, classes: list[list[int]]) -> float:
    share = max(LEAST_SAMPLES, _SAMPLES // len(classes))
    rows = [rows_of(strategy, own[:share]).flatten(1) for own in classes]
    with private_randomness("needs"):
        known = torch.cat([own[::2] for own in rows])
        *_, axes = torch.pca_lowrank(known, min(_COMPONENTS, *known.shape))
        fitted = {label: own[::2] @ axes for label, own in enumerate(rows)}
        gaussians = ClassMoments.fit(fitted, _COMPONENTS, None).discriminant()
    found = [gaussians.scores(own[1::2] @ axes, len(rows), 0).argmax(1) for own in rows]
    return float(torch.cat([own == label for label, own in enumerate(found)]).float().mean())


def for_first_layer(strategy: Strategy, setup: Setup, outlook: online.Outlook) -> tuple[str, bool]:
    model, batch = base_model(strategy), first_samples(strategy, 2).select(slice(2))
    is_arranged = isinstance(model, Network) or is_routed(model)
    is_arranged |= any(isinstance(module, PerTask) for module in per_task_modules(model))
    is_arranged |= bool(class_names([strategy, *strategy.plugins]) & _NEED_THE_SAME_LAYERS)
    if is_arranged or not batch.x.is_floating_point() or batch.extras:
        return "", False
    if sum(map(len, distinct_by_class(strategy, _SAMPLES, "needs").values())) < LEAST_SAMPLES:
        return "", False  # too few for a route, without which `model(x)` would stop working
    projected = {layer.module for layer in plan_of(setup, model, ProjectionState()).layers}
    candidates, call = {layer.module for layer in end_candidates(model)}, batch.call(model)
    with evaluating(model), torch.no_grad(), private_randomness("needs"):
        with called_modules(model) as called:
            call.output(batch.x.clone())
        names = [name for name, module in called.items() if module in candidates]
        if len(names) < 2 or called[names[0]] not in projected:
            return "", False
        # Replayed samples would be trained on the new experience's route.
        splits = outlook.repeats_labels and not outlook.has_unlabelled_classes
        splits &= not trains_old_classes(strategy) and is_scaled_input(
            called[names[0]], call, batch.x
        )
    return (names[0], splits) if splits or outlook.has_new_labels else ("", False)
