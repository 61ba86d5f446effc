"""A job's input files at submit, of which the server reads only the start."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, TypeVar, TypeVarTuple, cast

from gpuyard_core.data.datasets.description import preview_matrix
from gpuyard_core.data.options import TableOptions
from gpuyard_core.data.source import Source
from gpuyard_core.data.tables.matrix import Matrix
from gpuyard_core.errors import BadInputError, InvalidError
from gpuyard_core.formatting import listed

T = TypeVar("T")
Options = TypeVar("Options", bound=TableOptions)
Arguments = TypeVarTuple("Arguments")


class InputFiles(dict[str, Sequence[Source]]):
    """The files of each input that was given. All the jobs of a sweep are examined with the same one of these."""

    def preview_table(self, name: str, options: TableOptions) -> Matrix:
        """The numbers in an input's first rows."""
        return self.read_input(name, preview_matrix, reading_fields(options), None)

    def read_input(self, name: str, read: Callable[[Sequence[Source], *Arguments], T], *arguments: *Arguments) -> T:
        """As `read_once`, with an input's files as the first argument. Bad data is that input's fault."""
        with checking_input(name):
            return self.read_once(read, self[name], *arguments)

    def read_once(self, read: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """Calls `read`, unless it was lately called with the same arguments. Do not change what it returns."""
        call = [read, *arguments]
        for earlier, result in self._latest:
            if earlier == call:
                return cast(T, result)
        self._latest.append((call, made := read(*arguments)))
        return made

    @cached_property
    def _latest(self) -> deque[tuple[list[Any], Any]]:
        # A sweep over the columns would otherwise hold a preview for each of its jobs.
        return deque(maxlen=8)


def reading_fields(params: Options, *more: str) -> Options:
    """A copy with only the fields of TableOptions and those named, so that jobs that read alike have equal ones."""
    copy = params.model_copy()
    for name in type(params).model_fields.keys() - {*TableOptions.model_fields, *more}:
        delattr(copy, name)
    return copy


@contextmanager
def checking_input(input_name: str) -> Iterator[None]:
    """Reports bad data found at submit as a fault of the input's field."""
    try:
        yield
    except BadInputError as error:
        raise InvalidError({error.field or f"inputs.{input_name}": str(error)}, code=error.code) from None


def files_of(sources: Sequence[Source]) -> str:
    return listed((source.name for source in sources), 3)
