"""Reads miniImageNet's lists of file names and labels."""

import io
import re
from pathlib import Path, PurePath

import clevercsv

from avalanche_dgp.benchmarks.decoding import EXTENSIONS
from avalanche_dgp.errors import DataError
from avalanche_dgp.runtime.storage import read_text

_HEADING = re.compile(r"labels?|class([ _-]?name)?|wnid", re.IGNORECASE)


def read_label_csv(path: Path) -> list[tuple[str, str]]:
    """Each row's file name and label. The label has its heading, or is the only other cell."""
    text, header, pairs = read_text(path), list[str](), list[tuple[str, str]]()
    try:
        dialect = clevercsv.Sniffer().sniff(text[:8192], delimiters=[*",;\t|"])
        rows = list(clevercsv.reader(io.StringIO(text, newline=""), dialect or "excel"))
    except clevercsv.Error as error:
        raise DataError(f"{path} is no table ({error}). Save it as CSV again.") from error
    for row in ([cell.strip() for cell in row] for row in rows):
        names = [cell for cell in row if PurePath(cell).suffix.lower() in EXTENSIONS]
        if not names and (not any(row) or row == header or not (header or pairs)):
            header = header or row * any(map(_HEADING.fullmatch, row))  # or else it is a title
            continue
        labels = [cell for cell in row if cell and cell not in names[:1]]
        if header and not any(row[max(i + 1 for i, cell in enumerate(header) if cell) :]):
            labels = [
                cell for cell, name in zip(row, header, strict=False) if _HEADING.fullmatch(name)
            ]
        if not names or len(labels) != 1 or not labels[0]:
            raise DataError(
                f"{path} has the row {str(row)[:200]}. Each needs a file name and one label, "
                "in quotes if it holds the separator. Among more columns, head that one 'label'."
            )
        pairs.append((names[0], labels[0]))
    if not pairs:
        raise DataError(f"{path} lists no images. It needs the columns filename and label.")
    return pairs
