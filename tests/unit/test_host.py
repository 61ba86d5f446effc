import os
from fractions import Fraction

import psutil
import pytest

from gpuyard_worker.inventory.host import SharedHost, host_cpus, host_memory
from gpuyard_worker.processes import cgroups

GIB = 2**30
V1 = "4:cpu,cpuacct:/pod/own\n3:memory:/pod/own\n0::/pod/own\n"
NO_QUOTA = {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    ("membership", "files", "limited"),
    [
        ("0::/pod/own\n", {"pod/own/memory.max": "max", "pod/memory.max": GIB, "pod/own/cpu.max": "500 1000"}, True),
        ("0::/\n", {"memory.max": "max", "cpu.max": "max 100000"}, False),
        # A container's own cgroup is mounted at the root.
        (V1, NO_QUOTA | {"memory/memory.limit_in_bytes": GIB, "cpu/cpu.cfs_quota_us": 50_000}, True),
        (V1, NO_QUOTA | {"memory/pod/own/memory.limit_in_bytes": 2**63 - 4096}, False),
    ],
)
def test_limits_are_read_from_either_version_of_cgroups(tmp_path, monkeypatch, membership, files, limited):
    for name, content in (files | {"self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(content))
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "PROC", tmp_path)
    whole = (len(os.sched_getaffinity(0)), psutil.virtual_memory().total)
    assert (host_cpus(), host_memory()) == ((1, GIB) if limited else whole)


@pytest.mark.parametrize(
    ("cards", "quarters"), [([0], [4]), ([0, 0], [2, 2]), ([0, 2], [0, 4]), ([0, 1, 3], [0, 1, 3])]
)
def test_workers_divide_a_host_by_their_cards(tmp_path, cards, quarters):
    (tmp_path / "gone").write_text("8 cards.")
    workers = [SharedHost(tmp_path, f"w{index}") for index in range(len(cards))]
    list(map(SharedHost.share, workers, cards))
    assert list(map(SharedHost.share, workers, cards)) == [Fraction(each, 4) for each in quarters]
