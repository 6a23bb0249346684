import pytest

from avalanche_dgp.cli import main

TINY = [
    *("n_tasks=2", "epochs=1", "train_samples=64", "attacks=[fgsm]", "epsilons=[]"),
    *("attack_settings.fgsm.n_samples=20", "similarity_samples=4"),
]


@pytest.fixture
def cli(tmp_path, capsys):
    """Runs a command on tiny settings, and returns its exit status and what it printed."""

    def call(command, *arguments, settings=(), out=tmp_path / "out"):
        extra = ["--set", *TINY, *settings] if command != "report" else []
        status = main([command, *map(str, arguments), "--out", str(out), *extra])
        printed = capsys.readouterr()
        return status, printed.out + printed.err

    return call
