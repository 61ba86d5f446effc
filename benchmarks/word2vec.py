"""word2vec on GCIDE through the REST API, beside gensim with the same settings on the same cores."""

import argparse
import lzma
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.targets import report_targets
from benchmarks.word_pairs import GCIDE, SIMLEX, WORDSIM, agreement
from examples.demo import local_stack
from gpuyard import Client
from gpuyard_kernels.cpu.threads import granted_cores

LEAST_SPEED_UP, MOST_SHORTFALL = 3, 0.02


class Run(NamedTuple):
    seconds: float
    wordsim: float
    simlex: float


def scored(seconds: float, vectors: Any) -> Run:
    return Run(seconds, *(agreement(vectors.index_to_key, vectors.vectors, pairs) for pairs in (WORDSIM, SIMLEX)))


def run_gpuyard(client: Client, path: Path, architecture: str, seed: int) -> tuple[Run, Any]:
    """From before the upload until the outputs are stored."""
    from gensim.models import KeyedVectors

    began = time.perf_counter()
    job = client.submit("word2vec", data=path, architecture=architecture, seed=seed, resources={"device": "cpu"}).wait()
    seconds = time.perf_counter() - began
    if job.failure:
        raise SystemExit(job.failure["message"])
    (saved,) = job.download(path.parent, "vectors.bin")
    return scored(seconds, KeyedVectors.load_word2vec_format(saved, binary=True)), job


def run_gensim(path: Path, params: dict[str, Any], epochs: int, from_file: bool) -> Run:
    """Counting the words and training. Neither splitting a list of sentences nor saving is timed."""
    from gensim.models import Word2Vec

    text = {"corpus_file": str(path)} if from_file else {"sentences": [*map(str.split, path.read_text().splitlines())]}
    shared = {name: params[name] for name in ("window", "min_count", "negative", "sample", "seed")}
    named = {"vector_size": params["dimensions"], "alpha": params["learning_rate"], "epochs": epochs}
    began = time.perf_counter()
    model = Word2Vec(**text, **shared, **named, sg=params["architecture"] == "skipgram", workers=granted_cores())
    return scored(time.perf_counter() - began, model.wv)


def report(client: Client, path: Path, architecture: str, seed: int) -> bool:
    ours, job = run_gpuyard(client, path, architecture, seed)
    params, epochs = job.data["spec"]["params"], job.result["epochs"]
    words = job.result["words"] * epochs
    peers = {
        "gensim, from a file": run_gensim(path, params, epochs, from_file=True),
        "gensim, from a list": run_gensim(path, params, epochs, from_file=False),
    }
    runs = {"gpuyard, in the job": ours._replace(seconds=words / job.result["words_per_second"])}
    print(f"\n{architecture}: {job.result['vocabulary']:,} words, {epochs} epochs of {job.result['words']:,}")
    for title, run in (runs | {"gpuyard, from submit": ours} | peers).items():
        print(
            f"  {title:21}{run.seconds:7.2f} s{words / run.seconds:12,.0f} words a second"
            f"   WordSim-353 {run.wordsim:.3f}   SimLex-999 {run.simlex:.3f}"
        )
    speed_up = min(run.seconds for run in peers.values()) / runs["gpuyard, in the job"].seconds
    print(f"  {speed_up:.1f}x the words a second of the faster gensim")
    least = sum(run.wordsim for run in peers.values()) / len(peers) - MOST_SHORTFALL
    targets = {f"WordSim-353 at most {MOST_SHORTFALL} below gensim's mean": ours.wordsim >= least}
    if architecture == "skipgram":
        targets[f"at least {LEAST_SPEED_UP}x gensim's words a second"] = speed_up >= LEAST_SPEED_UP
    return report_targets(targets)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.word2vec", description=__doc__)
    parser.add_argument("--architectures", nargs="+", choices=["skipgram", "cbow"], default=["skipgram", "cbow"])
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    if not GCIDE.exists():
        raise SystemExit(f"This benchmark needs {GCIDE}.")
    print(f"{granted_cores()} cores.")
    with tempfile.TemporaryDirectory() as folder, local_stack(quiet=True) as client:
        path = Path(folder, "gcide.txt")
        path.write_bytes(lzma.decompress(GCIDE.read_bytes()))
        # Waits for the worker, which may have to compile its kernels.
        client.submit("word2vec", data=path, epochs=1, dimensions=1, resources={"device": "cpu"}).wait()
        met = [report(client, path, architecture, options.seed) for architecture in options.architectures]
    return 0 if all(met) else 1


if __name__ == "__main__":
    raise SystemExit(main())
