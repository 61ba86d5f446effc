"""Loads a large CSV beside DuckDB, and Parquet beside pyarrow. Exits with 1 if a target is missed."""

import argparse
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet

from gpuyard_core.data.datasets.description import describe, preview_matrix
from gpuyard_core.data.datasets.matrices import read_matrix
from gpuyard_core.data.formats.detection import warm_readers
from gpuyard_core.data.options import TableOptions
from gpuyard_core.data.source import Source

COLUMNS = 50


def write_csv(path: Path, size: float, labelled: bool) -> None:
    """Numbers of seven digits. With `labelled`, each row starts with a quoted text, as an export's would."""
    rows = np.random.default_rng(0).normal(0, 100, (20_000, COLUMNS))
    label = '"Item {}, boxed",' * labelled
    block = "".join(label.format(at) + ",".join(f"{x:.7g}" for x in row) + "\n" for at, row in enumerate(rows))
    with path.open("w") as file:
        print("name," * labelled + ",".join(f"x{at}" for at in range(COLUMNS)), file=file)
        for _ in range(round(size / len(block))):
            file.write(block)


def write_parquet(path: Path, size: float, embedded: bool) -> None:
    """With pyarrow's defaults. With `embedded`, a row is a text and a list of 384 float32."""
    random, rows = np.random.default_rng(0), int(size / (4 * 384 if embedded else 8 * COLUMNS))
    if embedded:
        vectors = pa.FixedSizeListArray.from_arrays(random.standard_normal(rows * 384, np.float32), 384)
        table = pa.table({"name": [f"Item {at}" for at in range(rows)], "embedding": vectors})
    else:
        table = pa.table({f"x{at}": random.normal(0, 100, rows) for at in range(COLUMNS)})
    pyarrow.parquet.write_table(table, path)


def with_gpuyard(path: Path) -> int:
    return read_matrix([Source(path.name, path)], TableOptions()).values.nbytes


def with_duckdb(path: Path) -> int:
    connection = duckdb.connect(config={"threads": len(os.sched_getaffinity(0))})
    connection.execute("SET enable_progress_bar = false")
    return connection.read_csv(str(path)).to_arrow_table().nbytes


def with_pyarrow(path: Path) -> int:
    return pyarrow.parquet.read_table(path).nbytes


def with_pyarrow_as_array(path: Path) -> int:
    """As far as gpuyard takes it: one array, with each row's numbers together."""
    table = pyarrow.parquet.read_table(path)
    if "embedding" in table.column_names:
        return table["embedding"].combine_chunks().flatten().to_numpy().nbytes
    return np.ascontiguousarray(table.to_pandas().to_numpy()).nbytes


def preview(path: Path) -> int:
    return describe(preview_matrix([Source(path.name, path)], TableOptions())).rows


def measure(read: Callable[[Path], int], path: Path) -> tuple[float, int, int]:
    warm_readers()
    start = time.perf_counter()
    found = read(path)
    return time.perf_counter() - start, found, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def best_of_three(read: Callable[[Path], int], path: Path) -> tuple[float, int, int]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        return min(pool.submit(measure, read, path).result() for _ in range(3))


CASES = [
    (f"CSV, {COLUMNS} numbers a row", write_csv, False, [with_duckdb]),
    (f"CSV, {COLUMNS} numbers and a quoted text", write_csv, True, [with_duckdb]),
    (f"Parquet, {COLUMNS} numbers a row", write_parquet, False, [with_pyarrow, with_pyarrow_as_array]),
    ("Parquet, a text and a list of 384 numbers", write_parquet, True, [with_pyarrow, with_pyarrow_as_array]),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=2)
    parser.add_argument("--only", choices=["CSV", "Parquet"], default="")
    given, missed = parser.parse_args(), False
    for name, write, training_options, peers in (case for case in CASES if case[0].startswith(given.only)):
        with tempfile.TemporaryDirectory() as folder:
            # A child's peak memory starts at its parent's.
            with ProcessPoolExecutor(1) as pool:
                pool.submit(write, path := Path(folder, "table"), given.gigabytes * 1e9, training_options).result()
            (ours, array, peak), (described, *_) = (best_of_three(read, path) for read in (with_gpuyard, preview))
            theirs = {peer.__name__.replace("_", " "): best_of_three(peer, path)[0] for peer in peers}
        ratios = ", ".join(f"{ours / seconds:.2f}x the {seconds:.2f} s {peer}" for peer, seconds in theirs.items())
        limit = 1.5 * array + 500e6
        print(
            f"{name}: {ours:.2f} s, {ratios}; peak {peak / 1e6:,.0f} MB for an "
            f"array of {array / 1e6:,.0f} MB (limit {limit / 1e6:,.0f}); described in {described:.2f} s"
        )
        missed |= ours > 1.5 * min(theirs.values()) or peak > limit or described > 1
    sys.exit(missed)


if __name__ == "__main__":
    main()
