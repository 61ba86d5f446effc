"""Runs the `predict` kind."""

from typing import Any

from gpuyard_core.data.formats.table_writer import write_table
from gpuyard_kernels import kmeans
from gpuyard_kinds import report
from gpuyard_kinds.context import Context
from gpuyard_kinds.kmeans import clusters
from gpuyard_kinds.predict.schema import PredictParams
from gpuyard_kinds.shared.models import KmeansModel, read_model, read_tensors

warm = kmeans.warm


def run(context: Context) -> dict[str, Any]:
    params, (source,) = PredictParams.model_validate(context.task.params), context.inputs["model"]
    if not isinstance(model := read_model(source), KmeansModel):
        # It loads PyTorch.
        from gpuyard_kinds.predict import with_network

        return with_network.run(context, params, model)
    tensors, params = read_tensors(source), params.reading_for(model)
    data = context.read_encoded("data", params, like=model.as_matrix())
    with context.translating_errors(data.input_names):
        labels = kmeans.predict(
            data.values,
            tensors["centroids"],
            center=tensors["center"],
            scale=tensors["scale"],
            metric=model.metric,
            missing=model.missing,
            one_hot=data.one_hot,
            on_note=context.notes.append,
            **context.hardware(),
        )
    found = clusters.Clusters(data, labels, tensors["centroids"], tensors["scale"], model.metric, params.na_values)
    context.notes += found.notes()
    context.save_array("predictions.npy", labels)
    if data.kept is not None:
        write_table(context.task.outputs / "predictions.csv", data.output_table(), {"prediction": labels})
    found.write_table(context.task.outputs)
    report.write(context, {"clusters": model.clusters, "rows": len(labels)}, **found.view())
    return {"rows": len(labels)}
