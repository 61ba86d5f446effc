"""Runs the `cnn` kind."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from gpuyard_core.data.datasets.labelled_images import Images
from gpuyard_core.data.formats.image_files import holds_image_files
from gpuyard_core.data.source import Source
from gpuyard_kernels.nets import onnx_export
from gpuyard_kernels.nets.lenet import LeNet
from gpuyard_kinds import report
from gpuyard_kinds.cnn.schema import CnnParams, read_labelled
from gpuyard_kinds.context import Context
from gpuyard_kinds.shared.models import read_tensors
from gpuyard_kinds.shared.models.networks import CnnModel
from gpuyard_kinds.shared.networks import image_grid, training
from gpuyard_kinds.shared.networks.evaluation import Evaluation
from gpuyard_kinds.shared.networks.output_head import aim_of, hold_out


def run(context: Context) -> dict[str, Any]:
    params, sources = CnnParams.model_validate(context.task.params), context.inputs
    images = read_labelled("data", sources, params, None, preview=False)
    assert images.target is not None
    context.notes += images.notes
    split = hold_out(images.target, params.validation, params.seed)
    aim = aim_of(images.target, split.training, params, context.notes)
    sample = training.sample_of(images.pixels, split.training, params.seed).reshape(-1, images.shape[2])
    shape = params.model_dump(include={"channels", "hidden", "target"})
    model = CnnModel(shape=images.shape, classes=aim.classes, brightest=np.abs(sample).max(), **shape)
    network, deviation = _network(model, params.seed), sample.std(axis=0, dtype=np.float64)
    network.start_at(aim.shares)
    network.mean.copy_(torch.tensor(sample.mean(axis=0, dtype=np.float64)))
    network.deviation.copy_(torch.tensor(np.where(deviation > 0, deviation, 1)))
    test = read_labelled("test", sources, params, images.shape, preview=False) if "test" in sources else None
    if test:
        test = in_units_of(model, test, sources["test"])
        context.notes += [f"test: {note}" for note in test.notes]
    with training.opened(context) as device:
        arrays = [images.pixels, aim.encoded(images.target)]
        history = training.Lesson(context, params, device).give(network, arrays, split, context.last_checkpoint())
        if not context.disband():
            return {}
        aim = aim.calibrated(network, images.pixels, images.target, split, device)
        evaluation = Evaluation(network, aim, device, context.notes)
        evaluation.on_held_out(images.pixels, images.target, split)
        if test and test.target:
            evaluation.on_test(test.pixels, test.target)
    model = model.model_copy(update=aim.for_model())
    model.write(context.task.outputs / "model.safetensors", tensors := training.tensors_of(network))
    graph, head = onnx_export.of_lenet(network, model.brightest)
    graph.classify(head, model.labels(), model.class_weights)
    metadata = {"classes": json.dumps(model.classes, ensure_ascii=False)}
    (context.task.outputs / "model.onnx").write_bytes(graph.serialized(metadata))
    others = {"loss": history.loss, "rows": images.count, **training.figures_of(history)}
    filters = image_grid.mosaic(tensors["convolutions.0.weight"][:60].transpose(0, 2, 3, 1), 10, signed=True)
    view: dict[str, Any] = {
        "baselines": evaluation.baselines,
        "views": evaluation.views,
        "curves": training.curves_of(history, with_accuracy=not aim.class_weights),
    }
    report.write(context, evaluation.figures | others, model=model, filters=filters, **view)
    return evaluation.result(others)


def load(model: CnnModel, source: Source) -> LeNet:
    return training.loaded(lambda: _network(model), read_tensors(source), source)


def in_units_of(model: CnnModel, images: Images, sources: Sequence[Source]) -> Images:
    """Image files have no units to choose, so they are brought to a model's 0 to 1. Others are refused."""
    brightest = training.brightest_of(images.pixels)
    top = 255 if brightest <= 255 else 65_535
    if model.brightest <= 1 < brightest <= top and holds_image_files(sources) and training.in_other_units(brightest, 1):
        blocks = training.converted(lambda block: block.astype(np.float32) / top, images.pixels)
        notes = [*images.notes, f"Pixels were divided by {top:,}, since the model's went up to {model.brightest:g}"]
        images = replace(images, pixels=training.gathered(blocks, images.pixels.shape[1]), notes=notes)
        brightest /= top
    training.check_units(images.file, brightest, model.brightest)
    return images


def _network(model: CnnModel, seed: int = 0) -> LeNet:
    return LeNet(model.shape, model.channels, model.hidden, len(model.classes), seed)
