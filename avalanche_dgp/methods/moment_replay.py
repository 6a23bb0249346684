"""Rehearsal from the first two moments of each class, without stored samples."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_dgp.core.mixture import Mixture, draw
from avalanche_dgp.errors import IncompatibleError, StateError
from avalanche_dgp.integration import online
from avalanche_dgp.integration.batches import (
    Batch,
    current_batch,
    first_samples,
)
from avalanche_dgp.integration.lifetimes import lifetimes
from avalanche_dgp.integration.plugin import Plugin, Strategy, refuse
from avalanche_dgp.integration.structure import base_model
from avalanche_dgp.integration.summaries import large_classes, rows_of
from avalanche_dgp.layers.cut import Cut
from avalanche_dgp.projection.guard import statistics_held
from avalanche_dgp.projection.plugin import ProjectionPlugin
from avalanche_dgp.projection.survey import AttackedSurvey
from avalanche_dgp.registry import METHODS
from avalanche_dgp.runtime import options
from avalanche_dgp.runtime.modes import evaluating
from avalanche_dgp.runtime.randomness import generator, private_randomness
from avalanche_dgp.runtime.storage import require_format

FORMAT, VERSION = "avalanche-dgp moment replay state", 1
_REFUSALS = {
    "JointTraining": "it learns everything at once, so there is nothing to rehearse",
    "StreamingLDA": "it has no gradients",
}
_VALUES_PER_DRAW, _MOST_DRAWS = 2**22, 4


@METHODS.register("moment-replay")
class MomentReplayPlugin(Plugin):
    """Keeps low-rank Gaussians for each class of each experience, and adds draws from them to
    every minibatch, where a defence treats them as it does the real samples.

    Each Gaussian sums up at least 20 distinct samples, so a smaller class is refused.

    Args:
        rank, clusters: the directions of each Gaussian, and the most Gaussians for a class.
        ratio: draws for each real sample. None weighs all classes alike, with at most 4 draws.
        layer: take the moments of this module's input, and not of the pixels, which suits natural
            images. No attack reaches those draws, so the moments are taken under attack. What
            lies below the layer is held after the first experience, unless a projection guards it.
        n_samples: training samples of an experience that the moments are taken from.
    """

    leaves_gradients_alone = rehearses = True

    def __init__(
        self,
        *,
        rank: int = 24,
        clusters: int = 4,
        ratio: float | None = 1.0,
        layer: str | None = None,
        n_samples: int | None = 20_000,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.rank, self.clusters = options.whole("rank", rank), options.whole("clusters", clusters)
        self.ratio, self.layer = None if ratio is None else options.positive("ratio", ratio), layer
        self.n_samples = options.sample_count(n_samples)
        self.seed = options.whole("seed", seed, low=0)
        self._parts: list[Mixture] = []
        self._draws: Iterator[tuple[Tensor, ...]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_draws": None}

    def state_dict(self) -> dict[str, Any]:
        mixture = Mixture.joined(self._parts)._asdict() if self._parts else None
        return {"format": FORMAT, "version": VERSION, "layer": self.layer, "mixture": mixture}

    def load_state_dict(self, state: Mapping[str, Any], model: nn.Module | None = None) -> None:
        require_format(state, FORMAT, VERSION)
        mixture = None if state["mixture"] is None else Mixture(**state["mixture"])
        rank = self.rank if mixture is None else mixture.factors.shape[1]
        if (state["layer"], rank) != (self.layer, self.rank):
            raise StateError(
                f"The state was saved with layer={state['layer']!r} and rank={rank}. Give the "
                "plugin the same."
            )
        self._parts = [] if mixture is None else [mixture]

    def stand_ins(self) -> list[tuple[Tensor, ...]]:
        """Drawn inputs of the earlier experiences, each with its class and task label."""
        if not self._parts or self.layer is not None:
            return []
        return [*zip(*draw(self._parts, 2000, generator("stand-ins", self.seed)), strict=True)]

    def before_training(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        refuse(self, strategy, _REFUSALS)
        super().before_training(strategy)

    def before_training_exp(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        batch, model = first_samples(strategy, 2), base_model(strategy)
        batch.classes("MomentReplayPlugin")
        is_plain = batch.x.is_floating_point() and not batch.extras
        if online.is_online(strategy.experience) or not (is_plain or self.layer):
            raise IncompatibleError(
                "MomentReplayPlugin needs whole experiences, and floating-point input or layer=. "
                "Use Avalanche's Replay here."
            )
        self._seed = "moments", self.seed, strategy.clock.train_exp_counter
        self._classes = large_classes(self, strategy, self.n_samples, *self._seed)
        if self.layer is not None:
            with evaluating(model):
                below = Cut(model, self.layer).below(batch.call(strategy.model), batch.x)
            is_guarded = any(isinstance(plugin, ProjectionPlugin) for plugin in strategy.plugins)
            if self._parts and not is_guarded:
                life = lifetimes(strategy)
                life.between("before_update", "after_update", partial(_held, below.values()))
                life.experience.enter_context(statistics_held(model, below))
        if self._parts:
            self._draws = self._endless(self._parts, strategy)

    def before_training_iteration(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        if self._draws is not None and self.layer is None:
            if isinstance(batch := strategy.mbatch, Mapping) or len(batch) > 3:
                raise IncompatibleError(
                    "Draws can only join a minibatch of (x, y) or (x, y, task). Give layer=."
                )
            for place, drawn in enumerate(next(self._draws)[: len(batch)]):
                batch[place] = torch.cat([batch[place], drawn.to(batch[place])])

    def before_backward(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        if self._draws is not None and self.layer is not None:
            drawn = Batch.read(next(self._draws), strategy, strategy.device)
            cut, one = Cut(base_model(strategy), self.layer), current_batch(strategy).x[:1].detach()
            for part in drawn.by_task():
                logits = cut.output_for(part.x, part.call(strategy.model), one)
                loss = F.cross_entropy(logits, part.y, reduction="sum") / strategy.train_mb_size
                strategy.loss = strategy.loss + loss

    def after_training_exp(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        self._draws, parts = None, []
        with private_randomness(*self._seed):
            for key, members in self._classes.items():
                x = self._rows(strategy, members)
                parts.append(Mixture.fit(x, *key, rank=self.rank, clusters=self.clusters))
        self._parts = [*self._parts, Mixture.joined(parts)]

    def _rows(self, strategy: Strategy, members: list[int]) -> Tensor:
        if self.layer is None:
            return rows_of(strategy, members)
        survey = AttackedSurvey(strategy, strategy.experience.dataset, members, self._seed)
        cut = Cut(base_model(strategy), self.layer)
        with survey.undisturbed():
            parts = [cut.features(b.call(strategy.model), b.x) for b in survey.batches(members)]
        return torch.cat(parts).float().cpu()

    def _endless(self, parts: list[Mixture], strategy: Strategy) -> Iterator[tuple[Tensor, ...]]:
        """Many batches are drawn at once, which is much cheaper."""
        labels = torch.cat([part.labels for part in parts])
        ratio = self.ratio or min(_MOST_DRAWS, len(labels.unique()) / len(self._classes))
        size = max(1, round(ratio * strategy.train_mb_size))
        steps = strategy.train_epochs * len(strategy.dataloader)
        count = size * max(1, min(steps, _VALUES_PER_DRAW // (size * parts[0].means[0].numel())))
        source = generator("draws", self.seed, len(labels))
        while True:
            yield from zip(*(own.split(size) for own in draw(parts, count, source)), strict=True)


@contextmanager
def _held(modules: Iterable[nn.Module]) -> Iterator[None]:
    for module in modules:
        module.zero_grad()  # an optimizer skips a parameter without a gradient
    yield
