"""What in a checkpoint folder looks partly written by its names and sizes alone, though no file is open."""

import re
from collections.abc import Collection, Mapping

from gpuyard.trees.scan import Item
from gpuyard_core.formatting import natural_order
from gpuyard_core.trees import followed


def emptied(items: Mapping[str, Item], had_bytes: Collection[str]) -> set[str]:
    """Opening a large file to rewrite it empties it well before it shows as open."""
    return {path for path, item in items.items() if item.kind == "file" and not item.size and path in had_bytes}


def broken_links(items: Mapping[str, Item], saved: Mapping[str, Item]) -> set[str]:
    """Lightning deletes its old checkpoint, then its link to that, and only then makes the link again."""
    links = {path: item.target for path, item in items.items() if item.kind == "link"}
    missing = {path for path, item in saved.items() if item.kind == "link" and path not in items}
    return missing | {path for path in links if (end := followed(path, links)) not in items and end != "."}


def short_folders(items: Mapping[str, Item], saved: Mapping[str, Item], quiet_since_ns: int) -> set[str]:
    """The last of a series such as checkpoint-100 and checkpoint-200, if it has fewer files than the one before.

    The first of a series has nothing to be compared with, and must not have gained a file since that moment.
    """
    series: dict[str, list[str]] = {}
    for path, item in {**saved, **items}.items():
        if item.kind == "folder" and re.search(r"[0-9][^/]*$", path):
            series.setdefault(re.sub(r"[0-9]+", "0", path), []).append(path)
    short = set()
    for *earlier, last in (sorted(paths, key=natural_order) for paths in series.values()):
        if last in saved or last not in items:
            continue
        if earlier:
            is_short = _count(items, last) < max(_count(items, earlier[-1]), _count(saved, earlier[-1]))
        else:
            is_short = items[last].mtime_ns > quiet_since_ns
        short |= {last} if is_short else set()
    return short


def _count(items: Mapping[str, Item], folder: str) -> int:
    return sum(item.kind == "file" and path.startswith(f"{folder}/") for path, item in items.items())
