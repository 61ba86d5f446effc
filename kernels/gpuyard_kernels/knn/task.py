"""One search, as either device gets it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from gpuyard_kernels.arrays import Doubles, Longs
from gpuyard_kernels.checks import MAX_MAGNITUDE
from gpuyard_kernels.errors import BadInputError
from gpuyard_kernels.settings import Settings


@dataclass
class Task:
    points: Any
    queries: Any
    same: bool  # the queries are the points, and a row is not its own neighbour
    neighbors: int
    cosine: bool
    settings: Settings
    on_progress: Callable[[int, int], object] | None
    _reported: int = 0

    @property
    def rows(self) -> int:
        return int(self.points.shape[0])

    @property
    def columns(self) -> int:
        return int(self.points.shape[1])

    def report(self, pairs: int) -> None:
        """Progress is in queries, also when each goes through the rows a chunk at a time."""
        self._reported = max(self._reported, pairs // self.rows)  # A batch may be begun again in smaller chunks.
        if self.on_progress:
            self.on_progress(self._reported, len(self.queries))

    def host_results(self) -> tuple[Longs, Doubles]:
        shape, budget = (len(self.queries), self.neighbors), self.settings.budget
        return budget.zeros(shape, np.int64), budget.zeros(shape, np.float64)

    def refuse_value(self, to_host: Callable[[Any], Any] = np.asarray) -> NoReturn:
        """Name the first value that is infinite or too large, once a kernel has met one."""
        budget = self.settings.budget
        for name, array in (("data", self.points), ("queries", self.queries)):
            for rows in budget.windows(array, step=budget.window_rows(32 * self.columns)):
                values = np.empty((rows.stop - rows.start, self.columns))
                budget.copy(to_host(array[rows]), values)
                row, column = divmod(int((np.abs(values) > MAX_MAGNITUDE).argmax()), self.columns)
                if (size := abs(values[row, column])) > MAX_MAGNITUDE:
                    large = f"is of size {size:.3g}, and distances overflow beyond {MAX_MAGNITUDE:g}"
                    raise BadInputError("is infinite" if size == np.inf else large, rows.start + row, column, name)
        raise BadInputError("the data changed during the search")

    def refuse_shortage(self, usable: int) -> NoReturn:
        """A query has found only `usable` neighbours."""
        rows = f"{usable:,} {'other rows' if self.same else 'rows'}"
        kept = "have no missing value and are not all zeros" if self.cosine else "have no missing value"
        raise BadInputError(f"{self.neighbors:,} neighbors is more than the {rows} of the data that {kept}")
