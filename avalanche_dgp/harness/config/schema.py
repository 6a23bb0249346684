"""The typed settings of one run."""

import hashlib
import json
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from avalanche_dgp.core.scores import pools
from avalanche_dgp.errors import OptionError
from avalanche_dgp.registry import METHODS
from avalanche_dgp.runtime.options import choice

# What a method builds on if it needs a base and its name gives none, as in "sgp".
_DEFAULT_BASE = "gpm"
# How often each method's behaviour has changed. A run keeps its count, and so its own folder.
_REVISIONS = {"moment-replay": 1}
_WITHOUT_NORM = ("patch", "spatial")
_EXAM = {"dataset", "image_size", "pixel_max", "channels", "stream", "scenario", "seed", "n_tasks"}
_EXAM |= {"classes_per_task", "class_order", "validation", "test_samples", "attack_settings"}
_EXAM |= {"threats"}


def _as_whole(value: object) -> object:
    """`1e2` is a float to YAML."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _given(value: object) -> object:
    """`null` takes back an entry of the preset."""
    return {k: v for k, v in value.items() if v is not None} if isinstance(value, dict) else value


Whole = Annotated[int, BeforeValidator(_as_whole)]
Count = Annotated[Whole, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
Budget = Annotated[float, Field(ge=0)]


def parts_of(method: str) -> list[str]:
    """The plugins that a name stacks, from the base outwards: "gpm" and "sd" for "gpm+sd"."""
    source, colon, names = method.rpartition(":")
    first, *others = names.split("+")
    return [source + colon + first, *others]


def revision_of(method: str, scenario: str, model: str) -> int:
    adds_by_itself = scenario == "class" and method in ("dgp", "soft-dgp")
    is_of_library = model.startswith(("pretrained/", "timm/", "torchvision/"))
    return (
        adds_by_itself + is_of_library + sum(_REVISIONS.get(part, 0) for part in parts_of(method))
    )


def base_method(method: str) -> str:
    return parts_of(method)[0]


def extensions() -> dict[str, str]:
    """Each part that builds on a base, with a name that it is registered under."""
    return {name.rpartition("+")[2]: name for name in METHODS if "+" in name}


def short_name(name: str) -> str:
    """Without the file or module that a user's own is in. It names its section of `options`."""
    return name.rpartition(":")[2]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class AttackSettings(Settings):
    kind: str
    eps: Budget
    norm: Literal["linf", "l2", "l1", "l0"] = "linf"
    step_size: Positive | None = None
    steps: Count = 20
    restarts: Count = 1
    random_start: bool = True
    version: Literal["standard", "quick"] = "standard"
    # Further arguments, for an attack of the user's.
    options: dict[str, Any] = {}
    n_samples: Count | None = None
    # "ends" attacks a task when it is learnt and after the last task: all that ACC and BWT need.
    # "last" attacks after the last task only, which is enough for ACC.
    schedule: Literal["all", "ends", "last"] = "all"

    @model_validator(mode="before")
    @classmethod
    def _without_eps(cls, given: Any) -> Any:
        has_none = isinstance(given, dict) and given.get("kind") in _WITHOUT_NORM
        return {"eps": 0.0} | given if has_none else given

    @model_validator(mode="after")
    def _in_pixels(self) -> Self:
        if self.kind in _WITHOUT_NORM and (self.eps or self.norm != "linf"):
            raise OptionError(f"{self.kind} has no eps and no norm. Give its limits as `options`.")
        if self.norm == "linf" and self.eps > 1:
            raise OptionError(
                f"eps is in pixels from 0 to 1, so write {self.eps:g}/255. If the attack is in "
                "another norm, set that, as in norm=l1."
            )
        return self

    @property
    def threat(self) -> str:
        return self.kind if self.kind in _WITHOUT_NORM else self.norm

    @property
    def description(self) -> str:
        name = f"{self.steps}-step PGD" if self.kind == "pgd" else short_name(self.kind)
        return f"{name} in {self.norm}"

    @property
    def reach(self) -> float:
        """How far the attack can get from the clean image."""
        if self.kind == "pgd" and self.step_size and not self.random_start and self.restarts == 1:
            return min(self.eps, self.steps * self.step_size)
        return self.eps


class Config(Settings):
    preset: str
    benchmark: Annotated[str, Field(min_length=1)]
    method: str = "dgp"
    revision: int = 0
    defense: str = "igr"
    seed: Annotated[Whole, Field(ge=0)] = 0

    dataset: str
    stream: Literal["permuted", "rotated", "split", "repeated"]
    scenario: Literal["task", "domain", "class"] = "task"
    n_tasks: Annotated[Count, Field(le=10_000)]
    classes_per_task: Annotated[Whole, Field(ge=2)] | None = None
    class_order: Literal["random", "natural"] | list[Annotated[Whole, Field(ge=0)]] = "random"
    augment: list[Literal["crop", "flip"]] = []
    validation: Annotated[float, Field(ge=0, le=0.9)] = 0.0
    train_samples: Count | None = None
    test_samples: Count | None = None
    image_size: Count | None = None
    pixel_max: Positive | None = None
    channels: Literal["first", "last"] | None = None

    model: str
    model_options: dict[str, Any] = {}
    first_layer: Literal["fresh", "copy", "shared"] = "fresh"
    multi_head: bool = False

    epochs: Count
    patience: Count | None = None
    stopping_share: Annotated[float, Field(gt=0, le=0.5)] = 0.05
    batch_size: Count
    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    lr: Positive
    later_lr: Positive | None = None
    layer_lr: dict[str, Positive] = {}
    lr_schedule: Literal["constant", "cosine", "linear", "steps", "plateau"] = "constant"
    fresh_optimizer: bool = False
    loss_classes: Literal["seen", "current"] = "seen"
    precision: Literal["float32", "bfloat16"] = "float32"
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.0
    weight_decay: Budget = 0.0
    options: dict[str, dict[str, Any]] = {}

    attacks: list[str] = []
    attack_settings: dict[str, AttackSettings] = {}
    # The experience, counted from 0, at which each of these `attacks` becomes known.
    threats: Annotated[dict[str, Annotated[Whole, Field(ge=0)]], BeforeValidator(_given)] = {}
    epsilons: list[Budget] = []
    epsilon_attack: str | None = None
    epsilon_samples: Count = 200
    similarity_samples: Annotated[Whole, Field(ge=0)] = 100

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        """Names are checked when a run starts, so that anyone's results can be opened."""
        for name in self.attacks:
            choice("Each of attacks", name, list(self.attack_settings))
        for name in self.threats:
            choice("Each of threats, one of attacks,", name, self.attacks)
        if min(self.threats.values(), default=0):
            raise OptionError("No threat is known at the start. Set one of threats to 0.")
        if self.epsilon_attack is not None:
            with_eps = [
                n for n in self.attacks if self.attack_settings[n].kind not in _WITHOUT_NORM
            ]
            choice("epsilon_attack, one of attacks,", self.epsilon_attack, with_eps)
        if self.curve_attack.norm == "linf" and (eps := max(self.epsilons, default=0)) > 1:
            raise OptionError(
                f"epsilons are in pixels from 0 to 1, so write {eps:g}/255. For L2 or L1, "
                "set epsilon_attack to an attack in that norm."
            )
        if self.momentum and self.optimizer != "sgd":
            raise OptionError(f"momentum has no effect on {self.optimizer}. Remove it.")
        if self.lr_schedule == "plateau" and not self.patience:
            raise OptionError("lr_schedule=plateau counts epochs without gain. Set patience.")
        if self.class_order != "random" and self.stream != "split":
            raise OptionError(f"class_order has no effect on a {self.stream} stream. Remove it.")
        if self.scenario == "class" and self.stream != "split":
            raise OptionError(f"A {self.stream} stream has no new classes. Set scenario=domain.")
        if self.stream == "repeated" and self.scenario != "domain":
            raise OptionError("A repeated stream has one task. Set scenario=domain.")
        if "+" in short_name(self.method) and {"joint", "separate"} & {*parts_of(self.method)}:
            raise OptionError("joint and separate are ceilings, which no other method can join.")
        if self.method == "separate" and self.scenario != "task":
            raise OptionError(
                "Separate networks need task labels. Set scenario=task, or use joint."
            )
        if self.augment and self.stream == "permuted":
            raise OptionError("Permuted pixels cannot be cropped or flipped. Remove augment.")
        return self

    @property
    def parts(self) -> list[str]:
        parts = parts_of(self.method)
        return [_DEFAULT_BASE, *parts] if parts[0] in extensions() else parts

    @property
    def sections(self) -> tuple[str, ...]:
        return tuple(map(short_name, (*self.parts, self.defense)))

    @property
    def curve_attack(self) -> AttackSettings:
        """What runs at each of `epsilons`. By default it is PGD, in the norm of `attacks`."""
        if self.epsilon_attack is not None:
            named = self.attack_settings[self.epsilon_attack]
            return named.model_copy(update={"step_size": None})  # which must grow with ε
        norms = {self.attack_settings[name].norm for name in self.attacks}
        norm = norms.pop() if norms in ({"l2"}, {"l1"}) else "linf"
        return AttackSettings(kind="pgd", eps=0.0, steps=30, norm=norm)

    @property
    def pools(self) -> dict[str, list[str]]:
        found = pools({name: self.attack_settings[name].threat for name in self.attacks})
        return found | {"union": self.known_at(self.n_tasks - 1)} if self.threats else found

    def known_at(self, experience: int) -> list[str]:
        return [name for name, arrival in self.threats.items() if arrival <= experience]

    @property
    def exam(self) -> dict[str, Any]:
        """All that decides which samples a run is scored on, and under which attacks."""
        return self.in_effect().model_dump(include=_EXAM)

    @property
    def is_outdated(self) -> bool:
        return self.revision != revision_of(self.method, self.scenario, self.model)

    @property
    def is_routed(self) -> bool:
        return "router" in parts_of(self.method)

    def in_effect(self) -> "Config":
        """Without the settings of other methods and attacks, which must not tell runs apart."""
        attacks = sorted(set(self.attacks), key=list(self.attack_settings).index)
        return self.model_copy(
            update={
                "options": {s: o for s, o in self.options.items() if s in self.sections and o},
                "attacks": attacks,
                "attack_settings": {name: self.attack_settings[name] for name in attacks},
            }
        )

    def fingerprint(self) -> str:
        """Equal for runs that differ only in their seed. Settings added later do not change it."""
        content = self.model_dump(exclude={"seed"}, exclude_defaults=True)
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:10]
