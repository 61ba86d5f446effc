"""What the kernels raise."""


class BadInputError(ValueError):
    """The data or a parameter does not fit the computation.

    `row` and `column` count from 0 and are None where the cause has no such place. `problem` is the cause
    without the place, for a caller that knows the place by a better name.
    """

    def __init__(self, problem: str, row: int | None = None, column: int | None = None) -> None:
        super().__init__(problem, row, column)
        self.problem = problem
        self.row = row
        self.column = column

    def __str__(self) -> str:
        if self.row is not None and self.column is not None:
            return f"the value at row {self.row}, column {self.column} {self.problem}"
        if self.column is not None:
            return f"column {self.column} {self.problem}"
        return self.problem


class CudaError(RuntimeError):
    """The CUDA path cannot be built or started on this machine."""
