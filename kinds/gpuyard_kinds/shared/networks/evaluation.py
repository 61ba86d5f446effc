"""How well a classifier or a regression does, as figures, notes and what a report shows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuyard_core.data.datasets.targets import Target
from gpuyard_core.errors import BadInputError
from gpuyard_core.formatting import counted, listed
from gpuyard_kernels.nets.hardware import Hardware
from gpuyard_kernels.nets.network import Supervised
from gpuyard_kernels.nets.splitting import Rows, Split
from gpuyard_kernels.nets.train_loop import History
from gpuyard_kinds import report
from gpuyard_kinds.context import Context
from gpuyard_kinds.shared import plots
from gpuyard_kinds.shared.networks import scores, training
from gpuyard_kinds.shared.networks.output_head import OutputHead, probabilities

_USEFUL_AUC = 0.6
# The AUC takes a probability for each row and class.
_MOST_RANKED = 1 << 24
Figures = dict[str, float]


class Evaluation:
    """Of a finished network on the held-out rows and on a test set."""

    def __init__(self, context: Context, network: Supervised, head: OutputHead, device: Hardware) -> None:
        self._context, self._notes = context, context.notes
        self._network, self._head, self._device = network, head, device
        self.figures: Figures = {}
        # The same figures, of answers that ignore the row.
        self.baselines: Figures = {}
        self.views: list[dict[str, Any]] = []
        self._usual_amount = 0.0

    def on_held_out(self, inputs: NDArray[Any], target: Target, split: Split) -> None:
        head = self._head
        if target.values is not None:
            self._usual_amount = float(target.values[split.training].mean())
        if not len(split.held_out):
            self._notes.append("No rows were held out, so the last epoch is kept and nothing measures it")
        elif _is_useless(*self._measure("", "held-out", inputs, target, split.held_out)):
            guess = "the commonest class" if head.classes else "the mean"
            self._notes.append(f"On the held-out rows it does no better than always answering {guess}")
        if head.classes and head.positive is not None and head.threshold:
            self.figures["threshold"] = head.threshold
            if head.has_rare_class:
                self._notes.append(
                    f"{head.classes[head.positive]!r} is {head.shares[head.positive]:.1%} of the rows,"
                    f" so go by auc and f1. It is the answer from a probability of {head.threshold:.3g} on;"
                    " `threshold` sets another"
                )

    def on_test(self, inputs: NDArray[Any], target: Target) -> None:
        target = target.among(self._head.classes)
        if not len(rows := target.known()):
            raise BadInputError(f"{target.what} is missing in every row")
        self._measure("test_", "test", inputs, target, rows)
        if target.cells is not None and (unseen := target.cells.unknown(self._head.classes or ())):
            count = counted(unseen.total(), "test row")
            self._notes.append(f"{count} of classes not seen in training count as wrong: {listed(unseen, 5)}")

    def _measure(
        self, prefix: str, word: str, inputs: NDArray[Any], target: Target, rows: Rows
    ) -> tuple[Figures, Figures]:
        figures, baselines, view = (self._of_classes if self._head.classes else self._of_amounts)(inputs, target, rows)
        self.figures |= {prefix + name: value for name, value in figures.items()}
        self.baselines |= {prefix + name: value for name, value in baselines.items()}
        self.views.append({"rows": counted(len(rows), f"{word} row"), **view})
        return figures, baselines

    def _of_amounts(self, inputs: NDArray[Any], target: Target, rows: Rows) -> tuple[Figures, Figures, dict[str, Any]]:
        truth, made = np.asarray(target.values)[rows], self._head.amounts(self._network, inputs, self._device, rows)
        baselines = scores.of_amounts(truth, np.full(len(rows), self._usual_amount))
        return scores.of_amounts(truth, made), baselines, {"scatter": plots.scatter(truth, made)}

    def _of_classes(self, inputs: NDArray[Any], target: Target, rows: Rows) -> tuple[Figures, Figures, dict[str, Any]]:
        head, answers, chances = self._head, [], []
        truth, count = head.encoded(target)[rows], len(head.shares)
        for block in probabilities(self._network, inputs, self._device, rows):
            answers.append(head.answers(block))
            if count == 2 or len(rows) * count <= _MOST_RANKED:
                chances.append(block)
        made = np.concatenate(answers)
        figures = scores.of_classes(truth, made, count, head.positive)
        baselines = scores.of_classes(truth, np.full(len(rows), np.argmax(head.shares)), count, head.positive)
        if head.positive is not None:
            baselines["f1"] = scores.of_classes(truth, np.full(len(rows), head.positive), count, head.positive)["f1"]
        if chances and (auc := scores.auc(truth, np.concatenate(chances), head.positive)) is not None:
            figures["auc"], baselines["auc"] = auc, 0.5
        if head.has_rare_class:
            order = ["auc", "f1", "balanced_accuracy"] if count == 2 else ["balanced_accuracy", "f1", "auc"]
            figures = {name: figures[name] for name in order if name in figures} | figures
        return figures, baselines, {"confusion": plots.confusion(truth, made, head.classes or ())}

    def write_report(self, history: History, rows: int, **view: Any) -> Figures:
        """Returns the job's result, in which the figures lead and the baselines come last."""
        figures = self.figures | {"loss": history.loss, "rows": rows, **training.figures_of(history)}
        charts = [training.loss_chart("Loss", history)]
        # Training measures the accuracy of the likeliest class, which a model with class weights does not answer.
        if "held_out_accuracy" in history.series and not self._head.class_weights:
            charts.append(training.accuracy_chart(history))
        report.write(self._context, figures, baselines=self.baselines, views=self.views, charts=charts, **view)
        return figures | {f"baseline_{name}": value for name, value in self.baselines.items()}


def _is_useless(figures: Figures, baselines: Figures) -> bool:
    if "rmse" in figures:
        return figures["rmse"] >= baselines["rmse"]
    return figures["accuracy"] <= baselines["accuracy"] < 1 and figures.get("auc", 0) < _USEFUL_AUC
