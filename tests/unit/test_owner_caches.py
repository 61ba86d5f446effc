"""Which of the owners' caches a worker keeps."""

import os
import shutil
import time
from itertools import count

import pytest

from gpuyard_core.job import LeaseId
from gpuyard_core.units import MIB
from gpuyard_worker.files import owner_caches, worker_folder
from gpuyard_worker.files.job_files import JobFolder
from gpuyard_worker.files.owner_caches import OwnerCaches
from gpuyard_worker.supervision.disk_use import disk_use

_numbers = count(1)


@pytest.fixture
def caches(tmp_path, monkeypatch):
    monkeypatch.setattr(owner_caches, "_OVERHEAD_RATIO", 0)
    monkeypatch.setattr(worker_folder, "_SPARE", 0)
    return OwnerCaches(tmp_path / "caches", int(2.5 * MIB))


def using(caches, owner, name=None):
    lease = LeaseId("job", next(_numbers), 0)
    (folder := caches._folder.with_name(name or str(lease))).mkdir()
    return caches.using([owner], lease, JobFolder(folder))


def download(caches, owner):
    with using(caches, owner) as cache:
        (cache / "model").write_bytes(os.urandom(MIB))
    # The clock of files is coarser than a test is quick.
    os.utime(cache.parent, (0, next(_numbers)))
    return cache


def test_least_recently_used_cache_goes_first(caches):
    ada, bob, _, eve = (download(caches, owner) for owner in ("ada", "bob", "ada", "eve"))
    caches.trim()
    assert [cache.exists() for cache in (ada, bob, eve)] == [True, False, True]


def test_cache_that_is_always_in_use_is_still_bounded_and_its_job_loses_nothing(caches):
    with using(caches, "ada") as first:
        (first / "model").write_bytes(os.urandom(3 * MIB))
        caches.trim()
        with using(caches, "ada") as second:
            assert (list(second.iterdir()), (first / "model").exists()) == ([], True)
    caches.trim()
    assert (first.exists(), second.exists()) == (False, True)


def test_caches_that_no_job_has_give_way_when_the_disk_is_short(caches, tmp_path):
    idle = download(caches, "ada")
    with using(caches, "bob") as busy:
        caches.free_disk(1)
        assert idle.exists()
        caches.free_disk(shutil.disk_usage(tmp_path).total)
        assert (idle.exists(), busy.exists()) == (False, True)


def test_next_instance_of_the_worker_keeps_a_cache_for_as_long_as_it_holds_the_lease(caches, tmp_path):
    lease, everything = LeaseId("job", 1, 0), shutil.disk_usage(tmp_path).total
    with caches.using(["ada"], lease, JobFolder(tmp_path)) as cache:
        later = OwnerCaches(tmp_path / "caches", MIB)
        for held in ([lease], []):
            later.clean_up(held.copy)
            later.free_disk(everything)
            assert cache.exists() == bool(held)


def test_job_is_charged_for_what_it_adds_to_the_cache_and_not_for_its_owners_other_jobs(caches, tmp_path):
    def charged(name, pids=()):
        return disk_use(tmp_path / name, pids) // MIB

    download(caches, "ada")
    with using(caches, "ada", "long") as cache:
        with using(caches, "ada", "short"), (cache / "shorts").open("wb", buffering=0) as file:
            file.write(os.urandom(2 * MIB))
            assert (charged("long"), charged("short", [os.getpid()])) == (0, 2)
        assert charged("long") == 0
        time.sleep(0.02)
        (cache / "longs").write_bytes(os.urandom(3 * MIB))
        assert charged("long") == 3
