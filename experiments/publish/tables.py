"""The tables of the papers' protocols, and of speed."""

import json
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from avalanche_dgp.harness.config import load_config
from avalanche_dgp.harness.report import Group
from avalanche_dgp.harness.report.groups import describe
from avalanche_dgp.harness.report.published import figures, paper_row

from .cells import RESULTS, grid, markdown, method_name, score

_PAPERS = {"igr": "DGP", "none": "SD"}
_STREAMS = {
    "permuted-mnist": "Permuted MNIST",
    "rotated-mnist": "Rotated MNIST",
    "split-cifar100": "CIFAR-100, 10 tasks",
    "split-cifar100-20": "CIFAR-100, 20 tasks",
    "split-mini-imagenet": "miniImageNet, 10 tasks",
    "split-mini-imagenet-20": "miniImageNet, 20 tasks",
}
_EVALUATIONS = ("clean", "pgd", "autoattack")


def papers(*folders: Sequence[Group]) -> str:
    """Each printed row, with every run of ours that stands for it."""
    ours = defaultdict(list)
    for group in (group for folder in folders for group in folder):
        ours[paper_row(group.config)].append(group)
    printed = dict.fromkeys(key[:3] for key in figures() if key[2] in _PAPERS)
    rows = [["Paper, stream", "Method", "Our budget", "Clean", "PGD", "AutoAttack"]]
    for benchmark, defense in dict.fromkeys((row[0], row[2]) for row in printed):
        title = f"{_PAPERS[defense]}: {_STREAMS[benchmark]}"
        own = [row for row in printed if (row[0], row[2]) == (benchmark, defense)]
        if not any(ours[row] for row in own):
            rows.append([title, "all", "not measured", "", "", ""])
            continue
        for row in [*own, *filter(ours.get, [(benchmark, "frozen", defense)])]:
            for group in ours[row] or [None]:
                cells = [_beside(group, row, name) for name in _EVALUATIONS]
                rows.append([title, method_name(row[1]), _budget(group), *cells])
                title = ""
    return grid(rows)


def _beside(group: Group | None, row: tuple[str, ...], name: str) -> str:
    figure = figures().get((*row, name))
    measured = score(name, "acc")(group) if group else "–"
    return f"{measured} ({figure.acc:.1f})" if figure else measured


def _budget(group: Group | None) -> str:
    if group is None:
        return "not measured"
    config = group.config
    full = load_config(config.preset).epochs
    parts = ["full" if config.epochs == full else f"{config.epochs} of {full} epochs"]
    parts += ["small network"] * ("model_options.width" in group.changes)
    parts += [f"{len(group.runs)} seeds"] * (len(group.runs) > 1)
    own = {
        k: v for k, v in group.changes.items() if k.startswith("options.") or config.epochs == full
    }
    return ", ".join(parts + [f"`{describe(own, short=True)}`"] * bool(own))


def lora_speed() -> str:
    return speed("speed-lora.json")


def speed(file: str = "speed.json") -> str:
    record, rows = json.loads((RESULTS / file).read_text("utf-8")), {}
    for row in (row for part in record["parts"].values() for row in part["ratios"]):
        ratio = f"{row['ours'] / row['other']:.2f} × {row['against']}"
        if row["unit"] == "%":
            ratio = f"{row['ours']:.1f}% robust, against its {row['other']:.1f}%"
        ours = f"{float(format(row['ours'], '.3g')):,g} {row['unit']}"
        rows.setdefault(row["work"], [ours]).append(ratio)
    table = [[work, ours, "; ".join(ratios)] for work, (ours, *ratios) in rows.items()]
    return f"{grid([['Work', 'Ours', 'That is'], *table])}\n\nMeasured on: {record['hardware']}."


def learning(groups: Sequence[Group]) -> str:
    """What each task had when it was learnt, and what the earlier ones have lost since."""
    name = "pgd" if "pgd" in groups[0].evaluations else "clean"
    key = "epochs" if len({group.config.epochs for group in groups}) > 1 else "later_lr"

    def when_learnt(group: Group) -> str:
        rows = [row[i] for run in group.runs for i, row in enumerate(run.matrices[name])]
        return f"{fmean(rows):.1f}"

    columns = {"Method": lambda g: method_name(g.method), f"`{key}`": lambda g: str(g.setting(key))}
    columns |= {"When learnt": when_learnt, "At the end": score(name, "acc")}
    in_order = sorted(groups, key=lambda group: (group.setting(key), group.method))
    return markdown(in_order, columns | {"BWT": score(name, "bwt")})
