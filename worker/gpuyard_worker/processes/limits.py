"""What a reaper measures of its job."""

import re
from contextlib import suppress
from pathlib import Path

import psutil

from gpuyard_core.owners import UnixUser
from gpuyard_worker.processes import process_tree
from gpuyard_worker.processes.sandbox import inspecting_as


class ProcessLimit:
    """Counting descendants reads all of /proc, so it is done only once the host has gained enough tasks."""

    def __init__(self, most: int) -> None:
        self._most, self._fewest = most, _tasks()

    def is_over(self) -> bool:
        self._fewest = min(self._fewest, tasks := _tasks())
        return tasks - self._fewest > self._most / 2 and len(process_tree.descendants()) > self._most


def uses_more_than(limit: int, user: UnixUser | None) -> bool:
    """Counts memory that no file backs. The quick sum counts shared pages more than once, so a slow one confirms it.

    `user` is the job's, if it is isolated.
    """
    processes = process_tree.descendants()
    if sum(map(_resident, processes)) <= limit:
        return False
    with inspecting_as(user):
        return sum(_sum(each, "smaps_rollup", "Pss_(?:Anon|Shmem)") or _resident(each) for each in processes) > limit


def set_oom_score(score: int) -> int:
    """Returns the one before. At 1000, Linux kills this process and its children first when memory runs out."""
    with suppress(OSError), Path("/proc/self/oom_score_adj").open("r+b", buffering=0) as file:
        before = int(file.read())
        file.write(b"%d" % score)
        return before
    return 0


def oom_kills() -> int:
    """How many processes Linux has killed on this host for want of memory, within a cgroup's limit or not."""
    return int(_read("/proc/vmstat").partition("\noom_kill ")[2].partition("\n")[0] or 0)


def _tasks() -> int:
    return int(_read("/proc/loadavg").partition("/")[2].partition(" ")[0] or 0)


def _resident(process: psutil.Process) -> int:
    return _sum(process, "status", "Rss(?:Anon|Shmem)")


def _sum(process: psutil.Process, file: str, names: str) -> int:
    return 1024 * sum(map(int, re.findall(rf"^{names}:\s+(\d+)", _read(f"/proc/{process.pid}/{file}"), re.MULTILINE)))


def _read(path: str) -> str:
    with suppress(OSError):
        return Path(path).read_bytes().decode(errors="replace")
    return ""
