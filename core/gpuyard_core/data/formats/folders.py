"""Which files of a folder a built-in kind reads."""

import re
from collections.abc import Iterable
from urllib.parse import unquote

from gpuyard_core.errors import BadInputError
from gpuyard_core.formatting import counted, listed, natural_order
from gpuyard_core.trees import Entry, as_text, followed

# Bookkeeping, such as Spark's _SUCCESS, and what describes the data.
NO_DATA = re.compile(r"(?i)(^|/)([._]|(readme|licen[cs]e)(\.\w+)?$|thumbs\.db$|desktop\.ini$)")
_PARTITION = re.compile(r"(?:^|(?<=/))([^/=]+)=([^/]*)/")


def partitions_of(path: str) -> dict[str, str | None]:
    """The columns that Hive's layout keeps in the names of a file's folders."""
    found = ((unquote(name), unquote(value)) for name, value in _PARTITION.findall(path))
    return {name: None if value == "__HIVE_DEFAULT_PARTITION__" else value for name, value in found}


def choose_files(
    name: str, entries: Iterable[Entry], images: bool, shards: bool, among_others: bool
) -> tuple[list[Entry], list[str]]:
    """The data files in natural order, and a note on the rest.

    Folders inside are read if they may hold classes of images, or if there is no data beside them. A folder that is
    `among_others` may itself be a class, so its name goes before its files'.
    """
    kept = [entry for entry in entries if entry.kind != "folder"]
    files = {entry.path: entry for entry in kept if entry.kind == "file"}
    links = {entry.path: entry.target for entry in kept if entry.kind == "link"}
    files |= {path: files[end]._replace(path=path) for path in links if (end := followed(path, links)) in files}
    paths = [path for path in files if not NO_DATA.search(path)]
    if not images:
        paths = [path for path in paths if "/" not in path] or paths
    if not paths:
        raise BadInputError(f"there is no data file in {name}")
    if len(paths) > 1 and not shards:
        raise BadInputError(f"should be one file, and {name} holds {listed(map(as_text, paths), 3)}")
    others = (path for path in paths if not (images or path.lower().endswith((".parquet", ".parq", ".pq"))))
    if partition := next(filter(None, map(_PARTITION.search, others)), None):
        raise BadInputError(
            f"{name} has its column {partition[1]!r} in its folders' names, which is read only for"
            " Parquet; give a list of its files to go on without it"
        )
    paths.sort(key=natural_order)
    chosen = set(paths)
    passed = [entry.shown for entry in kept if entry.path not in chosen]
    notes = [f"Passed over {counted(len(passed), 'file')} of {name}: {listed(passed, 5)}"] if passed else []
    start = f"{name}/" if among_others else ""
    return [files[path]._replace(path=start + path) for path in paths], notes
