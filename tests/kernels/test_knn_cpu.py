import json
import os
import platform

import numpy as np
import pytest

from gpuyard_kernels import knn
from gpuyard_kernels.errors import BadInputError
from gpuyard_kernels.knn.cpu import kd_tree
from tests.kernels.knn_cases import METRICS, SearchCases, split, whole_numbers
from tests.kernels.knn_properties import check_drawn_searches
from tests.kernels.knn_reference import assert_same_bits, assert_same_ties, assert_search
from tests.kernels.reference import blobs
from tests.kernels.test_warm import run_python

_FORK_SERVER = """
import gc, json, os, sys
import numpy as np
from gpuyard_kernels import knn

threads = lambda: len(os.listdir("/proc/self/task"))
before = threads()
knn.warm()
from numba.core.dispatcher import Dispatcher

kernels = [each for each in gc.get_objects() if isinstance(each, Dispatcher)]
loaded = lambda: {*sys.modules, *(f"{each}{signature}" for each in kernels for signature in each.signatures)}
warm = loaded()
report = {"threads": threads() - before, "cupy": "cupy" in sys.modules}
report["compiled"] = [each.__name__ for each in kernels if each.stats.cache_misses]
points = np.random.default_rng(0).random((5000, 40))
points.flags.writeable = False
for columns in (1, 3, 40):
    knn.search(points[:, :columns], 1, threads=2)
    knn.search(np.asfortranarray(points[:, :columns], "f4"), 5, queries=points[:7, :columns], metric="cosine")
print(json.dumps({**report, "late": sorted(loaded() - warm)}))
"""

_PEAK = """
import re, sys
import numpy as np
from gpuyard_kernels import knn

status = lambda name: 1024 * int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
knn.warm()
big = np.load({path!r}, mmap_mode="r")
small = np.random.default_rng(1).random((({small}), big.shape[1]), np.float32)
open("/proc/self/clear_refs", "w").write("5")
before = status("VmRSS")
knn.search({points}, 4, queries={queries}, memory={memory})
print(status("VmHWM") - before)
"""


@pytest.fixture
def device():
    return "cpu"


@pytest.fixture
def everything_in_a_tree(monkeypatch):
    monkeypatch.setattr(kd_tree, "_TREE_QUERIES", 1)
    monkeypatch.setattr(kd_tree, "_TREE_LEAST_ROWS", 0)


class TestOnTheCpu(SearchCases):
    pass


@pytest.mark.usefixtures("everything_in_a_tree")
class TestWithNarrowRowsInATree(SearchCases):
    pass


def test_matches_brute_force_over_drawn_shapes(device):
    check_drawn_searches(device, examples=60)


@METRICS
@pytest.mark.parametrize("columns", [1, 2, 3, 8])
def test_a_deep_tree_gives_the_scans_bits(columns, metric, monkeypatch, everything_in_a_tree):
    points = blobs(6000, columns).round(2)
    in_a_tree = assert_search(points, 11, None, metric, lines=np.arange(0, 6000, 60))
    monkeypatch.setattr(kd_tree, "TREE_COLUMNS", 0)
    assert_same_bits(in_a_tree, knn.search(points, 11, metric=metric))


def test_a_deep_tree_of_a_few_rows_copies_gives_the_first_copies():
    points = whole_numbers(60_000, 2, 3).astype(np.float32)
    assert_same_ties(points, 3, points[:5000] + 0.5, lines=np.arange(0, 5000, 500))


@pytest.mark.parametrize(
    ("rows", "queries", "columns"), [(9000, 2, 20), (9000, 40, 3), (999, 700, 20), (5000, 4100, 3)]
)
def test_the_bits_are_the_same_whatever_the_threads_and_chunks(rows, queries, columns, monkeypatch):
    points, queries = (each.round() for each in split(rows, queries, columns))
    alone = assert_search(points, 13, queries, lines=np.arange(2), threads=1)
    monkeypatch.setattr("gpuyard_kernels.cpu.threads._WORK_PER_THREAD", 1)
    for threads, memory in ((2, None), (7, None), (3, 200_000)):
        assert_same_bits(knn.search(points.astype("f2"), 13, queries=queries, threads=threads, memory=memory), alone)


def test_rows_past_2_to_the_31_values_are_reached(tmp_path):
    # A sparse file, of which only 600 rows are touched.
    wide = np.memmap(tmp_path / "sparse", np.float32, "w+", shape=(600, 2**22))[:, :9]
    wide[:] = blobs(600, 9)
    assert_search(wide, 3)


@pytest.mark.parametrize(
    ("columns", "small", "points", "queries"),
    [(64, 100, "big", "small"), (4, 4096, "big[:2**21]", "small"), (64, 100, "small", "big")],
)
def test_a_file_4_times_the_limit_is_searched_within_it(columns, small, points, queries, tmp_path):
    path, memory = tmp_path / "big.npy", 2**25
    np.save(path, np.random.default_rng(0).random((memory // columns, columns), np.float32))
    program = _PEAK.format(path=str(path), small=small, points=points, queries=queries, memory=memory)
    assert int(run_python(program)) < memory


def test_a_second_process_warms_from_disk_with_no_thread_and_then_loads_nothing_more():
    knn.warm()
    assert json.loads(run_python(_FORK_SERVER)) == {"threads": 0, "cupy": False, "compiled": [], "late": []}


def test_a_processor_without_avx512_gives_the_same_bits():
    program = (
        "import numpy as np; from gpuyard_kernels import knn;"
        "print([each.tolist() for each in knn.search(np.random.default_rng(0).random((300, 37)), 3)])"
    )
    plain = {"NUMBA_CPU_NAME": platform.machine().replace("x86_64", "x86-64").replace("aarch64", "generic")}
    found = json.loads(run_python(program, env={**os.environ, **plain, "NUMBA_CPU_FEATURES": ""}))
    assert_same_bits([*map(np.array, found)], knn.search(np.random.default_rng(0).random((300, 37)), 3))


def test_fp16_is_exact_on_the_cpu_and_says_so():
    notes = []
    assert_search(blobs(50, 3), 2, precision="fp16", on_note=notes.append)
    assert notes == ["precision fp16 changes nothing on the CPU, which keeps no copy of the data to halve."]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"neighbors": 0}, "neighbors must be a whole number of at least 1, not 0"),
        ({"neighbors": 1025}, "neighbors must be at most 1,024, not 1,025"),
        ({"neighbors": 9}, "9 neighbors is more than the 8 other rows of the data"),
        ({"neighbors": 10, "queries": [[1, 2]]}, "10 neighbors is more than the 9 rows of the data"),
        ({"metric": "l1"}, "metric must be one of 'l2', 'cosine', 'inner_product', not 'l1'"),
        ({"queries": [[1, 2, 3]]}, "the queries have 3 columns, but the data has 2"),
        ({"queries": [1, 2]}, "queries must have 2 dimensions"),
        ({"queries": np.empty((0, 2))}, "queries has no rows"),
        ({"queries": [["a", "b"]]}, "queries must be real numbers"),
    ],
)
def test_bad_parameters_are_refused_by_name(options, message):
    with pytest.raises(BadInputError, match=message):
        knn.search(blobs(9, 2), **{"neighbors": 1, **options})
