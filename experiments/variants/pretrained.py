"""Rivals on a pretrained backbone, as in `--method experiments.variants.pretrained:RanPAC`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_dgp.integration.plugin import Plugin, Strategy
from avalanche_dgp.integration.structure import growing_classifiers
from avalanche_dgp.layers.cut import input_of
from avalanche_dgp.models.task_routing import MASK_VALUE
from avalanche_dgp.projection.survey import AttackedSurvey, Survey
from avalanche_dgp.runtime.randomness import generator

# The regression's targets are 0 and 1. Attacks need scores on the scale of logits.
_SCALE = 30.0
_RIDGES = [10.0**power for power in range(2, 9)]


class FrozenBackbone(Plugin):
    """No task takes a step."""

    def before_training_exp(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        strategy.train_epochs = 0


class FirstTaskOnly(Plugin):
    """No later task takes a step."""

    def after_training_exp(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        strategy.train_epochs = 0


class RanPAC(FirstTaskOnly):
    """A ridge regression on random ReLU features (McDonnell et al. 2023)."""

    surveys: tuple[type[Survey], ...] = (Survey,)

    def __init__(self, *, width: int = 10_000, seed: int = 0) -> None:
        super().__init__()
        self._width, self._seed = width, seed
        self._weight: Tensor | None = None

    def after_training_exp(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        super().after_training_exp(strategy)
        (head,) = growing_classifiers(strategy.model).values()
        if self._weight is None:
            self._begin(head)
        dataset, views = strategy.experience.dataset, []
        for kind in self.surveys:
            survey = kind(strategy, dataset, [*range(len(dataset))], ())
            with survey.undisturbed():
                found = [
                    (self._widened(input_of(head, batch.call(survey.model), batch.x)), batch.y)
                    for batch in survey.batches(survey.indices, 128)
                ]
            wide, y = map(torch.cat, zip(*found, strict=True))
            self._gram.addmm_(wide.T, wide)
            self._sums.index_add_(0, y, wide)
            self._seen[y] = True
            views.append(wide)
            ridged = self._gram.clone()
            ridged.diagonal().add_(_best_ridge(torch.stack(views), y))
            self._weight = torch.cholesky_solve(self._sums.T, torch.linalg.cholesky(ridged))

    def _begin(self, head: Any) -> None:
        source, (classes, features) = generator("ranpac", self._seed), head.classifier.weight.shape
        self._projection = torch.randn(features, self._width, generator=source)
        self._gram, self._sums = (torch.zeros(rows, self._width) for rows in (self._width, classes))
        self._seen = torch.zeros(classes, dtype=torch.bool)
        head.register_forward_hook(self._answer)

    def _widened(self, features: Tensor) -> Tensor:
        return F.relu(features @ self._projection)

    def _answer(self, head: nn.Module, args: tuple[Tensor], trained: Tensor) -> Tensor:
        if self._weight is None:
            return trained
        scores = _SCALE * self._widened(args[0]) @ self._weight
        return scores.masked_fill(~self._seen, MASK_VALUE)


class HardenedRanPAC(RanPAC):
    """Attacked images enter the regression beside the clean ones."""

    surveys = Survey, AttackedSurvey


def _best_ridge(views: Tensor, y: Tensor) -> float:
    """As its authors choose it: by the squared error on a fifth of the task's own samples."""
    is_held = (torch.arange(len(y)) % 5 == 0).repeat(len(views))
    rows, targets = views.flatten(0, 1), F.one_hot(y).repeat(len(views), 1).double()
    kernel = (rows @ rows[~is_held].T).double()
    values, vectors = torch.linalg.eigh(kernel[~is_held])
    left, right = kernel[is_held] @ vectors, vectors.T @ targets[~is_held]
    return min(_RIDGES, key=lambda r: F.mse_loss(left / (values + r) @ right, targets[is_held]))
