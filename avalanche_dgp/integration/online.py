"""Tells the experiences of an online stream apart from the tasks that they belong to."""

from itertools import islice
from numbers import Integral
from typing import Any, NamedTuple

from avalanche.benchmarks.scenarios.online import OnlineCLExperience

_LOOK_AHEAD = 50


def is_online(experience: Any) -> bool:
    return isinstance(experience, OnlineCLExperience)


def shows_boundaries(experience: Any) -> bool:
    return not is_online(experience) or experience.access_task_boundaries


def starts_task(experience: Any) -> bool:
    return not is_online(experience) or (
        shows_boundaries(experience) and experience.is_first_subexp
    )


def ends_task(experience: Any, samples_seen: int) -> bool:
    """Avalanche forgets to flag the last experience when its size divides the task's."""
    return not is_online(experience) or (
        experience.is_last_subexp or samples_seen >= len(whole_task(experience).dataset)
    )


def whole_task(experience: Any) -> Any:
    """The experience itself, or the one that an online experience was cut from."""
    origin = experience.origin_experience if is_online(experience) else None
    return experience if origin is None else origin


def task_labels(experience: Any) -> set[int]:
    """Online experiences leave their labels to the data set."""
    if hasattr(experience, "task_labels"):
        return {int(label) for label in experience.task_labels}
    attribute = getattr(experience.dataset, "targets_task_labels", None)
    return set() if attribute is None else {int(label) for label in attribute.uniques}


def classes(experience: Any) -> list[int]:
    listed = getattr(experience, "classes_in_this_experience", None)
    if listed is None:
        listed = getattr(getattr(experience.dataset, "targets", None), "uniques", ())
    return sorted(int(label) for label in listed if isinstance(label, Integral))


class Outlook(NamedTuple):
    """What the labels and classes of a stream's experiences say of it. No sample is read."""

    has_new_labels: bool = False
    repeats_labels: bool = False
    has_unlabelled_classes: bool = False
    # No class comes under two labels.
    splits_classes: bool = False

    @classmethod
    def of(cls, experience: Any) -> "Outlook":
        stream = None if is_online(experience) else getattr(experience, "origin_stream", None)
        seen: dict[int, set[int]] = {}
        repeats = adds_classes = False
        for each in islice(stream or (), _LOOK_AHEAD):
            for label in task_labels(each) or {0}:
                repeats |= label in seen
                adds_classes |= label in seen and not seen[label] >= {*classes(each)}
                seen.setdefault(label, set()).update(classes(each))
        are_apart = 0 < sum(map(len, seen.values())) == len(set().union(*seen.values()))
        return cls(len(seen) > 1, repeats, adds_classes, len(seen) > 1 and are_apart)


def position_in_stream(experience: Any) -> int:
    return int(whole_task(experience.logging()).logging().current_experience)
