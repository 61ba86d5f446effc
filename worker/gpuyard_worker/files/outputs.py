"""What a job has made: its outputs, and what a script has made or changed in its working folder."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from gpuyard import RefusedError
from gpuyard.trees.pack import Part, Reader, divide
from gpuyard.trees.scan import OUTSIDE, SPECIAL, Item
from gpuyard_core.failures import Failure, failure
from gpuyard_core.formatting import format_bytes, listed
from gpuyard_core.trees import MOST_ENTRIES, fault_of_path
from gpuyard_worker.connection.transfers import Transfers
from gpuyard_worker.files.job_files import FOREIGN, JobFolder
from gpuyard_worker.files.working_directory import Changes, WorkingDirectory

# What is left out for these reasons has no bytes that the job wrote.
_NO_LOSS = (OUTSIDE, SPECIAL, f"cannot be read ({FOREIGN})")


@dataclass
class Quota:
    """What a tree may still take."""

    size: int
    # Less the few folders that a tree's own folders are put in.
    entries: int = MOST_ENTRIES - 10
    refused: list[str] = field(default_factory=list)

    def fit(self, items: Iterable[Item], stop: bool = False) -> Iterator[Item]:
        """With `stop`, it looks no further once there is no room for another entry."""
        for item in items:
            if stop and not self.entries:
                return
            if item.size <= self.size and self.entries:
                self.size, self.entries = self.size - item.size, self.entries - 1
                yield item
            else:
                self.refused.append(item.source)


class Outputs:
    def __init__(self, disk: JobFolder, transfers: Transfers, limit: int, work: WorkingDirectory | None = None) -> None:
        self.disk, self.transfers, self.limit, self.work = disk, transfers, limit, work
        self.limits = f"{format_bytes(limit)} (the server's GPUYARD_MAX_OUTPUTS) or {MOST_ENTRIES:,} files"
        self.checksums = RecentChecksums()

    def declared(self, on_fault: Callable[[str, str], None]) -> Iterator[Item]:
        return self.disk.scan("outputs", on_fault)

    def upload(self, rank: int, notes: list[str]) -> Failure | None:
        """Stores all that fits. Returns a failure if any of what the job has declared did not."""
        faults, of_work, quota = dict[str, str](), dict[str, str](), Quota(self.limit)
        start = f"rank-{rank}" if rank else ""
        declared = list(quota.fit(placed(self.declared(faults.__setitem__), start, faults)))
        too_large, quota.refused = quota.refused, []
        changes, clashing = Changes(), list[str]()
        made = self.work.items(of_work.__setitem__, changes) if self.work and self.work.keeps_any else ()
        work = placed(made, f"{start}/work".lstrip("/"), of_work)
        both = _merged(declared, quota.fit(work), clashing)
        # By themselves first, so that they are stored also if the rest fills the storage.
        self._send(declared)
        if len(both) > len(declared):
            try:
                self._send(both)
            except RefusedError as error:
                if error.code != "storage_full":
                    raise
                quota.refused += [item.source for item in both if item.source.startswith("work/")]
        if quota.refused:
            notes.append(f"Not kept, for want of room among the outputs: {listed(map(repr, quota.refused))}")
        if changes.not_kept and len(both) == len(declared) and not (of_work or quota.refused or clashing):
            notes.append(
                f"work_outputs keeps nothing that it has made, such as {listed(map(repr, changes.not_kept), 5)}"
            )
        of_work |= {source.removeprefix("work/"): "has the name of a declared output" for source in clashing}
        others = {path: fault for path, fault in faults.items() if fault in _NO_LOSS}
        if left := others | {f"work/{path}": fault for path, fault in of_work.items()}:
            notes.append(f"Not kept: {_with_reasons(left)}")
        if too_large:
            names = listed((repr(source.removeprefix("outputs/")) for source in too_large), 5)
            return failure("too_large", f"Its outputs are past the limit of {self.limits}. All are kept but {names}.")
        if not (lost := self.losses(faults)):
            return None
        remedy = "Leave $GPUYARD_OUTPUTS a folder, whose files can be read and whose paths are within the limits."
        return failure("too_large", f"Not all of its outputs could be kept: {lost}.").model_copy(
            update={"remedy": remedy}
        )

    @staticmethod
    def losses(faults: dict[str, str]) -> str:
        return _with_reasons({path: fault for path, fault in faults.items() if fault not in _NO_LOSS})

    def _send(self, items: Sequence[Item]) -> None:
        if items:
            reader = Reader(self.disk)
            self.transfers.send_tree("outputs", lambda: (Part(each, reader, self.checksums) for each in divide(items)))


class RecentChecksums:
    """Those that have been used since the last turn but one."""

    def __init__(self) -> None:
        self._older, self._newer = dict[bytes, bytes](), dict[bytes, bytes]()

    def get(self, key: bytes) -> bytes | None:
        if key in self._older:
            self._newer[key] = self._older[key]
        return self._newer.get(key)

    def __setitem__(self, key: bytes, digests: bytes) -> None:
        self._newer[key] = digests

    def turn(self) -> None:
        self._older, self._newer = self._newer, {}


def placed(items: Iterable[Item], folder: str, faults: dict[str, str]) -> Iterator[Item]:
    """As they lie in a folder of the tree, which is there only if any of them is."""
    if not folder:
        yield from items
        return
    steps = folder.split("/")
    above = ["/".join(steps[: at + 1]) for at in range(len(steps))]
    for item in items:
        path = f"{folder}/{item.path}"
        if fault := fault_of_path(path):
            faults[item.path] = fault
            continue
        yield from (Item("folder", each, "", 0o755, item.mtime_ns) for each in above)
        above = []
        yield item._replace(path=path)


def _merged(declared: Sequence[Item], work: Iterable[Item], clashing: list[str]) -> list[Item]:
    """A script may also have `work` among its declared outputs, and there they have the right to a name."""
    merged, hidden = list[Item](), "/"
    for item in heapq.merge(declared, work, key=lambda item: item.path.split("/")):
        is_taken = bool(merged) and merged[-1].path == item.path
        if is_taken and item.kind == merged[-1].kind == "folder":
            continue
        if is_taken or item.path.startswith(hidden):
            hidden = f"{item.path}/" if is_taken else hidden
            if item.kind != "folder":
                clashing.append(item.source)
        else:
            merged.append(item)
    return merged


def _with_reasons(faults: dict[str, str]) -> str:
    return listed((f"{path!r} {fault}" for path, fault in faults.items()), 5)
