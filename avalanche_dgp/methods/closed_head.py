"""Refits the classifier after each experience, from running moments of its input features.

It joins streaming LDA (Hayes and Kanan 2020), a covariance for each class (FeCAM, Goswami et al.
2023) and a map of the features' drift (DPCR, He et al. 2025).
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_dgp.core.discriminant import ClassMoments, Discriminant
from avalanche_dgp.errors import IncompatibleError, StateError
from avalanche_dgp.integration import online
from avalanche_dgp.integration.adapter import logits_of
from avalanche_dgp.integration.batches import Samples, first_samples, random_subset, task_batches
from avalanche_dgp.integration.ddp import synchronise_buffers
from avalanche_dgp.integration.lifetimes import lifetimes
from avalanche_dgp.integration.plugin import Plugin, Strategy, refuse, require_single
from avalanche_dgp.integration.replay import rehearses, stored_samples, trains_old_classes
from avalanche_dgp.integration.structure import (
    base_model,
    growing_classifiers,
    needs_task_labels,
    weighted_part,
)
from avalanche_dgp.integration.summaries import large_classes
from avalanche_dgp.layers.adapters import adapters_of
from avalanche_dgp.layers.cut import input_of
from avalanche_dgp.methods.feature_hold import FeatureHold
from avalanche_dgp.models.closed_form import ClosedFormHead, masked
from avalanche_dgp.models.task_routing import MASK_VALUE
from avalanche_dgp.projection.survey import AttackedSurvey, Survey, require_finite
from avalanche_dgp.registry import METHODS
from avalanche_dgp.runtime import options
from avalanche_dgp.runtime.distributed import from_main_rank
from avalanche_dgp.runtime.modes import evaluating
from avalanche_dgp.runtime.patching import patched
from avalanche_dgp.runtime.randomness import private_randomness
from avalanche_dgp.runtime.storage import require_format

FORMAT, VERSION = "avalanche-dgp closed-form head state", 1
_REFUSALS = {"JointTraining": "it weighs all classes alike as it is"} | {
    name: f"{name} has a classifier of its own"
    for name in ("StreamingLDA", "ICaRL", "SCR", "CoPE", "BiCPlugin", "CWRStarPlugin", "AR1")
}
_ATTACKED_SAMPLES, _MOST_FEATURES = 1000, 8192
# Past this gap between the two best scores, a softmax saturates and attacks get no gradient.
_WIDEST_GAP = 5.0
# The anchor is calibrated on the very samples that it was fitted to, and so is too sure of them.
_ANCHOR_SCALE = 0.5
# The first experience has no old classes to keep, and the most robustness to gain.
_FIRST_SHARE_OF_HOLD = 1 / 3


@METHODS.register("closed-head")
class ClosedFormHeadPlugin(Plugin):
    """Weighs old and new classes alike, without stored samples.

    The model's last linear layer is trained as usual, on the experience's own classes unless the
    strategy rehearses. Between experiences a `ClosedFormHead` answers in its place.
    LoRA adapters train against a fixed closed form of all classes instead.
    A class of under 20 distinct samples is refused.

    Args:
        rank: the directions in which a class may differ from the shared covariance.
        caution: how strongly the head avoids the features that an attack moves.
        hold: how strongly adapters keep the features that they had when an experience began.
        n_samples: training samples of an experience that the moments are taken from.
    """

    leaves_gradients_alone = True

    def __init__(
        self,
        *,
        rank: int = 32,
        caution: float = 10.0,
        hold: float = 6.0,
        n_samples: int | None = 20_000,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.rank, self.caution = options.whole("rank", rank), options.number("caution", caution)
        self.hold, self.n_samples = options.number("hold", hold), options.sample_count(n_samples)
        self.seed = options.whole("seed", seed, low=0)
        self.moments: ClassMoments | None = None

    def state_dict(self) -> dict[str, Any]:
        moments = None if self.moments is None else self.moments._asdict()
        return {"format": FORMAT, "version": VERSION, "moments": moments}

    def load_state_dict(self, state: Mapping[str, Any], model: nn.Module | None = None) -> None:
        require_format(state, FORMAT, VERSION)
        moments = None if state["moments"] is None else ClassMoments(**state["moments"])
        if moments is not None and (rank := moments.factors.shape[1]) != self.rank:
            raise StateError(f"The state was saved with rank={rank}. Give the plugin the same.")
        self.moments = moments

    def before_training(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        require_single(self, strategy, ClosedFormHeadPlugin, "Keep one.")
        super().before_training(strategy)

    def before_train_dataset_adaptation(
        self, strategy: Strategy, *args: Any, **kwargs: Any
    ) -> None:
        head = self.head_of(strategy)
        self._classes = large_classes(self, strategy, self.n_samples, "head", self.seed)
        if bool(len(ClosedFormHead.of(head).get().labels)) != (self.moments is not None):
            raise StateError(
                "The model's closed-form head and the plugin's moments must come from the same "
                "run. Load both, or use a new model with a new plugin."
            )

    def before_training_exp(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        self._refit = _Refit(self, strategy, self.head_of(strategy), self._classes)
        life, closed = lifetimes(strategy), self._refit.closed
        life.experience.push(partial(self._close_experience, closed.get()))
        closed.set(self._refit.anchor)
        if self._refit.anchor is not None and self.hold:
            life.in_steps(self._refit.hold().step)
        classes = online.classes(strategy.experience)
        if not trains_old_classes(strategy):
            life.in_steps(partial(patched, closed, "only", classes))
        elif not rehearses(strategy):  # LwF or GEM needs the old logits, and the criterion does not
            criterion = partial(_among, classes, strategy, strategy.criterion)
            life.in_steps(partial(patched, strategy, "criterion", criterion))

    def after_training_exp(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        self.moments = self._refit()

    def _close_experience(self, old: Discriminant, error: object, *details: object) -> None:
        refit = self._refit
        del self._refit
        if self.moments is refit.earlier:  # it was cut short
            refit.closed.set(old)
        elif error is None and refit.is_stale():  # as after SWA's last write
            self.moments = refit()

    def head_of(self, strategy: Strategy) -> nn.Module:
        """The module that turns features into logits. It refuses what cannot have a closed form."""
        refuse(self, strategy, _REFUSALS)
        model, batch = base_model(strategy), first_samples(strategy, 2).select(slice(2))
        batch.classes(type(self).__name__)
        if online.is_online(strategy.experience) or needs_task_labels(strategy):
            raise IncompatibleError(
                "ClosedFormHeadPlugin needs whole experiences, and a model without parts per task. "
                "Use Avalanche's Replay on an online stream, and SoftDGPPlugin() with task labels."
            )
        with evaluating(model), torch.no_grad(), private_randomness("head"):
            call = batch.call(weighted_part(model))
            last = call.head(batch.x)
            head = growing_classifiers(model).get(last.name, last.module)
            features, logits = input_of(head, call, batch.x), call(batch.x)
        is_linear = isinstance(last.module, nn.Linear) and features.ndim == logits.ndim == 2
        if not is_linear or logits.shape[1] != len(last.weight) or last.width > _MOST_FEATURES + 1:
            raise IncompatibleError(
                "ClosedFormHeadPlugin needs a model that ends in an nn.Linear or an "
                f"IncrementalClassifier, over at most {_MOST_FEATURES} features of each sample. "
                "Pool the features, and end the model that way."
            )
        return head


class _Refit:
    """Made before an experience is trained, and called after that."""

    def __init__(
        self,
        plugin: ClosedFormHeadPlugin,
        strategy: Strategy,
        head: nn.Module,
        classes: Mapping[tuple[int, int], list[int]],
    ) -> None:
        self._plugin, self._strategy, self._head = plugin, strategy, head
        self.closed, self.earlier = ClosedFormHead.of(head), plugin.moments
        label_of = {index: label for (label, _), own in classes.items() for index in own}
        self._members, self._y = [*label_of], torch.tensor([*label_of.values()])
        # Old classes drift in ways of their own, which only their samples can show.
        self._stored = [
            (samples, random_subset(len(samples), plugin.n_samples, "stored", plugin.seed))
            for samples in stored_samples(strategy)
        ]
        stored = [
            b.y.cpu() for data, own in self._stored for b in task_batches(data, own, 128, strategy)
        ]
        self._labels = torch.cat([torch.full_like(self._y, -1), *stored])
        is_anchored = bool(adapters_of(strategy.model)) and not trains_old_classes(strategy)
        if self.earlier is not None or is_anchored:
            self._before = self._with_stored(self._features(self._members))
        self.anchor = from_main_rank(self._anchor()) if is_anchored else None

    def __call__(self) -> ClassMoments:
        self.closed.set(self.anchor)
        after, step = self._features(self._members), -(-len(self._y) // _ATTACKED_SAMPLES)
        require_finite("the head", after)
        self._probe, moves = self._features(self._members[:2]), None
        if self._plugin.caution:
            moves = (
                self._features(self._members[::step], kind=AttackedSurvey) - after[::step]
            ) * self._plugin.caution**0.5
        moments = self._fitted(after, moves)
        if self.earlier is not None:
            drift = self._before, self._with_stored(after), self._labels
            moments = self.earlier.carried(*drift).joined(moments)
        moments, head = from_main_rank(
            (moments, _calibrated(moments, after[::step], self._y[::step]))
        )
        self.closed.set(head)
        return moments

    def hold(self) -> FeatureHold:
        """An anchor pulls each class its own way, which the map of the drift cannot follow."""
        weight = self._plugin.hold * (_FIRST_SHARE_OF_HOLD if self.earlier is None else 1)
        spread = float(self._before.var(0).sum().clamp(min=1e-12))
        return FeatureHold(self._strategy, self._head, weight / spread)

    def is_stale(self) -> bool:
        return from_main_rank(not self._features(self._members[:2]).allclose(self._probe))

    def _anchor(self) -> Discriminant:
        """A linear head on the features as they are, so that training meets the old classes too."""
        require_finite("the head", features := self._before[: len(self._y)])
        moments = self._fitted(features, None)
        moments = moments if self.earlier is None else self.earlier.joined(moments)
        linear = moments._replace(factors=0 * moments.factors)
        return _calibrated(linear, features, self._y).scaled(_ANCHOR_SCALE)

    def _fitted(self, features: Tensor, moves: Tensor | None) -> ClassMoments:
        with private_randomness("head", self._plugin.seed):
            by_class = {label: features[self._y == label] for label in self._y.unique().tolist()}
            return ClassMoments.fit(by_class, self._plugin.rank, moves)

    def _with_stored(self, features: Tensor) -> Tensor:
        return torch.cat([features, *(self._features(own, data) for data, own in self._stored)])

    def _features(
        self, members: list[int], samples: Samples | None = None, kind: type[Survey] = Survey
    ) -> Tensor:
        strategy, classes = self._strategy, self._y.unique().tolist()
        survey = kind(strategy, samples or strategy.experience.dataset, members, ())
        synchronise_buffers(strategy.model)
        with survey.undisturbed(), patched(self.closed, "only", classes):
            parts = [
                input_of(self._head, b.call(survey.model), b.x)
                for b in survey.batches(members, 128)
            ]
        return torch.cat(parts).float().cpu()


def _among(classes: list[int], strategy: Strategy, criterion: Callable[[], Tensor]) -> Tensor:
    with patched(strategy, "mb_output", masked(logits_of(strategy.mb_output), classes)):
        return criterion()


def _calibrated(moments: ClassMoments, features: Tensor, y: Tensor) -> Discriminant:
    """At the scale whose cross-entropy on these samples is least."""
    discriminant = moments.discriminant()
    scores = discriminant.scores(features, max(2, int(moments.labels.max()) + 1), -torch.inf)
    best = scores.topk(2).values
    gap = (best[:, 0] - best[:, 1]).median().clamp(1e-6, -MASK_VALUE)
    scales = _WIDEST_GAP / gap * 0.8 ** torch.arange(16)
    return discriminant.scaled(float(min(scales, key=lambda s: F.cross_entropy(s * scores, y))))
