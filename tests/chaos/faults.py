"""The faults. Each is a context that holds while the fault lasts."""

import signal
import time
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import psutil

from tests.chaos.stack import generation
from tests.support import family_of
from tests.support.clock import HOUR

_DIRECTIONS = [("to", "from"), ("to", "from"), ("to",), ("from",)]
_FORK_SERVER, _REAPER, _JOB = 1, 2, 3


class NoVictimError(Exception):
    """There was no such process at that moment, so the fault does not count."""


def draw(stack, random):
    """Returns a fault's kind, its target, how many seconds it lasts, and the function that makes its context."""
    worker, server, redis = random.choice(stack.workers), random.choice(stack.servers), stack.redis
    link, disk, directions = (
        random.choice(list(stack.links)),
        random.choice(list(stack.disks)),
        random.choice(_DIRECTIONS),
    )
    clocked, hours, pick = random.choice([redis, redis, server, worker]), random.randint(-9, 9), random.random()
    # Most are shorter than half a lease, and the others about as long as one, or longer.
    seconds = stack.lease * (random.uniform(0.05, 0.45) if random.random() < 0.65 else random.uniform(0.8, 1.7))
    long = stack.lease * random.uniform(1.2, 1.7)

    def alone():
        return worker.family()[:1]

    def one(depth):
        found = generation(worker, depth)
        return [found[int(pick * len(found))]] if found else []

    def job():
        return [process for first in one(_JOB) for process in family_of(first.pid)]

    menu = [
        (4, "kill a worker", worker.name, seconds, partial(_down, worker, alone)),
        (2, "kill a worker's host", worker.name, seconds, partial(_down, worker, worker.family)),
        (1, "stop a worker", worker.name, seconds, partial(_down, worker, alone, signal.SIGTERM)),
        (7, "freeze a worker", worker.name, seconds, partial(_frozen, alone)),
        (4, "freeze a worker's host", worker.name, seconds, partial(_frozen, worker.family)),
        (2, "kill a fork server", worker.name, 0, partial(_killed, partial(one, _FORK_SERVER))),
        (3, "freeze a fork server", worker.name, seconds, partial(_frozen, partial(one, _FORK_SERVER))),
        (6, "kill a reaper", worker.name, 0, partial(_killed, partial(one, _REAPER))),
        (4, "freeze a reaper", worker.name, seconds, partial(_frozen, partial(one, _REAPER))),
        (3, "freeze reapers and cut their worker off", worker.name, long, partial(_abandoned, stack, worker)),
        (7, "kill a job", worker.name, 0, partial(_killed, partial(one, _JOB))),
        (4, "freeze a job", worker.name, seconds, partial(_frozen, job)),
        (4, "kill a server", server.name, seconds, partial(_down, server, server.family)),
        (5, "freeze a server", server.name, seconds, partial(_frozen, server.family)),
        (5, "kill Redis", redis.name, seconds, partial(_down, redis, redis.family)),
        (4, "freeze Redis", redis.name, seconds, partial(_frozen, redis.family)),
        (18, "cut a link", link, seconds, partial(stack.links[link].cut, directions)),
        (11, "fill a disk", disk, seconds, stack.disks[disk].full),
        (6, "step a clock", clocked.name, 0, partial(_stepped, clocked, hours * HOUR + 1800)),
    ]
    return random.choices(menu, [weight for weight, *_ in menu])[0][1:]


def _strike(find, number):
    for _ in range(10):
        if victims := find():
            _signal(victims, number)
            return victims
        time.sleep(0.1)
    raise NoVictimError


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
def _frozen(find):
    victims = _strike(find, signal.SIGSTOP)
    try:
        yield
    finally:
        _signal(victims, signal.SIGCONT)


@contextmanager
def _abandoned(stack, worker):
    with ExitStack() as faults:
        faults.enter_context(_frozen(partial(generation, worker, _REAPER)))
        faults.enter_context(stack.links[f"{worker.name} to server"].cut(["to", "from"]))
        yield


@contextmanager
def _stepped(part, seconds_ahead):
    yield part.clock.set(seconds_ahead)
