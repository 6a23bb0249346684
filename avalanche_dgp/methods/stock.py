"""The methods that come with Avalanche, as the bench runs them. It checks none of their options."""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

from avalanche.training import DER, ER_ACE, JointTraining
from avalanche.training import plugins as stock

from avalanche_dgp.errors import OptionError
from avalanche_dgp.integration.repairs.gem import GEMPlugin
from avalanche_dgp.integration.repairs.penalty_scope import SharedLayersOnly
from avalanche_dgp.integration.repairs.synaptic_intelligence import RepairedSIPlugin
from avalanche_dgp.registry import METHODS
from avalanche_dgp.runtime.options import number, positive, whole


@METHODS.register("sgd", "separate")  # the bench gives "separate" a network per task
def fine_tuning() -> None:
    return None


@METHODS.register("joint")
def joint() -> Callable[..., Any]:
    return partial(JointTraining)


@METHODS.register("ewc")
def ewc(*, ewc_lambda: float, only: str = "*") -> list[Any]:
    plugin = stock.EWCPlugin(number("ewc_lambda", ewc_lambda))
    return [SharedLayersOnly(plugin, str(only)), plugin]


@METHODS.register("si")
def si(*, si_lambda: float, eps: float = 1e-7) -> list[Any]:
    plugin = RepairedSIPlugin(number("si_lambda", si_lambda), positive("eps", eps))
    return [SharedLayersOnly(plugin), plugin]


@METHODS.register("mas")
def mas(*, lambda_reg: float = 1.0, alpha: float = 0.5) -> Any:
    return stock.MASPlugin(number("lambda_reg", lambda_reg), number("alpha", alpha, high=1))


@METHODS.register("lwf")
def lwf(*, alpha: float = 1, temperature: float = 2) -> Any:
    return stock.LwFPlugin(number("alpha", alpha), positive("temperature", temperature))


@METHODS.register("gem")
def gem(config: Any, *, patterns_per_experience: int, memory_strength: float) -> list[Any]:
    if "gem" in config.sections and importlib.util.find_spec("quadprog") is None:
        raise OptionError('GEM needs the solver quadprog. Install it with pip install ".[gem]".')
    patterns = whole("patterns_per_experience", patterns_per_experience)
    return [GEMPlugin(patterns, number("memory_strength", memory_strength))]


@METHODS.register("agem")
def agem(config: Any, *, patterns_per_experience: int, sample_size: int) -> list[Any]:
    sample_size = whole("sample_size", sample_size)
    if sample_size < config.n_tasks and "agem" in config.sections:
        raise OptionError("sample_size must be at least n_tasks, one for each task.")
    patterns = whole("patterns_per_experience", patterns_per_experience)
    return [stock.AGEMPlugin(patterns, sample_size)]


@METHODS.register("replay")
def replay(*, mem_size: int = 2000, batch_size_mem: int | None = None) -> Any:
    size = None if batch_size_mem is None else whole("batch_size_mem", batch_size_mem)
    return stock.ReplayPlugin(whole("mem_size", mem_size), batch_size_mem=size)


@METHODS.register("er-ace")
def er_ace(config: Any, *, mem_size: int = 2000, batch_size_mem: int | None = None) -> Any:
    return partial(ER_ACE, **_buffer_options(config, mem_size, batch_size_mem))


@METHODS.register("der")
def der(
    config: Any,
    *,
    mem_size: int = 2000,
    batch_size_mem: int | None = None,
    alpha: float = 0.1,
    beta: float = 0.5,
) -> Any:
    weights = {"alpha": number("alpha", alpha), "beta": number("beta", beta)}
    return partial(DER, **_buffer_options(config, mem_size, batch_size_mem), **weights)


def _buffer_options(config: Any, mem_size: int, batch_size_mem: int | None) -> dict[str, Any]:
    size = whole("batch_size_mem", config.batch_size if batch_size_mem is None else batch_size_mem)
    mem_size = whole("mem_size", mem_size)
    if mem_size < size:  # Avalanche would replay nothing, in silence
        raise OptionError(f"mem_size must be at least batch_size_mem, which is {size}.")
    return {"mem_size": mem_size, "batch_size_mem": size}
