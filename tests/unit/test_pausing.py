"""A reaper kills a job that it cannot pause, so only a process that really runs on may count as that."""

import subprocess
import time
from contextlib import ExitStack

import psutil
import pytest

from gpuyard_worker.processes import pausing
from gpuyard_worker.processes.pausing import Pause


@pytest.fixture
def start():
    def start():
        process = started.enter_context(subprocess.Popen(["sleep", "600"]))
        started.callback(process.kill)
        return process.pid

    with ExitStack() as started:
        yield start


def test_paused_job_stays_paused_on_a_host_that_is_slow_to_list_its_processes(start, monkeypatch):
    def list_slowly():
        time.sleep(0.1)
        return {pid}

    pid, pause = start(), Pause(list_slowly)
    monkeypatch.setattr(pausing, "_STOPPING_SECONDS", 60)
    assert pause.hold()
    monkeypatch.setattr(pausing, "_STOPPING_SECONDS", 0.05)
    assert (pause.hold(), psutil.Process(pid).status()) == (True, psutil.STATUS_STOPPED)


def test_process_that_is_woken_just_as_it_stops_is_stopped_again(start, monkeypatch):
    def wake_once(process):
        monkeypatch.setattr(pausing, "_is_still", is_still)
        process.resume()
        return False

    pid, is_still = start(), pausing._is_still
    monkeypatch.setattr(pausing, "_is_still", wake_once)
    monkeypatch.setattr(pausing, "_STOPPING_SECONDS", 10)
    assert Pause(lambda: {pid}).hold()


def test_job_that_keeps_starting_processes_is_not_taken_for_paused(start, monkeypatch):
    monkeypatch.setattr(pausing, "_STOPPING_SECONDS", 0.02)
    assert not Pause(lambda: {start()}).hold()
