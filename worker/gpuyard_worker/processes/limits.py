"""What is measured of a job's processes, by their reaper and by their worker."""

import os
import re
import shutil
import stat
from collections.abc import Collection
from contextlib import suppress
from itertools import filterfalse
from pathlib import Path

from gpuyard_core.owners import UnixUser
from gpuyard_worker.processes import cgroups, process_tree
from gpuyard_worker.processes.cgroups import JobCgroup, Memory
from gpuyard_worker.processes.messages import Exit
from gpuyard_worker.processes.namespaces import SHARED_MEMORY
from gpuyard_worker.processes.sandbox import inspecting_as

# What starts an isolated job may itself be outside the job's namespaces.
_FIRST_PROCESSES = 4


class ProcessLimit:
    """Counting descendants reads all of /proc, so it is done only once the host has gained enough tasks."""

    def __init__(self, most: int) -> None:
        self._most, self._fewest = most, _tasks()

    def is_over(self) -> bool:
        self._fewest = min(self._fewest, tasks := _tasks())
        return tasks - self._fewest > self._most / 2 and len(process_tree.descendants()) > self._most


class OomKills:
    """Tells whether Linux has killed a process of the job for want of memory. Only a cgroup can say so for certain."""

    def __init__(self, cgroup: JobCgroup) -> None:
        self._cgroup, self._before = cgroup, cgroup.oom_kills()
        self._before_on_host = _host_oom_kills() if self._before is None else 0

    def explain(self, exit_: Exit) -> None:
        if exit_.status and self._before is not None:
            exit_.out_of_memory = (self._cgroup.oom_kills() or 0) > self._before
        elif exit_.status:
            exit_.oom_on_host = _host_oom_kills() > self._before_on_host
            exit_.out_of_memory = exit_.out_of_memory and exit_.oom_on_host


def uses_more_than(limit: int, counted: Memory | None) -> bool:
    """`counted` is from the job's cgroup, if it has one. A slow sum confirms what a quick one finds."""
    pids = [process.pid for process in process_tree.descendants()]
    if counted:
        # The cgroup may also have counted pages of the reaper's.
        return sum(counted) > limit and _proportional(pids, "Anon") + counted.shared > limit
    # The quick sum counts shared pages more than once.
    quick = sum(_sum(pid, "status", "Rss(?:Anon|Shmem)") for pid in pids)
    if quick <= limit < quick + host_memory_figures().get("Shmem", 0):
        quick += _in_shared_files(pids)
    return quick > limit and sum(memory_of(pids)) > limit


def memory_of(pids: Collection[int]) -> Memory:
    """For a job without a cgroup."""
    # Files and mappings overlap, and too little is better than too much.
    return Memory(_proportional(pids, "Anon"), max(_proportional(pids, "Shmem"), _in_shared_files(pids)))


def host_memory_figures() -> dict[str, int]:
    """In bytes, by their names in /proc/meminfo."""
    lines = map(str.split, _read(str(cgroups.PROC / "meminfo")).splitlines())
    return {name.rstrip(":"): 1024 * int(size) for name, size, *_ in lines}


def open_files(pids: Collection[int], pattern: str, written_only: bool = False) -> Collection[os.stat_result]:
    """Those that these processes have open, and whose paths match. No other is touched, since a mount may hang."""
    files = {}
    for pid in pids:
        with suppress(OSError), inspecting_as(other_user_of(pid)):
            for link in Path(f"/proc/{pid}/fd").iterdir():
                with suppress(OSError):
                    # The link's own mode shows how the file was opened.
                    if re.search(pattern, str(link.readlink())) and (
                        not written_only or link.lstat().st_mode & stat.S_IWUSR
                    ):
                        file = link.stat()
                        files[file.st_dev, file.st_ino] = file
    return files.values()


def other_user_of(pid: int) -> UnixUser | None:
    """None if the process is this user's own, or is gone."""
    ids = [int(each) for each in re.findall(r"^[UG]id:\s+(\d+)", _read(f"/proc/{pid}/status"), re.MULTILINE)]
    return UnixUser(uid=ids[0], gid=ids[1]) if ids and ids[0] != os.geteuid() else None


def set_oom_score(score: int) -> int:
    """Returns the one before. At 1000, Linux kills this process and its children first when memory runs out."""
    with suppress(OSError), Path("/proc/self/oom_score_adj").open("r+b", buffering=0) as file:
        before = int(file.read())
        file.write(b"%d" % score)
        return before
    return 0


def _host_oom_kills() -> int:
    """How many processes Linux has killed on this host for want of memory, within a cgroup's limit or not."""
    return int(_read("/proc/vmstat").partition("\noom_kill ")[2].partition("\n")[0] or 0)


def running_tasks() -> int:
    """The threads on this host that are running, or are waiting for a core."""
    return int(_read("/proc/loadavg").partition("/")[0].rpartition(" ")[2] or 0)


def _tasks() -> int:
    return int(_read("/proc/loadavg").partition("/")[2].partition(" ")[0] or 0)


def _in_shared_files(pids: Collection[int]) -> int:
    """All of a /dev/shm that is the job's own. In one that jobs share, nothing shows who has written a closed file."""
    written = sum(512 * file.st_blocks for file in open_files(pids, f"^({SHARED_MEMORY}/|/memfd:)", written_only=True))
    for pid in sorted(pids)[:_FIRST_PROCESSES]:
        with suppress(OSError), inspecting_as(other_user_of(pid)):
            if (seen := Path(f"/proc/{pid}/root{SHARED_MEMORY}")).stat().st_dev != SHARED_MEMORY.stat().st_dev:
                return max(written, shutil.disk_usage(seen).used)
    return written


def _proportional(pids: Collection[int], kind: str) -> int:
    """A page that several processes have is divided among them."""
    total = 0
    for pid in filterfalse(process_tree.is_init, pids):
        with inspecting_as(other_user_of(pid)):
            total += _sum(pid, "smaps_rollup", f"Pss_{kind}") or _sum(pid, "status", f"Rss{kind}")
    return total


def _sum(pid: int, file: str, names: str) -> int:
    return 1024 * sum(map(int, re.findall(rf"^{names}:\s+(\d+)", _read(f"/proc/{pid}/{file}"), re.MULTILINE)))


def _read(path: str) -> str:
    with suppress(OSError):
        return Path(path).read_bytes().decode(errors="replace")
    return ""
