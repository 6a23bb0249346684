"""Replay, models by name, augmentation, early stopping and the order of classes."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch.utils.data import default_collate

from avalanche_dgp.attacks import FGSM
from avalanche_dgp.benchmarks import load_digits
from avalanche_dgp.errors import OptionError
from avalanche_dgp.harness.config import load_config
from avalanche_dgp.harness.results import load_results
from avalanche_dgp.harness.run import assembly, precision
from avalanche_dgp.harness.run.runner import Run
from avalanche_dgp.metrics import measure_robustness
from avalanche_dgp.models.zoo import torchvision_model
from tests.benchmarks.files import pixels
from tests.support import plugin_with, relative, weights

SPLIT = {"stream": "split", "n_tasks": 2, "classes_per_task": 3}


def benchmark_for(**settings):
    return assembly.build_benchmark(load_config("permuted-digits", settings), load_digits())


@pytest.mark.parametrize("method", ["replay", "er-ace", "der"])
def test_rehearsal_trains_each_old_sample_on_its_own_task(cli, tmp_path, method):
    def forgotten(method):
        settings = ["stream=split", "first_layer=shared", "n_tasks=2", "epochs=30", "lr=0.1"]
        cli(
            "run",
            "permuted-digits",
            "--method",
            method,
            "--defense",
            "none",
            settings=settings,
            out=tmp_path / method,
        )
        return -load_results(tmp_path / method)[0].summary["clean"].bwt

    assert forgotten(method) < forgotten("sgd") / 2


def test_replayed_samples_reach_their_own_first_layer():
    config = load_config("permuted-digits", {"method": "replay", "n_tasks": 2, "epochs": 1})
    run, agreed = Run(config, None, torch.device("cpu"), quiet=True), []

    def check(strategy):
        own = [
            run.model(x[None], int(t))
            for x, t in zip(strategy.mb_x, strategy.mb_task_id, strict=True)
        ]
        torch.testing.assert_close(strategy.mb_output, torch.cat(own))
        agreed.append(len(strategy.mb_task_id.unique()))

    run.strategy(plugin_with(after_forward=check)).train(run.benchmark.train_stream)
    assert set(agreed) == {1, 2}


@pytest.mark.parametrize(
    "model",
    [
        "timm/resnet10t",
        "timm/test_vit",
        "torchvision/squeezenet1_1",
        "torchvision/shufflenet_v2_x0_5",
    ],
)
def test_a_model_by_name_on_grey_images(cli, tmp_path, model):
    np.savez(tmp_path / "grey.npz", x=pixels(40, 32, 32), y=np.arange(40) % 4)
    settings = [f"dataset={tmp_path}/grey.npz", f"model={model}", "stream=split", "multi_head=true"]
    settings += ["train_samples=4", "lr=1e-4", "defense=none", "similarity_samples=0"]
    status, printed = cli("run", "permuted-digits", "--method", "gpm", settings=settings)
    assert status == 0, printed
    names = torch.load(next(tmp_path.rglob("checkpoint.pt")))["model"]
    assert len({name.partition(".copies.1")[0] for name in names if ".copies.1" in name}) == 2
    assert "Did you mean" in cli("run", "permuted-digits", settings=[f"model={model}x"])[1]


def test_batch_norm_takes_a_replayed_batch_with_one_sample_of_a_task(cli, tmp_path):
    np.savez(tmp_path / "grey.npz", x=pixels(40, 32, 32), y=np.arange(40) % 4)
    settings = [f"dataset={tmp_path}/grey.npz", "stream=split", "multi_head=true", "lr=1e-4"]
    settings += ["options.replay.batch_size_mem=1", "defense=none", "similarity_samples=0"]
    for model in ("resnet18", "timm/resnet10t"):
        status, printed = cli(
            "run", "permuted-digits", "--method", "replay", settings=[*settings, f"model={model}"]
        )
        assert status == 0, printed


def test_pretrained_weights_come_with_their_normalisation_and_a_new_head(monkeypatch):
    source, x = torchvision.models.resnet18().eval(), torch.rand(2, 3, 32, 32)
    weights = torchvision.models.ResNet18_Weights
    monkeypatch.setattr(weights, "get_state_dict", lambda *a, **k: source.state_dict())
    options = {"input_shape": x.shape[1:], "mean": [0], "std": [1], "pretrained": True}
    model = torchvision_model("resnet18", n_classes=3, **options).eval()
    assert model(x).shape == (2, 3)
    model.network.fc = source.fc
    normalise = torchvision.transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    torch.testing.assert_close(model(x), source(normalise(x)))


def test_crop_and_flip_give_shifted_and_mirrored_images_in_training_alone():
    plain, augmented = benchmark_for(**SPLIT), benchmark_for(**SPLIT, augment=["crop", "flip"])
    padded = F.pad(plain.train_stream[0].dataset[0][0], (1, 1, 1, 1))
    crops = [padded[:, i : i + 8, j : j + 8] for i in range(3) for j in range(3)]
    expected = {str(image.tolist()) for crop in crops for image in (crop, crop.flip(2))}
    assert {str(augmented.train_stream[0].dataset[0][0].tolist()) for _ in range(300)} == expected
    assert torch.equal(*(b.test_stream[0].dataset[0][0] for b in (plain, augmented)))
    with pytest.raises(OptionError, match="cannot be cropped"):
        benchmark_for(augment=["crop"])


@pytest.mark.parametrize(
    ("order", "expected"),
    [("natural", [[0, 1, 2], [3, 4, 5]]), ([9, 1, 4, 0, 7, 2], [[9, 1, 4], [0, 7, 2]])],
)
def test_a_fixed_class_order_is_the_same_for_every_seed(order, expected):
    for seed in (0, 1):
        stream = benchmark_for(**SPLIT, class_order=order, seed=seed).train_stream
        assert [experience.original_classes for experience in stream] == expected


@pytest.mark.parametrize("order", [[0, 1, 2], [0, 1, 2, 3, 4, 4], [0, 1, 2, 3, 4, 10]])
def test_a_bad_class_order(order):
    with pytest.raises(OptionError, match="class_order must list at least 6"):
        benchmark_for(**SPLIT, class_order=order)


@pytest.mark.parametrize(("epochs", "stops"), [(200, True), (3, False)])
def test_early_stopping_keeps_the_best_epoch_on_data_that_is_never_trained_on(epochs, stops):
    settings = {"patience": 3, "epochs": epochs, "train_samples": 60, "lr": 0.5, "n_tasks": 2}
    config = load_config("permuted-digits", settings | {"defense": "none", "validation": 0.1})
    run, losses = Run(config, None, torch.device("cpu"), quiet=True), []
    streams = run.benchmark.streams
    held, *others = (
        {str(s[0].tolist()) for s in streams[n][0].dataset}
        for n in ("stop", "train", "valid", "test")
    )
    assert not held & set.union(*others)

    def loss(strategy):
        x, y, task = default_collate(
            list(streams["stop"][strategy.clock.train_exp_counter].dataset)
        )
        return F.cross_entropy(run.model(x, task), y).item()

    strategy = run.strategy(plugin_with(after_training_exp=lambda s: losses.append(loss(s))))
    strategy.plugins.insert(0, plugin_with(after_training_epoch=lambda s: losses.append(loss(s))))
    for experience in streams["train"]:
        losses.clear()
        strategy.train(experience)
        *per_epoch, final = losses
        assert final == pytest.approx(min(per_epoch), rel=1e-5)
        assert len(per_epoch) == (np.argmin(per_epoch) + 4 if stops else epochs)


def test_bfloat16_covers_training_and_its_attack_but_no_measurement(monkeypatch):
    monkeypatch.setattr(precision, "has_bfloat16", lambda device: True)
    settings = {"precision": "bfloat16", "defense": "adversarial", "n_tasks": 2, "epochs": 1}
    run, seen = Run(load_config("permuted-digits", settings), None, torch.device("cpu"), True), []
    run.model.head.register_forward_hook(lambda _, args, output: seen.append(output.dtype))
    types = {}

    def note(phase):
        def take(strategy):
            types.setdefault(phase, set()).update(seen)
            seen.clear()

        return take

    watch = plugin_with(before_training_epoch=note("other"), after_training_epoch=note("steps"))
    run.strategy(watch).train(run.benchmark.train_stream)
    measure_robustness(run.model, run.evaluation[0].dataset, {"a": FGSM(eps=0.1)})
    note("other")(None)
    assert types == {"steps": {torch.bfloat16}, "other": {torch.float32}}
    monkeypatch.setattr(precision, "has_bfloat16", lambda device: False)
    with pytest.raises(OptionError, match="Set precision=float32"):
        run.strategy()


def test_lwf_distils_from_every_task_in_bfloat16_too(monkeypatch):
    def trained(**settings):
        settings |= SPLIT | {"epochs": 3, "defense": "none", "options.lwf.alpha": 10}
        run = Run(load_config("permuted-digits", settings), None, torch.device("cpu"), True)
        run.strategy().train(run.benchmark.train_stream)
        return weights(run.model)

    monkeypatch.setattr(precision, "has_bfloat16", lambda device: True)
    exact, half = trained(method="lwf"), trained(method="lwf", precision="bfloat16")
    assert relative(half, exact) < relative(trained(method="sgd"), exact) / 2


def test_test_samples_caps_what_is_evaluated_and_nothing_else():
    whole, capped = (benchmark_for(**SPLIT, validation=0.2, test_samples=n) for n in (None, 7))
    for name, stream in capped.streams.items():
        own, full = (
            {sample[0].numpy().tobytes() for sample in each[1].dataset}
            for each in (stream, whole.streams[name])
        )
        assert own <= full
        assert len(own) == (len(full) if name == "train" else 7)


@pytest.mark.parametrize(("classes", "moves"), [("current", False), ("seen", True)])
def test_a_loss_over_the_current_classes_leaves_old_outputs_alone(classes, moves):
    settings = SPLIT | {"scenario": "class", "loss_classes": classes, "epochs": 1}
    config = load_config("permuted-digits", settings | {"method": "sgd", "defense": "adversarial"})
    run = Run(config, None, torch.device("cpu"), quiet=True)
    strategy, (first, second) = run.strategy(), run.benchmark.train_stream
    strategy.train(first)
    before = run.model.head.classifier.weight.clone()
    strategy.train(second)
    changed = (run.model.head.classifier.weight != before).any(1).tolist()
    assert changed == [moves] * 3 + [True] * 3
    assert run.model.eval()(torch.rand(2, 1, 8, 8)).abs().max() < 100  # no class stays masked


def test_a_loss_over_the_current_classes_refuses_rehearsal(cli):
    settings = ["stream=split", "scenario=class", "loss_classes=current", "method=replay"]
    assert "Set loss_classes=seen" in cli("run", "permuted-digits", settings=settings)[1]


@pytest.mark.parametrize(
    ("preset", "method", "trains_norm"),
    [
        ("authors-gpm-cifar100", "gpm", False),
        ("authors-gpm-cifar100", "trgp", True),
        ("authors-nscl-cifar100", "adam-nscl+sd+ewc", True),
    ],
)
def test_the_authors_presets_train_batch_norm_as_they_do(tmp_path, preset, method, trains_norm):
    np.savez(tmp_path / "x.npz", x=pixels(48, 20, 20), y=np.arange(48) % 4)
    settings = {"dataset": f"{tmp_path}/x.npz", "method": method, "n_tasks": 2, "epochs": 1}
    settings |= {"classes_per_task": 2, "stopping_share": 0.2}
    settings |= {"model_options.width": 2} if "nscl" in preset else {}
    run = Run(load_config(preset, settings), None, torch.device("cpu"), quiet=True)
    strategy, scales = run.strategy(), []
    for experience in run.benchmark.train_stream:
        strategy.train(experience)
        scales.append(next(p for n, p in run.model.named_parameters() if "norm" in n).clone())
    assert scales[0].equal(scales[1]) != trains_norm
