"""Runs the `kmeans` kind."""

import json
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from safetensors.numpy import save

from gpuyard_core.data import read_like, read_matrix, warm_readers
from gpuyard_core.data.matrix import Matrix
from gpuyard_core.data.options import TableOptions
from gpuyard_core.data.writing import with_column, write_table
from gpuyard_core.errors import BadInputError
from gpuyard_core.kinds.kmeans import KmeansParams
from gpuyard_core.wording import counted, listed
from gpuyard_kernels import errors, kmeans
from gpuyard_worker.kinds import kmeans_report
from gpuyard_worker.kinds.context import Context

MODEL_FORMAT = 1


def warm() -> None:
    kmeans.warm()
    warm_readers()


def run(context: Context) -> dict[str, Any]:
    params, sources = KmeansParams.model_validate(context.task.params), context.task.inputs["data"]
    data, file = read_matrix(sources, params), listed((source.name for source in sources), 3)
    context.notes += data.notes
    rows, columns = data.values.shape
    print(f"Read {counted(rows, 'row')} of {counted(columns, 'column')} from {file}.")
    moves: list[int] = []

    def on_iteration(iteration: int, moved_rows: int, shift: float) -> None:
        moves.append(moved_rows)
        print(f"Iteration {iteration}: {counted(moved_rows, 'row')} moved.")
        context.progress(iteration, params.max_iter, "iterations")

    try:
        fit = kmeans.fit(
            data.values,
            **params.model_dump(exclude=set(TableOptions.model_fields)),
            centroids=_read_start(context, data, params) if "centroids" in context.task.inputs else None,
            device=context.device,
            threads=context.cpus,
            on_iteration=on_iteration,
        )
    except errors.BadInputError as error:
        raise _in_users_terms(error, file, data) from None
    print(f"{'Converged' if fit.converged else 'Stopped'} after {counted(fit.iterations, 'iteration')}.")
    sizes = np.bincount(fit.labels[fit.labels >= 0], minlength=params.clusters)
    context.notes += _remarks(data, fit, sizes, params)
    result = {
        "inertia": fit.inertia,
        "mean_distance": fit.mean_distance,
        "iterations": fit.iterations,
        "converged": fit.converged,
        "rows": rows,
        "columns": columns,
    }
    _write(context, data, fit, params)
    kmeans_report.write(context, data, fit.centroids, sizes, moves, result)
    return result


def _read_start(context: Context, data: Matrix, params: KmeansParams) -> NDArray[Any]:
    """The starting centroids, their columns matched to the data's by name where both have names."""
    (source,) = context.task.inputs["centroids"]
    values = read_like(source, data, TableOptions(decimal=params.decimal)).values
    if len(values) != params.clusters:
        raise BadInputError(f"{source.name} has {counted(len(values), 'row')}, but clusters is {params.clusters}")
    if not np.isfinite(values).all():
        raise BadInputError(f"{source.name} has a missing or infinite value")
    return values


def _in_users_terms(error: errors.BadInputError, file: str, data: Matrix) -> BadInputError:
    row = "" if error.row is None else f", row {error.row + 1}"
    if error.column is None:
        return BadInputError(f"{file}: {error}")
    return BadInputError(f"{file}{row}, column '{data.names[error.column]}' {error.problem}")


def _remarks(data: Matrix, fit: Any, sizes: NDArray[Any], params: KmeansParams) -> list[str]:
    remarks = []
    if skipped := len(fit.labels) - int(sizes.sum()):
        remarks.append(f"{counted(skipped, 'row')} with a missing value skipped, and labelled -1")
    if empty := int((sizes == 0).sum()):
        remarks.append(f"{counted(empty, 'cluster')} left empty: the data may have fewer distinct rows than clusters")
    if not params.standardize and (dominant := data.dominant_column()):
        share = f"Column '{dominant[0]}' has {int(100 * dominant[1])}% of the variance, so it decides the clusters"
        remarks.append(f"{share}; `standardize` gives every column equal weight")
    if not fit.converged:
        remarks.append(f"Stopped at max_iter ({params.max_iter}) before converging")
    return remarks


def _write(context: Context, data: Matrix, fit: Any, params: KmeansParams) -> None:
    outputs = context.task.outputs
    np.save(outputs / "centroids.npy", fit.centroids)
    np.save(outputs / "labels.npy", fit.labels)
    described = {"format": MODEL_FORMAT, "kind": "kmeans", "columns": data.names, "named": data.named}
    metadata = {"gpuyard": json.dumps({**described, "metric": "l2", "missing": params.missing})}
    tensors = {"centroids": fit.centroids, "center": fit.center, "scale": fit.scale}
    (outputs / "model.safetensors").write_bytes(
        save({k: np.ascontiguousarray(v) for k, v in tensors.items()}, metadata)
    )
    if data.kept is not None:
        write_table(outputs / "centroids.csv", pa.table(list(fit.centroids.T), data.names))
        labels = outputs / ("labels.parquet" if data.format == "Parquet" else "labels.csv")
        write_table(labels, with_column(data.kept, "cluster", fit.labels))
