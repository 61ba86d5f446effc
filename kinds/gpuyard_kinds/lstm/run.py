"""Runs the `lstm` kind."""

import math
import sys
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from gpuyard_core.data.datasets.corpus import read_text
from gpuyard_core.data.memory_map import stack_in_file, windows
from gpuyard_core.formatting import counted
from gpuyard_kernels.nets.lstm import CharLstm
from gpuyard_kernels.nets.splitting import Rows, split_runs
from gpuyard_kinds import report
from gpuyard_kinds.context import Context
from gpuyard_kinds.lstm.schema import MOST_CHARACTERS, TEMPERATURE, TEXT_LENGTH, LstmParams, check_text
from gpuyard_kinds.shared.models import LstmModel
from gpuyard_kinds.shared.networks import training


def run(context: Context) -> dict[str, Any]:
    params = LstmParams.model_validate(context.task.params)
    pieces = (np.frombuffer(piece.encode("utf-32-le"), np.uint32) for piece in read_text(context.inputs["data"]))
    text, length = stack_in_file(pieces, 1), params.sequence_length
    check_text(context.files("data"), len(text), 1 + any((text[run] != text[0]).any() for run in windows(text)), params)
    split = split_runs((len(text) - 1) // length, params.validation, params.seed)
    alphabet, numbers = _alphabet(_as_rows(text, length), split.training), np.zeros(sys.maxunicode + 1, np.int16)
    numbers[alphabet] = np.arange(1, len(alphabet) + 1)
    rows = _as_rows(stack_in_file(training.map_windows(numbers.take, text), 1), length)
    print(f"Read {counted(len(text), 'character')} from {context.files('data')}, {len(alphabet):,} different ones.")
    shape = params.model_dump(include={"hidden", "layers", "peepholes"})
    model = LstmModel(alphabet="".join(map(chr, alphabet)), **shape)
    network = CharLstm(len(alphabet) + 1, **shape, seed=params.seed)
    with training.open_device(context) as device:
        history = training.train(context, params, device, network, [rows], split, context.last_checkpoint())
    if not context.end_shared_work():
        return {}
    model.write(context.task.outputs / "model.safetensors", training.tensors_of(network))
    sample = "".join(islice(characters_after("", network.cpu(), model, params.seed), TEXT_LENGTH))
    (context.task.outputs / "sample.txt").write_text(sample, encoding="utf-8")
    if not history.best:
        context.notes.append("No text was held out, so the loss is that of the last steps of training")
    loss = history.loss
    result = {"loss": loss, "bits_per_character": loss / math.log(2), "characters": len(text), "steps": history.step}
    result |= training.figures_of(history)
    charts = [training.loss_chart("Loss, in nats a character", history)]
    report.write(context, result, charts=charts, sample=sample)
    return result


def characters_after(
    prompt: str, network: CharLstm, model: LstmModel, seed: int, temperature: float = TEMPERATURE
) -> Iterator[str]:
    """Without end. With no prompt they start a line, if the model knows of lines."""
    start = prompt or ("\n" if "\n" in model.alphabet else model.alphabet[0])
    numbers = [model.alphabet.index(character) + 1 for character in start]
    return (model.alphabet[number - 1] for number in network.sample(numbers, seed, temperature))


def _as_rows(text: NDArray[Any], length: int) -> NDArray[Any]:
    """Each overlaps the next by one character, which is its last target."""
    return sliding_window_view(text[:, 0], length + 1)[::length]


def _alphabet(rows: NDArray[Any], training_rows: Rows) -> list[int]:
    """The commonest characters of the training rows."""
    counts, is_training = np.zeros(sys.maxunicode + 1, np.int64), np.isin(np.arange(len(rows)), training_rows)
    for run in windows(rows):
        counts += np.bincount(rows[run][is_training[run]].ravel(), minlength=len(counts))
    return sorted(np.argsort(-counts, kind="stable")[: min(MOST_CHARACTERS, np.count_nonzero(counts))].tolist())
