"""Reads the JSON lines that a script appends to $GPUYARD_METRICS, as its progress and its series."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import IO, Any

from pydantic_core import from_json

from gpuyard_core.job import Point, Progress
from gpuyard_core.units import KIB, MIB
from gpuyard_worker.connection.lease import HeldLease
from gpuyard_worker.files.job_files import JobFolder
from gpuyard_worker.runtimes.interface import METRICS

_MOST_LINE, _MOST_SERIES, _MOST_NAME = 16 * KIB, 50, 100
# Of a script that writes more than this between two polls, only the latest lines are read.
_MOST_BEHIND = 4 * MIB
# Every value of a series is kept at first, and then ever fewer: a million leave about 1,900.
_THINNING = 0.005


@dataclass
class Reports:
    """What the lines have said so far."""

    progress: Progress | None = None
    # For each fault, the first line that has it.
    faults: dict[str, int] = field(default_factory=dict)
    # How far the file has been read. None until it has been made.
    offset: int | None = None
    lines: int = 0
    step: int = 0
    has_steps: bool = False
    seen: Counter[str] = field(default_factory=Counter)
    kept: Counter[str] = field(default_factory=Counter)
    latest: dict[str, Point] = field(default_factory=dict)
    steps: dict[str, int] = field(default_factory=dict)

    def read(self, line: bytes) -> list[Point]:
        """The points to keep."""
        self.lines += 1
        try:
            said = from_json(line) if line.strip() else {}
        except ValueError:
            said = None
        if not isinstance(said, dict):
            return self._fault(f"is not a JSON object of at most {_MOST_LINE // KIB} KiB, and is left out")
        if not said:
            return []
        before = self.progress or Progress(done=0, unit="steps")
        has_step, step = "step" in said, said.pop("step", self.step + (not self.has_steps))
        total, unit = said.pop("total", before.total), said.pop("unit", None)
        if not (_is_count(step) and (total is None or _is_count(total))):
            return self._fault("has a step or a total that is not a whole number from 0 up, and is left out")
        self.step, self.has_steps = int(step), self.has_steps or has_step
        self.progress = Progress(
            done=step, total=total, unit=_printable(unit) if isinstance(unit, str) else before.unit
        )
        groups = {
            f"{group}/{name}": v for group, own in said.items() if isinstance(own, dict) for name, v in own.items()
        }
        numbers = {_printable(name): value for name, value in (said | groups).items() if type(value) in (int, float)}
        return [point for name, value in numbers.items() for point in self._add(name, value)]

    def last_points(self) -> list[Point]:
        return list(self.latest.values())

    def _add(self, name: str, value: float) -> list[Point]:
        if not abs(value) < 1e300:
            return self._fault("has a value that is NaN or infinite, which is left out")
        if name not in self.seen and len(self.seen) >= _MOST_SERIES:
            return self._fault(f"has a name beyond the first {_MOST_SERIES}, which is left out")
        if self.step < self.steps.get(name, 0):
            self._fault("goes back to an earlier step, whose points it replaces")
        self.steps[name] = self.step
        self.seen[name] += 1
        self.latest[name] = Point(name, self.step, float(value))
        # With many series, so that all of them stay within the store's limit.
        if self.seen[name] < (1 + _THINNING * max(1, len(self.seen) / 10)) * self.kept[name]:
            return []
        self.kept[name] = self.seen[name]
        return [self.latest.pop(name)]

    def _fault(self, what: str) -> list[Point]:
        self.faults.setdefault(what, self.lines)
        return []


@contextmanager
def following(folder: JobFolder, lease: HeldLease, reports: Reports, notes: list[str]) -> Iterator[Callable[[], None]]:
    """Yields what reads the new lines. It holds the file open, so that no link which the script lays is followed."""

    def catch_up(to_the_end: bool = False) -> None:
        if file and not lease.id.rank:
            for line in _new_lines(file, to_the_end):
                lease.record(reports.read(line))
            reports.offset, lease.state.progress = file.tell(), reports.progress or lease.state.progress

    file: IO[bytes] | None = None
    if reports.offset is None:
        file, reports.offset = (folder.root / METRICS).open("x+b"), 0
        folder.hand_over(folder.root / METRICS)
    else:
        with suppress(OSError):
            (file := folder.open(METRICS)).seek(reports.offset)
    with file or nullcontext():
        try:
            yield catch_up
        finally:
            catch_up(to_the_end=True)
            lease.record(reports.last_points())
            notes += [f"Line {at:,} of $GPUYARD_METRICS {what}" for what, at in reports.faults.items()]


def _new_lines(file: IO[bytes], to_the_end: bool) -> list[bytes]:
    size = os.fstat(file.fileno()).st_size
    if size == file.tell():
        return []
    if size < file.tell():
        file.seek(0)
    if size - file.tell() > _MOST_BEHIND:
        file.seek(size - _MOST_BEHIND)
        file.readline(_MOST_LINE)
    *lines, begun = file.read(_MOST_BEHIND).split(b"\n")
    if begun and (to_the_end or len(begun) > _MOST_LINE):
        lines.append(begun)
    else:
        file.seek(-len(begun), os.SEEK_CUR)
    return [line[:_MOST_LINE] for line in lines]


def _is_count(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 2**53 and value == int(value)


def _printable(text: str) -> str:
    return "".join(filter(str.isprintable, text[:_MOST_NAME]))
