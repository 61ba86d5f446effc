"""Tables whose cells have types of their own: Parquet and JSON Lines."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute
from numpy.typing import NDArray

from gpuyard_core.data.tables.cells import as_cells
from gpuyard_core.data.tables.columns import Column
from gpuyard_core.data.tables.matrix_builder import MatrixBuilder, OddCellError


def as_text(cells: Any) -> Any:
    return cells if pa.types.is_string(cells.type) else pa.array(as_cells(cells), pa.string())


def to_numbers(builder: MatrixBuilder, arrays: Sequence[Any], unit: str, places: Sequence[int]) -> NDArray[Any]:
    """The used columns' `arrays` side by side. `places` numbers their rows, for messages."""
    if len(arrays) > 1 and all(pa.types.is_float64(cells.type) or pa.types.is_int64(cells.type) for cells in arrays):
        # Several times as fast as NumPy at laying columns out as rows.
        batch = pa.record_batch(list(arrays), [column.name for column in builder.used])
        numbers = batch.to_tensor(null_to_nan=True).to_numpy().astype(np.float64, copy=False)
        if not np.isinf(numbers).any():
            return np.asarray(numbers)
    blocks = [np.empty((len(places), 0), np.float32)]
    for column, cells in zip(builder.used, arrays, strict=True):
        block = _plain(cells, column)
        if block is None or np.isinf(block).any():
            texts = [cell or "" for cell in as_text(cells).to_pylist()]
            try:
                block = np.array(
                    [builder.numbers(c, column, f"{unit} {at}") for c, at in zip(texts, places, strict=True)]
                )
            except OddCellError as error:
                raise builder.with_others(error, texts) from None
        blocks.append(block.reshape(len(cells), column.width))
    return blocks[1] if len(arrays) == 1 else np.hstack(blocks)


def _plain(cells: Any, column: Column) -> NDArray[Any] | None:
    """None unless every cell is a number, or a list of the right length."""
    if column.type == "vector":
        if not hasattr(cells, "value_lengths") or cells.null_count:
            return None
        if pyarrow.compute.any(pyarrow.compute.not_equal(cells.value_lengths(), column.width)).as_py():
            return None
        cells = cells.flatten()
    kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean, pa.types.is_null)
    if not any(is_kind(cells.type) for is_kind in kinds):
        return None
    wanted = pa.float32() if cells.type in (pa.float16(), pa.float32()) else pa.float64()
    return np.asarray(cells.cast(wanted, safe=False).to_numpy(zero_copy_only=False))
