"""Builds a config from a preset, the YAML files that extend it, and settings on top."""

import copy
import reprlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from avalanche_dgp.core.scores import POOLED
from avalanche_dgp.errors import OptionError
from avalanche_dgp.harness.config.schema import (
    AttackSettings,
    Config,
    base_method,
    extensions,
    parts_of,
    revision_of,
    short_name,
)
from avalanche_dgp.harness.config.yaml_reader import MAX_BYTES, MAX_DEPTH, parse_yaml
from avalanche_dgp.registry import ATTACKS, DATASETS, DEFENSES, METHODS, MODELS
from avalanche_dgp.runtime.options import choice, suggestion
from avalanche_dgp.runtime.storage import PathLike, read_text
from avalanche_dgp.runtime.user_code import is_reference, located

PRESETS = Path(__file__).with_name("presets")
Layer = dict[str, Any]
# Choosing among these changes what is measured, but not the protocol.
_NOT_PROTOCOL = {"preset", "benchmark", "seed", "attacks"}
_NOT_PROTOCOL |= {"epsilons", "epsilon_attack", "epsilon_samples", "similarity_samples"}


def preset_names() -> list[str]:
    return sorted(file.stem for file in PRESETS.glob("*.yaml"))


def parse_assignment(assignment: str) -> tuple[str, Any]:
    key, equals, value = assignment.partition("=")
    if not equals or not key.strip():
        raise OptionError(f"Write a setting as KEY=VALUE, such as epochs=1, not {assignment!r}.")
    return key.strip(), parse_yaml(value, f"The value of {key}")


def load_config(source: PathLike, settings: Mapping[str, Any] | None = None) -> Config:
    """`source` is a preset's name or a YAML file. Keys of `settings` may be dotted paths."""
    return load_whole_config(source, settings).in_effect()


def load_whole_config(
    source: PathLike, settings: Mapping[str, Any] | None = None, *, beside: Iterable[str] = ()
) -> Config:
    """With the settings of all methods and attacks still in it.

    `beside` names further methods and defences that may have options, as those of a sweep.
    """
    layers = [*_layers(str(source), Path(), ()), _located(nested(settings or {}), Path())]
    method = next((str(x["method"]) for x in reversed(layers) if "method" in x), "dgp")
    merged: Layer = {}
    aimed_at: list[str] = []
    named = [*beside, *(str(x[k]) for x in layers for k in ("method", "defense") if k in x)]
    for layer in layers:
        per_method = layer.pop("per_method", None) or {}
        if not isinstance(per_method, dict) or not all(
            isinstance(extra, dict) for extra in per_method.values()
        ):
            raise OptionError("per_method maps a method to settings, as in {sgd: {lr: 0.1}}.")
        aimed_at += per_method
        # Within a layer the method's own values win, and a later layer wins over both.
        for part in (layer, *(per_method.get(n, {}) for n in (base_method(method), method))):
            _merge(merged, part)
    if isinstance(merged.get("attacks"), str):
        merged["attacks"] = [name.strip() for name in merged["attacks"].split(",")]
    for key in ("attacks", "epsilons", "augment"):  # all of their lines may be commented out
        merged[key] = [] if merged.get(key) is None else merged[key]
    if isinstance(threats := merged.get("threats"), dict) and isinstance(merged["attacks"], list):
        unlisted = [n for n, at in threats.items() if at is not None and n not in merged["attacks"]]
        merged["attacks"] = [*merged["attacks"], *unlisted]  # or their union would leave some out
    own = merged["options"] if isinstance(merged.get("options"), dict) else {}
    if merged.get("defense") == "trades" or "trades" in own:  # it starts from the same attack
        start = {"trades": copy.deepcopy(own.get("adversarial", {}))}
        _merge(start, {"trades": own.get("trades", {})})
        _merge(merged, {"options": start})
    revision = revision_of(method, *(str(merged.get(key)) for key in ("scenario", "model")))
    config = _validated(merged | {"revision": revision})
    check_names(config)
    for name in aimed_at:
        _check_method(name, "Each key of per_method")
    sections = {
        short_name(p) for name in (*METHODS, *DEFENSES, *named, *aimed_at) for p in parts_of(name)
    }
    for section in config.options:
        choice("A section of options", section, sorted(sections))
    return config


def with_attacks(config: Config, attacks: Mapping[str, Layer]) -> Config:
    """The same run under other attacks: its own, its preset's or new kinds, each with changes."""
    known = load_whole_config(config.preset).attack_settings | config.attack_settings
    merged = {}
    for name, changes in attacks.items():
        if not (is_reference(name) or "kind" in changes):
            choice("An attack (or FILE.py:NAME)", name, sorted({*known, *ATTACKS}))
        start = known[name].model_dump() if name in known else {"kind": name}
        if "eps" in changes:  # a fixed step would not reach a larger budget
            start.pop("step_size", None)
        merged[short_name(name)] = start | nested(changes, ("attack_settings", name))
    own = _located({"attacks": list(merged), "attack_settings": merged}, Path())
    return _validated(
        config.model_dump() | own | {"epsilon_attack": None, "epsilons": [], "threats": {}}
    )


def check_names(config: Config) -> None:
    _check_method(config.method, "method")
    DEFENSES.check(config.defense)
    MODELS.check(config.model)
    for attack in config.attack_settings.values():
        ATTACKS.check(attack.kind)
    if taken := {"clean", *POOLED} & {*config.attacks}:
        raise OptionError(f"No attack may be named {min(taken)}. Rename it.")


def _check_method(name: str, setting: str) -> None:
    base, *others = parts_of(name)
    METHODS.check(base, setting)
    for part in others:
        choice(f"What follows a + in {name}", part, [*extensions(), *METHODS])


def _validated(settings: Layer) -> Config:
    try:
        return Config.model_validate(settings)
    except ValidationError as error:
        problems = [_explain(problem, settings) for problem in error.errors()[:20]]
        raise OptionError("\n".join(problems)) from None


def protocol_changes(config: Config) -> dict[str, Any]:
    """The settings in which a run departs from its preset, by dotted path."""
    preset = load_whole_config(config.preset, {"method": config.method, "defense": config.defense})
    used = [name for name in config.attacks if name in preset.attack_settings]
    theirs = flat(preset.model_copy(update={"attacks": used}).in_effect().model_dump())
    ours = flat(config.model_dump())
    own_attacks = tuple(f"attack_settings.{name}." for name in config.attacks if name not in used)
    return {
        key: ours.get(key)
        for key in [*ours, *theirs]
        if ours.get(key) != theirs.get(key)
        and key not in _NOT_PROTOCOL
        and not key.startswith(own_attacks)
        and not (key.startswith("attack_settings.") and key.endswith(".schedule"))
    }


def _layers(source: str, folder: Path, visited: tuple[Path, ...]) -> list[Layer]:
    is_preset = source in preset_names()
    path = PRESETS / f"{source}.yaml" if is_preset else (folder / Path(source).expanduser())
    if not path.is_file():
        raise OptionError(
            f"{source!r} is neither a file nor a preset.{suggestion(source, preset_names())} "
            f"The presets are {', '.join(preset_names())}."
        )
    if path.resolve() in visited:
        raise OptionError(f"{path} extends itself. End the chain of `extends` in a preset.")
    if len(visited) > MAX_DEPTH and not is_preset:
        raise OptionError(f"Over {MAX_DEPTH} files extend one another, past the limit. Merge some.")
    if path.stat().st_size > MAX_BYTES:
        raise OptionError(f"{path} is past the limit of {MAX_BYTES:,} bytes. Is it a config?")
    layer = parse_yaml(read_text(path), str(path))
    if not isinstance(layer, dict) or not (is_preset or isinstance(layer.get("extends"), str)):
        raise OptionError(f"{path} must hold settings, starting with `extends: PRESET`.")
    parent = layer.pop("extends", None)
    if is_preset:
        layer = {"preset": source, "benchmark": source, **layer}
    else:
        layer = _located(nested(layer), path.parent)
    below = [] if parent is None else _layers(parent, path.parent, (*visited, path.resolve()))
    return [*below, layer]


def _located(layer: Layer, folder: Path) -> Layer:
    """Paths are relative to the file that gives them. Other data makes another benchmark."""
    if "preset" in layer:
        raise OptionError("preset cannot be set. Name the preset in `extends`.")
    if isinstance(dataset := layer.get("dataset"), str):
        layer.setdefault("benchmark", Path(dataset).stem or "data")
        if not (dataset in DATASETS or is_reference(dataset)):
            layer["dataset"] = str((folder / Path(dataset).expanduser()).resolve())
    for settings in (layer, *_mappings_in(layer.get("attack_settings"))):
        for key in ("method", "defense", "model", "dataset", "kind"):
            if isinstance(settings.get(key), str):
                settings[key] = located(settings[key], folder)
    if isinstance(per_method := layer.get("per_method"), dict):
        layer["per_method"] = {located(str(name), folder): own for name, own in per_method.items()}
    if folder.resolve() != Path.cwd():  # else these are right as typed, and name existing folders
        for own in _mappings_in(per_method):
            own.update({k: v for k, v in _located(dict(own), folder).items() if k in own})
        for own in _mappings_in(layer.get("options")):
            if isinstance(own.get("unlabeled"), str):
                own["unlabeled"] = str((folder / Path(own["unlabeled"]).expanduser()).resolve())
    for attack in _mappings_in(layer.get("attack_settings")):
        for own in _mappings_in(attack):
            if isinstance(own.get("source"), str):
                own["source"] = str((folder / Path(own["source"]).expanduser()).resolve())
    return layer


def _mappings_in(section: object) -> list[Layer]:
    return [v for v in section.values() if isinstance(v, dict)] if isinstance(section, dict) else []


def nested(settings: Mapping[str, Any], above: tuple[str, ...] = ()) -> Layer:
    """Without dotted keys, and without sections whose lines are all commented out."""
    layer: Layer = {}
    for key, value in settings.items():
        name, _, rest = (key := str(key)).partition(".")
        # An attack such as pgd-0.1, and a user's method, have dots in their names.
        is_attack = above[-1:] == ("attack_settings",) and not key.endswith(".options")
        if isinstance(value, dict) and (is_attack or (above == ("per_method",) and ":" in key)):
            name, rest = key, ""
        place = (*above, name)
        inner = place[2:] if place[0] == "per_method" else place
        is_section = not inner or (inner[0] in ("options", "attack_settings") and len(inner) < 3)
        if is_section and (rest or isinstance(value, dict)):
            value = nested({rest: value} if rest else value, place)
        elif rest:  # what is left at the end may name a layer, which has dots of its own
            for part in reversed(rest.split(".", 3 - len(inner))):
                value = {part: value}
        if value is not None or not (is_section or inner == ("model_options",)):
            _merge(layer, {name: value})
    return layer


def _merge(into: Layer, other: Layer) -> None:
    for key, value in other.items():
        if isinstance(value, dict) and isinstance(into.get(key), dict):
            _merge(into[key], value)
        else:
            into[key] = copy.deepcopy(value)


def flat(settings: Layer, prefix: str = "") -> Layer:
    entries: Layer = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            entries |= flat(value, f"{prefix}{key}.")
        else:
            entries[f"{prefix}{key}"] = value
    return entries


def _explain(problem: Any, merged: Layer) -> str:
    place = ".".join(str(part) for part in problem["loc"])
    if problem["type"] == "extra_forbidden":
        is_inner = len(problem["loc"]) > 1
        known: Iterable[str] = AttackSettings.model_fields if is_inner else Config.model_fields
        key = str(problem["loc"][-1])
        hint = suggestion(key, [*known, "per_method", "extends"])
        sections = merged["options"] if isinstance(merged.get("options"), dict) else {}
        if homes := [
            f"options.{s}.{key}" for s, o in sections.items() if isinstance(o, dict) and key in o
        ]:
            hint = f" Did you mean {' or '.join(homes)}?"
        return f"Unknown setting {place!r}.{hint or ' The settings are ' + ', '.join(known) + '.'}"
    if problem["type"] == "value_error":
        return f"{place}: {problem['ctx']['error']}".removeprefix(": ")
    given = "" if problem["type"] == "missing" else f", not {reprlib.repr(problem['input'])}"
    return f"{place}: {problem['msg']}{given}."
