"""Which column of a table holds the user's own ids for its rows."""

import re

from gpuyard_core.data.tables.categories import Cells
from gpuyard_core.data.tables.cells import is_missing
from gpuyard_core.data.tables.columns import Column
from gpuyard_core.data.tables.matrix import Matrix

_NAMED_AS_ID = re.compile(r"(?i:(^|[\s_.-])(id|uuid|key|sku)$|^(index|__index_level_0__)$)|[a-z]I[Dd]$")
_JUDGED_ROWS = 1000
# Longer text is a description, unless its name says otherwise.
_LONGEST_ID = 100


def evident_id(preview: Matrix) -> Column | None:
    """A column that is not computed on, and has a different cell in each of the first rows.

    One that is named as an id comes first, then short text, then one that numbers the rows.
    """
    if preview.kept is None:
        return None
    names = preview.kept.column_names
    found = []
    for column, cells in zip(preview.kept_columns, preview.kept[:_JUDGED_ROWS].columns, strict=True):
        is_named = bool(_NAMED_AS_ID.search(column.name))
        if (is_named or column.type in ("text", "counter")) and names.count(column.name) == 1:
            texts = Cells.of(cells).texts
            is_short = is_named or max(map(len, texts)) <= _LONGEST_ID
            if len(texts) == len(cells) and is_short and not all(map(is_missing, texts)) and all(texts):
                found.append((not is_named, column.type != "text", column.index))
    return preview.columns[min(found)[-1]] if found else None
