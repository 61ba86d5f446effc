"""Finds, in one file, the columns that were read from another, or that a model was made from."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from gpuyard_core.data.formats.detection import read_file
from gpuyard_core.data.options import TableOptions
from gpuyard_core.data.source import Source
from gpuyard_core.data.tables.columns import Column, find_columns, fold, look_up
from gpuyard_core.data.tables.matrix import Matrix
from gpuyard_core.data.tables.matrix_builder import OddCellError
from gpuyard_core.errors import BadInputError
from gpuyard_core.formatting import counted, listed


def options_like(source: Source, model: Matrix, options: TableOptions, kept: Sequence[Column] | None) -> TableOptions:
    """Those that give `model`'s columns, in its order.

    `kept` are the columns of `model` to keep too. With None, `options` says what is kept.
    """
    found, settled = preview_like(source, model, options)
    used = model.used
    if found.named and model.named and {fold(column.name) for column in found.columns} >= set(map(fold, model.names)):
        # A column of lists may have been written out as a column for each entry.
        used = [Column(-1, name, "number") for name in model.names]
    if (own := _by_name_or_position(source.name, found, model, [*used, *(kept or ())])) is not None:
        names = [column.name for column in own]
    elif kept:
        raise BadInputError(
            f"{source.name} has {counted(len(found.columns), 'column')}, and should have {len(model.columns)}"
        )
    else:
        ignored = set(map(fold, options.ignore))
        names = [column.name for column in found.used if fold(column.name) not in ignored]
    count = len(names) - len(kept or ())
    return settled.changed(columns=names[:count], keep=options.keep if kept is None else names[count:])


def options_for(model: Matrix, options: TableOptions) -> TableOptions:
    """With `columns` in the order of `model`'s."""
    own = [fold(column.name) for column in model.used] if model.named else []
    if options.columns is None:
        if needed := [name for name in options.ignore if fold(name) in own]:
            raise BadInputError(f"{listed(needed)} cannot be ignored, since the model needs it", "params.ignore")
        return options
    if len(options.columns) != len(own):
        return options
    return options.changed(columns=_in_order_of(model.used, options.columns))


def match_features(
    file: str,
    found: Matrix,
    model: Matrix,
    sought: list[Column],
    options: TableOptions,
    own_target: Column | None,
    model_target: Column | None,
) -> list[Column]:
    """The columns of `found` that stand for a network's `sought` ones, where either table may also have a target."""
    in_order, are_named = sorted(sought, key=lambda column: column.index), found.named and model.named
    if options.columns is not None:
        rest = find_columns(file, found.columns, options.columns, "columns")
    elif are_named:
        return _by_name(file, found, sought)
    else:
        aside = [own_target, *find_columns(file, found.columns, [*options.ignore, *(options.keep or ())], "ignore")]
        rest = [column for column in found.columns if column not in aside]
        is_shifted = own_target and any(column.index == own_target.index for column in sought)
        if not is_shifted and (same := _by_name_or_position(file, found, model, sought)):
            return same
        if model_target and model_target not in sought and len(found.columns) == len(model.columns) - 1:
            return [found.columns[column.index - (column.index > model_target.index)] for column in sought]
    if len(rest) != len(sought):
        expected = f"{len(model.columns):,} as in training, or just the {len(sought):,} that the model reads"
        raise BadInputError(f"{file} has {counted(len(rest), 'column')} to read, and should have {expected}")
    if are_named:
        rest = look_up(file, found.columns, _in_order_of(in_order, [column.name for column in rest]), "columns")
    placed = dict(zip(in_order, rest, strict=True))
    return [placed[column] for column in sought]


def _by_name_or_position(file: str, found: Matrix, model: Matrix, sought: Sequence[Column]) -> list[Column] | None:
    """By name where both name their columns, and else by position. None if they differ in number too."""
    if found.named and model.named:
        return _by_name(file, found, sought)
    return [found.columns[column.index] for column in sought] if len(found.columns) == len(model.columns) else None


def _by_name(file: str, found: Matrix, sought: Sequence[Column]) -> list[Column]:
    own = {fold(column.name) for column in found.columns}
    if absent := [column.name for column in sought if fold(column.name) not in own]:
        raise BadInputError(f"{file} lacks {counted(len(absent), 'column')} that it should have: {listed(absent)}")
    return look_up(file, found.columns, [column.name for column in sought], "columns")


def _in_order_of(sought: Sequence[Column], names: Sequence[str]) -> list[str]:
    """The name of one of the `sought` columns stands for that one, wherever it is listed. The rest go by order."""
    own, given = [fold(column.name) for column in sought], {fold(name): name for name in names}
    others = (name for name in names if fold(name) not in own)
    return [given.get(name) or next(others, name) for name in own]


def check_column_widths(file: str, matrix: Matrix, pairs: Iterable[tuple[Column, Column]]) -> None:
    """Each pair is a column of numbers in `matrix`, and the model's that it stands for."""
    for own, other in pairs:
        if (width := matrix.columns[own.index].width) != other.width:
            raise BadInputError(f"{file}, column '{own.name}' has {counted(width, 'number')}, and not {other.width}")


def check_width(name: str, matrix: Matrix, model: Matrix) -> Matrix:
    if (width := matrix.values.shape[1]) != model.values.shape[1]:
        raise BadInputError(
            f"{name} has {counted(width, 'column')} of numbers, and should have {model.values.shape[1]}"
        )
    return matrix


def preview_like(source: Source, model: Matrix, options: TableOptions) -> tuple[Matrix, TableOptions]:
    """With the options that settle, as `model` has it, what the file itself leaves open."""
    options = options.changed(columns=None, ignore=[], keep=[])
    marks = {column.mark for column in model.used}
    if options.decimal == "auto" and marks in ({"."}, {","}) and model.format == "delimited text":
        alike = options.changed(decimal="point" if "." in marks else "comma")
        # This fails where the file shows the other mark.
        try:
            read_file(source, alike, preview=True)
            options = alike
        except BadInputError as error:
            # An odd cell says nothing of the mark, and may be in a column that is not read.
            if isinstance(error, OddCellError) and options.numbers_optional:
                options = alike
    found = _listing(source, options)
    if model.named and not found.named and found.kept is not None and options.header is None:
        with suppress(BadInputError):
            headed = _listing(source, told := options.changed(header=True))
            if [column.name for column in headed.columns] == [column.name for column in model.columns]:
                found, options = headed, told
    return found, options


def _listing(source: Source, options: TableOptions) -> Matrix:
    """Where a column that looks like numbers may be read as text, or not at all, no cell is parsed."""
    if not options.numbers_optional:
        return read_file(source, options, preview=True)
    found = read_file(source, options.changed(columns=[]), preview=True)
    return replace(found, used=[column for column in found.columns if column.type in ("number", "vector")])
