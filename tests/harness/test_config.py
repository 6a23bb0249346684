import pytest
from hypothesis import given
from hypothesis import strategies as st

from avalanche_dgp.cli import main
from avalanche_dgp.errors import OptionError
from avalanche_dgp.harness.config.files import load_config, parse_assignment, protocol_changes
from avalanche_dgp.harness.config.yaml_reader import parse_yaml
from tests.support import python

TEXT = "extends: rotated-mnist\nlr: 1e-3\nattack_settings:\n  fgsm: {eps: 8/255}  # é\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_extends_a_preset_however_it_is_saved(tmp_path, encoding, newline):
    (path := tmp_path / "mine.yaml").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    config = load_config(path)
    assert (config.lr, config.attack_settings["fgsm"].eps) == (0.001, 8 / 255)
    assert (config.stream, config.epochs, config.benchmark) == ("rotated", 10, "rotated-mnist")
    assert protocol_changes(config) == {"lr": 0.001, "attack_settings.fgsm.eps": 8 / 255}


@given(st.floats(allow_nan=False, allow_infinity=False), st.integers(0, 999), st.integers(1, 999))
def test_numbers_are_numbers(value, top, bottom):
    text = f"[{value!r}, {top}/{bottom}, {top} / {bottom}, {top:04}, '{top}/{bottom}']"
    assert parse_yaml(text, "") == [value, top / bottom, top / bottom, top, f"{top}/{bottom}"]


@pytest.mark.parametrize(
    ("preset", "training", "budgets", "dgp", "paper_lambda"),
    [
        ("permuted-mnist", (32, 10, 0.05), (20, 2, 40, 25), (0.99, 0.999, 0.996, 300), 50),
        ("rotated-mnist", (32, 10, 0.05), (20, 2, 40, 25), (0.99, 0.999, 0.996, 300), 50),
        ("split-cifar100", (10, 100, 0.05), (2, 1, 4, 4), (0.97, 0.996, 0.99, 100), 1),
        ("split-mini-imagenet", (10, 20, 0.1), (2, 1, 4, 2), (0.96, 0.996, 0.996, 100), 1),
    ],
)
def test_presets_carry_tables_4_and_5(preset, training, budgets, dgp, paper_lambda):
    config = load_config(preset)
    assert (config.batch_size, config.epochs, config.lr) == training
    auto, pgd, fgsm = (config.attack_settings[name] for name in ("autoattack", "pgd", "fgsm"))
    assert [auto.eps, pgd.step_size, pgd.eps, fgsm.eps] == [levels / 255 for levels in budgets]
    names = "threshold", "gradient_threshold", "compression_threshold", "n_samples"
    assert tuple(config.options["dgp"][name] for name in names) == dgp
    assert config.options["igr"]["weight"] * config.batch_size == pytest.approx(paper_lambda)
    assert protocol_changes(config) == {}


def test_a_methods_own_rate_applies_unless_the_user_sets_one():
    assert load_config("permuted-mnist", {"method": "sgd"}).lr == 0.1
    assert load_config("split-cifar100", {"method": "sgd"}).lr == 0.05
    assert load_config("permuted-mnist", {"method": "sgd", "lr": 0.3}).lr == 0.3
    assert load_config("permuted-mnist", {"method": "adam-nscl+sd"}).optimizer == "adam"


def test_only_settings_in_effect_tell_runs_apart():
    def fingerprint(**settings):
        return load_config("permuted-mnist", settings).fingerprint()

    assert fingerprint() == fingerprint(seed=3) == fingerprint(**{"options.ewc.ewc_lambda": 1})
    assert fingerprint() != fingerprint(**{"options.dgp.threshold.body.fc2": 0.5})
    assert fingerprint(attacks=["pgd", "fgsm"]) == fingerprint(attacks="fgsm,pgd") != fingerprint()


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("epoch=1", "Did you mean 'epochs'"),
        ("threshold=0.9", "options.gpm.threshold or options.dgp.threshold"),
        ("attack_settings.pgd.step=3", "Did you mean 'steps'"),
        ("method=dpg", "must be one of"),
        ("attacks=[fsgm]", "Did you mean 'fgsm'"),
        ("options.dpg.threshold=0.9", "section of options"),
        ("epochs=0", "greater than or equal to 1"),
        ("epochs=true", "valid integer"),
        ("lr=0,05", "valid number, not '0,05'"),
        ("lr=1/0", "divides by zero"),
        ("attack_settings.fgsm.eps=8", "write 8/255"),
        ("epochs", "KEY=VALUE"),
        ("attacks=[fgsm", "not valid YAML"),
    ],
)
def test_a_bad_setting_is_named(assignment, message):
    with pytest.raises(OptionError, match=message):
        load_config("permuted-mnist", dict([parse_assignment(assignment)]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: permuted-mnist\nlr: 1\nlr: 2", "given twice"),
        ("extends: permuted_mnist", "Did you mean 'permuted-mnist'"),
        ("extends: mine.yaml", "extends itself"),
        ("epochs: 1", "extends: PRESET"),
        ("extends: permuted-mnist\nlr: !!python/name:os.getcwd", "not valid YAML"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(OptionError, match=message):
        load_config(tmp_path / "mine.yaml")


def test_help_and_config_errors_import_nothing_heavy():
    script = """
import contextlib, sys
from avalanche_dgp.cli import main
with contextlib.suppress(SystemExit):
    main(["--help"])
assert main(["run", "permuted-mnist", "--set", "epoch=1"]) == 2
print(sorted({"torch", "avalanche", "matplotlib", "wandb"} & set(sys.modules)))
"""
    assert python("-c", script).endswith("[]\n")


def test_help_lists_the_names(capsys):
    with pytest.raises(SystemExit):
        main(["run", "--help"])
    assert {"split-cifar100,", "soft-dgp,", "igr,", "convnet,"} <= {
        *capsys.readouterr().out.split()
    }


def config_of(folder, text):
    (folder / "mine.yaml").write_text(f"extends: permuted-digits\n{text}")
    return load_config(folder / "mine.yaml")


@pytest.mark.parametrize(
    ("typed", "plain"),
    [
        ("options: {dgp.jacobian: random}", "options: {dgp: {jacobian: random}}"),
        ("options.dgp: {threshold.body.fc2: 0.5}", "options: {dgp: {threshold: {body.fc2: 0.5}}}"),
        ("attack_settings: {pgd.steps: 3}", "attack_settings: {pgd: {steps: 3}}"),
        ("per_method: {dgp: {options.igr.weight: 2}}", "options: {igr: {weight: 2}}"),
        ("per_method: {dgp.options: {igr.weight: 2}}", "options: {igr: {weight: 2}}"),
        ("options:\n  # dgp: {}\nmodel_options:\nattack_settings:\nper_method:", ""),
        ("options:\n  dgp:\n    # jacobian: random", ""),
        ("attacks:\n  # - pgd", "attacks: []"),
        (
            "epochs: 1e2\nattack_settings.pgd.steps: 5.0",
            "epochs: 100\nattack_settings.pgd.steps: 5",
        ),
    ],
)
def test_a_config_as_people_type_it(tmp_path, typed, plain):
    found, expected = (config_of(tmp_path, text) for text in (typed, plain))
    assert (found, found.fingerprint()) == (expected, expected.fingerprint())


def test_names_keep_their_dots_and_a_fraction_is_no_count(tmp_path):
    text = "attacks: [pgd-0.1]\nattack_settings: {pgd-0.1: {kind: pgd, eps: 0.1}}\n"
    config = config_of(tmp_path, text + "model_options: {a.b: 1}")
    assert (list(config.attack_settings), config.model_options) == (["pgd-0.1"], {"a.b": 1})
    with pytest.raises(OptionError, match="valid integer"):
        config_of(tmp_path, "epochs: 1.5")


def test_every_path_is_relative_to_the_file_that_gives_it(tmp_path):
    own = "{dataset: a.npz, model: 'n.py:f', options.muc-mas.unlabeled: b.npz}"
    config = config_of(tmp_path, f"method: muc-mas\nper_method: {{muc-mas: {own}}}")
    found = config.dataset, config.model, config.options["muc-mas"]["unlabeled"]
    assert found == tuple(f"{tmp_path}/{name}" for name in ("a.npz", "n.py:f", "b.npz"))


def aliases(levels, width):
    lines = [f"k{i + 1}: &a{i + 1} [{','.join([f'*a{i}'] * width)}]" for i in range(levels)]
    return "\n".join(["k0: &a0 [x]", *lines])


@pytest.mark.parametrize(
    "text",
    [
        aliases(7, 9),
        aliases(500, 1),
        "lr: &a [*a]",
        "a.jpg,cat\n" * 2_000_000,
        "lr: " + "1" * 30_000,
        "lr: " + "[" * 5000 + "]" * 5000,
    ],
    ids=["wide aliases", "deep aliases", "a circle", "a CSV", "digits", "nesting"],
)
def test_input_past_a_limit_gets_a_short_refusal(tmp_path, text):
    with pytest.raises(OptionError, match=r"past (a|the) limit") as caught:
        config_of(tmp_path, text)
    assert len(str(caught.value)) < 400


def test_aliases_within_the_limits_work_and_a_long_chain_of_files_does_not(tmp_path):
    config = config_of(tmp_path, "options: {gpm: &both {threshold: 0.5}, dgp: {<<: *both}}")
    assert config.options["dgp"]["threshold"] == 0.5
    for index in range(30):
        (tmp_path / f"{index}.yaml").write_text(f"extends: {index + 1}.yaml")
    with pytest.raises(OptionError, match="extend one another"):
        load_config(tmp_path / "0.yaml")
