"""The peers' speed is mostly their BLAS's, and an OpenBLAS that does not know the processor picks slow code."""

import os
from pathlib import Path


def load_peers_on_their_best_blas() -> str:
    """Names the code that each BLAS chose. FAISS's wheel, left alone, takes a recent processor for one of 2007."""
    flags = Path("/proc/cpuinfo").read_text().split()
    for flag, kernels in (("avx2", "Haswell"), ("avx512vl", "SkylakeX")):
        if flag in flags:
            os.environ["OPENBLAS_CORETYPE"] = kernels
    import faiss  # noqa: F401
    import sklearn.cluster  # noqa: F401
    from threadpoolctl import threadpool_info

    libraries = [each for each in threadpool_info() if each["user_api"] == "blas"]
    return ", ".join(sorted(f"{Path(each['filepath']).parent.name}: {each.get('architecture')}" for each in libraries))
