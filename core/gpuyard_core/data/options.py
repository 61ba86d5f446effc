"""The parameters of every kind that reads a table."""

import io
from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field

from gpuyard_core.units import as_list
from gpuyard_core.validation import Request


def _names(value: object) -> object:
    """A table with no header has columns "1", "2", ..., which people write as numbers."""
    names = [value] if type(value) is int else as_list(value)
    return [str(name) if type(name) is int else name for name in names] if isinstance(names, list) else names


def _separator(value: object) -> object:
    named = {"tab": "\t", "\\t": "\t", "space": " "}.get(value, value) if isinstance(value, str) else value
    if isinstance(named, str) and not (len(named) == 1 and named.isascii() and named not in '"\n\r\0'):
        raise ValueError("should be one character, or tab or space")
    return named


def _encoding(name: str | None) -> str | None:
    try:
        # Only a text encoding is accepted here.
        io.TextIOWrapper(io.BytesIO(), name or "utf-8")
    except (LookupError, ValueError):
        raise ValueError("is no encoding that Python knows; examples are cp1251, gbk and shift_jis") from None
    return name


Names = Annotated[list[str], Field(max_length=10_000), BeforeValidator(_names)]
Encoding = Annotated[str | None, AfterValidator(_encoding)]


class TableOptions(Request):
    # Whether a table with only text will do.
    numbers_optional: ClassVar[bool] = False

    columns: Names | None = None
    """The columns to compute on. By default, all that hold numbers and do not just number the rows."""
    ignore: Names = []
    """Columns to leave out."""
    keep: Names | None = None
    """Columns to copy into the output table. By default, those left out."""
    header: bool | None = None
    """Whether each table's first row names its columns. By default the file shows it."""
    decimal: Literal["auto", "point", "comma"] = "auto"
    """The decimal mark, for a file whose numbers could be read both ways."""
    separator: Annotated[str | None, BeforeValidator(_separator)] = None
    """The character between cells, or `tab` or `space`. By default the file shows it."""
    encoding: Encoding = None
    """That of a text file, such as cp1251 or shift_jis. By default UTF-8, UTF-16 or Windows-1252."""
    na_values: Names = []
    """More cells that stand for a missing value, such as ** or -999."""
    orient: Literal["columns", "index"] | None = None
    """For JSON that is an object of objects: whether its outer keys name columns or rows."""
    sheet: str | None = None
    """For a workbook, the sheet to read. By default, the first of those that start with the most rows of numbers."""
    array: str | None = None
    """For .npz, the array to read, where it has more than one matrix."""

    def changed(self, **changes: object) -> Self:
        return self.model_copy(update=changes)

    def without_missing(self, cells: Sequence[str]) -> Sequence[str]:
        """With those in `na_values` spelt as any reader knows them."""
        return ["NA" if cell.strip() in self.na_values else cell for cell in cells] if self.na_values else cells

    def for_other_inputs(self) -> "TableOptions":
        """The rest describe the main input alone."""
        return TableOptions(header=self.header, decimal=self.decimal, encoding=self.encoding, na_values=self.na_values)


class TrainingOptions(TableOptions):
    """How the kinds that train read a table. No request sets these fields."""

    numbers_optional = True

    # Whether a column of a few different numbers and words, such as 0, 1, 2 and 3+, is one of text.
    categories: bool = False
    # It may name an array of an .npz, which is then the last column.
    target: str | None = None
    # Whether an .npz's y_test stands for a target of y_train.
    for_test: bool = False


def training_options(options: TableOptions, **changes: object) -> TrainingOptions:
    own = TrainingOptions if isinstance(options, TrainingOptions) else TableOptions
    return TrainingOptions.model_validate({name: getattr(options, name) for name in own.model_fields} | changes)


def has_categories(options: TableOptions) -> bool:
    return isinstance(options, TrainingOptions) and options.categories
