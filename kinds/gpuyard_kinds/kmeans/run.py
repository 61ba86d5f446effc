"""Runs the `kmeans` kind."""

import math
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gpuyard_core.data.datasets.one_hot import read_points
from gpuyard_core.data.formats.detection import warm_readers
from gpuyard_core.data.formats.table_writer import write_table
from gpuyard_core.data.options import TableOptions
from gpuyard_core.data.tables.matrix import Matrix
from gpuyard_core.errors import BadInputError
from gpuyard_core.formatting import counted
from gpuyard_core.line_chart import LineChart, lay_out
from gpuyard_kernels import kmeans
from gpuyard_kinds import report
from gpuyard_kinds.context import Context
from gpuyard_kinds.kmeans import clusters
from gpuyard_kinds.kmeans.schema import KmeansParams, start_fault, weights_fault
from gpuyard_kinds.shared.models import KmeansModel, TrainingTable


def warm() -> None:
    kmeans.warm()
    warm_readers()


def run(context: Context) -> dict[str, Any]:
    params = KmeansParams.model_validate(context.task.params)
    data = context.read_encoded("data", params)
    start, weights = _read_start(context, data, params), _read_weights(context, data, params)
    saved = context.last_checkpoint()
    moves: list[int] = saved.pop("moves").tolist() if saved else []
    if saved:
        context.log_once(f"Resuming after {counted(len(moves), 'iteration')}.")

    def on_iteration(iteration: int, moved_rows: int, shift: float) -> None:
        moves.append(moved_rows)
        context.log_once(f"Iteration {iteration}: {counted(moved_rows, 'row')} moved.")
        context.progress(iteration, params.max_iter, "iterations")

    with context.translating_errors(data.input_names):
        fit = kmeans.fit(
            data.values,
            **params.model_dump(exclude=set(TableOptions.model_fields)),
            **context.hardware(),
            one_hot=data.one_hot,
            centroids=start,
            weights=weights,
            on_iteration=on_iteration,
            on_checkpoint=lambda state: context.checkpoint(lambda: {**state(), "moves": np.array(moves)}),
            resume=saved,
            gang=context.gang,
        )
    if not context.end_shared_work():
        return {}
    print(f"{'Converged' if fit.converged else 'Stopped'} after {counted(fit.iterations, 'iteration')}.")
    found = clusters.Clusters(data, fit.labels, fit.centroids, fit.scale, params.metric, params.na_values)
    context.notes += [*fit.notes, *found.notes(), *_remarks(found, fit, params, start is not None)]
    result = {
        "inertia": fit.inertia,
        "mean_distance": fit.mean_distance,
        "iterations": fit.iterations,
        "converged": fit.converged,
        "rows": len(data.values),
        "columns": data.values.shape[1],
    }
    _write(context, data, fit, params)
    found.write_table(context.task.outputs)
    convergence = _convergence_chart(moves, params.restarts) if moves else None
    report.write(context, {"clusters": params.clusters, **result}, **found.view(), moves=moves, convergence=convergence)
    return result


def _read_start(context: Context, data: Matrix, params: KmeansParams) -> NDArray[Any] | None:
    if "centroids" not in context.inputs:
        return None
    start = read_points(context.inputs["centroids"], params.for_other_inputs(), False, like=data)
    values, file = context.note_reading("centroids", start).values, context.files("centroids")
    if fault := start_fault(file, len(values), params.clusters):
        raise BadInputError(fault)
    if not np.isfinite(values).all():
        raise BadInputError(f"{file} has a missing or infinite value")
    return values


def _read_weights(context: Context, data: Matrix, params: KmeansParams) -> NDArray[Any] | None:
    if "weights" not in context.inputs:
        return None
    values, file = context.read("weights", params.for_other_inputs()).values, context.files("weights")
    if fault := weights_fault(file, values.shape, len(data.values)):
        raise BadInputError(fault)
    return values[:, 0]


def _remarks(found: clusters.Clusters, fit: kmeans.Fit, params: KmeansParams, has_start: bool) -> list[str]:
    remarks = []
    if empty := int((found.sizes == 0).sum()):
        remarks.append(f"{counted(empty, 'cluster')} left empty: the data may have fewer distinct rows than clusters")
    if params.metric == "l2" and not params.standardize:
        remarks += found.data.notes_on_scale()
    if not fit.converged:
        remarks.append(f"Stopped at max_iter ({params.max_iter}) before converging")
    if has_start and (params.init != "kmeans++" or (params.restarts > 1 and not params.refine)):
        remarks.append("The fit started from the given centroids, in place of `init` and its `restarts`")
    return remarks


def _write(context: Context, data: Matrix, fit: kmeans.Fit, params: KmeansParams) -> None:
    outputs = context.task.outputs
    context.save_array("centroids.npy", fit.centroids)
    context.save_array("labels.npy", fit.labels)
    model = KmeansModel(
        clusters=params.clusters,
        metric=params.metric,
        missing=params.missing,
        table=TrainingTable.of(data),
        categories=dict(data.categories) or None,
        na_values=params.na_values or None,
        encoding=params.encoding,
    )
    model.write(outputs / "model.safetensors", {"centroids": fit.centroids, "center": fit.center, "scale": fit.scale})
    if data.kept is not None:
        # Only a header tells one category's column from another's.
        header = data.named or bool(data.categories)
        write_table(outputs / "centroids.csv", pa.table(list(fit.centroids.T), data.names), header=header)
        labels = outputs / ("labels.parquet" if data.format == "Parquet" else "labels.csv")
        write_table(labels, data.output_table(), {"cluster": fit.labels})


def _convergence_chart(moves: list[int], restarts: int) -> LineChart:
    """On a log scale, with 0 one step below 1."""

    def height(moved: int) -> float:
        return math.log10(moved) + 1 if moved else 0

    title = "Rows that changed cluster in each iteration" + (", one start after another" if restarts > 1 else "")
    labels = [0, *(10**power for power in range(math.ceil(math.log10(max(*moves, 2))) + 1))]
    points = [(iteration, height(moved)) for iteration, moved in enumerate(moves, 1)]
    return lay_out(title, "iteration", {title: points}, grid={height(label): label for label in labels})
