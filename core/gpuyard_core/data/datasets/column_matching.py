"""Finds, in one file, the columns that were read from another."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from gpuyard_core.data.formats.detection import read_file
from gpuyard_core.data.options import TableOptions
from gpuyard_core.data.source import Source
from gpuyard_core.data.tables.columns import Column, fold
from gpuyard_core.data.tables.matrix import Matrix
from gpuyard_core.data.tables.matrix_builder import OddCellError
from gpuyard_core.errors import BadInputError
from gpuyard_core.formatting import counted, listed


def options_like(source: Source, model: Matrix, options: TableOptions, kept: Sequence[Column] | None) -> TableOptions:
    """Those that give `model`'s columns, in its order: by name where both name theirs, and else by position.

    `kept` are the columns of `model` to keep too. With None, `options` says what is kept.
    """
    found, settled = preview_like(source, model, options)
    own, keep = {fold(column.name) for column in found.columns}, [column.name for column in kept or ()]
    if found.named and model.named:
        # A column of lists may have been written out as a column for each entry.
        names = model.names if own.issuperset(map(fold, model.names)) else [column.name for column in model.used]
    elif len(found.columns) == len(model.columns):
        names, keep = ([found.columns[column.index].name for column in chosen] for chosen in (model.used, kept or ()))
    elif kept:
        raise BadInputError(
            f"{source.name} has {counted(len(found.columns), 'column')}, and should have {len(model.columns)}"
        )
    else:
        ignored = set(map(fold, options.ignore))
        names = [column.name for column in found.used if fold(column.name) not in ignored]
    if absent := [name for name in (*names, *keep) if fold(name) not in own]:
        raise BadInputError(
            f"{source.name} lacks {counted(len(absent), 'column')} that it should have: {listed(absent)}"
        )
    return settled.model_copy(update={"columns": names, "keep": options.keep if kept is None else keep})


def options_for(model: Matrix, options: TableOptions) -> TableOptions:
    """A column that has the name of one of `model`'s stands for that one, wherever `columns` lists it."""
    own = [fold(column.name) for column in model.used] if model.named else []
    if options.columns is None:
        if needed := [name for name in options.ignore if fold(name) in own]:
            raise BadInputError(f"{listed(needed)} cannot be ignored, since the model needs it", "params.ignore")
        return options
    if len(options.columns) != len(own):
        return options
    given = {fold(name): name for name in options.columns}
    others = (name for name in options.columns if fold(name) not in own)
    return options.model_copy(update={"columns": [given.get(name) or next(others, name) for name in own]})


def check_width(name: str, matrix: Matrix, model: Matrix) -> Matrix:
    if (width := matrix.values.shape[1]) != model.values.shape[1]:
        raise BadInputError(
            f"{name} has {counted(width, 'column')} of numbers, and should have {model.values.shape[1]}"
        )
    return matrix


def preview_like(source: Source, model: Matrix, options: TableOptions) -> tuple[Matrix, TableOptions]:
    """With the options that settle, as `model` has it, what the file itself leaves open."""
    options = options.model_copy(update={"columns": None, "ignore": [], "keep": []})
    marks = {column.mark for column in model.used}
    if options.decimal == "auto" and marks in ({"."}, {","}) and model.format == "delimited text":
        alike = options.model_copy(update={"decimal": "point" if "." in marks else "comma"})
        # This fails where the file shows the other mark.
        with suppress(BadInputError):
            # An odd cell says nothing of the mark, and may be in a column that is not read.
            with suppress(*[OddCellError] * options.numbers_optional):
                read_file(source, alike, preview=True)
            options = alike
    found = _listing(source, options)
    if model.named and not found.named and found.kept is not None and options.header is None:
        with suppress(BadInputError):
            headed = _listing(source, told := options.model_copy(update={"header": True}))
            if [column.name for column in headed.columns] == [column.name for column in model.columns]:
                found, options = headed, told
    return found, options


def _listing(source: Source, options: TableOptions) -> Matrix:
    """Where a column that looks like numbers may be read as text, or not at all, no cell is parsed."""
    if not options.numbers_optional:
        return read_file(source, options, preview=True)
    found = read_file(source, options.model_copy(update={"columns": []}), preview=True)
    return replace(found, used=[column for column in found.columns if column.type in ("number", "vector")])
