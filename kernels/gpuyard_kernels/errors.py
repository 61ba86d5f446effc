"""What the kernels raise."""

from dataclasses import dataclass


@dataclass(eq=False)
class BadInputError(ValueError):
    """The data or a parameter does not fit the computation.

    `row` and `column` count from 0 and are None where the cause has no such place. `array` is the one that they are
    of. `problem` is the cause without the place, for a caller that knows the place by a better name.
    """

    problem: str
    row: int | None = None
    column: int | None = None
    array: str = "data"

    def __str__(self) -> str:
        where = "" if self.array == "data" else f" of the {self.array}"
        if self.row is not None and self.column is not None:
            return f"the value at row {self.row}, column {self.column}{where} {self.problem}"
        if self.column is not None:
            return f"column {self.column}{where} {self.problem}"
        return self.problem if self.row is None else f"row {self.row}{where} {self.problem}"


class CudaError(RuntimeError):
    """The CUDA path cannot be built or started on this machine."""


class DivergedError(ArithmeticError):
    """Training has gone to NaN or infinity."""
