"""Runs a `means` job, on a worker."""

from typing import Any

import numpy as np

from gpuyard_kinds import report
from gpuyard_kinds.context import Context
from gpuyard_means.schema import MeansParams


def run(context: Context) -> dict[str, Any]:
    params = MeansParams.model_validate(context.task.params)
    table = context.read("data", params)
    values = np.abs(table.values) if params.absolute else table.values
    means = np.nanmean(values, axis=0, dtype=np.float64)
    context.save_array("means.npy", means)
    result = {"rows": len(values)}
    report.write(context, result, means=zip(table.names, means.tolist(), strict=True))
    return result
