"""Tables for the terminal, Markdown, LaTeX and CSV. A user's text stays text in each."""

import csv
import io
import re
import shutil
from collections.abc import Callable, Iterator, Sequence

from pylatexenc.latexencode import unicode_to_latex
from tabulate import tabulate

from avalanche_dgp.harness.report.comparison import difference, interval, is_best
from avalanche_dgp.harness.report.flags import flags
from avalanche_dgp.harness.report.groups import (
    Group,
    by_benchmark,
    describe,
    spell_setting,
    varied_settings,
)
from avalanche_dgp.harness.report.published import published
from avalanche_dgp.harness.report.tables import Table, build_tables

_FLOAT = r"""\begin{table}
\centering
\caption{%s}
\begin{adjustbox}{max width=\linewidth}
%s
\end{adjustbox}
\end{table}"""


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _grid(table: Table, columns: Sequence[int], escape: Callable[[str], str], style: str) -> str:
    return tabulate(
        [[escape(row[i]) for i in columns] for row in table.rows],
        [escape(table.header[i]) for i in columns],
        tablefmt=style,
        disable_numparse=True,
        colalign=["left" if i < table.n_names else "right" for i in columns],
    )


def terminal_report(groups: Sequence[Group], *, notes: bool = True) -> str:
    """A table that is wider than the terminal goes on below, a few evaluations at a time."""
    width, blocks = shutil.get_terminal_size((120, 24)).columns, []
    for table in build_tables(groups):
        labels = list(table.sections[0]) if notes else [0]
        parts: list[list[int]] = [[]]
        for section in table.sections[1:]:
            wider = _grid(table, [*labels, *parts[-1], *section], printable, "simple")
            if parts[-1] and len(wider.splitlines()[1]) > width:
                parts.append([])
            parts[-1] += section
        blocks.append(printable(table.title))
        blocks += [_grid(table, labels + part, printable, "simple") for part in parts]
        lines = [
            *(table.notes + table.provenance if notes else []),
            *(f"FLAG: {flag}" for flag in table.flags),
        ]
        blocks += ["\n".join(map(printable, lines))] if lines else []
    return "\n\n".join(blocks) + "\n"


def _markdown(text: str) -> str:
    # An underscore inside a word is no emphasis, so it may stay as it is.
    return re.sub(r"([\\`*\[\]<>|&$~#]|(?<!\w)_|_(?!\w))", r"\\\1", printable(text))


def markdown_report(groups: Sequence[Group]) -> str:
    blocks = []
    for table in build_tables(groups):
        lines = [f"- {_markdown(note)}" for note in table.notes + table.provenance]
        lines += [f"- **Flag:** {_markdown(flag)}" for flag in table.flags]
        grid = _grid(table, range(len(table.header)), _markdown, "pipe")
        blocks += [f"## {_markdown(table.title)}", grid, "\n".join(lines)]
    return "\n\n".join(blocks) + "\n"


def _latex(text: str) -> str:
    """A character that LaTeX has no command for is shown by its code point."""
    options = {"unknown_char_policy": "unihex", "unknown_char_warning": False}
    encoded = unicode_to_latex(printable(text), **options)
    # After a line break, either would be read as its argument.
    return f"{{{encoded}}}" if encoded.startswith(("[", "*")) else encoded


def latex_report(groups: Sequence[Group]) -> str:
    """Tables for a paper. What only the authors need to know goes into comments."""
    blocks = ["% Needs \\usepackage{booktabs} and \\usepackage{adjustbox}."]
    for table in build_tables(groups, for_paper=True):
        grid = _grid(table, range(len(table.header)), _latex, "latex_raw")
        for rule in (r"\toprule", r"\midrule", r"\bottomrule"):
            grid = grid.replace(r"\hline", rule, 1)
        comments = "".join(f"% {_latex(note)}\n" for note in table.provenance)
        caption = _latex(" ".join([*table.notes, *(f"Flag: {flag}" for flag in table.flags)]))
        blocks.append(comments + _FLOAT % (caption, grid))
    return "\n\n".join(blocks) + "\n"


def _spreadsheet_cell(value: object) -> object:
    if isinstance(value, str):
        text = printable(value)
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
    return float(f"{value:.7g}") if isinstance(value, float) else value


def csv_report(groups: Sequence[Group]) -> str:
    """One row for each group and evaluation, with numbers as numbers."""
    rows, tables = [], by_benchmark(groups)
    for group, names in _named(groups):
        for name in group.evaluations:
            row = names | {"seeds": len(group.runs), "evaluation": name}
            row["samples_per_task"] = min(group.runs[0].sample_counts[name])
            paper = published(group.config, name)
            for kind in ("acc", "bwt"):
                row[kind], row[f"{kind}_std"] = group.score(name, kind) or (None, None)
                row[f"published_{kind}"] = getattr(paper, kind, None)
            row |= {"source": getattr(paper, "source", None), "flags": " ".join(flags(group))}
            row["average"], row["average_std"] = group.score(name, "average") or (None, None)
            _, row["acc_low"], row["acc_high"] = interval(group, name) or (None, None, None)
            lead = difference(group, group.baseline, name) or (None, None, None)
            row["difference"], row["difference_low"], row["difference_high"] = lead
            row["best"] = is_best(group, tables[group.config.benchmark], name)
            rows.append(row | _settings(group, groups))
    return _csv(rows)


def seeds_report(groups: Sequence[Group]) -> str:
    """A CSV with one row for each run."""
    rows = []
    for group, names in _named(groups):
        for run in group.runs:
            row = names | _settings(group, groups) | {"seed": run.config.seed}
            for name in group.evaluations:
                row |= {f"{name}_{k}": v for k, v in run.summary[name].model_dump().items()}
            rows.append(row | {f"{part}_bytes": size for part, size in run.stored_bytes.items()})
    return _csv(rows)


def _named(groups: Sequence[Group]) -> Iterator[tuple[Group, dict[str, object]]]:
    for group in groups:
        names = {"benchmark": group.config.benchmark, "method": group.label}
        names |= {"defense": group.defense, "protocol": group.protocol or ""}
        yield group, {**names, "changes": describe(group.changes)}


def _settings(group: Group, groups: Sequence[Group]) -> dict[str, object]:
    values = {key: group.setting(key) for key in varied_settings(groups)}
    return {
        k: v if isinstance(v, int | float | None) else spell_setting(v) for k, v in values.items()
    }


def _csv(rows: list[dict[str, object]]) -> str:
    text, keys = io.StringIO(), list(dict.fromkeys(key for row in rows for key in row))
    lines: list[Sequence[object]] = [keys, *([row.get(key) for key in keys] for row in rows)]
    csv.writer(text).writerows(map(_spreadsheet_cell, line) for line in lines)
    return text.getvalue()
