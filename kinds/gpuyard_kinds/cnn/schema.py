"""The `cnn` kind's schema, and how its inputs are read, both at submit and on a worker."""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Annotated

from pydantic import Field

from gpuyard_core.data.datasets.description import Description
from gpuyard_core.data.datasets.image_files import Images, Shape
from gpuyard_core.data.datasets.labelled_images import ImageOptions, read_images, with_labels
from gpuyard_core.data.options import TableOptions
from gpuyard_core.data.source import Source
from gpuyard_core.errors import BadInputError, InvalidError
from gpuyard_core.formatting import counted
from gpuyard_core.kinds import Estimate, Input, InputFiles, Kind, checking_input
from gpuyard_core.kinds.input_files import reading_fields
from gpuyard_core.validation import Request
from gpuyard_kinds.shared.networks import schema as networks
from gpuyard_kinds.shared.networks.schema import BatchSize, ClassChoice, ColumnName, Sizes, TrainingParams

_LABELS = {"data": "labels", "test": "test_labels"}


class _Shape(Request):
    target: ColumnName | None = None
    """For rows of pixels, the column of labels."""
    channels: Annotated[Sizes, Field(min_length=1)] = [20, 50]
    """For each 5 x 5 convolution, how many channels it makes. Each is followed by 2 x 2 max pooling."""
    hidden: Sizes = [500]
    """The size of each dense layer after those."""
    shape: Annotated[Sizes, Field(min_length=2, max_length=3)] | None = None
    """Such as 28x28, or 32x32x3 with colours. By default a row of pixels is square, and files shrink to 64 a side."""
    batch_size: BatchSize = 100
    """Images in a step."""


class CnnParams(TableOptions, ClassChoice, TrainingParams, _Shape):
    """Parameters of the cnn kind."""


def read_labelled(
    name: str, sources: Mapping[str, Sequence[Source]], params: CnnParams, like: Shape | None, preview: bool
) -> Images:
    """`name` is `data`, or `test` with the shape that it is to be `like`."""
    labels, options = sources.get(_LABELS[name]), params.for_other_inputs() if like else params
    how = ImageOptions(options, preview, params.target, required=not like, shape=like or params.shape)
    with checking_input(name) if preview else nullcontext():
        images = read_images(sources[name], replace(how, target=None) if labels and not like else how)
        if not (labels or images.target):
            choices = f"give {_LABELS[name]}, name their column in target, or put each class in a folder of its own"
            raise BadInputError(f"{images.file} has no labels; {choices}")
    with checking_input(_LABELS[name] if labels else name) if preview else nullcontext():
        images = with_labels(images, labels, how) if labels else images
        if images.target and not like:
            images.target.check(whole=images.exact and len(images.target.cells or ()) == images.count)
    return images


def described(images: Images) -> Description:
    height, width, colours = images.shape
    notes = [f"Images of {height} x {width}, in {counted(colours, 'colour')}", *images.notes]
    counts = {"rows": images.count, "rows_exact": images.exact, "width": math.prod(images.shape)}
    return Description(format="images", estimated=False, columns=[], notes=notes, **counts)


def estimate_of(shape: Shape, channels: Sequence[int], after: Sequence[int], batch_size: int, count: int) -> Estimate:
    """`after` are the sizes of the dense layers, the head among them."""
    areas = [math.ceil(shape[0] / 2**at) * math.ceil(shape[1] / 2**at) for at in range(len(channels) + 1)]
    convolutions = 25 * networks.dense([shape[2], *channels])
    activations = math.prod(shape) + sum(area * each for area, each in zip(areas, channels, strict=False)) + sum(after)
    parameters, row_bytes = convolutions + networks.dense([areas[-1] * channels[-1], *after]), 4 * math.prod(shape)
    return networks.of_network(parameters, activations, batch_size, count, row_bytes, 0)


def _examine(params: CnnParams, sources: InputFiles) -> Estimate:
    if "test_labels" in sources and "test" not in sources:
        raise InvalidError({"inputs.test": "is required with test_labels"})
    reading = reading_fields(params, "target", "shape")
    images = sources.read_once(read_labelled, "data", dict(sources), reading, None, True)
    inputs = {"data": described(images)}
    if "test" in sources:
        inputs["test"] = described(sources.read_once(read_labelled, "test", dict(sources), reading, images.shape, True))
    after = [*params.hidden, max(100, len(images.target.classes()) if images.target else 0)]
    count = sum(each.rows for each in inputs.values())
    return replace(estimate_of(images.shape, params.channels, after, params.batch_size, count), inputs=inputs)


CNN = Kind(
    name="cnn",
    description="Trains a convolutional network, LeNet by default, to classify images.",
    inputs={
        "data": Input(
            description="Images: IDX, .npy, rows of pixels, or files, loose or zipped, with a folder for each class.",
            required=True,
            images=True,
            shards=True,
        ),
        "labels": Input(description="One label for each image, where the data has none.", shards=True),
        "test": Input(description="More images, on which the finished model is measured.", shards=True),
        "test_labels": Input(description="Their labels.", shards=True),
    },
    params=CnnParams,
    outputs={**networks.NET_OUTPUTS, "model.onnx": "The same model, for any ONNX runtime."},
    examine=_examine,
    run="gpuyard_kinds.cnn.run",
    gpu="torch",
    in_gangs=True,
)
