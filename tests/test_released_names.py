"""A program that was written against a release keeps working. The sample was taken from one."""

import inspect
import json
import pkgutil

import pytest

from avalanche_dgp.cli.arguments import build_parser
from avalanche_dgp.harness.config import load_config
from tests.support import ROOT

RELEASED = json.loads((ROOT / "tests/samples/released-names.json").read_text())


def breaks(function, released):
    """Why a call that fitted the released signature might fail now, or mean something else."""
    present = list(inspect.signature(function).parameters.values())
    by_name, problems = {parameter.name: parameter for parameter in present}, []
    for place, (name, kind, default) in enumerate(released):
        if name == "*":
            problems += [kind] * all(parameter.kind.name != kind for parameter in present)
        elif name not in by_name or (kind != "KEYWORD_ONLY" and list(by_name).index(name) != place):
            problems.append(f"{name} has gone or moved")
        elif default not in (None, repr(by_name[name].default)):
            problems.append(f"{name} has another default")
    old = {name for name, _, _ in released}
    required = [p for p in present if p.default is p.empty and "VAR" not in p.kind.name]
    return problems + [f"{p.name} is required" for p in required if p.name not in old]


def test_every_name_has_a_signature_that_takes_the_released_calls():
    found = {name: pkgutil.resolve_name(name) for name in RELEASED["signatures"]}
    problems = {n: breaks(found[n], old) for n, old in RELEASED["signatures"].items() if old}
    assert {name: own for name, own in problems.items() if own} == {}


@pytest.mark.parametrize(
    "changed", [lambda b=1: 0, lambda a, b=2: 0, lambda b=1, a=0: 0, lambda a, b=1, *, c: 0]
)
def test_the_comparison_notices_a_break(changed):
    released = [["a", "POSITIONAL_OR_KEYWORD", None], ["b", "POSITIONAL_OR_KEYWORD", "1"]]
    assert breaks(lambda a, b=1, c=2: 0, released) == []
    assert breaks(changed, released)


def test_every_flag_is_still_taken():
    commands = build_parser()._subparsers._group_actions[0].choices
    for command, flags in RELEASED["flags"].items():
        assert set(flags) <= set(commands[command]._option_string_actions)


def test_every_preset_still_leads_to_the_same_folder():
    found = {
        preset: {method: load_config(preset, {"method": method}).fingerprint() for method in own}
        for preset, own in RELEASED["fingerprints"].items()
    }
    assert found == RELEASED["fingerprints"]
