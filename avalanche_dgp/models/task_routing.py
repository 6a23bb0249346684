"""A multi-task module for any output shape and precision."""

from collections import Counter
from collections.abc import Callable

import torch
import torch.nn.functional as F
from avalanche.models import MultiTaskModule
from torch import Tensor, nn

from avalanche_dgp.errors import IncompatibleError

TaskLabels = Tensor | int | None
MASK_VALUE, NO_LABEL = -1000.0, -1


class TaskRouted(MultiTaskModule):
    """Avalanche's `forward` insists on float32 matrices, and pads narrow heads with a live 0."""

    # True if `forward_single_task` also takes a label for each sample.
    routes_inside = False

    def forward(self, x: Tensor, task_labels: TaskLabels = NO_LABEL) -> Tensor:
        if task_labels is None:
            return self.forward_all_tasks(x)
        if not isinstance(task_labels, Tensor):
            if task_labels < 0:
                raise missing_labels_error(self)
            return self.forward_single_task(x, int(task_labels))
        if self.routes_inside and _has_lone_sample(task_labels) and _normalises_by_batch(self):
            return self.forward_single_task(x, task_labels)  # BatchNorm cannot take one sample
        return by_task(self.forward_single_task, x, task_labels)


class MethodWrapper(TaskRouted):
    """What a method puts around the user's `model`. The names of its parameters stay the same."""

    model: nn.Module


def by_task(call: Callable[[Tensor, int], Tensor], x: Tensor, labels: Tensor) -> Tensor:
    """Each sample's `call(x, task)`, in one batch for each task."""
    tasks = sorted(set(labels.flatten().tolist()))
    if len(tasks) == 1:
        return call(x, tasks[0])
    members = [(labels == task).nonzero()[:, 0].to(x.device) for task in tasks]
    outputs = padded([call(x[own], task) for own, task in zip(members, tasks, strict=True)])
    return torch.cat(outputs)[torch.cat(members).argsort()]


def padded(outputs: list[Tensor]) -> list[Tensor]:
    widest = max(output.shape[-1] for output in outputs)
    return [F.pad(output, (0, widest - output.shape[-1]), value=MASK_VALUE) for output in outputs]


def _has_lone_sample(labels: Tensor) -> bool:
    counts = Counter(labels.flatten().tolist())
    return len(counts) > 1 and min(counts.values()) == 1


def _normalises_by_batch(model: nn.Module) -> bool:
    return any(
        isinstance(m, nn.modules.batchnorm._BatchNorm) and m.training for m in model.modules()
    )


def missing_labels_error(module: object) -> IncompatibleError:
    return IncompatibleError(
        f"{type(module).__name__} has parts per task and needs task labels. Call it as "
        "model(x, task_label) from a MultiTaskModule, and give the stream task labels "
        "(return_task_id=True; task_labels=True in nc_benchmark; with_task_labels when online)."
    )
