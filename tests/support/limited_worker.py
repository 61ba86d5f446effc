"""A worker with a small disk, a small /dev/shm, little memory and two cores, with or without the right to cgroups."""

import os
import shlex
from contextlib import contextmanager, suppress
from pathlib import Path

from gpuyard_worker.processes import cgroups
from tests.support import GPUYARD, eventually

MIB = 2**20
DISK, MEMORY, SHARED_MEMORY = 128 * MIB, 900 * MIB, 400 * MIB
CORES = sorted(os.sched_getaffinity(0))[:2]
# In its own mount namespace, as a container has them.
_READ_ONLY = "grep -E '^\\S+ \\S+ cgroup2? ' /proc/mounts | cut -d' ' -f2 | xargs -n1 mount -o remount,bind,ro"


IS_VERSION_1 = (cgroups.cgroup_of("memory") / "tasks").exists()
LIMIT, WEIGHT = ("memory.limit_in_bytes", "cpu.shares") if IS_VERSION_1 else ("memory.max", "cpu.weight")


def can_make_cgroups():
    """In version 2 only a process in the root cgroup can have controlled cgroups below its own."""
    if IS_VERSION_1:
        return os.access(cgroups.cgroup_of("memory"), os.W_OK)
    enabled = cgroups.cgroup_of("memory") / "cgroup.subtree_control"
    return os.access(enabled, os.W_OK) and {"cpu", "memory"} <= set(enabled.read_text().split())


@contextmanager
def cgroups_for_worker():
    """New ones below this process's own, by controller. Leave it only once the worker is gone."""
    name = f"test-{os.urandom(4).hex()}"
    made = {controller: cgroups.cgroup_of(controller) / name for controller in ("cpu", "memory")}
    try:
        for folder in set(made.values()):
            folder.mkdir()
        (made["memory"] / LIMIT).write_text(str(MEMORY))
        with suppress(OSError):
            (made["memory"] / ("memory.swappiness" if IS_VERSION_1 else "memory.swap.max")).write_text("0")
        # Whatever else runs on this host then takes little from the jobs.
        (made["cpu"] / WEIGHT).write_text("8192" if IS_VERSION_1 else "800")
        yield made
    finally:
        for folder in made.values():
            eventually(lambda folder=folder: _is_removed(folder))


def add_limited_worker(yard, name, made, may_use_cgroups):
    """Returns the path at which this process sees the worker's root."""
    home = yard.folder / name
    home.mkdir()
    steps = [
        *(f"echo 0 > {shlex.quote(str(folder / 'cgroup.procs'))}" for folder in set(made.values())),
        f"mount -t tmpfs -o size={DISK},mode=755 disk {shlex.quote(str(home))}",
        f"mount -t tmpfs -o size={SHARED_MEMORY} shm /dev/shm",
        *([] if may_use_cgroups else [_READ_ONLY]),
        'exec "$@"',
    ]
    # A container lacks the right to confine other users' processes, too.
    rights = [] if may_use_cgroups else ["setpriv", "--bounding-set=-sys_nice,-sys_ptrace"]
    pinned = ["taskset", "-c", ",".join(map(str, CORES))]
    yard.command = ["unshare", "--mount", "sh", "-c", " && ".join(steps), "sh", *rights, *pinned, *GPUYARD]
    joining = {"GPUYARD_URL": yard.url, "GPUYARD_TOKEN": yard.new_token("worker"), "GPUYARD_HOME": str(home)}
    worker = yard.add_worker(name, "--label", f"name={name}", **joining)
    yard.command = GPUYARD
    return Path(f"/proc/{worker.pid}/root")


def _is_removed(folder):
    for each in (*(path for path in folder.glob("*") if path.is_dir()), folder):
        with suppress(OSError):
            each.rmdir()
    return not folder.exists()
