"""Checks every kernel on the current card against float64. Workers run it on each card before any job."""

from gpuyard_kernels.cuda import build
from gpuyard_kernels.cuda.card import open_cards
from gpuyard_kernels.kmeans import selftest as kmeans_selftest
from gpuyard_kernels.kmeans.cuda.table import TENSOR_CORES
from gpuyard_kernels.knn import selftest as knn_selftest
from gpuyard_kernels.word2vec import selftest as word2vec_selftest


def check_card() -> list[str]:
    """Returns a sentence for each faster variant that failed, whose work the portable kernel then does.

    Raises CudaError, or whatever CuPy raises, if the card cannot be trusted with a job.
    """
    notes: list[str] = []
    with open_cards(None) as (card,):
        for source in build.sources((0, 0)):
            for name in build.kernel_names(source):
                card.load(source, name)
        kmeans_selftest.check(card)
        word2vec_selftest.check(card)
        knn_selftest.check(card, tensor_cores=False)
        # Last, so that a crash from here on is a variant's.
        for variant in (TENSOR_CORES, knn_selftest.TENSOR_CORES):
            variant.usable(card, notes.append)
        card.release_unused()
    return notes
