import copy
from functools import partial

import peft
import pytest
import timm
import torch
import transformers as hf
from safetensors.torch import load_file
from torch import nn
from torch.profiler import profile

from avalanche_dgp import (
    AdversarialTrainingPlugin,
    GPMPlugin,
    IGRPlugin,
    SoftDGPPlugin,
    load_checkpoint,
    per_task_first_layer,
    save_checkpoint,
)
from avalanche_dgp.attacks import FGSM
from avalanche_dgp.errors import IncompatibleError, OptionError
from avalanche_dgp.harness.results import load_results
from avalanche_dgp.layers.adapters import adapters_of
from avalanche_dgp.models import pretrained
from tests.harness.conftest import cli as cli
from tests.models.tiny import CONFIGS, write_tiny_model
from tests.support import (
    benchmark_of,
    exact_dgp,
    forgetting,
    mlp,
    plugin_with,
    random_tasks,
    relative,
    strategy_of,
    weights,
)

TASKS = random_tasks((3, 8, 8), sizes=(2, 12))
X = TASKS[0][0]


@pytest.fixture
def source(tmp_path, monkeypatch):
    create = partial(timm.create_model, embed_dim=32, depth=2, num_heads=2, patch_size=8)
    monkeypatch.setattr(timm, "create_model", lambda n, pretrained, **own: create(n, **own))

    def name_of(kind):
        if kind == "timm":
            return "timm/vit_tiny_patch16_224"
        return write_tiny_model(kind, tmp_path / kind)

    return name_of


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 0.03, weight_decay=0.1)


def with_gradient(forward, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(forward(x)[:, 0].sum(), x)[0].flatten(1).sum(1)


@pytest.mark.parametrize("kind", [*CONFIGS, "timm"])
def test_adapters_learn_and_old_outputs_and_slopes_stay(source, kind):
    model = pretrained(source(kind), image_size=16, n_classes=3, lora_rank=4)
    control = forgetting(strategy_of(copy.deepcopy(model), [], adamw), TASKS)
    slopes = forgetting(
        strategy_of(copy.deepcopy(model), [exact_dgp()], adamw), TASKS, observe=with_gradient
    )
    kept = forgetting(strategy_of(model, [plugin := exact_dgp()], adamw), TASKS)
    assert kept.drift < 1e-4 < 1e-2 < control.drift
    assert slopes.drift < 1e-3 < kept.moved
    adapters = adapters_of(model)
    assert set(plugin.subspace_sizes()) == {adapter.name for adapter in adapters}
    assert all(adapter.down.any() and not adapter.up.any() for adapter in adapters[:2])


def test_the_down_projection_is_the_strongest_free_directions_and_the_merge_changes_nothing():
    model = peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["1"]), mlp())
    tasks, outputs = random_tasks(sizes=(6, 30)), []
    spy = plugin_with(after_training_epoch=lambda s: outputs.append(model(tasks[1][0]).detach()))
    strategy = strategy_of(model, [GPMPlugin(threshold=1.0), spy], adamw)
    strategy.train(benchmark_of(tasks).train_stream)
    free = torch.eye(24) - torch.linalg.pinv(tasks[0][0]) @ tasks[0][0]
    expected, (adapter,) = torch.linalg.svd(tasks[1][0] @ free).Vh[:2], adapters_of(model)
    rows = nn.functional.normalize(adapter.down)
    assert torch.allclose((rows @ expected.T).abs(), torch.eye(2), atol=1e-3)
    # Each row passes on as much energy as a mean direction has, and no more than a unit row.
    x = tasks[1][0]
    limit = (x @ expected.T).square().sum(0).clamp(max=x.square().sum() / 24)
    assert torch.allclose((x @ adapter.down.T).square().sum(0), limit, rtol=1e-3)
    assert adapter.down[0].norm() < 0.97
    assert torch.allclose(model(tasks[1][0]), outputs[-1], atol=1e-5)
    assert not torch.allclose(outputs[-1], outputs[2], atol=1e-2)


def test_soft_dgp_forgets_less_the_stiffer_it_is(source):
    model = pretrained(source("dinov2"), image_size=16, n_classes=3, lora_rank=4)
    soft, stiff = (
        forgetting(strategy_of(copy.deepcopy(model), [SoftDGPPlugin(stiffness=s)], adamw), TASKS)
        for s in (1e-6, 1e12)
    )
    assert stiff.drift < soft.drift / 10


def test_adapters_have_a_default_stiffness_of_their_own_unless_their_state_is_older(source):
    model = pretrained(source("dinov2"), image_size=16, n_classes=3, lora_rank=4, heads="shared")
    plugin = SoftDGPPlugin()
    strategy = strategy_of(model, [plugin], adamw)
    first, second = benchmark_of(TASKS).train_stream[:2]
    strategy.train(first)
    name = adapters_of(model)[0].name

    def stiffness(layer, plugin=plugin):
        strength = plugin.projector(strategy.plugins[0].state.memories[layer]).strength[0]
        return float(strength / (1 - strength) / strategy.plugins[0].subspaces()[layer].energy[0])

    assert (stiffness(name), stiffness("head")) == pytest.approx((150, 2000))
    assert stiffness(name, SoftDGPPlugin(stiffness=2000)) == pytest.approx(2000)
    older = plugin.state_dict()
    del older["memories"][name]["adapter"]
    plugin.load_state_dict(older)
    strategy.train(second)
    assert stiffness(name) == pytest.approx(2000)
    assert stiffness(adapters_of(model)[1].name) == pytest.approx(150)


def test_the_ordinary_step_keeps_fused_attention_and_igr_needs_no_setting(source):
    model = per_task_first_layer(pretrained(source("dinov2"), image_size=16, n_classes=3))
    plugins = [exact_dgp(), AdversarialTrainingPlugin(FGSM(eps=0.01))]
    profiler = profile()
    spy = plugin_with(
        before_training_epoch=lambda s: profiler.start(),
        after_training_epoch=lambda s: profiler.stop(),
    )
    stream = benchmark_of(TASKS).train_stream
    strategy_of(copy.deepcopy(model), [*plugins, spy], train_epochs=1).train(stream[0])
    kernels = " ".join(event.key for event in profiler.key_averages())
    assert ("flash_attention" in kernels, "attention_math" in kernels) == (True, False)
    assert forgetting(strategy_of(model, [exact_dgp(), IGRPlugin(weight=0.01)]), TASKS).drift < 1e-3


@pytest.mark.parametrize(("heads", "labels"), [("per-task", "distinct"), ("growing", "zero")])
def test_it_prepares_pixels_saves_and_resumes(source, tmp_path, heads, labels):
    folder, stream = source("vit"), benchmark_of(TASKS, labels).train_stream

    def build():
        torch.manual_seed(0)
        model = pretrained(folder, image_size=32, n_classes=3, heads=heads, lora_rank=2)
        return strategy_of(model, [GPMPlugin()], adamw)

    (strategy := build()).train(stream[0])
    save_checkpoint(strategy, tmp_path / "checkpoint.pt")
    strategy.train(stream[1])
    load_checkpoint(resumed := build(), tmp_path / "checkpoint.pt")
    resumed.train(stream[1])
    (model := strategy.model.eval()).save_pretrained(tmp_path / "out")
    for other in (resumed.model, pretrained(tmp_path / "out")):
        assert torch.allclose(other.eval()(X, 1), model(X, 1), atol=1e-5)
    prepared = (nn.functional.interpolate(X, 32, mode="bilinear") - 0.2) / 0.4
    for place, is_trained in [(tmp_path / "out", True), (folder, False)]:
        features = hf.ViTModel.from_pretrained(place)(prepared).last_hidden_state[:, 0]
        assert torch.allclose(features, model.body(model.prepare(X)), atol=1e-4) == is_trained


def test_a_peft_model_of_the_users_saves_what_it_has_learnt(source, tmp_path):
    base = hf.AutoModelForImageClassification.from_pretrained(
        source("dinov2"), num_labels=3, ignore_mismatched_sizes=True
    )
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules="all-linear"))
    before, tasks = model(x := torch.rand(2, 3, 16, 16)).logits, random_tasks((3, 16, 16))
    criterion = lambda output, y: nn.functional.cross_entropy(output.logits, y)  # noqa: E731
    strategy_of(model, [GPMPlugin()], adamw, criterion=criterion).train(
        benchmark_of(tasks).train_stream
    )
    model.save_pretrained(tmp_path / "out")
    loaded = hf.AutoModelForImageClassification.from_pretrained(tmp_path / "out")(x).logits
    assert torch.allclose(loaded, model.eval()(x).logits, atol=1e-5)
    assert not torch.allclose(loaded, before, atol=1e-3)


def own_peft_model(dtype=torch.float32, **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules=["1"], **options)
    return peft.get_peft_model(mlp().to(dtype), config)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_merge_keeps_the_whole_update_and_a_resumed_model_saves_it(tmp_path, dtype):
    tasks, updates = [(x.to(dtype), y) for x, y in random_tasks()], []
    (adapter,) = adapters_of(model := own_peft_model(dtype))
    start = adapter.weight.float().clone()
    spy = plugin_with(
        after_training_epoch=lambda s: updates.append(adapter.scaling * adapter.up @ adapter.down)
    )
    slow = lambda model: torch.optim.Adam(model.parameters(), 1e-5)  # noqa: E731
    strategy = strategy_of(model, [GPMPlugin(), spy], slow, train_epochs=1)
    strategy.train(benchmark_of(tasks).train_stream)
    save_checkpoint(strategy_of(model, []), tmp_path / "checkpoint.pt")
    load_checkpoint(resumed := strategy_of(own_peft_model(dtype), []), tmp_path / "checkpoint.pt")
    resumed.model.save_pretrained(tmp_path / "out")
    saved = load_file(tmp_path / "out/model.safetensors")["1.weight"]
    assert relative(saved - start, sum(updates)) < 1e-3
    assert relative(saved.bfloat16() - start, sum(updates)) > 0.5
    assert resumed.model(tasks[0][0]).equal(model(tasks[0][0]))


def test_dora_is_refused_unless_it_may_forget():
    stream, model = benchmark_of(random_tasks()).train_stream, own_peft_model(use_dora=True)
    with pytest.raises(IncompatibleError, match="DoRA"):
        strategy_of(model, [SoftDGPPlugin()]).train(stream)
    (strategy := strategy_of(model, [SoftDGPPlugin(exclude="*lora_*")])).train(stream[0])
    before = weights(model)
    strategy.train(stream[1])
    assert not weights(model).equal(before)


def test_a_closed_form_head_is_saved_with_the_backbone(source, tmp_path):
    x, y = torch.rand(80, 3, 8, 8), torch.arange(80) // 20
    model = pretrained(source("dinov2"), image_size=16, n_classes=4, heads="growing", lora_rank=2)
    stream = benchmark_of([(x[:40], y[:40]), (x[40:], y[40:])], "zero").train_stream
    strategy_of(model, [SoftDGPPlugin()], adamw, train_epochs=1).train(stream)
    model.eval().save_pretrained(tmp_path / "out")
    assert len(model.head.closed_form.labels) == 4
    assert relative(pretrained(tmp_path / "out").eval()(x), model(x)) < 1e-4


def test_a_state_with_a_memory_for_each_part_goes_on_that_way():
    model = peft.inject_adapter_in_model(peft.LoraConfig(r=8, target_modules=["1"]), mlp())
    first, stream = GPMPlugin(), benchmark_of(random_tasks()).train_stream
    first.setup.method.aims_adapters = False
    strategy_of(model, [first]).train(stream[0])
    (second := GPMPlugin()).load_state_dict(first.state_dict(), model)
    strategy_of(model, [second]).train(stream[1])
    assert set(second.subspace_sizes()) == {"1.lora_A.default", "1.lora_B.default"}


def test_the_bench_runs_it_by_name(source, cli, tmp_path):
    settings = [
        f"model=pretrained/{source('dinov2')}",
        "model_options={image_size: 16, lora_rank: 2}",
    ]
    status, printed = cli(
        "run", "permuted-digits", "--defense", "none", settings=[*settings, "first_layer=shared"]
    )
    assert status == 0, printed
    (result,) = load_results(tmp_path / "out")
    assert sum(name.endswith(("value", "v_proj")) for name in result.subspace_sizes) == 2


def test_bad_input_names_the_remedy(source, tmp_path):
    with pytest.raises(OptionError, match="image classifier"):
        pretrained(tmp_path)
    with pytest.raises(OptionError, match="lora_targets must name"):
        pretrained(source("vit"), lora_rank=2, lora_targets=["fc1", "nothing"])
