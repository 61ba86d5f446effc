"""Runs the `predict` kind with a network's model."""

from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuyard_core.data.formats.table_writer import write_table
from gpuyard_core.data.memory_map import stack_in_file, windows
from gpuyard_kernels.nets.hardware import Hardware
from gpuyard_kernels.nets.lstm import CharLstm
from gpuyard_kernels.nets.network import Supervised
from gpuyard_kinds import report
from gpuyard_kinds.cnn import run as cnn
from gpuyard_kinds.context import Context
from gpuyard_kinds.lstm.run import characters_after
from gpuyard_kinds.lstm.schema import TEMPERATURE, TEXT_LENGTH
from gpuyard_kinds.mlp import run as mlp
from gpuyard_kinds.predict.schema import PredictParams, read_pixels, read_rows
from gpuyard_kinds.rbm import run as rbm
from gpuyard_kinds.shared.models import Classifier, CnnModel, LstmModel, MlpModel, RbmModel, read_tensors
from gpuyard_kinds.shared.networks import training
from gpuyard_kinds.shared.networks.output_head import OutputHead, probabilities

_SHOWN_CLASSES, _REPORTED_EVERY = 50, 500
# An output table's columns, and what the report shows.
Made = tuple[dict[str, NDArray[Any]], dict[str, Any]]


def run(context: Context, params: PredictParams, model: MlpModel | CnnModel | RbmModel | LstmModel) -> dict[str, Any]:
    if isinstance(model, LstmModel):
        return _write_text(context, params, model)
    (source,), data = context.inputs["model"], context.inputs["data"]
    with training.open_device(context) as device:
        if isinstance(model, CnnModel):
            images = cnn.in_units_of(model, read_pixels(data, params, model, preview=False), data)
            table, count = images.table, images.count
            context.notes += images.notes
            columns, view = _classify(context, cnn.load(model, source), images.pixels, model, params, device)
        else:
            examples = read_rows(data, params, model, preview=False)
            table, count = examples.table(params.keep), len(examples)
            if isinstance(model, RbmModel):
                context.notes += examples.notes
                stack, scaling = rbm.load(model, source)
                training.check_row_units(context.files("data"), values := examples.values(examples.numbers), scaling)
                inputs = rbm.scaled(values, scaling)
                context.save_array("predictions.npy", made := rbm.features_of(stack.to(device.device), inputs, device))
                columns, view = {f"feature_{at + 1}": made[:, at] for at in range(made.shape[1])}, {}
            else:
                network, scaling, head = mlp.load(model, source)
                inputs = mlp.inputs_for(context, "data", examples, model, scaling, params.day_first)
                if model.classes:
                    columns, view = _classify(context, network, inputs, model, params, device)
                else:
                    columns, view = _regress(context, network, inputs, head, device)
    if table is not None:
        write_table(context.task.outputs / "predictions.csv", table, columns)
    report.write(context, {"rows": count}, "with_network.html", model=model, **view)
    if isinstance(model, RbmModel) or not model.classes:
        return {"rows": count}
    return {"rows": count, "classes": model.labels().tolist() if model.is_boolean else model.classes}


def _regress(context: Context, network: Supervised, inputs: NDArray[Any], head: OutputHead, device: Hardware) -> Made:
    values = head.amounts(network.to(device.device), inputs, device, None)
    context.save_array("predictions.npy", values)
    shares = {"Lowest": 0, "Lower quartile": 0.25, "Median": 0.5, "Upper quartile": 0.75, "Highest": 1}
    quantiles = dict(zip(shares, np.quantile(values, list(shares.values())), strict=True))
    return {"prediction": values}, {"values": quantiles}


def _classify(
    context: Context,
    network: Supervised,
    inputs: NDArray[Any],
    model: Classifier,
    params: PredictParams,
    device: Hardware,
) -> Made:
    classes, head = model.classes or [], OutputHead(model.classes, class_weights=model.weights_for(params.threshold))
    chances = stack_in_file(probabilities(network.to(device.device), inputs, device), len(classes))
    context.save_array("probabilities.npy", chances)
    chosen = np.concatenate([head.answers(chances[run]) for run in windows(chances)])
    certainty = np.concatenate(
        [np.take_along_axis(chances[run], chosen[run, None], 1)[:, 0] for run in windows(chances)]
    )
    context.save_array("predictions.npy", labels := model.labels()[chosen])
    counts, sums = np.bincount(chosen), np.bincount(chosen, certainty)
    commonest = np.argsort(-counts, kind="stable")[: min(_SHOWN_CLASSES, np.count_nonzero(counts))]
    shown = [(classes[at], int(counts[at]), float(sums[at] / counts[at])) for at in commonest]
    columns = {"prediction": labels, "probability": certainty.astype(np.float64).round(6)}
    if len(classes) <= _SHOWN_CLASSES:
        columns |= {f"probability {name}": chances[:, at] for at, name in enumerate(classes)}
    return columns, {"classes": shown}


def _write_text(context: Context, params: PredictParams, model: LstmModel) -> dict[str, Any]:
    (source,), prompt, length = context.inputs["model"], params.prompt_as_read(), params.length or TEXT_LENGTH
    temperature = TEMPERATURE if params.temperature is None else params.temperature
    shape = (len(model.alphabet) + 1, model.hidden, model.layers, model.peepholes)
    network, written = training.load_network(lambda: CharLstm(*shape), read_tensors(source), source), ""
    with training.open_device(context) as device:
        characters = characters_after(prompt, network.to(device.device), model, params.seed, temperature)
        while len(written) < length:
            written += "".join(islice(characters, min(_REPORTED_EVERY, length - len(written))))
            context.progress(len(written), length, "characters")
    (context.task.outputs / "text.txt").write_text(prompt + written, encoding="utf-8")
    report.write(
        context, {"characters": length, "temperature": temperature}, "with_lstm.html", prompt=prompt, written=written
    )
    return {"characters": length}
