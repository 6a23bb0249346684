"""The weights of a model that grows, as plain tensors."""

from collections.abc import Mapping
from typing import Any

from avalanche.models import IncrementalClassifier, MultiHeadClassifier, MultiTaskModule
from torch import Tensor, nn

from avalanche_dgp.errors import StateError
from avalanche_dgp.integration.structure import base_model
from avalanche_dgp.layers.adapters import adapters_of, save_whole
from avalanche_dgp.models import closed_form, own_classes
from avalanche_dgp.models.per_task import PerTask, with_copies
from avalanche_dgp.models.task_routing import MethodWrapper


def weights_of(model: nn.Module) -> dict[str, Any]:
    return {
        "model": dict(model.state_dict()),
        "multi_task": {
            name: [int(m.max_class_label), sorted(int(t) for t in m.known_train_tasks_labels)]
            for name, m in model.named_modules()
            if isinstance(m, MultiTaskModule)
        },
    }


def restore_weights(model: nn.Module, content: Mapping[str, Any]) -> None:
    """Grows a newly built model to the stored tasks and classes."""
    _add_parts(model, content["model"])
    _grow_classifiers(model, content["model"])
    _expect_merged_adapters(model, content["model"])
    try:
        model.load_state_dict(dict(content["model"]))
    except RuntimeError as error:
        raise StateError(
            f"The weights belong to another model. Build the model as it was then. {error}"
        ) from error
    for name, (max_label, tasks) in content["multi_task"].items():
        vars(model.get_submodule(name)).update(
            max_class_label=max_label, known_train_tasks_labels=set(tasks)
        )


def _add_parts(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Those that plugins add by themselves."""
    for path, module in list(model.named_modules()):
        prefix = f"{path}.".removeprefix(".")
        if f"{prefix}{closed_form.NAME}.labels" in state:
            closed_form.ClosedFormHead.of(module)
        inner = path.removeprefix("model." * isinstance(model, MethodWrapper))
        if f"{prefix}routes.means" in state and not isinstance(module, PerTask):
            with_copies(base_model(model), inner)
        if f"{prefix}{own_classes.NAME}.pairs" in state:
            own_classes.OwnClasses.of(base_model(model), inner)


def _expect_merged_adapters(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    has_changed = False
    for adapter in adapters_of(model):
        stored = state.get(f"{adapter.name}.base_layer.weight", adapter.weight)
        has_changed |= not stored.cpu().float().equal(adapter.weight.cpu().float())
        if stored.element_size() > adapter.weight.element_size():
            adapter.widen()
    if has_changed:
        save_whole(model)


def _grow_classifiers(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Evaluation grows Avalanche's heads too, so only the stored shapes can tell their size."""
    dtype = next(model.parameters()).dtype
    for path, module in list(model.named_modules()):
        if isinstance(module, MultiHeadClassifier):
            prefix = f"{path}.active_units_T".removeprefix(".")
            for task in [key.removeprefix(prefix) for key in state if key.startswith(prefix)]:
                module.register_buffer(f"active_units_T{task}", state[prefix + task].clone())
                if task not in module.classifiers:
                    head = IncrementalClassifier(
                        module.in_features, masking=False, auto_adapt=False
                    )
                    module.classifiers[task] = head.to(dtype)
    for path, module in list(model.named_modules()):
        prefix = f"{path}.".removeprefix(".")
        if isinstance(module, IncrementalClassifier) and f"{prefix}active_units" in state:
            module.active_units = state[f"{prefix}active_units"].clone()
            rows, head = len(state[f"{prefix}classifier.weight"]), module.classifier
            if rows != head.out_features:
                module.classifier = nn.Linear(head.in_features, rows, dtype=dtype)
