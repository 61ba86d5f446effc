"""Images and their labels: from arrays, from rows of pixels, or from image files."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuyard_core.data.datasets.examples import list_columns, read_examples
from gpuyard_core.data.datasets.image_files import Images, Shape, holds_image_files, read_image_files
from gpuyard_core.data.datasets.image_labels import joined, read_labels
from gpuyard_core.data.datasets.targets import Target, of_classes, target_of
from gpuyard_core.data.memory_map import ArrayBuilder, sample_rows, take_rows, windows
from gpuyard_core.data.options import TableOptions, training_options
from gpuyard_core.data.source import Source
from gpuyard_core.data.tables.columns import fold
from gpuyard_core.errors import BadInputError
from gpuyard_core.formatting import counted, listed


@dataclass(frozen=True)
class ImageOptions:
    options: TableOptions
    preview: bool
    # A table's column of labels. Unless it is `required`, a file may lack it.
    target: str | None = None
    required: bool = True
    # Height and width, and colours if they are known.
    shape: Sequence[int] | None = None


def read_images(sources: Sequence[Source], how: ImageOptions) -> Images:
    if holds_image_files(sources):
        return read_image_files(sources, how.shape, how.preview)
    file, target = sources[0].name, how.target
    options = training_options(how.options, for_test=not how.required)
    if target and not how.required and how.shape:
        seen = list_columns(sources, training_options(options, target=target if options.array is None else None)).matrix
        is_spare = seen.named or len(seen.columns) > math.prod(how.shape)
        target = target if is_spare and fold(target) in (fold(column.name) for column in seen.columns) else None
    examples = read_examples(sources, options, target, {}, how.preview, pixels=True)
    matrix, values = examples.matrix, examples.values(examples.numbers)
    if not examples.numbers:
        raise BadInputError(f"{file} has no columns of pixels")
    is_flat = len(matrix.entry_shape) < 2 or len(examples.numbers) != math.prod(matrix.entry_shape)
    shape, colours_first = _of_rows(file, values, how) if is_flat else _of_array(file, matrix.entry_shape, how.shape)
    return Images(
        file,
        pixels=_tidied(file, values, shape, colours_first),
        shape=shape,
        count=matrix.total_rows or len(values),
        exact=matrix.total_is_exact,
        target=_as_written(target_of(examples, "category")) if target else None,
        table=examples.table(None),
        notes=examples.notes,
    )


def _as_written(target: Target) -> Target:
    return replace(target, cells=replace(target.cells, as_written=True)) if target.cells else target


def with_labels(images: Images, sources: Sequence[Source], how: ImageOptions) -> Images:
    """From a file of one label for each image: a number, a name, or a row of zeros with a one.

    They go by a column of the image files' names if there is one, and else by their order.
    """
    file, options = sources[0].name, how.options.for_other_inputs()
    table, key, cells = read_labels(sources, options, how.target, images.names, how.preview)
    matrix = table.matrix
    if key and matrix.total_rows:
        # A preview of its first rows cannot tell which images have none.
        return replace(images, target=Target(file, cells))
    if key:
        target, notes = joined(table, key, cells, images.names)
        return replace(images, target=target, notes=[*images.notes, *notes])
    count = matrix.total_rows or len(table)
    if matrix.total_is_exact and images.exact and count != images.count:
        has_numbers = any(column.type != "text" for column in matrix.columns)
        if not has_numbers and options.header is None and matrix.named and count + 1 == images.count:
            # A column of names does not show whether its first is a heading. The count does.
            return with_labels(images, sources, replace(how, options=options.changed(header=False)))
        there = counted(images.count, "image")
        raise BadInputError(f"{file} has {counted(count, 'label')}, and {images.file} has {there}")
    order = "in the order of their names" if images.names == sorted(images.names) else "in the order given"
    note = f"{file} names no image files, so its labels go to them {order}: {listed(images.names, 5)}"
    return replace(
        images, target=of_classes(file, cells), notes=[*images.notes, note] if images.names else images.notes
    )


def _of_array(file: str, entry: tuple[int, ...], wanted: Sequence[int] | None) -> tuple[Shape, bool]:
    """An image's shape, and whether the file has its colours first."""
    choices: list[tuple[Shape, bool]] = []
    if len(entry) == 2:
        choices = [((entry[0], entry[1], 1), False)]
    elif len(entry) == 3:
        choices = [((entry[0], entry[1], entry[2]), False), ((entry[1], entry[2], entry[0]), True)]
    fitting = [each for each in choices if _agrees(each[0], wanted)]
    if not fitting:
        expected = "height x width, with or without colours" if wanted is None else _spelt(wanted)
        raise BadInputError(f"{file} has images of {_spelt(entry)}, and they should be {expected}")
    return min(fitting, key=lambda each: each[0][2])


def _of_rows(file: str, values: NDArray[Any], how: ImageOptions) -> tuple[Shape, bool]:
    width, wanted = values.shape[1], how.shape
    choices = [(side, side, colours) for colours in (1, 3) if (side := math.isqrt(width // colours)) > 1]
    if wanted:
        choices = [(wanted[0], wanted[1], colours) for colours in wanted[2:] or (1, 3)]
    shape = next((each for each in choices if math.prod(each) == width), None)
    if shape is None:
        expected = f"an image of {_spelt(wanted)}" if wanted else "a square image"
        remedy = "name the labels in target, other columns in ignore, or the size in shape"
        if not how.required:
            remedy = "its rows should have the pixels that training's had, so leave out any other columns"
        raise BadInputError(f"{file} has {counted(width, 'number')} in a row, which is not {expected}; {remedy}")
    sample = np.nan_to_num(take_rows(values, sample_rows(len(values), 100)).astype(np.float64))
    as_planes = sample.reshape(-1, shape[2], *shape[:2]).transpose(0, 2, 3, 1)
    # Read the right way, neighbouring pixels are alike.
    return shape, _roughness(as_planes) < _roughness(sample.reshape(-1, *shape))


def _agrees(shape: Shape, wanted: Sequence[int] | None) -> bool:
    return wanted is None or tuple(wanted) == shape[: len(wanted)]


def _roughness(images: NDArray[np.float64]) -> float:
    return float(np.abs(np.diff(images, axis=1)).sum() + np.abs(np.diff(images, axis=2)).sum())


def _tidied(file: str, values: NDArray[Any], shape: Shape, colours_first: bool) -> NDArray[Any]:
    """As bytes if they hold every pixel, and else as float32."""
    if values.dtype == np.uint8 and values.flags.c_contiguous and not colours_first:
        return values
    with closing(ArrayBuilder(values.shape[1])) as pixels:
        for run in windows(values):
            with np.errstate(over="ignore", invalid="ignore"):
                block = values[run].astype(np.float32)
                as_bytes = block.astype(np.uint8)
            if len(odd := np.flatnonzero(~np.isfinite(block).all(axis=1))):
                raise BadInputError(f"{file}, image {run.start + odd[0] + 1} has a missing or infinite pixel")
            kept = as_bytes if (as_bytes == block).all() else block
            if colours_first:
                kept = kept.reshape(len(kept), shape[2], -1).transpose(0, 2, 1).reshape(len(kept), -1)
            pixels.extend(kept)
        return pixels.array()


def _spelt(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape))
