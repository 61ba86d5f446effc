"""What keeps a pass short must not change what it decides."""

import random
from dataclasses import replace

from gpuyard_core.celery_transport import RedisAddress
from gpuyard_core.fleet import Card, Worker
from gpuyard_core.needs import Needs
from gpuyard_core.placement import plan as planning
from gpuyard_core.spec import Spec
from gpuyard_core.store import Store
from gpuyard_core.store.jobs import NewJob
from gpuyard_core.store.tokens import Token
from gpuyard_core.units import GIB
from gpuyard_core.worker_protocol import FinishCall


def beat(store, name, gibibytes=16, cards=2, **readings):
    card = {"name": "T4", "capability": "7.5", "memory": gibibytes * GIB, "kinds": ["kmeans"], **readings}
    gpus = [Card(uuid=f"{name}-{index}", **card) for index in range(cards)]
    host = {"cpus": 8, "memory": 64 * GIB, "disk": 64 * GIB, "kinds": ["kmeans"]}
    store.workers.heartbeat(Worker(name=name, instance_id=name, gpus=gpus, **host), name)


def queue(store, owner="a", priority=0, **needs):
    caller = Token(name=owner, role="user", owner=owner, created_at=0)
    spec = Spec(kind="kmeans", priority=priority)
    return store.jobs.submit(caller, [NewJob(spec, Needs(kind="kmeans", device="gpu", **needs), {}, "points.csv")])


def planned(snapshot):
    return planning.plan(snapshot.fleet, snapshot.queue, snapshot.usage)


def dispatch(store, depth):
    """Passes, until one starts nothing."""
    leases = []
    while assignments := planned(snapshot := store.dispatch.snapshot(depth=depth)):
        for made, assignment in enumerate(assignments):
            leases += store.dispatch.assign(assignment, snapshot.version + made)
    return leases


def test_urgent_jobs_beyond_the_depth_of_a_snapshot_go_before_those_of_another_lane(store):
    beat(store, "w", cards=5)
    queue(store, gpu_memory=GIB)
    urgent = [queue(store, priority=1, gpu_memory=2 * GIB) for _ in range(6)]
    assert [lease.job for lease in dispatch(store, depth=2)] == urgent[:5]


def test_pass_that_remembers_decides_as_one_that_does_not(store, redis_url, monkeypatch):
    monkeypatch.setattr(planning, "RESERVE_AFTER_SECONDS", 0)
    draw, running, started = random.Random(1), [], 0
    for _ in range(150):
        name = draw.choice("uvwx")
        match draw.randrange(6):
            case 0:
                beat(store, name, draw.choice([16, 40]), used_by_others=draw.choice([0, 12 * GIB]))
            case 1 if running:
                lease = running.pop(draw.randrange(len(running)))
                holder = store.jobs.get(lease.job).job.attempts[-1].workers[0]
                assert store.leases_of(holder).finish(FinishCall(lease=lease))
            case 2 if name in {worker.name for worker in store.workers.known()}:
                store.workers.drain(name, draw.random() < 0.3)
            case _:
                queue(store, draw.choice("abc"), gpus=draw.choice([1, 1, 2]), gpu_memory=draw.choice([2, 8, 30]) * GIB)
        snapshot = store.dispatch.snapshot()
        fresh = Store(RedisAddress(redis_url)).dispatch.snapshot()
        assignments = planned(snapshot)
        assert assignments == planned(replace(snapshot, fleet=replace(fresh.fleet, now=snapshot.fleet.now)))
        for made, assignment in enumerate(assignments):
            running += store.dispatch.assign(assignment, snapshot.version + made)
        started += len(assignments)
    assert started > 10


def test_new_readings_show_and_only_those_that_bear_on_placement_wake_the_dispatcher(store):
    beat(store, "w")
    with store.connection.redis.pubsub() as wakes:
        wakes.subscribe("gy:wake")
        assert wakes.get_message(timeout=10)["type"] == "subscribe"
        beat(store, "w", utilization=90, used=GIB)
        assert store.workers.known()[0].gpus[0].utilization == 90
        store.connection.redis.publish("gy:wake", "mark")
        beat(store, "w", used_by_others=GIB)
        assert [wakes.get_message(timeout=10)["data"] for _ in range(2)] == [b"mark", b""]
