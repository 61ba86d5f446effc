"""Runs the `predict` kind with an lstm's model, which writes text."""

from itertools import islice
from typing import Any

from gpuyard_kernels.nets.lstm import CharLstm
from gpuyard_kinds import report
from gpuyard_kinds.context import Context
from gpuyard_kinds.lstm.run import characters_after
from gpuyard_kinds.lstm.schema import TEMPERATURE, TEXT_LENGTH
from gpuyard_kinds.predict.schema import PredictParams
from gpuyard_kinds.shared.models import read_tensors
from gpuyard_kinds.shared.models.networks import LstmModel
from gpuyard_kinds.shared.networks import training

_REPORTED_EVERY = 500


def run(context: Context, params: PredictParams, model: LstmModel) -> dict[str, Any]:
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
