"""The installed kinds. Each is an entry point in the group `gpuyard.kinds`, and gpuyard's own are too."""

import re
from collections.abc import Iterator, Mapping
from functools import cache, cached_property
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from gpuyard_core.errors import InvalidError
from gpuyard_core.formatting import suggest
from gpuyard_core.kinds.kind import Kind
from gpuyard_core.spec import Resources
from gpuyard_core.sweeps import SweepSpec
from gpuyard_core.units import NAME_PATTERN

# gpuyard's own, as they are listed: entry points have no order. Those of other packages follow, by name.
OWN_KINDS = ("kmeans", "knn", "mlp", "cnn", "lstm", "rbm", "word2vec", "predict", "script")
# What `gpuyard submit` and `Client.submit` take for every kind.
_RESERVED = {*SweepSpec.model_fields, *Resources.model_fields}
_RESERVED |= {"detach", "dry_run", "file", "follow_links", "help", "json", "label", "mount", "out", "tag"}


class _Registry(Mapping[str, Kind[Any]]):
    """Has the kinds that load. A schema is imported when it is first asked for."""

    def __getitem__(self, name: str) -> Kind[Any]:
        if isinstance(loaded := _load(self._entries[name][0]), str):
            raise KeyError(name)
        return loaded

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._entries if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def failures(self) -> dict[str, str]:
        """For each kind that is installed and does not load, a sentence that says why."""
        loaded = {name: _load(first) for name, (first, *_) in self._entries.items()}
        return {name: why for name, why in loaded.items() if isinstance(why, str)}

    def clashes(self) -> list[str]:
        return [
            f"The kind {name} of the package {_package(other)} is left out: {_package(first)} has one of that name."
            for name, (first, *others) in self._entries.items()
            for other in others
        ]

    @cached_property
    def _entries(self) -> dict[str, list[EntryPoint]]:
        """Of those with one name the first counts, and that is gpuyard's if it has one."""
        found = sorted(entry_points(group="gpuyard.kinds"), key=lambda e: (_package(e) != "gpuyard", e.name, e.value))
        names = dict.fromkeys([*OWN_KINDS, *(entry.name for entry in found)])
        return {name: named for name in names if (named := [entry for entry in found if entry.name == name])}


def _package(entry: EntryPoint) -> str:
    return entry.dist.name if entry.dist else entry.module


@cache
def _load(entry: EntryPoint) -> Kind[Any] | str:
    """The kind, or why it cannot be had. A fault in gpuyard's own is raised."""
    try:
        kind: Kind[Any] = entry.load()
        if entry.name not in OWN_KINDS:
            _check(entry, kind)
    except (Exception, SystemExit) as error:
        if entry.name in OWN_KINDS:
            raise
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        return f"The kind {entry.name} of the package {_package(entry)} did not load ({cause})."
    return kind


def _check(entry: EntryPoint, kind: object) -> None:
    if not isinstance(kind, Kind) or kind.name != entry.name or not re.fullmatch(NAME_PATTERN, entry.name):
        raise TypeError(f"{entry.value} should be a Kind with the entry point's name, which is one plain word")
    if kind.is_command:
        raise TypeError("its `run` should name a module")
    if "properties" not in kind.params_schema:
        raise TypeError("its `params` should be a model whose fields have a JSON Schema")
    names = [*kind.inputs, *kind.params.model_fields]
    for name in names:
        if name in _RESERVED or names.count(name) > 1 or not name.isidentifier():
            raise TypeError(f"its input or parameter {name!r} needs another name, to have a flag of its own")


KINDS = _Registry()


def find_kind(name: str) -> Kind[Any]:
    if name not in KINDS:
        raise InvalidError({"kind": KINDS.failures().get(name, f"unknown kind; {suggest(name, KINDS)}")})
    return KINDS[name]
