"""Small networks of three libraries, with random weights. The oracle is the library itself."""

import copy
from functools import partial

import pytest
import timm
import torch
import torchvision
import transformers as hf
from PIL import Image
from torch import nn
from torchvision.transforms.functional import to_pil_image, to_tensor

from avalanche_dgp import GPMPlugin, SGPPlugin
from avalanche_dgp.errors import OptionError
from avalanche_dgp.layers.adapters import adapters_of, without_adapters
from avalanche_dgp.models import preparation, pretrained
from avalanche_dgp.models.features import Features
from avalanche_dgp.models.lora import add_adapters
from tests.models.tiny import CONFIGS, MORE_CONFIGS, write_tiny_model
from tests.support import ROOT, benchmark_of, forgetting, random_tasks, relative, strategy_of

_SMALL = {"embed_dim": 32, "depth": 2, "num_heads": 2}
TIMM = {
    "vit_tiny_patch16_224": _SMALL,
    "beit_base_patch16_224": _SMALL,
    "deit_tiny_distilled_patch16_224": _SMALL,
    "test_resnet": {"zero_init_last": False},
}
TORCHVISION = ["resnet18", "shufflenet_v2_x0_5", "swin_t"]
NAMES = [*CONFIGS, *MORE_CONFIGS, *(f"timm/{name}" for name in TIMM)]
NAMES += [f"torchvision/{name}" for name in TORCHVISION]
TASKS = random_tasks((3, 8, 8), sizes=(2, 12))
adam = lambda model: torch.optim.Adam(model.parameters(), 0.01)  # noqa: E731


@pytest.fixture
def library(tmp_path, monkeypatch):
    """Gives the name for `pretrained`, the library's own network and its own processor."""
    create = timm.create_model

    def seeded(name, pretrained=False, **own):
        torch.manual_seed(0)
        return create(name, **TIMM[name], **own)

    monkeypatch.setattr(timm, "create_model", seeded)

    def parts_of(name):
        source, _, rest = name.partition("/")
        if source == "timm":
            network = seeded(rest, num_classes=2)
            steps = timm.data.resolve_model_data_config(network) | {"crop_pct": 1.0}
            return name, network, timm.data.create_transform(**steps)
        if source == "torchvision":
            network = torchvision.models.get_model(rest)
            weights = torchvision.models.get_model_weights(rest)
            monkeypatch.setattr(weights, "get_state_dict", lambda *a, **k: network.state_dict())
            return name, network, weights.DEFAULT.transforms(resize_size=224)
        folder = write_tiny_model(name, tmp_path / name)
        process = partial(hf.AutoImageProcessor.from_pretrained(folder), return_tensors="pt")
        network = hf.AutoModelForImageClassification.from_pretrained(folder)
        return folder, network, lambda picture: process(picture).pixel_values[0]

    return parts_of


def inputs_of_heads(network, x):
    seen = []
    for module in network.eval().modules():
        if isinstance(module, nn.Linear):
            module.register_forward_pre_hook(lambda m, args: seen.append((m, args[0])))
    network(x)
    return [x for module, x in seen if module.weight.shape == seen[-1][0].weight.shape]


@pytest.mark.parametrize("name", NAMES)
def test_pixels_give_the_features_that_the_library_gives(library, name):
    source, network, process = library(name)
    coarse = torch.rand(3, 5, 5, generator=torch.Generator().manual_seed(0)) * 0.6 + 0.2
    picture = to_pil_image(coarse).resize((300, 300), Image.Resampling.BICUBIC)
    theirs = process(picture)[None]
    model = pretrained(source, image_size=theirs.shape[-1]).eval()
    assert relative(model.prepare(to_tensor(picture)[None]), theirs) < 0.02
    assert relative(model.prepare(to_tensor(picture)[None].flip(1)), theirs) > 0.1
    expected = torch.stack(inputs_of_heads(network, theirs)).mean(0)
    assert relative(model.body(theirs), expected) < 1e-4


@pytest.mark.parametrize("name", NAMES)
def test_every_adapter_learns_the_rest_stays_and_a_merge_is_exact(library, name):
    size = 128 if name == "mobilevit" else 32  # keys matter only among several tokens
    model = pretrained(library(name)[0], image_size=size, n_classes=3, lora_rank=2)
    before, x = copy.deepcopy(model.body.state_dict()), TASKS[0][0]
    strategy_of(model, [], adam, train_epochs=1).train(benchmark_of(TASKS).train_stream[0])
    changed = {key for key, now in model.body.state_dict().items() if not now.equal(before[key])}
    assert set() < {key for key in before if "lora_B" in key} <= changed
    assert all("lora_" in key for key in changed)
    assert relative(without_adapters(model.eval())(x, 0), model(x, 0)) < 1e-4


@pytest.mark.parametrize("name", ["timm/beit_base_patch16_224", "timm/vit_tiny_patch16_224"])
@pytest.mark.parametrize("plugin", [GPMPlugin, SGPPlugin])
def test_a_fused_layer_adapts_its_keys_and_values_alone(library, name, plugin):
    def changed_thirds(**targets):
        model = pretrained(library(name)[0], image_size=32, n_classes=3, lora_rank=2, **targets)
        before = adapters_of(model)[0].weight.clone()
        strategy_of(model, [plugin()], adam).train(benchmark_of(TASKS).train_stream)
        change = without_adapters(model).get_submodule(adapters_of(model)[0].name).weight - before
        return [bool(third.any()) for third in change.chunk(3)]

    assert changed_thirds() == [False, True, True]
    assert changed_thirds(lora_targets=["qkv"]) == [True, True, True]


def test_a_frozen_backbone_forgets_nothing_and_adapters_on_convolutions_are_projected(library):
    build = partial(pretrained, library("resnet")[0], image_size=8, n_classes=3)
    assert forgetting(strategy_of(build(frozen=True), [], adam), TASKS).drift < 1e-6
    model, plugin = build(lora_rank=2), GPMPlugin(threshold=1.0)
    assert forgetting(strategy_of(copy.deepcopy(model), [], adam), TASKS).drift > 1e-2
    assert forgetting(strategy_of(model, [plugin], adam), TASKS).drift < 1e-4
    assert set(plugin.subspace_sizes()) == {adapter.name for adapter in adapters_of(model)} != set()


@pytest.mark.parametrize("name", ["resnet", "mobilevit", "deit"])
def test_a_saved_model_opens_with_the_same_logits(library, name, tmp_path):
    model = pretrained(library(name)[0], image_size=32, n_classes=3, lora_rank=2)
    strategy_of(model, [], adam).train(benchmark_of(TASKS).train_stream[0])
    model.eval().save_pretrained(tmp_path / "out")
    x = TASKS[1][0]
    assert relative(pretrained(tmp_path / "out").eval()(x, 0), model(x, 0)) < 1e-4


@pytest.mark.parametrize("name", ["timm/vit_tiny_patch16_224", "clip", "vit"])
@pytest.mark.parametrize("size", [None, 48])
def test_it_takes_images_of_another_size(library, name, size):
    model = pretrained(library(name)[0], image_size=size, n_classes=3)
    assert model(torch.rand(2, 3, 24, 24), 0).shape == (2, 3)


def test_fine_stripes_become_grey_and_stored_weights_keep_the_steps_they_had(library):
    source, stripes = library("mobilevit")[0], (torch.arange(96) % 2).expand(1, 3, 96, 96).float()
    model, red = pretrained(source, image_size=32, n_classes=3), torch.eye(3)[0].view(1, 3, 1, 1)
    assert (model.prepare(stripes)[..., 2:-2] - 0.5).abs().max() < 0.06
    (again := copy.deepcopy(model)).load_state_dict(model.state_dict())
    assert again.prepare(red)[0, :, 0, 0].argmax() == 2
    model.load_state_dict({k: v for k, v in model.state_dict().items() if "extra_state" not in k})
    aliased = nn.functional.interpolate(stripes * red, 32, mode="bilinear")
    assert torch.allclose(model.prepare(stripes * red), aliased, atol=1e-5)


@pytest.mark.parametrize(("version", "place_of_red"), [(1, 0), (2, 2)])
def test_heads_of_each_version_open(library, version, place_of_red):
    folder, sample = library("mobilevit")[0], ROOT / f"tests/samples/heads-v{version}.pt"
    (folder / "avalanche-dgp-heads.pt").write_bytes(sample.read_bytes())
    model, stored = pretrained(folder), torch.load(sample)["state"]
    assert all(model.head.state_dict()[name].equal(tensor) for name, tensor in stored.items())
    assert model.prepare(torch.eye(3)[0].view(1, 3, 1, 1))[0, :, 0, 0].argmax() == place_of_red


def test_no_kernel_comes_from_the_hub(library, monkeypatch):
    folder, asked = library("vit")[0], []
    monkeypatch.setattr(hf.PreTrainedModel, "set_use_kernels", lambda m, use, *a: asked.append(use))
    monkeypatch.setattr(hf.modeling_utils, "is_kernels_available", lambda *a, **k: True)
    pretrained(folder)
    assert asked == [False]


def test_what_cannot_be_repaired_is_refused_by_name(library):
    with pytest.raises(OptionError, match="logits do not come from"):
        pretrained(library("torchvision/squeezenet1_1")[0])
    with pytest.raises(OptionError, match="cannot take images of 4 × 4"):
        pretrained(library("vit")[0], image_size=4)
    network = nn.TransformerEncoderLayer(4, 2, 4)  # its attention uses the weight, not the layer
    with pytest.raises(OptionError, match="out_proj would never learn"):
        add_adapters(Features(network.requires_grad_(False)), torch.rand(2, 4), 2, ["out_proj"])
    for step in (lambda x: x.square(), lambda x: x.flip(2), lambda x: x - x.mean()):
        with pytest.raises(OptionError, match="processor does more"):
            preparation.like(lambda picture, step=step: step(to_tensor(picture)), None, False)
