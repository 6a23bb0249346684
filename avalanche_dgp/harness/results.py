"""The `result.json` of a run: where it lives, and how it is read."""

import json
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic_core import from_json

from avalanche_dgp.errors import DataError, StateError
from avalanche_dgp.harness.config.schema import Config, short_name
from avalanche_dgp.runtime.storage import PathLike, file_name, read_text, require_format, write_text

FORMAT, VERSION = "avalanche-dgp result", 1
FILE_NAME = "result.json"
MAX_BYTES = 2**26
# The attack of a curve of ε that names none.
RELEASED_CURVE = "30-step PGD in linf"


class Score(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    acc: float | None
    bwt: float | None
    # The mean of the ACC after each task, where the model gets no task labels.
    average: float | None = Field(None, exclude_if=lambda value: value is None)


class Protocol(BaseModel):
    """`changes` lists the settings that differ from the preset's. A full run has none."""

    full: bool
    changes: dict[str, Any]


class DataRecord(BaseModel):
    digest: str
    evaluated_on: Literal["test", "validation"]
    train_samples: list[int]


class Result(BaseModel):
    """Accuracies are in percent, and BWT in percentage points."""

    model_config = ConfigDict(allow_inf_nan=False)

    format: str = FORMAT
    version: int = VERSION
    summary: dict[str, Score]
    protocol: Protocol
    config: Config
    plugin_options: dict[str, dict[str, Any]]
    versions: dict[str, str]
    commit: str | None
    hardware: str
    seconds: dict[str, float]
    data: DataRecord
    sample_counts: dict[str, list[int]]
    matrices: dict[str, list[list[float | None]]]
    gradient_similarity: list[float]
    subspace_sizes: dict[str, list[int]]
    subspace_widths: dict[str, int]
    decoupling: dict[str, list[float]]
    epsilon_curve: dict[str, list[float]]
    epsilon_attack: str = RELEASED_CURVE
    # A digest of the user's own code, if the run has any.
    code: str | None = None
    warnings: list[str] = []
    certified_routes: dict[str, float] = {}
    stored_bytes: dict[str, int] = {}

    @model_validator(mode="after")
    def _whole(self) -> Self:
        size = len(self.data.train_samples)
        for name in {"clean", *self.summary, *self.matrices}:
            rows: list[list[Any]] = [self.sample_counts.get(name, []), *self.matrices.get(name, [])]
            if [len(row) for row in rows] != [size] * (size + 1) or not any(rows[0]):
                raise ValueError(f"the matrix or the sample counts of {name} lack a task")
        if not self.summary or len(self.epsilon_curve.get("eps", [])) != len(
            self.epsilon_curve.get("acc", [])
        ):
            raise ValueError("the summary or the curve of ε is incomplete")
        return self

    def is_estimate(self, name: str) -> bool:
        """Earlier releases extrapolated "worst" to samples that not every attack saw."""
        seen = [self.sample_counts[each] for each in self.config.attacks if each in self.summary]
        is_pooled = name in self.config.pools and name in self.summary
        return is_pooled and bool(seen) and self.sample_counts[name] != min(seen)

    def save(self, path: PathLike) -> None:
        text = json.dumps(self.model_dump(mode="json"), indent=1)
        # A row of numbers stays on one line. Text never matches, as its line breaks are escaped.
        text = re.sub(r'\[\n([^\[\]{}"]*)\]', lambda row: f"[{' '.join(row[1].split())}]", text)
        write_text(path, text + "\n")


def run_directory(config: Config, out: PathLike) -> Path:
    """Named after the whole config, so that runs of different configs never meet."""
    benchmark = re.sub(r"[^\w+-]+", "-", config.benchmark).strip("-")[:80] or "benchmark"
    name = f"{short_name(config.method)}-{short_name(config.defense)}-{config.fingerprint()}"
    return Path(out).expanduser() / file_name(benchmark, 255) / name / f"seed-{config.seed}"


class _Foreign(StateError):
    """Another program's file of the same name."""


def load_result(path: PathLike) -> Result:
    if Path(path).stat().st_size > MAX_BYTES:
        raise _Foreign(f"{path} is past the limit of {MAX_BYTES >> 20} MiB for a result.")
    text = read_text(Path(path))
    if text.strip() and FORMAT not in text:
        raise _Foreign(f"{path} is not in the {FORMAT!r} format. Check that it is the right file.")
    try:
        content = from_json(text)  # which, unlike json, has a limit on nesting
        require_format(content, FORMAT, VERSION)
        return Result.model_validate(content)
    except StateError as error:
        raise StateError(f"{path}: {error}") from None
    except ValueError as error:
        raise StateError(
            f"{path} is damaged ({' '.join(str(error).split())[:200]}). Restore it from a copy, or "
            "remove it and run again."
        ) from None


def load_results(*places: PathLike) -> list[Result]:
    """Every result in these files, or below these folders. Foreign ones are named and skipped."""
    results = []
    for file in sorted({file.resolve() for place in places for file in _result_files(Path(place))}):
        try:
            results.append(load_result(file))
        except _Foreign:
            warnings.warn(f"Skipped {file}, which is no result of avalanche-dgp.", stacklevel=2)
    if not results:
        raise DataError(
            f"There is no {FILE_NAME} of ours below {', '.join(map(str, places))}. "
            "Give the folder that was the --out of a finished run."
        )
    return results


def _result_files(place: Path) -> Iterable[Path]:
    place = place.expanduser()
    if not place.exists():
        raise DataError(f"There is nothing at {place}. Give the --out folder of a finished run.")
    return [place] if place.is_file() else filter(Path.is_file, place.rglob(FILE_NAME))
