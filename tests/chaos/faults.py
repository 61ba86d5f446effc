"""The faults. Each is a context that holds while the fault lasts."""

import re
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import NamedTuple

import docker
import psutil

from tests.chaos.stack import generation
from tests.chaos.waste import CLOCKS, FULL_DISKS, KILLED_JOBS, KILLED_WORKERS, OUTAGES, UPGRADES
from tests.support import GPUYARD, START_SECONDS, eventually, family_of
from tests.support.clock import HOUR

_BOTH = ("to", "from")
_DIRECTIONS = [_BOTH, _BOTH, ("to",), ("from",)]
_FORK_SERVER, _REAPER, _JOB = 1, 2, 3


class NoVictimError(Exception):
    """There was no such process at that moment, so the fault does not count."""


class Fault(NamedTuple):
    group: str
    kind: str
    target: str
    seconds: float
    # Makes its context.
    strike: Callable


def draw(stack, random, only):
    """`only` is a pattern for the fault's group or kind."""
    worker, server, redis = random.choice(stack.workers), random.choice(stack.servers), stack.redis
    link, disk = random.choice(list(stack.links)), random.choice(list(stack.disks))
    directions, hours, pick = random.choice(_DIRECTIONS), random.randint(-9, 9), random.random()
    clocked = random.choice([redis, redis, redis if stack.s3 else server, worker])
    # In periods. Most are shorter than half of one, and the others about as long as one, or longer.
    seconds = stack.period * (random.uniform(0.05, 0.45) if random.random() < 0.65 else random.uniform(0.8, 1.7))
    overdue, long = stack.period * random.uniform(1.2, 1.7), stack.period * random.uniform(2, 5)

    def alone():
        return generation(worker, 0)

    def one(depth):
        found = generation(worker, depth)
        return [found[int(pick * len(found))]] if found else []

    def job():
        return [process for first in one(_JOB) for process in family_of(first.pid)]

    def s3():
        return family_of(stack.s3.process.pid)

    reapers, servers = partial(generation, worker, _REAPER), [partial(_down, s, s.family) for s in stack.servers]
    cut_off = [partial(stack.links[f"{worker.name} to {other}"].cut, _BOTH) for other in ("server", "redis")]
    no_redis = partial(_down, redis, redis.family)
    menu = {
        KILLED_JOBS: [
            (2, "kill a fork server", worker.name, 0, partial(_killed, partial(one, _FORK_SERVER))),
            (6, "kill a reaper", worker.name, 0, partial(_killed, partial(one, _REAPER))),
            (7, "kill a job", worker.name, 0, partial(_killed, partial(one, _JOB))),
        ],
        KILLED_WORKERS: [
            (4, "kill a worker", worker.name, seconds, partial(_down, worker, alone)),
            (2, "kill a worker's host", worker.name, seconds, partial(_host_down, stack, worker)),
            (1, "stop a worker", worker.name, seconds, partial(_down, worker, alone, signal.SIGTERM)),
        ],
        OUTAGES: [
            (7, "freeze a worker", worker.name, seconds, partial(_frozen, alone)),
            (4, "freeze a worker's host", worker.name, seconds, partial(_frozen, worker.family)),
            (3, "freeze a fork server", worker.name, seconds, partial(_frozen, partial(one, _FORK_SERVER))),
            (4, "freeze a reaper", worker.name, seconds, partial(_frozen, partial(one, _REAPER))),
            (
                3,
                "freeze reapers and cut their worker off",
                worker.name,
                overdue,
                _all(partial(_frozen, reapers), *cut_off),
            ),
            (4, "freeze a job", worker.name, seconds, partial(_frozen, job)),
            (4, "kill a server", server.name, seconds, partial(_down, server, server.family)),
            (5, "freeze a server", server.name, seconds, partial(_frozen, server.family)),
            (5, "kill Redis", redis.name, seconds, no_redis),
            (4, "freeze Redis", redis.name, seconds, partial(_frozen, redis.family)),
            (18, "cut a link", link, seconds, partial(stack.links[link].cut, directions)),
            (2 * bool(stack.s3), "freeze S3", "S3", seconds, partial(_frozen, s3)),
            (0.5, "long outage of the servers", "servers", long, _all(*servers)),
            (0.5, "long outage of Redis", redis.name, long, no_redis),
            (0.5, "long outage of the servers and Redis", "servers", long, _all(no_redis, *servers)),
            (0.5 * bool(stack.s3), "long outage of S3", "S3", long, partial(_frozen, s3)),
            (1.5, "long outage of a busy worker's links", worker.name, long, _all(partial(_found, job), *cut_off)),
        ],
        UPGRADES: [
            (2, "upgrade a worker", worker.name, 0, partial(_upgraded, stack, worker)),
            (1, "upgrade a server", server.name, 0, partial(_upgraded, stack, server)),
        ],
        FULL_DISKS: [(11, "fill a disk", disk, seconds, stack.disks[disk].full)],
        CLOCKS: [(6, "step a clock", clocked.name, 0, partial(_stepped, clocked, hours * HOUR + 1800))],
    }
    weights = {Fault(group, *rest): weight for group, rows in menu.items() for weight, *rest in rows}
    chosen = [fault for fault in weights if re.search(only, fault.group) or re.search(only, fault.kind)]
    return random.choices(chosen, [weights[fault] for fault in chosen])[0]


def _all(*faults):
    @contextmanager
    def together():
        with ExitStack() as held:
            for fault in faults:
                held.enter_context(fault())
            yield

    return together


@contextmanager
def _found(find):
    for _ in range(5):
        if victims := find():
            yield victims
            return
        time.sleep(0.1)
    raise NoVictimError


def _strike(find, number):
    with _found(find) as victims:
        _signal(victims, number)
        return victims


def _signal(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@contextmanager
def _killed(find):
    yield _strike(find, signal.SIGKILL)


@contextmanager
def _down(part, find, number=signal.SIGKILL):
    with part.held_down():
        yield _strike(find, number)


@contextmanager
def _host_down(stack, worker):
    """Its containers would go with a real host, and here they are no part of its family."""
    with _down(worker, worker.family):
        for container in stack.containers() if "DOCKER_HOST" in worker.environment else ():
            with suppress(docker.errors.APIError):
                stack.engine.kill(container)
        yield


@contextmanager
def _frozen(find):
    """A process that was stopped already stays so, as it would when its host is resumed."""
    with _found(find) as found:
        victims = list(filter(_is_not_stopped, found))
    _signal(victims, signal.SIGSTOP)
    try:
        yield
    finally:
        _signal(victims, signal.SIGCONT)


def _is_not_stopped(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_STOPPED
    return False


@contextmanager
def _upgraded(stack, part):
    """With `gpuyard restart`, repeated until it can be made. Code that has none is stopped and started."""

    def has_restarted():
        options = {"env": part.environment, "capture_output": True, "text": True, "timeout": START_SECONDS}
        done = subprocess.run([*GPUYARD, "restart"], **options)
        part.note(f"`gpuyard restart` said: {(done.stdout + done.stderr).splitlines()[-1]}")
        return not re.search("was not made|is running with its state", done.stderr)

    process = part.process
    yield
    if stack.has_restart:
        eventually(lambda: has_restarted() or time.sleep(stack.period), START_SECONDS)
    else:
        _strike(partial(generation, part, 0), signal.SIGTERM)
        eventually(lambda: part.process is not process, START_SECONDS)


@contextmanager
def _stepped(part, seconds_ahead):
    yield part.clock.set(seconds_ahead)
