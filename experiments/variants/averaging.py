"""Ends each task on the mean of its last weights. Join it to a method with a plus sign."""

import torch
from avalanche.core import SupervisedPlugin


class Averaged(SupervisedPlugin):
    """`share` of a task's steps enter the mean, with their running statistics."""

    leaves_gradients_alone = True

    def __init__(self, *, share=0.4):
        super().__init__()
        self.share = share

    def before_training_exp(self, strategy, **kwargs):
        self._left = len(strategy.dataloader) * strategy.train_epochs
        self._window = round(self.share * self._left)

    @torch.no_grad()
    def after_training_iteration(self, strategy, **kwargs):
        self._left -= 1
        if (count := self._window - self._left) < 1:
            return
        now = [t for t in strategy.model.state_dict().values() if t.is_floating_point()]
        if count == 1:
            self._means = [tensor.clone() for tensor in now]
        for mean, tensor in zip(self._means, now, strict=True):
            mean.lerp_(tensor, 1 / count)
            if not self._left:
                tensor.copy_(mean)
