"""Runs the `word2vec` kind."""

import math
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuyard_core import line_chart
from gpuyard_core.data.datasets.corpus import choose_fields, preview_text, read_fields, read_text
from gpuyard_core.formatting import counted
from gpuyard_kernels import knn, word2vec
from gpuyard_kinds import report
from gpuyard_kinds.context import Context
from gpuyard_kinds.word2vec.schema import Word2vecParams

_WRITTEN_VALUES = 2**19
_SHOWN_WORDS, _NEAREST, _SEARCHED_WORDS = 24, 8, 30_000
_RECORDED_POINTS, _LOGGED_LINES = 200, 10
_SHORT_TEXT = 1_000_000
# A loss above this share of its start has not fallen.
_UNLEARNT = 0.99
warm = word2vec.warm


class _ProgressReporter:
    """Passes a training's progress on, and counts the words of this attempt."""

    def __init__(self, context: Context) -> None:
        self._context, self._began = context, time.monotonic()
        self._first: int | None = None
        self._done = 0

    def __call__(self, done: int, total: int, loss: float) -> None:
        before, self._done = self._done, done
        self._context.progress(done, total, "words")
        if self._first is None:
            self._first = done
            print(f"Resuming after {done:,} of {total:,} words." if done else f"Training on {total:,} words in all.")
            return
        if done * _RECORDED_POINTS // total > before * _RECORDED_POINTS // total:
            self._context.record(done, loss=loss, words_per_second=self.words_per_second())
        if done * _LOGGED_LINES // total > before * _LOGGED_LINES // total and math.isfinite(loss):
            print(f"{done / total:.0%}: loss {loss:.3f}, {self.words_per_second():,} words a second.")

    def words_per_second(self) -> int:
        return round((self._done - (self._first or 0)) / (time.monotonic() - self._began))


def run(context: Context) -> dict[str, Any]:
    params, watch = Word2vecParams.model_validate(context.task.params), _ProgressReporter(context)
    sources, file = context.inputs["data"], context.files("data")
    fields = choose_fields(file, preview_text(sources), params.text_fields)
    if fields and not params.text_fields:
        context.notes.append(f"{file} is JSON Lines, and its field '{fields[0]}' was read; `text_fields` names others")
    with context.translating_errors([]):
        found = word2vec.train(
            lambda: read_fields(sources, fields) if fields else read_text(sources),
            **params.model_dump(exclude={"text_fields"}),
            **context.hardware(),
            on_progress=watch,
            on_note=context.notes.append,
            on_checkpoint=context.checkpoint,
            resume=context.last_checkpoint(),
        )
    result = {
        "vocabulary": len(found.words),
        "words": found.length,
        "epochs": found.epochs,
        "loss": found.losses[-1][1],
        "words_per_second": watch.words_per_second(),
    }
    print(f"Learnt {counted(len(found.words), 'word')} in {counted(found.epochs, 'epoch')}.")
    if found.length < _SHORT_TEXT:
        context.notes.append(f"The text has {found.length:,} words; vectors of prose are rough below a few million")
    loss, start = found.losses[-1][1], (1 + params.negative) * math.log(2)
    if loss > _UNLEARNT * start:
        remedy = "lower learning_rate" if loss > start / _UNLEARNT else "raise learning_rate or epochs, or lower sample"
        context.notes.append(
            f"The loss did not fall, from {start:.3g} to {loss:.3g}, so the vectors mean little; {remedy}"
        )
    _write(context.task.outputs, found)
    losses = {"for each prediction, with its noise words": found.losses}
    report.write(
        context,
        {**result, "dimensions": params.dimensions},
        charts=[line_chart.lay_out("Training loss", "epochs", losses, is_loss=True)],
        nearest=_nearest(found, context.cpus),
        searched=_SEARCHED_WORDS if len(found.words) > _SEARCHED_WORDS else None,
    )
    return result


def _write(folder: Path, found: word2vec.Embedding) -> None:
    count, dimensions = found.vectors.shape
    step = max(_WRITTEN_VALUES // dimensions, 1)
    with (folder / "vectors.txt").open("wb") as text, (folder / "vectors.bin").open("wb") as binary:
        for file in (text, binary):
            file.write(b"%d %d\n" % (count, dimensions))
        for start in range(0, count, step):
            words = [word.encode() for word in found.words[start : start + step]]
            vectors = found.vectors[start : start + step].astype("<f4")
            # Arrow prints the fewest digits that give the same float back, several times as fast as Python.
            digits = pa.array(vectors.ravel()).cast(pa.string())
            rows = pa.ListArray.from_arrays(np.arange(0, len(digits) + 1, dimensions, dtype=np.int32), digits)
            lines = pc.binary_join(rows, " ").cast(pa.binary()).to_pylist()
            text.writelines(b"%b %b\n" % pair for pair in zip(words, lines, strict=True))
            binary.writelines(b"%b %b\n" % (word, row.tobytes()) for word, row in zip(words, vectors, strict=True))


def _nearest(found: word2vec.Embedding, threads: int) -> list[dict[str, Any]]:
    """For words from common to rare, in even steps of the logarithm of their rank."""
    vectors = found.vectors[:_SEARCHED_WORDS]
    first = len(vectors) // 300 + 1 if len(vectors) > _SHOWN_WORDS else 1
    ranks = np.unique(np.geomspace(first, len(vectors), _SHOWN_WORDS).round().astype(int)) - 1
    neighbors = min(_NEAREST + 1, len(vectors))
    indices, distances = knn.search(vectors, neighbors, queries=vectors[ranks], metric="cosine", threads=threads)
    return [
        {
            "word": found.words[rank],
            "count": int(found.counts[rank]),
            "others": [(found.words[at], 1 - gap) for at, gap in zip(row, gaps, strict=True) if at != rank][:_NEAREST],
        }
        for rank, row, gaps in zip(ranks.tolist(), indices.tolist(), distances.tolist(), strict=True)
    ]
