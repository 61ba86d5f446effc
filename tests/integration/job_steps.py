"""Takes a store through a job's life, as the API, the dispatcher and a worker would."""

from dataclasses import replace

from gpuyard_core.failures import failure
from gpuyard_core.fleet import Worker
from gpuyard_core.job import Report, Stored, Tree, new_id
from gpuyard_core.needs import Needs
from gpuyard_core.placement.plan import plan
from gpuyard_core.spec import Spec
from gpuyard_core.store.jobs import NewJob
from gpuyard_core.store.tokens import Token
from gpuyard_core.worker_protocol import FinishCall, RenewCall

CRASH = failure("crashed", "It crashed.")


def add_content(store, owner="a"):
    """The record of new content, which is in no storage."""
    return store.contents.add(owner, Stored(name="", size=1, sha256=new_id(), path=f"content/{new_id()}"))


def add_tree(store):
    manifest, part = add_content(store), add_content(store)
    store.contents.add_tree(manifest, {part.sha256: part.size})
    return Tree(manifest=manifest, files=1, checkpoints=1, listed=[part])


def join(store, name="w", instance_id="instance", folder_id="folder", cpus=4):
    worker = Worker(name=name, instance_id=instance_id, cpus=cpus, memory=2**34, disk=2**34, kinds=["kmeans"])
    return store.workers.heartbeat(worker, folder_id) == "accepted"


def submit(store, owner="a", **spec):
    job = NewJob(Spec(kind="kmeans", **spec), Needs(kind="kmeans", cpus=1), {}, spec.get("name", "points.csv"))
    return store.jobs.submit(Token(name=owner, role="user", owner=owner, created_at=0), [job])


def next_assignment(store):
    snapshot = store.dispatch.snapshot()
    return plan(snapshot.fleet, snapshot.queue, snapshot.usage)[0], snapshot.version


def assign(store, ranks=1):
    assignment, version = next_assignment(store)
    return store.dispatch.assign(replace(assignment, ranks=assignment.ranks * ranks), version)


def leases_of(store):
    return store.leases_of("instance")


def finish(store, lease, result=None, decision=None, keep_partial=False):
    call = FinishCall(lease=lease, report=Report(result=result), keep_partial=keep_partial)
    return leases_of(store).finish(call, decision)


def renew(store, lease, instance_id="instance", **more):
    return store.leases_of(instance_id).renew(RenewCall(lease=lease, **more))


def start(store, ranks=1):
    leases = assign(store, ranks)
    for lease in leases:
        assert leases_of(store).claim(lease, "nonce")
    return leases


def expire(store, lease, beats_again=True):
    """A job's last attempt has several terms."""
    while store.connection.redis.zadd("gy:leases", {str(lease): 1}, xx=True, ch=True):
        store.dispatch.expire_overdue("leader")
    if beats_again:
        join(store)


def job_of(store, lease):
    return store.jobs.get(lease.job).job


def booked(store):
    return len(store.dispatch.snapshot().fleet.bookings)
