"""How a job of several nodes is placed and explained, and what its workers find of their network."""

import ast
import resource
import socket
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuyard_core.errors import GpuyardError
from gpuyard_core.failures import failure
from gpuyard_core.fleet import Booking, Fleet
from gpuyard_core.kinds import KINDS, InputFiles
from gpuyard_core.placement.match import settle_device
from gpuyard_core.placement.plan import Queued, plan
from gpuyard_core.placement.pools import Pool, with_placeholders
from gpuyard_core.placement.retries import FailedAttempt, decide_retry
from gpuyard_core.placement.why import refusal
from gpuyard_core.spec import Spec
from gpuyard_core.torchrun import aborted_on_its_way_out
from gpuyard_worker.gang.network import Network
from tests.unit.test_placement import assert_not_overbooked, places, script, worker
from tests.unit.test_pools import demands

ROOT = Path(__file__).parents[2]


def fleet(count, **more):
    return [worker(f"w{number}", "T4", **more) for number in range(count)]


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.tuples(st.integers(2, 4), st.sampled_from("ab")), min_size=2, max_size=4), st.randoms())
def test_gangs_start_whole_and_all_start_under_an_endless_stream_of_small_jobs(gangs, random):
    workers, running = fleet(4), []
    queue = [Queued(f"gang{n}", owner, script(nodes=nodes), n, 3) for n, (nodes, owner) in enumerate(gangs)]
    for now in range(0, 400, 2):
        running = [(end, booking) for end, booking in running if end > now]
        queue += [Queued(f"{now}.{n}", "a", script(), 10 * now + n + 10, now) for n in range(5 - len(queue))]
        arrived = {waiting.job: waiting for waiting in queue if waiting.since <= now}
        for started in plan(Fleet(workers, [booking for _, booking in running], now), list(arrived.values()), {}):
            assert len({booking.worker for _, booking in started.ranks}) == arrived[started.job].needs.nodes
            end = now + random.randint(3, 12)
            running += [(end, booking) for _, booking in started.ranks]
            queue.remove(arrived[started.job])
        assert_not_overbooked(workers, [booking for _, booking in running])
        if not any(waiting.job.startswith("gang") for waiting in queue):
            return
    pytest.fail(f"never started: {[waiting.job for waiting in queue]}")


def test_second_gang_takes_nothing_while_it_cannot_have_all():
    queue = [("first", "a", script(nodes=2), 1), ("second", "b", script(nodes=2), 2), ("small", "b", script(), 3)]
    assert places(fleet(3), *queue) == [("first", "w0", "w1"), ("small", "w2")]


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"build": "gpuyard 2"}, "Their builds differ: w0 has gpuyard 1, and odd has gpuyard 2"),
        ({"network": "its own", "address": "127.0.0.1"}, "odd has the address 127.0.0.1, which other machines cannot"),
        ({"simulated": True}, "Simulated workers do not mix"),
        ({"pool": "open"}, "Pool open isolates scripts, so its workers join only each other"),
    ],
)
def test_members_are_those_that_can_talk_to_each_other(other, words):
    first, second, odd = (each.model_copy(update={"build": "gpuyard 1"}) for each in (*fleet(2), worker("odd", "T4")))
    odd, needs = odd.model_copy(update=other), script(nodes=2, alike=True)
    assert places([first, odd, second], ("job", "a", needs, 1)) == [("job", "w0", "w1")]
    assert words in refusal(needs, [first, odd]).summary


def test_workers_that_see_one_card_are_not_a_gang():
    (one,) = fleet(1)
    assert not places(
        [one, one.model_copy(update={"name": "twin", "instance_id": "twin"})], ("job", "a", script(nodes=2), 1)
    )


def test_auto_takes_cards_only_if_every_member_can_have_one():
    needs, workers = script(device="auto", nodes=2), [worker("gpu", "T4"), worker("cpu", "T4", 0)]
    settled, note = settle_device(needs, workers)
    assert (settled.device, "only 1 of its 2 workers" in note) == ("cpu", True)
    assert settle_device(needs, [*workers, worker("more", "T4")])[0].device == "gpu"


def test_pool_grows_to_the_whole_gang_and_one_that_cannot_refuses_it():
    pool = Pool(name="a", gpus=4, max_workers=3)
    assert demands([pool], (script(nodes=3), 1)) == [3]
    assert "needs 4 workers, and only 3" in refusal(script(nodes=4), with_placeholders([], [pool])).summary


def test_each_card_of_an_lstm_is_counted_a_whole_replica(source):
    text = {"data": [source("to be or not to be\n" * 500, "t.txt")]}
    given = {"kind": "lstm", "params": {"hidden": 2048, "layers": 3}, "inputs": {"data": "f" * 64}}
    one, four = (
        KINDS["lstm"].needs(Spec(**given, resources={"gpus": n}), InputFiles(text), True, [])[0] for n in (1, 4)
    )
    assert four.gpu_memory == one.gpu_memory > 4 * 4 * 80_000_000
    assert four.memory > 3 * one.memory


@pytest.mark.parametrize(
    ("state", "locked", "words"),
    [
        (None, -1, "has no InfiniBand"),
        ("1: DOWN", -1, "has its InfiniBand port mlx4_0/1 DOWN"),
        ("4: ACTIVE", 64 << 10, "may lock only 64.0 KiB"),
        ("4: ACTIVE", resource.RLIM_INFINITY, None),
    ],
)
def test_infiniband_needs_an_active_port_and_memory_to_lock(tmp_path, monkeypatch, state, locked, words):
    if state:
        (port := tmp_path / "class/infiniband/mlx4_0/ports/1").mkdir(parents=True)
        (port / "state").write_text(f"{state}\n")
    monkeypatch.setattr(resource, "getrlimit", lambda _: (locked, locked))
    problem = Network("127.0.0.1", tmp_path).infiniband_problem()
    assert words in problem if words else problem is None


@pytest.mark.parametrize("address", ["203.0.113.9", "0.0.0.0"])
def test_address_that_is_not_one_of_the_hosts_own_is_refused(tmp_path, address):
    with pytest.raises(GpuyardError, match=f"--address should be one of this host's own, and {address} is not"):
        Network.find(address, "redis://127.0.0.1", tmp_path)


def test_worker_finds_its_address_while_redis_is_away(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert Network.find(None, f"redis://127.0.0.1:{closed.getsockname()[1]}", tmp_path).address == "127.0.0.1"


def test_retry_leaves_out_the_worker_that_was_out_of_reach_and_not_the_one_that_said_so():
    workers, needs = [worker("bad", "T4", cpus=64), *fleet(2)], script(nodes=2)
    assert "bad" in places(workers, ("job", "a", needs, 1))[0]
    booking = Booking(job="job", owner="a", worker="w0", cpus=1)
    failed = FailedAttempt(failure=failure("network", ""), suspects=["bad", "bad", "w0"])
    needs = decide_retry(failed, needs, booking, [], workers).needs
    assert places(workers, ("job", "a", needs, 1)) == [("job", "w1", "w0")]


def test_nothing_that_is_sent_between_ranks_is_pickled():
    sources = [path for part in ("core", "kernels", "kinds", "worker") for path in (ROOT / part).rglob("*.py")]
    nodes = [node for path in sources for node in ast.walk(ast.parse(path.read_bytes()))]
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    used |= {node.name for node in nodes if isinstance(node, ast.alias)}
    assert "all_reduce" in used
    assert not used & {"pickle", "all_gather_object", "gather_object", "DistributedDataParallel"}
    assert not [name for name in used if name.endswith("_object_list")]


def test_abort_while_python_shuts_down_after_an_exception_is_told_from_a_crash():
    raised = "Traceback (most recent call last):\nValueError: no such shard\n"
    assert aborted_on_its_way_out(f"{raised}terminate called without an active exception\n")
    assert not aborted_on_its_way_out("terminate called without an active exception\n")
    assert not aborted_on_its_way_out(f"{raised}double free or corruption\n")
