"""Adversarial accuracy as an Avalanche metric."""

import torch
from avalanche.evaluation import PluginMetric
from avalanche.evaluation.metric_results import MetricValue
from avalanche.evaluation.metric_utils import get_metric_name, stream_type

from avalanche_dgp.attacks.base import PerChannel, check_input, in_pixels
from avalanche_dgp.core.scores import POOLED, average_accuracy, backward_transfer
from avalanche_dgp.errors import IncompatibleError, OptionError
from avalanche_dgp.integration import online
from avalanche_dgp.integration.adapter import ActiveLogits, logits_of, predicting
from avalanche_dgp.integration.batches import current_batch, first_samples
from avalanche_dgp.integration.plugin import Strategy, class_names
from avalanche_dgp.integration.structure import local_model
from avalanche_dgp.metrics.masking import require_running_statistics
from avalanche_dgp.metrics.robustness import Attacks, Count, measure_robustness, named_attacks
from avalanche_dgp.metrics.scoring import CERTIFIED, CLEAN
from avalanche_dgp.models.per_task import PerTask
from avalanche_dgp.projection.plugin import ProjectionPlugin
from avalanche_dgp.runtime import options
from avalanche_dgp.runtime.modes import evaluating
from avalanche_dgp.runtime.randomness import private_randomness

# Counts by attack name, for each experience of a stream.
StreamCounts = dict[int, dict[str, Count]]


class AdversarialAccuracy(PluginMetric[dict[str, float]]):
    """See `adversarial_accuracy_metrics`."""

    def __init__(
        self,
        attacks: Attacks,
        *,
        n_samples: int | None = None,
        seed: int = 0,
        batch_size: int = 256,
        mean: PerChannel | None = None,
        std: PerChannel | None = None,
    ) -> None:
        super().__init__()
        self.attacks = {name: in_pixels(a, mean, std) for name, a in named_attacks(attacks).items()}
        if not self.attacks:
            raise OptionError("Give at least one attack.")
        self.n_samples = options.sample_count(n_samples)
        self.seed = options.whole("seed", seed, low=0)
        self.batch_size = options.whole("batch_size", batch_size)
        self._trained: list[int] = []
        self._learnt_before: int | None = None
        self._when_learnt: dict[str, StreamCounts] = {}
        self._current: dict[str, StreamCounts] = {}
        self._this_eval: dict[str, StreamCounts] = {}
        self._output_is_checked = False

    def __str__(self) -> str:
        return "Adv_Acc"

    def reset(self) -> None:
        self._this_eval = {}

    def result(self) -> dict[str, float]:
        """The accuracies over all samples of the last `eval()`."""
        return _pooled([row for stream in self._this_eval.values() for row in stream.values()])

    def before_training(self, strategy: Strategy) -> None:
        require_running_statistics(strategy.model)
        self._learnt_before = _experiences_learnt(strategy)

    def before_training_exp(self, strategy: Strategy) -> None:
        if not self._trained:  # a wrong input range should not wait for the first evaluation
            batch = first_samples(strategy)
            batch.classes("Accuracy under attack")
            for attack in self.attacks.values():
                check_input(attack, batch.x)
        joint = "JointTraining" in class_names([strategy])
        for experience in strategy._experiences if joint else [strategy.experience]:
            index = online.position_in_stream(experience)
            if not self._trained:  # the model may have been loaded, and its old tasks count too
                known = self._learnt_before
                self._trained = list(range(index if known is None else known))
            self._trained = [*(i for i in self._trained if i != index), index]

    def after_training_iteration(self, strategy: Strategy) -> None:
        """Earlier measurements no longer describe the weights."""
        if self._current:
            self._current = {}
            for stream in self._when_learnt.values():
                stream.pop(self._trained[-1], None)

    def before_eval(self, strategy: Strategy) -> None:
        self.reset()
        # Avalanche returns the last value of every key, so a value that we cannot give this time
        # would silently be an old one.
        last = strategy.evaluator.last_metric_results
        for key in [key for key in last if key.startswith(("Adv_ACC/", "Adv_BWT/"))]:
            name = key.split("/")[1].removesuffix(CERTIFIED)
            if name in (CLEAN, *self.attacks, *POOLED) and not self._current:
                del last[key]

    def before_eval_exp(self, strategy: Strategy) -> None:
        self._output_is_checked = False

    def after_eval_iteration(self, strategy: Strategy) -> None:
        if not self._output_is_checked:
            _require_model_predicts(strategy)
            self._output_is_checked = True

    def after_eval_exp(self, strategy: Strategy) -> list[MetricValue]:
        experience = strategy.experience
        counts = measure_robustness(
            strategy,
            experience.dataset,
            self.attacks,
            n_samples=self.n_samples,
            seed=self.seed,
            batch_size=self.batch_size,
        )
        stream, index = stream_type(experience), experience.current_experience
        for record in (self._this_eval, self._current):
            record.setdefault(stream, {})[index] = counts
        if self._trained[-1:] == [index]:
            self._when_learnt.setdefault(stream, {})[index] = counts
        values = []
        for name, count in counts.items():
            key = get_metric_name(f"Adv_Acc_Exp/{name}", strategy, add_experience=True)
            values.append(MetricValue(self, key, count.accuracy, strategy.clock.train_iterations))
        return values

    def after_eval(self, strategy: Strategy) -> list[MetricValue]:
        values = []
        for stream, rows in self._this_eval.items():
            for name, pooled in _pooled(list(rows.values())).items():
                final = self._accuracies(self._current, stream, name)
                when_learnt = self._accuracies(self._when_learnt, stream, name)
                for metric, value in [
                    ("Adv_Acc_Stream", pooled),
                    ("Adv_ACC", average_accuracy(final)),
                    ("Adv_BWT", backward_transfer(final, when_learnt)),
                ]:
                    if value is not None:
                        key = f"{metric}/{name}/eval_phase/{stream}_stream"
                        values.append(
                            MetricValue(self, key, value, strategy.clock.train_iterations)
                        )
        return values

    def state_dict(self) -> dict[str, object]:
        when_learnt = {
            stream: {i: {name: list(c) for name, c in row.items()} for i, row in rows.items()}
            for stream, rows in self._when_learnt.items()
        }
        return {"trained": list(self._trained), "when_learnt": when_learnt}

    def load_state_dict(self, state: dict) -> None:
        self._trained, self._current = list(state["trained"]), {}
        self._when_learnt = {
            stream: {i: {name: Count(*c) for name, c in row.items()} for i, row in rows.items()}
            for stream, rows in state["when_learnt"].items()
        }

    def _accuracies(
        self, record: dict[str, StreamCounts], stream: str, name: str
    ) -> list[float | None]:
        counts = [record.get(stream, {}).get(index, {}).get(name) for index in self._trained]
        return [None if count is None else count.accuracy for count in counts]


def adversarial_accuracy_metrics(
    attacks: Attacks,
    *,
    n_samples: int | None = None,
    seed: int = 0,
    batch_size: int = 256,
    mean: PerChannel | None = None,
    std: PerChannel | None = None,
) -> list[PluginMetric]:
    """Accuracy under each attack, under none, and under all, as `measure_robustness` names them.

    Reports `Adv_Acc_Exp/NAME/...` and `Adv_Acc_Stream/NAME/...`, and over the experiences trained
    so far `Adv_ACC/NAME/...` and `Adv_BWT/NAME/...`. All are fractions, as in Avalanche. BWT needs
    each experience to have been evaluated right after it was trained.

    Args:
        attacks: a list, named after its classes in lower case, or a mapping from names.
        n_samples, seed: evaluate this many random samples per experience, the same each time.
        mean, std: the data's normalisation, if any, so that eps stays in pixels.
    """
    return [
        AdversarialAccuracy(
            attacks, n_samples=n_samples, seed=seed, batch_size=batch_size, mean=mean, std=std
        )
    ]


def _experiences_learnt(strategy: Strategy) -> int | None:
    """Their number, if the model or a plugin keeps count."""
    layers = [m for m in strategy.model.modules() if isinstance(m, PerTask)]
    plugins = [p for p in strategy.plugins if isinstance(p, ProjectionPlugin)]
    counts = [len(m.tasks) for m in layers] + [p.state.tasks_seen for p in plugins]
    if any(counts):
        return max(counts)
    return 0 if layers else None


def _pooled(rows: list[dict[str, Count]]) -> dict[str, float]:
    return {
        name: sum(row[name].correct for row in rows) / sum(row[name].total for row in rows)
        for name in (rows[0] if rows else ())
    }


def _require_model_predicts(strategy: Strategy) -> None:
    """Attacking the model would say nothing about a strategy that predicts in another way."""
    batch = current_batch(strategy).by_task()[0]
    shown = logits_of(strategy.mb_output)[batch.places]
    with private_randomness("output check"), evaluating(strategy.model), predicting(strategy):
        logits = ActiveLogits.find(local_model(strategy), batch.task, batch.x, batch.extras)
        own = logits(batch.x)
    if own.numel() == 0 or not own.isfinite().all():
        return
    tolerance = 0.05 * float(own.abs().max()) + 1e-6  # leaves room for autocast
    if shown.shape[1] < logits.n_outputs:
        agrees = False
    elif "CoPEPlugin" in class_names(strategy.plugins):  # which shows only its choice
        chosen = own.gather(1, shown[:, logits.units].argmax(1, keepdim=True))
        agrees = torch.allclose(chosen[:, 0], own.amax(1), rtol=0, atol=tolerance)
    else:
        agrees = torch.allclose(shown[:, logits.units].to(own), own, rtol=0, atol=tolerance)
    if not agrees:
        raise IncompatibleError(
            f"{type(strategy).__name__} does not predict with the model's logits, or the model is "
            "random in eval mode, so an attack on the model would give a wrong figure. Move the "
            "whole prediction into the model's forward pass, and make it deterministic."
        )
