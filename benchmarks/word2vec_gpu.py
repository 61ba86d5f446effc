"""word2vec on a card beside its CPU twin on all cores, and beside gensim if that is installed.

It runs from a bare source tree with NumPy, Numba and CuPy: python -m benchmarks.word2vec_gpu
"""

import importlib.util
import lzma
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from benchmarks.card import run
from benchmarks.targets import Targets
from benchmarks.word_pairs import GCIDE, WORDSIM, agreement, purity, topical_text
from gpuyard_kernels import word2vec
from gpuyard_kernels.cpu.threads import granted_cores
from gpuyard_kernels.cuda.card import Card
from gpuyard_kernels.word2vec import selftest

ARCHITECTURES = ("skipgram", "cbow")
EPOCHS, RATE, MOST_SHORTFALL = 5, 0.05, 0.02
Score = Callable[[Sequence[str], Any], float]


def run_gpuyard(text: str, architecture: Any, device: Any) -> tuple[float, float, word2vec.Embedding]:
    """The seconds in all, and those of the epochs alone."""
    began, times = time.perf_counter(), []
    options = {"architecture": architecture, "epochs": EPOCHS, "learning_rate": RATE, "seed": 1, "device": device}
    found = word2vec.train(text, **options, on_progress=lambda *_: times.append(time.perf_counter()))
    return time.perf_counter() - began, times[-1] - times[0], found


def run_gensim(text: str, architecture: str) -> tuple[float, Any]:
    from gensim.models import Word2Vec

    with tempfile.NamedTemporaryFile("w") as file:
        print(text, file=file, flush=True)
        began, options = time.perf_counter(), {"sg": architecture == "skipgram", "alpha": RATE, "epochs": EPOCHS}
        model = Word2Vec(corpus_file=file.name, **options, workers=granted_cores())
        return time.perf_counter() - began, model.wv


def corpus(rehearsal: bool) -> tuple[str, str, str, Score]:
    """Its name, its text, and the name and the function of the score for its vectors."""
    if not GCIDE.exists():
        return "a made-up text", topical_text(20_000 if rehearsal else 500_000, 200, 250), "purity", purity
    text = lzma.decompress(GCIDE.read_bytes()).decode()
    return "GCIDE", text[: 10**6] if rehearsal else text, "WordSim-353", partial(agreement, pairs=WORDSIM)


def report(rehearsal: bool, architecture: str) -> Targets:
    name, text, measure, score = corpus(rehearsal)
    devices = {"gpu": "cpu" if rehearsal else "gpu", "cpu": "cpu"}
    word2vec.warm()
    if not rehearsal:
        selftest.check(Card(0))  # It also loads the kernels, which is not to be timed.
    print(f"\n{architecture} on {name}; {granted_cores()} cores")
    runs = {title: run_gpuyard(text, architecture, device) for title, device in devices.items()}
    scores = {title: score(found.words, found.vectors) for title, (*_, found) in runs.items()}
    words = EPOCHS * runs["gpu"][2].length
    for title, (seconds, training, _) in runs.items():
        print(
            f"  {devices[title]:7}{seconds:7.2f} s{words / seconds:13,.0f} words a second"
            f"   {measure} {scores[title]:.3f}   {words / training:,.0f} a second in the epochs alone"
        )
    if not rehearsal and importlib.util.find_spec("gensim"):
        seconds, vectors = run_gensim(text, architecture)
        scores["gensim"] = score(vectors.index_to_key, vectors.vectors)
        print(f"  gensim {seconds:7.2f} s{words / seconds:13,.0f} words a second   {measure} {scores['gensim']:.3f}")
    peer, again = list(scores)[-1], run_gpuyard(text, architecture, devices["gpu"])[2]
    answers = {
        f"{measure} at most {MOST_SHORTFALL} below that of {peer}": scores["gpu"] >= scores[peer] - MOST_SHORTFALL,
        "the seed repeats": np.array_equal(again.vectors, runs["gpu"][2].vectors),
    }
    return Targets(answers, {"faster than the CPU": runs["gpu"][0] < runs["cpu"][0]}).report(rehearsal)


if __name__ == "__main__":
    raise SystemExit(run(__doc__, [], lambda rehearsal: [report(rehearsal, each) for each in ARCHITECTURES]))
