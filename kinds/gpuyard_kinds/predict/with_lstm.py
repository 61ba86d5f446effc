"""Writes text with an lstm's model: for the `predict` kind, and as a sample after training."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from gpuyard_kernels.nets.lstm import CharLstm
from gpuyard_kinds import report
from gpuyard_kinds.context import Context
from gpuyard_kinds.predict.schema import TEMPERATURE, TEXT_LENGTH, PredictParams
from gpuyard_kinds.shared.models import read_tensors
from gpuyard_kinds.shared.models.networks import LstmModel
from gpuyard_kinds.shared.networks import training

_REPORTED_EVERY = 500


def characters_after(
    prompt: str, network: CharLstm, model: LstmModel, seed: int, temperature: float = TEMPERATURE
) -> Iterator[str]:
    """Without end. With no prompt they start a line, if the model knows of lines."""
    start = prompt or ("\n" if "\n" in model.alphabet else model.alphabet[0])
    numbers = [model.alphabet.index(character) + 1 for character in start]
    return (model.alphabet[number - 1] for number in network.sample(numbers, seed, temperature))


def run(context: Context, params: PredictParams, model: LstmModel) -> dict[str, Any]:
    (source,), prompt, length = context.inputs["model"], params.prompt_as_read(), params.length or TEXT_LENGTH
    temperature = TEMPERATURE if params.temperature is None else params.temperature
    shape = (len(model.alphabet) + 1, model.hidden, model.layers, model.peepholes)
    network, written = training.loaded(lambda: CharLstm(*shape), read_tensors(source), source), ""
    with training.opened(context) as device:
        characters = characters_after(prompt, network.to(device.device), model, params.seed, temperature)
        while len(written) < length:
            written += "".join(islice(characters, min(_REPORTED_EVERY, length - len(written))))
            context.progress(len(written), length, "characters")
    (context.task.outputs / "text.txt").write_text(prompt + written, encoding="utf-8")
    report.write(
        context, {"characters": length, "temperature": temperature}, "with_lstm.html", prompt=prompt, written=written
    )
    return {"characters": length}
