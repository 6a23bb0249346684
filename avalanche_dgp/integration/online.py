"""Tells the experiences of an online stream apart from the tasks that they belong to."""

from typing import Any

from avalanche.benchmarks.scenarios.online import OnlineCLExperience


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
    return [int(label) for label in getattr(experience, "classes_in_this_experience", ())]


def position_in_stream(experience: Any) -> int:
    return int(whole_task(experience.logging()).logging().current_experience)
