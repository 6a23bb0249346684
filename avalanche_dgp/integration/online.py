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
    return shows_boundaries(experience) and (
        experience.is_last_subexp or samples_seen >= len(experience.origin_experience.dataset)
    )


def task_labels(experience: Any) -> set[int]:
    """Online experiences leave their labels to the data set."""
    if hasattr(experience, "task_labels"):
        return {int(label) for label in experience.task_labels}
    attribute = getattr(experience.dataset, "targets_task_labels", None)
    return set() if attribute is None else {int(label) for label in attribute.uniques}


def position_in_stream(experience: Any) -> int:
    """The index of the experience, or of the one that an online experience was cut from."""
    experience = experience.logging()
    if is_online(experience) and experience.origin_experience is not None:
        experience = experience.origin_experience.logging()
    return int(experience.current_experience)
