"""A pretrained network of Hugging Face, timm or torchvision, with heads for continual learning."""

import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from avalanche.models import IncrementalClassifier
from PIL.Image import Resampling
from torch import Tensor, nn

from avalanche_dgp.errors import OptionError
from avalanche_dgp.layers.adapters import without_adapters
from avalanche_dgp.models import closed_form, preparation, zoo
from avalanche_dgp.models.features import Features
from avalanche_dgp.models.network import Network
from avalanche_dgp.models.per_task import PerTask, per_task_first_layer, with_growing_head
from avalanche_dgp.registry import MODELS
from avalanche_dgp.runtime import options
from avalanche_dgp.runtime.randomness import private_randomness
from avalanche_dgp.runtime.storage import PathLike, load_tensors, require_format, save_tensors

FORMAT, VERSION = "avalanche-dgp heads", 2
_HEADS_FILE = "avalanche-dgp-heads.pt"


class Pretrained(Network):
    """What `pretrained` gives. `body.network` is the library's own model."""

    prepare: Any
    body: Features
    processor: Any = None
    image_size: int | None = None

    def save_pretrained(self, folder: PathLike) -> None:
        """For `pretrained(folder)`. Hugging Face opens the backbone too, with adapters merged."""
        if self.processor is None or any(isinstance(m, PerTask) for m in self.body.modules()):
            raise OptionError("This is no plain model of Hugging Face. Use save_model for it.")
        without_adapters(self.body.network).save_pretrained(folder)
        self.processor.save_pretrained(folder)
        grows, state = isinstance(self.head, IncrementalClassifier), self.head.state_dict()
        heads = "growing" if grows else "per-task" if isinstance(self.head, PerTask) else "shared"
        n_classes = len(next(t for name, t in state.items() if name.endswith("weight")))
        content = {"heads": heads, "n_classes": n_classes, "image_size": self.image_size}
        content["arrangement"] = self.prepare[1].get_extra_state()
        header = {"format": FORMAT, "version": VERSION}
        save_tensors(Path(folder) / _HEADS_FILE, header | content | {"state": dict(state)})


def pretrained(
    name: PathLike,
    *,
    image_size: int | None = None,
    n_classes: int = 100,
    heads: str = "per-task",
    lora_rank: int | None = None,
    lora_targets: Sequence[str] | None = None,
    frozen: bool = False,
) -> Pretrained:
    """A classifier that takes pixels in [0, 1], and resizes and normalises them inside.

    Args:
        name: a model or a folder of Hugging Face, "timm/NAME" or "torchvision/NAME". A folder from
            `save_pretrained` brings its own heads, and its size.
        image_size: what images are resized to. By default they keep their size, if they can.
        heads: "per-task", "growing" for new classes without task labels, or "shared".
        lora_rank, lora_targets: train peft's LoRA adapters in place of the backbone. They go on the
            attention's keys and values, or else on every linear layer, or else every convolution.
        frozen: train the heads alone.
    """
    options.choice("heads", heads, ("per-task", "growing", "shared"))
    if options.flag("frozen", frozen) and lora_rank is not None:
        raise OptionError("Adapters cannot learn in a backbone that is frozen=True. Remove one.")
    saved = _saved_heads(path) if (path := Path(name) / _HEADS_FILE).is_file() else None
    if saved is not None:
        heads, n_classes = saved["heads"], saved["n_classes"]
        image_size = image_size or saved["image_size"]
    size = None if image_size is None else options.whole("image_size", image_size)
    staged, processor = _load(str(name), size)
    body = Features(staged.network).eval().requires_grad_(not frozen)
    body.holds_statistics = frozen or lora_rank is not None
    with private_randomness("backbone"):
        body.remove_head(x := _input_that_fits(body, staged.prepare))
    if lora_rank is not None:
        _extra("peft")
        from avalanche_dgp.models.lora import add_adapters

        add_adapters(body, x, options.whole("lora_rank", lora_rank), lora_targets)
    model = Pretrained(
        prepare=staged.prepare,
        first=nn.Identity(),
        body=body,
        head=nn.Linear(body.width, options.whole("n_classes", n_classes, low=2)),
        first_layer="shared",
        multi_head=heads == "per-task",
    )
    model.processor, model.image_size, model.arguments = processor, size, {}
    if heads == "growing":
        with_growing_head(model)
    if saved is not None:
        if f"{closed_form.NAME}.labels" in saved["state"]:
            closed_form.ClosedFormHead.of(model.head)
        model.head.load_state_dict(saved["state"])
        model.prepare[1].set_extra_state(saved["arrangement"])
    return model.train()


@MODELS.register("pretrained/NAME")
def for_the_bench(
    name: str, *, n_classes: int, first_layer: str, multi_head: bool, **options: Any
) -> nn.Module:
    heads = "per-task" if multi_head else "shared"
    model = pretrained(name, n_classes=n_classes, heads=heads, **options)
    return model if first_layer == "shared" else per_task_first_layer(model, init=first_layer)


def _saved_heads(path: Path) -> dict[str, Any]:
    saved = load_tensors(path)
    if saved.get("version") == 1:
        saved |= {"version": 2, "arrangement": preparation.UNRECORDED}
    require_format(saved, FORMAT, VERSION)
    return saved


def _load(name: str, size: int | None) -> tuple[Any, Any]:
    library, _, rest = name.partition("/")
    if load := {"timm": zoo.timm_model, "torchvision": zoo.torchvision_model}.get(library):
        unused: dict[str, Any] = {"input_shape": (), "n_classes": 2, "mean": [], "std": []}
        return load(rest, pretrained=True, image_size=size, **unused), None
    transformers = _extra("transformers")
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(name)
        network = transformers.AutoModelForImageClassification.from_pretrained(
            name, dtype=torch.float32, use_kernels=False
        )
    except (OSError, ValueError) as error:
        raise OptionError(
            f"{name} cannot be loaded as an image classifier ({str(error).splitlines()[0]}). Give "
            'a model or a folder of Hugging Face, "timm/NAME" or "torchvision/NAME".'
        ) from error

    def process(picture: Any) -> Tensor:
        return processor(picture, return_tensors="pt").get("pixel_values", torch.zeros(1))[0]

    cubic = getattr(processor, "resample", None) == Resampling.BICUBIC
    return zoo.on_pixels(network, preparation.like(process, size, cubic)), processor


def _input_that_fits(body: Features, prepare: Any) -> Tensor:
    """A network that takes only its own size gets every image resized to that."""
    arrange, native = prepare[1], prepare.native_size
    pixels = torch.rand(2, 3, native[0] // 2, native[1] // 2)
    if arrange.size is None and body.failure_on(prepare(pixels)):
        arrange.size = native
    if failure := body.failure_on(x := prepare(pixels)):
        raise OptionError(
            f"The model cannot take images of {x.shape[2]} × {x.shape[3]} pixels ({failure}). Its "
            f"own image_size is {native[0]}. Give that, or take another model."
        )
    return x


def _extra(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError:
        raise OptionError(
            f'This needs {package}. Install it with pip install ".[{package}]".'
        ) from None
