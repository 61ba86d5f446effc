"""Images' labels: from a file of them, or from the folders that the images are in."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePosixPath

import numpy as np

from gpuyard_core.data.datasets.examples import Examples, list_columns
from gpuyard_core.data.datasets.matrices import read_matrix
from gpuyard_core.data.datasets.targets import Target, of_classes
from gpuyard_core.data.formats.arrays import is_one_hot
from gpuyard_core.data.options import TableOptions, training_options
from gpuyard_core.data.source import Source
from gpuyard_core.data.tables.categories import Cells
from gpuyard_core.data.tables.columns import Column, fold
from gpuyard_core.errors import BadInputError
from gpuyard_core.formatting import counted, listed

_TRAINING = re.compile(r"(?i)([a-z]+[_-])?train(ing)?([_ -]?(set|data|images))?")
_TEST = re.compile(r"(?i)([a-z]+[_-])?(test(ing)?|val|valid|validation|dev|eval)([_ -]?(set|data|images))?")
_AMBIGUOUS = -2


def by_folders(file: str, names: Sequence[str]) -> Target | None:
    """An image's class is its folder, at the first level at which the folders differ."""
    paths, fault = [PurePosixPath(name).parts[:-1] for name in names], None
    for level in range(max(map(len, paths))):
        found = {path[level] for path in paths if len(path) > level}
        if any(map(_TRAINING.fullmatch, found)) and any(map(_TEST.fullmatch, found)):
            remedy = "give the training images as `data`, and the test images in a zip of their own as `test`"
            fault = f"{file} has the folders {listed(sorted(found))}, which would be learnt from alike; {remedy}"
            paths = [path[:level] + path[level + 1 :] for path in paths]
            break
    if not (depth := max(map(len, paths))):
        return Target(file, Cells.of([""] * len(names)), fault=fault) if fault else None
    level = next((at for at in range(depth) if len({path[at] for path in paths if len(path) > at}) > 1), depth - 1)
    folders = [path[level] if len(path) > level else "" for path in paths]
    target = Target(f"{file}, by its folders,", Cells.of(folders).literal().with_names(folders), fault=fault)
    note = f"{len(target.classes()):,} classes, by the folders: {listed(target.classes())}"
    return replace(target, note=f"{note}. Folders inside those are not told apart" if depth > level + 1 else note)


def read_labels(
    sources: Sequence[Source], options: TableOptions, target: str | None, names: Sequence[str], preview: bool
) -> tuple[Examples, Column | None, Cells]:
    """The file, its column that gives the image files' `names` if it has one, and its labels."""
    table = list_columns(sources, options, preview)
    columns, key = table.matrix.columns, None
    if table.matrix.kept is not None:
        named = [column for column in columns if table.matrix.named and fold(column.name) == fold(target or "")]
        key = _key_of(table, [column for column in columns if column not in named], names)
        if key and table.matrix.named and options.header is None and _places([key.name], names)[0] >= 0:
            return read_labels(sources, options.changed(header=False), target, names, preview)
        others = [column for column in columns if column != key]
        candidates = named or [column for column in others if column.type != "counter"] or others
        if len(candidates) == 1 and candidates[0].width == 1:
            return table, key, replace(table.cells(candidates[0]), as_written=True)
        numbers = [column.name for column in candidates if column.type in ("number", "vector")]
        options = options.changed(columns=numbers)
    values = read_matrix(sources, training_options(options), preview).values
    if is_one_hot(values):
        return table, key, Cells.of(values.argmax(axis=1))
    if table.matrix.kept is None and values.shape[1] == 1:
        return table, None, Cells.of(np.array(values[:, 0], np.float64))
    raise BadInputError(f"{table.file} has {counted(len(columns), 'column')}; name that of the labels in target")


def joined(table: Examples, key: Column, labels: Cells, names: Sequence[str]) -> tuple[Target, list[str]]:
    """A label for each of `names`, which is missing if no row has that name. With notes."""
    keys, absent = table.cells(key), len(labels.texts)
    images, places = np.array(_places(keys.texts, names))[keys.places], np.full(len(names), absent, np.int32)
    for row, (image, label) in enumerate(zip(images.tolist(), labels.places.tolist(), strict=True)):
        if image == _AMBIGUOUS:
            name = keys.texts[keys.places[row]]
            raise BadInputError(f"{table.file} names {name!r}, and several images have that name; give their paths")
        if image >= 0:
            if places[image] not in (absent, label):
                both = f"{labels.texts[places[image]]!r} and {labels.texts[label]!r}"
                raise BadInputError(f"{table.file} gives {names[image]!r} two labels, {both}")
            places[image] = label
    notes = [f"Labels were matched to the images by the column '{key.name}' of {table.file}"]
    if bare := [names[at] for at in np.flatnonzero(places == absent).tolist()]:
        notes.append(f"{counted(len(bare), 'image')} with no row in {table.file}: {listed(bare, 5)}")
    if spare := int((images < 0).sum()):
        notes.append(f"{counted(spare, 'row')} of {table.file} left out, as naming no image")
    return of_classes(table.file, replace(labels, places=places, texts=[*labels.texts, ""])), notes


def _key_of(table: Examples, columns: Sequence[Column], names: Sequence[str]) -> Column | None:
    """The column that names the most images, if that is at least half of them or of its rows."""
    if not names or len(table.matrix.columns) < 2:
        return None
    ranks = {}
    for column in columns:
        cells = table.cells(column)
        # Classes 0 to 9 would match the files 0.png to 9.png, but they repeat.
        count = sum(at != -1 for at in _places(cells.texts, names)) if 2 * len(cells.texts) > len(cells) else 0
        if 2 * count >= min(len(names), len(table)):
            # Row numbers may match those files by chance, and names cannot.
            ranks[column] = (column.type == "text", count, column.type != "counter")
    return max(ranks, key=ranks.__getitem__, default=None)


def _places(cells: Sequence[str], names: Sequence[str]) -> list[int]:
    """Which of `names` each cell gives the end of, with or without its ending. It is -1 for none."""
    known: dict[tuple[str, ...], int] = {}
    for at, name in enumerate(names):
        for parts in {_parts(name), _parts(name.rpartition(".")[0] or name)}:
            for start in range(len(parts)):
                known[parts[start:]] = at if known.get(parts[start:], at) == at else _AMBIGUOUS
    paths = list(map(_parts, cells))
    # The cells may start with folders that lie above the zip's.
    for start in range(max(map(len, paths))):
        places = [known.get(path[start:], -1) for path in paths]
        if any(place != -1 for place in places):
            return places
    return [-1] * len(cells)


def _parts(path: str) -> tuple[str, ...]:
    """A table may have 7 for the file 007.png."""
    parts = (part for part in re.split(r"[/\\]", path.casefold()) if part not in ("", "."))
    return tuple(part.lstrip("0") or "0" if part.isdecimal() else part for part in parts)
