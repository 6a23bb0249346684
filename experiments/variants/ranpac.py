"""RanPAC (McDonnell et al. 2023): `--method experiments.variants.ranpac:RanPAC`.

Only the first task trains the backbone. The head is a ridge regression on random ReLU features.
"""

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


class RanPAC(Plugin):
    """With `hardened`, attacked images enter the regression beside the clean ones."""

    def __init__(
        self, *, width: int = 10_000, ridge: float = 1.0, hardened: bool = False, seed: int = 0
    ) -> None:
        super().__init__()
        self._width, self._ridge, self._seed = width, ridge, seed
        self._surveys = [Survey, *[AttackedSurvey] * hardened]
        self._weight: Tensor | None = None

    def after_training_exp(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        (head,) = growing_classifiers(strategy.model).values()
        if self._weight is None:
            self._begin(head)
            strategy.train_epochs = 0
        dataset = strategy.experience.dataset
        for kind in self._surveys:
            survey = kind(strategy, dataset, [*range(len(dataset))], ())
            with survey.undisturbed():
                for batch in survey.batches(survey.indices, 128):
                    wide = self._widened(input_of(head, batch.call(survey.model), batch.x))
                    self._gram.addmm_(wide.T, wide)
                    self._sums.index_add_(0, batch.y, wide)
                    self._seen[batch.y] = True
            self._solve()

    def _begin(self, head: Any) -> None:
        source, (classes, features) = generator("ranpac", self._seed), head.classifier.weight.shape
        self._projection = torch.randn(features, self._width, generator=source)
        self._gram, self._sums = (torch.zeros(rows, self._width) for rows in (self._width, classes))
        self._seen = torch.zeros(classes, dtype=torch.bool)
        head.register_forward_hook(self._answer)

    def _solve(self) -> None:
        ridged = self._gram.clone()
        ridged.diagonal().add_(self._ridge * self._gram.diagonal().mean())
        self._weight = torch.cholesky_solve(self._sums.T, torch.linalg.cholesky(ridged))

    def _widened(self, features: Tensor) -> Tensor:
        return F.relu(features @ self._projection)

    def _answer(self, head: nn.Module, args: tuple[Tensor], trained: Tensor) -> Tensor:
        if self._weight is None:
            return trained
        scores = _SCALE * self._widened(args[0]) @ self._weight
        return scores.masked_fill(~self._seen, MASK_VALUE)
