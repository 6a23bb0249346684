import pytest
import torch

from avalanche_dgp import DenseGradientsPlugin
from avalanche_dgp.errors import OptionError
from avalanche_dgp.methods import stock
from avalanche_dgp.runtime.storage import load_tensors
from tests.harness.test_run import final_weights
from tests.support import benchmark_of, mlp, random_tasks, relative, strategy_of


@pytest.mark.parametrize("method", ["ewc", "si"])
def test_sparing_the_per_task_layers_changes_no_weight(cli, tmp_path, monkeypatch, method):
    def trained(name, weight):
        settings = ["n_tasks=3", "epochs=4", "multi_head=true", "model_options.hidden=[24,24]"]
        settings.append(f"options.{method}.{method}_lambda={weight}")
        out = tmp_path / name
        assert cli("run", "permuted-digits", "--method", method, settings=settings, out=out)[0] == 0
        (checkpoint,) = out.rglob("checkpoint.pt")
        return final_weights(out), str(load_tensors(checkpoint)["plugins"])

    spared, spared_state = trained("spared", 1000)
    unpenalised, _ = trained("unpenalised", 0)
    monkeypatch.setattr(stock, "SharedLayersOnly", lambda *_: DenseGradientsPlugin())
    whole, whole_state = trained("whole", 1000)
    assert all(found.equal(whole[name]) for name, found in spared.items())
    assert relative(unpenalised["body.fc2.weight"], whole["body.fc2.weight"]) > 1e-5
    assert spared_state.count("copies") < whole_state.count("copies") / 1.5


def test_ewc_on_some_layers_leaves_the_others_alone():
    def trained(**options):
        torch.manual_seed(0)
        strategy = strategy_of(model := mlp(), stock.ewc(**options), train_epochs=1)
        strategy.train(benchmark_of(random_tasks()).train_stream)  # the penalty acts on one step
        return [model[index].weight for index in (1, 3)]

    plain, held = trained(ewc_lambda=0), trained(ewc_lambda=1000, only="3")
    assert [a.equal(b) for a, b in zip(plain, held, strict=True)] == [True, False]
    with pytest.raises(OptionError, match="only names 'norm'"):
        trained(ewc_lambda=1, only="norm")
