"""Who is to blame for a shortage, and what follows. A folder stands in for /proc and for cgroups of version 2."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest

from gpuyard_core.failures import failure
from gpuyard_core.fleet import Booking
from gpuyard_core.needs import Needs
from gpuyard_core.placement.retries import FailedAttempt, decide_retry
from gpuyard_core.spec import Resources
from gpuyard_worker.processes import cgroups
from gpuyard_worker.processes.messages import Exit
from gpuyard_worker.supervision import memory_guard
from gpuyard_worker.supervision.blame import Shortage, Use
from gpuyard_worker.supervision.cpu_guard import share_cores
from gpuyard_worker.supervision.diagnosis import Outcome
from gpuyard_worker.supervision.disk_use import disk_use
from gpuyard_worker.supervision.watched_job import WatchedJob

MIB, GIB = 2**20, 2**30


def use(used, booked=0, declared=False):
    return Use(int(used * GIB), booked * GIB, declared)


@pytest.mark.parametrize(
    ("uses", "left_behind", "reasons"),
    [
        ([use(70, 80, True), use(25, 10, True)], 0, [None, "over_limit"]),
        ([use(70, 80, True), use(25)], 0, [None, "job_fault"]),
        ([use(90), use(5)], 0, ["job_fault", None]),
        # A built-in kind's estimate is a claim, and is no promise.
        ([use(60, 70), use(35, 10)], 0, [None, "job_fault"]),
        ([use(95)], 0, ["job_fault"]),
        ([use(95, 99)], 0, ["job_fault"]),
        # Another program has taken most of it.
        ([use(20), use(5)], 0, [None, None]),
        # It must give way to its neighbours, but it needs no larger worker.
        ([use(20), use(0.1), use(0.1)], 0, ["worker_fault", None, None]),
        # What has been left in shared memory is nobody's, however much of the rest a job holds.
        ([use(1), use(2)], 92, [None, None]),
        ([use(80)], 15, [None]),
        ([use(85, 90, True), use(1)], 9, [None, None]),
    ],
)
def test_only_a_job_past_its_claim_is_blamed(uses, left_behind, reasons):
    shortage = Shortage("out_of_memory", 100 * GIB, uses, left_behind=left_behind * GIB)
    assert [verdict and verdict.reason for verdict in map(shortage.verdict, uses)] == reasons


def test_job_is_to_book_more_unless_it_had_the_worker_to_itself():
    shared, alone = (Shortage("disk_full", 100 * GIB, uses) for uses in ([use(50), use(45, 50, True)], [use(95)]))
    assert [shortage.verdict(shortage.uses[0]).should_book for shortage in (shared, alone)] == [75 * GIB, 0]


def test_inputs_that_jobs_share_do_not_make_a_new_booking_larger_than_the_disk():
    uses = [Use(used * GIB, 0, False, inputs=30 * GIB) for used in (55, 6, 6)]
    assert 85 * GIB < Shortage("disk_full", 100 * GIB, uses).verdict(uses[0]).should_book < 100 * GIB


@pytest.mark.parametrize(("code", "resource"), [("out_of_memory", "memory"), ("disk_full", "disk")])
@pytest.mark.parametrize(("reason", "should_book"), [("worker_fault", 0), ("job_fault", GIB)])
def test_shortage_costs_no_attempt_and_no_hardware_but_not_without_end(code, resource, reason, should_book):
    failed = FailedAttempt(failure=failure(code, "It failed."), reason=reason, should_book=should_book)
    needs, booking = Needs(kind="script"), Booking(job="j", owner="a", worker="w", cpus=1)
    decisions = [decide_retry(failed, needs, booking, [code] * earlier, []) for earlier in range(7)]
    assert [(each.retry, each.counts) for each in decisions] == [(True, False)] * 5 + [(True, True)] * 2
    assert {(each.needs.ruled_out == needs.ruled_out, getattr(each.needs, resource)) for each in decisions} == {
        (True, should_book)
    }


@pytest.mark.parametrize(
    ("booked", "wanted", "allowed"),
    [
        ([1, 7], [64, 7], {0: 1}),
        ([1, 7], [64, 2], {0: 6}),
        ([1, 7], [64, 0], {}),
        ([1, 3], [64, 64], {0: 2, 1: 6}),
        ([1, 1], [3, 4], {}),
        # A job on cards may have been promised more cores than were free.
        ([8, 8], [8, 8], {}),
    ],
)
def test_eight_cores_are_shared_by_booking_only_when_they_are_scarce(booked, wanted, allowed):
    assert share_cores(8, dict(enumerate(booked)), dict(enumerate(wanted))) == allowed


def test_disk_use_counts_a_file_once_and_nothing_of_the_workers_or_behind_a_link(tmp_path):
    for name in ("work/a", "log", "elsewhere", *(f"inputs/{number}" for number in range(300))):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(b"x" if name.startswith("inputs") else os.urandom(2 * MIB))
    (tmp_path / "work/b").hardlink_to(tmp_path / "work/a")
    (tmp_path / "work/c").symlink_to(tmp_path / "elsewhere")
    assert disk_use(tmp_path, []) // MIB == 2


class Machine:
    """A host of 64 GiB, on which the worker is in the cgroup `pod`."""

    def __init__(self, folder):
        self.folder, self.jobs, self.stopped = folder, [], {}
        self.write("self/cgroup", "0::/pod\n")
        self.write("pod/memory.max", "max")
        self.host(free=60)

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(str(text))

    def host(self, free, shared=0):
        sizes = {"MemTotal": 64, "MemAvailable": free, "Shmem": shared}
        self.write("meminfo", "".join(f"{name}: {int(size * MIB)} kB\n" for name, size in sizes.items()))

    def hold(self, cgroup, private, shared=0):
        self.write(f"{cgroup}/memory.stat", f"anon {int(private * GIB)}\nfile {GIB}\nshmem {int(shared * GIB)}\n")

    def pod(self, private, shared=0, dies_as_one=1):
        self.write("pod/memory.max", 8 * GIB)
        self.write("pod/memory.oom.group", dies_as_one)
        self.hold("pod", private, shared)

    def add(self, name, private=0, shared=0, declared=None, pid=None):
        """With no `pid` it has a cgroup, as a container does or a process of a worker that may make them."""
        if not pid:
            self.write(f"{(pid := 10**7 + len(self.jobs))}/cgroup", f"0::/pod/{name}\n")
            self.hold(f"pod/{name}", private, shared)
        memory = declared and declared * GIB
        booking = Booking(job=name, owner="a", worker="w", cpus=1, memory=memory or 0)

        def stop(request):
            self.stopped[name] = request.reason

        self.jobs.append(WatchedJob(booking, Resources(memory=memory), self.folder, lambda: {pid}, stop))
        return self.jobs[-1]

    def check(self):
        guard = memory_guard.MemoryGuard()
        for _ in range(3):
            guard.check(self.jobs)
        return self.stopped


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "PROC", tmp_path)
    return Machine(tmp_path)


def test_host_that_runs_out_of_memory_stops_the_job_past_its_share_and_no_job_that_is_alone(machine):
    machine.add("greedy", 5, shared=15)
    machine.host(free=0.5, shared=15)
    assert machine.check() == {}
    machine.add("large", 40, declared=44)
    machine.host(free=3, shared=15)
    assert machine.check() == {}
    machine.host(free=0.5, shared=15)
    assert machine.check() == {"greedy": "job_fault"}


@pytest.mark.parametrize(("dies_as_one", "stopped"), [(1, {"larger": "worker_fault"}), (0, {})])
def test_pod_that_is_full_of_what_a_job_left_in_shared_memory_blames_no_job(machine, dies_as_one, stopped):
    with ExitStack() as stack:
        for name, size in (("small", 1), ("larger", 30)):
            command = [sys.executable, "-c", f"held = b'x' * ({size} << 20); print(flush=True); input()"]
            job = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            stack.callback(job.kill)
            job.stdout.readline()
            machine.add(name, pid=job.pid)
        machine.pod(0.4, 7.5, dies_as_one)
        assert machine.check() == stopped
    assert "7.5 GiB is held in shared memory" in memory_guard.problem_when_idle()
    machine.pod(0.4, 0, dies_as_one)
    assert memory_guard.problem_when_idle() is None


def test_job_that_is_alone_in_a_pod_is_stopped_before_the_pod_dies(machine):
    machine.add("greedy", 7.4)
    machine.pod(7.7)
    assert machine.check() == {"greedy": "job_fault"}


def test_dying_process_that_shows_a_cgroup_above_the_workers_is_not_given_its_memory(machine):
    machine.hold(".", 60)
    machine.write("7/cgroup", "0::/\n")
    assert cgroups.separate_cgroup_of("memory", 7) is None


@pytest.mark.parametrize(("held", "is_short", "is_excused"), [(2, True, True), (7.9, True, False), (2, False, False)])
def test_container_that_linux_kills_below_its_limit_is_excused(machine, held, is_short, is_excused):
    job = machine.add("container", held, declared=8)
    machine.host(free=0.5 if is_short else 30)
    machine.check()
    killed = Outcome(
        Exit(status=128 + signal.SIGKILL, over_limit=True, out_of_memory=True), None, "", False, job.folder
    )
    assert bool(memory_guard.review(job, killed, "It was killed.", None)) == is_excused


@pytest.mark.parametrize(("others", "moves"), [("", True), ("1\n", False)])
def test_worker_divides_a_cgroup_of_version_2_only_if_it_is_alone_in_it(machine, others, moves):
    machine.write("pod/cgroup.controllers", "cpuset cpu io memory pids\n")
    machine.write("pod/cgroup.procs", f"{others}{os.getpid()}\n")
    for name in ("pod/cgroup.subtree_control", "pod/gpuyard-worker/cgroup.procs"):
        machine.write(name, "")
    cgroups.make_room_for_jobs()
    written = [
        (machine.folder / "pod" / name).read_text()
        for name in ("cgroup.subtree_control", "gpuyard-worker/cgroup.procs")
    ]
    assert written == (["+cpu +memory", "0"] if moves else ["", ""])
