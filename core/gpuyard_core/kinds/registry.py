"""The installed kinds. Each is an entry point in the group `gpuyard.kinds`, and gpuyard's own are too."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from gpuyard_core.errors import InvalidError
from gpuyard_core.formatting import suggest
from gpuyard_core.kinds.base import Kind

# Entry points have no order of their own. Any other kind comes after these, by name.
_LISTED_FIRST = ("kmeans", "knn", "mlp", "cnn", "lstm", "rbm", "word2vec", "predict", "script")


class _Registry(Mapping[str, Kind[Any]]):
    """Loads the schemas when it is first read, since each of them imports this package."""

    @cached_property
    def _kinds(self) -> dict[str, Kind[Any]]:
        return {entry.name: entry.load() for entry in sorted(entry_points(group="gpuyard.kinds"), key=_place)}

    def __getitem__(self, name: str) -> Kind[Any]:
        return self._kinds[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._kinds)

    def __len__(self) -> int:
        return len(self._kinds)


def _place(entry: EntryPoint) -> tuple[int, str]:
    return _LISTED_FIRST.index(entry.name) if entry.name in _LISTED_FIRST else len(_LISTED_FIRST), entry.name


KINDS = _Registry()


def find_kind(name: str) -> Kind[Any]:
    if name not in KINDS:
        raise InvalidError({"kind": f"unknown kind; {suggest(name, KINDS)}"})
    return KINDS[name]
