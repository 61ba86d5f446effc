import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import gpuyard_kernels
from gpuyard_kernels import kmeans

PACKAGE = Path(gpuyard_kernels.__file__).parent

_FORK_SERVER = """
import gc, json, os, sys
import numpy as np
from gpuyard_kernels import kmeans

threads = lambda: len(os.listdir("/proc/self/task"))
before = threads()
kmeans.warm()
from numba.core.dispatcher import Dispatcher

kernels = [each for each in gc.get_objects() if isinstance(each, Dispatcher)]
loaded = lambda: {*sys.modules, *(f"{each}{signature}" for each in kernels for signature in each.signatures)}
warm = loaded()
report = {"threads": threads() - before, "cupy": "cupy" in sys.modules}
report["compiled"] = [each.__name__ for each in kernels if each.stats.cache_misses]
if os.fork() == 0:
    points = np.random.default_rng(0).random((40_000, 20))
    points[5, 5] = np.nan
    frozen = np.asfortranarray(points, np.float32)
    frozen.flags.writeable = False
    kmeans.fit(points, 20, max_iter=3, threads=2, standardize=True)
    kmeans.fit(frozen, 3, max_iter=3, init="random", missing="mean")
    kmeans.fit(np.ones((9, 1), int), 4)
    kmeans.fit(frozen[:1], 1)
    kmeans.fit(frozen, 70, init="afkmc2", metric="cosine", precision="fp16", weights=points[:, 0], max_iter=2)
    kmeans.fit((9 * points[6:]).astype(np.uint8), 1100, max_iter=1, memory=2**20)
    saved = []
    kmeans.fit(points, 3, restarts=2, max_iter=2, on_checkpoint=lambda save: saved.append(save()))
    kmeans.fit(points, 3, restarts=2, max_iter=2, resume=saved[0])
    kmeans.fit([[1e30], [0], [1], [1.6e30]], 2, centroids=[[0], [3e30]])
    kmeans.predict(frozen, points[:5], metric="cosine")
    kmeans.fit(frozen, 2, centroids=frozen[:2], max_iter=1)
    print(json.dumps({**report, "late": sorted(loaded() - warm)}), flush=True)
    os._exit(0)
os.wait()
"""

_ONE_KERNEL = """
import numpy as np
from gpuyard_kernels.kmeans.cpu.engine import CpuTable
from gpuyard_kernels.settings import check_settings
table = CpuTable(np.ones((10, 1)), check_settings(None, "cpu", "fp32", 1, None, None, None), "auto")
print(table.moments(np.zeros(1), np.ones(1), None).total[0])
"""


def run_python(program, **options):
    return subprocess.run(
        [sys.executable, "-c", program], stdout=subprocess.PIPE, text=True, check=True, **options
    ).stdout


def test_a_second_process_warms_from_disk_with_no_thread_and_its_fork_loads_nothing_more():
    kmeans.warm()
    assert json.loads(run_python(_FORK_SERVER)) == {"threads": 0, "cupy": False, "compiled": [], "late": []}


def test_the_disk_cache_follows_a_change_to_an_intrinsic_in_another_file(tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / PACKAGE.name, ignore=shutil.ignore_patterns("__pycache__"))
    options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(tmp_path)}}
    assert float(run_python(_ONE_KERNEL, **options)) == 10
    simd = copy / "cpu" / "simd.py"
    simd.write_text(simd.read_text().replace("doubles_at = _pointer_to(types.float64)", "doubles_at = floats_at"))
    assert float(run_python(_ONE_KERNEL, **options)) != 10
