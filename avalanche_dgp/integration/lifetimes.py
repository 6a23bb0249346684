"""How long a patch lasts. Avalanche has no callback for an error, so we watch for one here."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import wraps
from typing import Any

from avalanche.training import JointTraining

from avalanche_dgp.runtime.patching import patched

_ATTRIBUTE = "_dgp_lifetimes"
_Action = Callable[[], object]


class Lifetimes:
    """Lives for one `train()`. An error or Ctrl-C closes everything at once.

    Attributes:
        step: closes after the backward pass, which may repeat parts of the forward pass.
        experience: closes once all plugins have had their `after_training_exp`.
        training: closes when `train()` returns.
    """

    def __init__(self, strategy: Any) -> None:
        self._strategy, self._spans = strategy, dict[str, ExitStack]()
        self.step, self.experience, self.training = ExitStack(), ExitStack(), ExitStack()
        self.training.enter_context(patched(strategy, _ATTRIBUTE, self))
        self._watch("_before_training_exp")
        loop = "training_epoch" if isinstance(strategy, JointTraining) else "_train_exp"
        self._watch(loop, after=self.step.close)
        self._watch("_after_backward", before=self.step.close)
        self._watch("_after_training_iteration", before=self.step.close)
        self._watch("_after_training_exp", after=self.experience.close)
        self._watch("_after_training", after=self.training.close)
        self.training.callback(self.experience.close)

    def between(
        self, start: str, end: str, context: Callable[[], AbstractContextManager[Any]]
    ) -> None:
        """Throughout this experience, enter `context()` once all plugins have had the callback
        `start`, and leave it before any has `end`. So their order does not matter."""
        span = self._spans[start] = self.experience.enter_context(ExitStack())
        self._watch(f"_{start}", self.experience, after=lambda: span.enter_context(context()))
        self._watch(f"_{end}", self.experience, before=span.close)

    def in_steps(self, context: Callable[[], AbstractContextManager[Any]]) -> None:
        """Around each training step of this experience, and no evaluation in its middle."""

        def in_training() -> AbstractContextManager[Any]:
            return context() if self._strategy.is_training else nullcontext()

        self.between("unpack_minibatch", "after_training_iteration", in_training)

    def _watch(
        self,
        name: str,
        lifetime: ExitStack | None = None,
        *,
        before: _Action = lambda: None,
        after: _Action = lambda: None,
    ) -> None:
        if (stage := getattr(self._strategy, name, None)) is None:
            return

        @wraps(stage)
        def watched(*args: Any, **kwargs: Any) -> None:
            try:
                before()
                stage(*args, **kwargs)
                after()
            except BaseException:
                with self.training, self.experience, self.step, ExitStack() as innermost:
                    for span in reversed(self._spans.values()):
                        innermost.push(span)
                    raise

        (lifetime or self.training).enter_context(patched(self._strategy, name, watched))


def lifetimes(strategy: Any) -> Lifetimes:
    return vars(strategy).get(_ATTRIBUTE) or Lifetimes(strategy)
