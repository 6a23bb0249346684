"""Checkpoints of a whole strategy between experiences: plain tensors, written atomically."""

from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from avalanche.models.dynamic_modules import avalanche_model_adaptation

from avalanche_dgp.errors import OptionError, StateError
from avalanche_dgp.integration.buffers import buffer_state, load_buffer_state
from avalanche_dgp.integration.ddp import replace_model, synchronise_new_parameters
from avalanche_dgp.integration.plugin import Plugin, Strategy, class_names
from avalanche_dgp.integration.plugin_state import load_plugin_state, plugin_state
from avalanche_dgp.integration.structure import local_model
from avalanche_dgp.integration.weights import restore_weights, weights_of
from avalanche_dgp.layers.tracing import tensors_in
from avalanche_dgp.models.task_routing import MethodWrapper
from avalanche_dgp.runtime.distributed import is_main_rank
from avalanche_dgp.runtime.randomness import random_state, set_random_state
from avalanche_dgp.runtime.storage import PathLike, load_tensors, require_format, save_tensors

FORMAT, VERSION = "avalanche-dgp checkpoint", 1
_OWN_BUFFERS = ("storage_policy", "buffer", "dataset", "generator_strategy")
_IS_WRAPPED = "has_trust_regions"  # named after the first method to wrap a model


def save_checkpoint(
    strategy: Strategy, path: PathLike, *, extra: Mapping[str, Any] | None = None
) -> None:
    """Save model, optimizer, plugins, metrics and random state. Call it between `train()` calls.

    `extra` holds plain values and tensors of your own. Under DDP only rank 0 writes.
    """
    _require_strategy(strategy, "save")
    replays = _has_own_replay(strategy)
    if not replays and (kept := [name for name in _OWN_BUFFERS if hasattr(strategy, name)]):
        raise StateError(
            f"{type(strategy).__name__} keeps old data in its {kept[0]!r}, which a checkpoint "
            "would lose. Save each projection plugin by its save(), beside your own checkpoint."
        )
    model = local_model(strategy.model)
    names = {parameter: name for name, parameter in model.named_parameters()}
    optimizer = strategy.optimizer
    content = _weights(strategy) | {
        # By name, since the order of parameters depends on the order in which the model grew.
        "optimizer": {
            "type": type(optimizer).__name__,
            "groups": [
                {**group, "params": [names[p] for p in group["params"] if p in names]}
                for group in optimizer.param_groups
            ],
            "state": {names[p]: state for p, state in optimizer.state.items() if p in names},
        },
        "plugins": [[type(p).__name__, state] for p, state in _with_state(strategy)],
        "metrics": [metric.state_dict() for metric in _stateful_metrics(strategy)],
        "buffer": buffer_state(strategy.storage_policy) if replays else None,
        "random": random_state(),
        "extra": dict(extra or {}),
    }
    if is_main_rank():
        save_tensors(path, content)


def load_checkpoint(
    strategy: Strategy, path: PathLike, train_stream: Iterable[Any] = ()
) -> tuple[int, dict[str, Any]]:
    """Restore a newly built strategy. Returns how many experiences are done, and the `extra`.

    A missing file gives `(0, {})`. `train_stream` is needed for dynamic modules of your own,
    which are grown by showing them the finished experiences again, and for a replay buffer of
    augmented samples.
    """
    _require_strategy(strategy, "load")
    if not Path(path).exists():
        return 0, {}
    content = load_tensors(path)
    require_format(content, FORMAT, VERSION)
    if "plugins" not in content:
        raise StateError(f"{path} holds a model alone, so training cannot go on. Use load_run.")
    plugins = [plugin for plugin, _ in _with_state(strategy)]
    saved = [*(name for name, _ in content["plugins"]), content["optimizer"]["type"]]
    present = [type(part).__name__ for part in (*plugins, strategy.optimizer)]
    saved += ["a replay buffer"] * (content.get("buffer") is not None)
    present += ["a replay buffer"] * _has_own_replay(strategy)
    if (counts := [len(content["metrics"]), len(_stateful_metrics(strategy))])[0] != counts[1]:
        saved.append(f"{counts[0]} of our metrics")
        present.append(f"{counts[1]} of our metrics")
    if saved != present:
        raise StateError(
            f"{path} was saved from a strategy with {', '.join(saved)}; this one has "
            f"{', '.join(present)}. Build the strategy and its metrics as they were built then."
        )
    finished = list(islice(train_stream, content["experiences"]))
    if _has_own_replay(strategy):
        load_buffer_state(strategy.storage_policy, content["buffer"], finished)
    _restore_model(strategy, content, finished)
    _restore_optimizer(strategy, content["optimizer"])
    for plugin, (_, state) in zip(plugins, content["plugins"], strict=True):
        load_plugin_state(plugin, state, strategy, finished)
    for metric, state in zip(_stateful_metrics(strategy), content["metrics"], strict=True):
        metric.load_state_dict(state)
    set_random_state(content["random"])
    return content["experiences"], content["extra"]


def save_weights(strategy: Strategy, path: PathLike, extra: Mapping[str, Any]) -> None:
    """A checkpoint of the model alone, which `load_weights` reads and nothing resumes from."""
    save_tensors(path, _weights(strategy) | {"extra": extra})


def load_weights(strategy: Strategy, path: PathLike, train_stream: Iterable[Any] = ()) -> None:
    """Restore the strategy's model alone."""
    content = load_tensors(path)
    require_format(content, FORMAT, VERSION)
    _restore_model(strategy, content, islice(train_stream, content["experiences"]))


def stored_bytes(strategy: Strategy) -> dict[str, int]:
    """What a checkpoint keeps for the "model", and for the "memory" of the method."""
    buffer = buffer_state(strategy.storage_policy) if _has_own_replay(strategy) else None
    memory = [buffer, *(state for _, state in _with_state(strategy))]
    parts = {"model": local_model(strategy).state_dict(), "memory": memory}
    return {name: sum(t.nbytes for t in tensors_in(part)) for name, part in parts.items()}


def _require_strategy(strategy: object, verb: str) -> None:
    if not hasattr(strategy, "plugins"):
        raise OptionError(
            f"{verb}_checkpoint takes a strategy, not a {type(strategy).__name__}. For a model "
            f"alone, use {verb}_model."
        )


def _weights(strategy: Strategy) -> dict[str, Any]:
    model = local_model(strategy)
    return {
        "format": FORMAT,
        "version": VERSION,
        "experiences": strategy.clock.train_exp_counter,
        _IS_WRAPPED: isinstance(model, MethodWrapper),
        **weights_of(model),
    }


def _has_own_replay(strategy: Strategy) -> bool:
    """These keep nothing else between experiences."""
    return bool(class_names([strategy]) & {"DER", "ER_ACE", "ER_AML"})


def _with_state(strategy: Strategy) -> list[tuple[Any, Any]]:
    states = [(plugin, plugin_state(plugin)) for plugin in strategy.plugins]
    return [(plugin, state) for plugin, state in states if state is not None]


def _stateful_metrics(strategy: Strategy) -> list[Any]:
    return [metric for metric in strategy.evaluator.metrics if hasattr(metric, "state_dict")]


def _restore_model(strategy: Strategy, content: dict[str, Any], finished: Iterable[Any]) -> None:
    model = local_model(strategy.model).train()
    for experience in finished:
        avalanche_model_adaptation(model, experience)
    if content[_IS_WRAPPED] and not isinstance(model, MethodWrapper):
        for plugin in strategy.plugins:
            model = plugin.wrap(model) if isinstance(plugin, Plugin) else model
        replace_model(strategy, model.to(strategy.device))
    restore_weights(model, content)
    model.to(strategy.device)
    synchronise_new_parameters(strategy)


def _restore_optimizer(strategy: Strategy, stored: dict[str, Any]) -> None:
    optimizer, parameters = strategy.optimizer, dict(local_model(strategy.model).named_parameters())
    if len(stored["groups"]) != len(optimizer.param_groups):
        raise StateError("The checkpoint's optimizer has other parameter groups. Build it as then.")
    for group, saved in zip(optimizer.param_groups, stored["groups"], strict=True):
        group["params"] = [parameters[name] for name in saved["params"]]
    names = [name for group in stored["groups"] for name in group["params"]]
    index = {name: i for i, name in enumerate(names)}
    optimizer.load_state_dict(
        {
            "state": {index[n]: state for n, state in stored["state"].items() if n in index},
            "param_groups": [
                {**group, "params": [index[name] for name in group["params"]]}
                for group in stored["groups"]
            ],
        }
    )
    # Without this, Avalanche would take the optimizer for a new one and clear its state.
    strategy.optimized_param_id = dict(strategy.model.named_parameters())
