"""Turns the names in a config into plugins and attacks."""

import hashlib
import inspect
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from avalanche.core import BasePlugin
from avalanche.training.templates.base import BaseTemplate

from avalanche_dgp.attacks import Attack, LibraryAttack, Transfer
from avalanche_dgp.attacks.base import threat_of
from avalanche_dgp.attacks.foreign import from_class, library_of
from avalanche_dgp.benchmarks import load_npz
from avalanche_dgp.errors import OptionError
from avalanche_dgp.harness.config.files import check_names
from avalanche_dgp.harness.config.schema import AttackSettings, Config, extensions, short_name
from avalanche_dgp.integration.model_file import load_model
from avalanche_dgp.registry import ATTACKS, DEFENSES, METHODS
from avalanche_dgp.runtime import user_code
from avalanche_dgp.runtime.options import suggestion
from avalanche_dgp.runtime.randomness import derive_seed

# What the bench gives to a factory that asks for it, and to a strategy.
_SUPPLIED = {"seed", "base", "config", "model", "optimizer", "criterion", "device", "plugins"}
_SUPPLIED |= {"train_mb_size", "train_epochs", "evaluator", "first_layer", "threats"}


def builds_strategy(part: object) -> bool:
    return isinstance(part, partial)


def build_plugins(config: Config) -> list[Any]:
    """Those of the defence, then of the method. A method may give the kind of strategy too."""
    method: list[Any] = []
    for part in config.parts:
        if part in extensions():
            method[-1:] = _build(part, config, *method[-1:])
        else:
            method += _build(part, config)
    if len(list(filter(builds_strategy, method))) > 1:
        raise OptionError(f"{config.method} names two strategies, and a run has one. Remove one.")
    return [*_build(config.defense, config), *method]


def build_attack(settings: AttackSettings, seed: int) -> Attack:
    factory, place = ATTACKS[settings.kind], f"The attack {settings.kind}"
    if library_of(factory):
        own = settings.model_dump(include={"eps", "norm", "steps", "step_size", "options"})
        return _called(partial(from_class, factory), own, place)
    accepted = inspect.signature(factory).parameters
    offered = settings.model_dump(exclude={"kind", "options", "n_samples", "schedule"})
    given = {key: value for key, value in (offered | {"seed": seed}).items() if key in accepted}
    takes_budget = "eps" in accepted and (settings.norm == "linf" or "norm" in accepted)
    if settings.threat == settings.norm and not takes_budget:
        raise OptionError(
            f"The attack {settings.kind} must take eps, and norm unless that is linf, and return "
            "a callable (forward, x, y) -> x_adv."
        )
    given |= settings.options
    if factory is Transfer and isinstance(source := given.get("source"), str):
        given["source"] = load_model(source)
    attack = _called(factory, given, place)
    if threat_of(attack) is None:  # the settings state it
        return LibraryAttack(attack=attack, eps=settings.eps, norm=settings.norm)
    return attack


def options_in_effect(config: Config) -> dict[str, dict[str, Any]]:
    options = {
        short_name(part): _defaults(_factory(part, config))
        | config.options.get(short_name(part), {})
        for part in (*config.parts, config.defense)
    }
    return json.loads(json.dumps({name: own for name, own in options.items() if own}, default=repr))


def check_options(config: Config) -> None:
    """Refuse an unknown or out-of-range option, also of a method that this run does not use."""
    check_names(config)
    build_plugins(config)
    for section in config.options.keys() - config.sections:
        if section in METHODS or section in DEFENSES or section in extensions():
            _build(section, config)
    for name in config.attacks:
        build_attack(config.attack_settings[name], config.seed)


def code_digest(config: Config) -> str | None:
    """Of the user's own files that a run depends on, other than its data set."""
    names = [*config.parts, config.defense, config.model, config.dataset]
    names += [attack.kind for attack in config.attack_settings.values()]
    digests = [user_code.digest(name) for name in names if user_code.is_reference(name)]
    paths = [own.get("unlabeled") for own in config.options.values()]
    for path in [*paths, *(a.options.get("source") for a in config.attack_settings.values())]:
        if isinstance(path, str) and Path(path).is_file():
            digests.append(hashlib.sha256(Path(path).read_bytes()).hexdigest()[:16])
    return " ".join(filter(None, digests)) or None


def _factory(part: str, config: Config) -> Callable[..., Any]:
    if part == config.defense or (part in DEFENSES and part not in config.parts):
        return DEFENSES[part]
    return METHODS[extensions().get(part, part)]


def _defaults(factory: Callable[..., Any]) -> dict[str, Any]:
    """The options that a config may give. None stands for a default that is missing."""
    return {
        name: None if parameter.default is parameter.empty else parameter.default
        for name, parameter in inspect.signature(factory).parameters.items()
        if name not in _SUPPLIED
        and parameter.kind in (parameter.KEYWORD_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    }


def _build(part: str, config: Config, base: Any = None) -> list[Any]:
    section, factory = short_name(part), _factory(part, config)
    given, accepted = dict(config.options.get(section, {})), inspect.signature(factory).parameters
    # An extension passes further options on to a base, which has a section of its own.
    takes_any = part not in extensions() and any(p.kind is p.VAR_KEYWORD for p in accepted.values())
    for name in given:
        if name not in (known := list(_defaults(factory))) and not takes_any:
            raise OptionError(
                f"Unknown setting 'options.{section}.{name}'.{suggestion(name, known)} "
                f"The options of {section} are {', '.join(known) or 'none'}."
            )
    if isinstance(factory, type) and issubclass(factory, BaseTemplate):
        return [partial(factory, **given)]
    supplied: dict[str, Any] = {
        "seed": derive_seed(section, config.seed),
        "config": config,
        "base": base,
    }
    if "new_classes" in accepted:  # the config's own first_layer has shaped the model
        supplied["first_layer"] = "shared"
    if "threats" in accepted:
        threats = supplied["threats"] = {}
        for name, arrival in config.threats.items():
            threats.setdefault(arrival, []).append(build_attack(config.attack_settings[name], 0))
    given |= {name: value for name, value in supplied.items() if name in accepted}
    if isinstance(given.get("unlabeled"), str):
        images = load_npz(given["unlabeled"]).train.x
        given["unlabeled"] = images if images.is_floating_point() else images / 255
    built = _called(factory, given, f"options.{section}")
    parts = built if isinstance(built, list) else [] if built is None else [built]
    if not all(isinstance(each, BasePlugin) or builds_strategy(each) for each in parts):
        raise OptionError(
            f"{part} must give an Avalanche plugin, or a list of them, not {built!r}."
        )
    return parts


def _called(factory: Callable[..., Any], arguments: dict[str, Any], place: str) -> Any:
    try:
        return factory(**arguments)
    except (OptionError, TypeError) as error:
        raise OptionError(f"{place}: {error}") from None
