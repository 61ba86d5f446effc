"""A worker's caches are held to a size, and give way on a disk that fills up."""

import os
import shutil

from gpuyard_worker.runtimes.environments import Environments
from tests.support import Yard, eventually


def test_least_recently_used_environment_is_evicted_unless_a_job_has_it(tmp_path):
    (folder := tmp_path / "environments").mkdir()
    (folder / "half-built").mkdir()
    environments, built = Environments(folder, 3500), []

    def provide(package, goes_on=False):
        def build(home):
            (home / "package").write_bytes(bytes(1000))
            built.append(package)

        (attempt := tmp_path / f"attempt-{package}").mkdir()
        # The clock of files is coarser than this test is quick.
        for mark in folder.glob("*.ready"):
            os.utime(mark, (0, mark.stat().st_mtime - 1))
        home = environments.provide([package], attempt, build, lambda: None)
        if not goes_on:
            shutil.rmtree(attempt)
        return home

    running, first = provide("running", goes_on=True), provide("first")
    provide("second")
    provide("first")
    third = provide("third")
    assert {path for path in folder.iterdir() if path.is_dir()} == {running, first, third}
    assert (provide("second") / "package").exists()
    assert built == ["running", "first", "second", "third", "second"]


def test_cached_input_gives_way_once_no_job_has_it_if_the_disk_is_fuller_than_is_allowed(tmp_path):
    (tmp_path / "input").write_text("cached")
    with Yard(tmp_path).up("--no-worker") as yard:
        for name, percent in (("sparing", "100"), ("keeping", "0")):
            yard.add_worker(name, "--label", f"name={name}", GPUYARD_KEEP_FREE_PERCENT=percent)
            given = {"inputs": {"data": tmp_path / "input"}, "resources": {"labels": {"name": name}}}
            assert yard.run("pass", **given).wait(60).state == "succeeded"
        eventually(lambda: not any(yard.home.glob("workers/sparing/cache/*")))
        assert [path.read_text() for path in yard.home.glob("workers/keeping/cache/*")] == ["cached"]
