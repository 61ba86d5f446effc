"""What a declared pool is taken to be able to run, and how many workers it should have."""

import pytest

from gpuyard_core.failures import failure
from gpuyard_core.fleet import Booking, Fleet
from gpuyard_core.needs import Needs
from gpuyard_core.placement.demand import pool_states
from gpuyard_core.placement.match import settle_device
from gpuyard_core.placement.plan import Queued, plan
from gpuyard_core.placement.pools import Pool, with_placeholders
from gpuyard_core.placement.retries import FailedAttempt, decide_retry
from gpuyard_core.placement.why import Lane, refusal
from gpuyard_kinds.script.schema import ScriptParams
from tests.unit.test_placement import GIB, script, worker

AMPERE = Pool(name="a", gpus=2, min_capability="8.0", max_capability="8.9", gpu_memory="24Gi", mounts=["sets"])


def demands(pools, *lanes, workers=(), bookings=()):
    fleet = Fleet(with_placeholders(workers, pools), bookings)
    return [state.demand for state in pool_states(pools, fleet, [Lane("o", needs, size, 0) for needs, size in lanes])]


@pytest.mark.parametrize(
    ("needs", "reason"),
    [
        ({"gpus": 2, "gpu_model": ["A10"], "min_cuda": "13.0", "cpus": 64, "mounts": ["sets"]}, None),
        ({"archs": ["sm_86"]}, None),
        ({"archs": ["sm_70"]}, "compiled for sm_70; its card is capability 8.0 to 8.9"),
        ({"min_capability": "9.0"}, "needs capability 9.0; its card is 8.0 to 8.9"),
        ({"gpu_memory": 30 * GIB}, "its card has 24.0 GiB"),
        ({"gpus": 3}, "it has 2"),
        ({"image": "team/app:1"}, "needs the image team/app:1"),
        ({"features": ["isolation"]}, "isolate: true"),
    ],
)
def test_pool_refuses_only_what_its_declaration_rules_out(needs, reason):
    why = refusal(script(**needs), with_placeholders([], [AMPERE]))
    assert reason in why.summary if reason else why is None


def test_auto_waits_for_a_pool_and_nothing_is_assigned_to_its_placeholder():
    fleet, needs = with_placeholders([worker("cpu", "T4", 0)], [AMPERE]), Needs(kind="kmeans")
    assert settle_device(needs, fleet)[0].device == "gpu"
    assert plan(Fleet(fleet), [Queued("job", "o", needs, 1)], {}) == []


def test_demand_packs_jobs_counts_the_running_ones_and_stops_at_the_maximum():
    assert demands([AMPERE], (script(), 5)) == [3]
    assert demands([AMPERE], (script(), 1), (script(cpus=1), 1), (script(gpus=3), 9)) == [1]
    members = [worker(name, "A100", 2, pool="a", seen_at=0) for name in ("busy", "idle")]
    running = [Booking(job="j", owner="o", worker="busy", cpus=1, gpus=["busy-0"])]
    assert demands([AMPERE], workers=members, bookings=running) == [1]
    assert demands([AMPERE.model_copy(update={"max_workers": 4})], (script(), 50), workers=members) == [4]


def test_job_counts_towards_one_pool_the_smallest_that_can_still_grow():
    pools = [Pool(name="big", gpus=8), Pool(name="small", gpus=1, max_workers=2), Pool(name="cpu", cpus=4)]
    assert demands(pools, (script(), 2)) == [0, 2, 0]
    assert demands(pools, (script(), 11)) == [2, 2, 0]
    assert demands(pools, (script(device="cpu", gpus=0), 5)) == [0, 0, 2]


def test_pool_that_is_full_and_busy_keeps_its_workers_and_leaves_the_rest_to_another():
    pools = [Pool(name="a", gpus=1, max_workers=1), Pool(name="b", gpus=1)]
    running = [Booking(job="j", owner="o", worker="one", cpus=1, gpus=["one-0"])]
    assert demands(pools, (script(), 2), workers=[worker("one", "T4", pool="a")], bookings=running) == [1, 2]


@pytest.mark.parametrize(
    ("given", "known_as"),
    [
        ("python", "python:latest"),
        ("docker.io/library/python:3.13", "python:3.13"),
        ("registry.example:5000/team/app", "registry.example:5000/team/app:latest"),
        ("team/app@sha256:" + "0" * 64, "team/app@sha256:" + "0" * 64),
    ],
)
def test_spellings_of_one_image_are_equal(given, known_as):
    assert ScriptParams(command=["true"], image=given).image == known_as


@pytest.mark.parametrize("given", ["", "Team/App", "a b", "../../containers/json", "https://example/app", "app:"])
def test_what_is_no_images_name_is_refused(given):
    with pytest.raises(ValueError, match="an image's name"):
        ScriptParams(command=["true"], image=given)


def test_parked_pool_holds_no_job():
    fleet = with_placeholders([worker("cpu", "T4", 0)], [Pool(name="parked", gpus=1, max_workers=0)])
    assert settle_device(Needs(kind="kmeans"), fleet)[0].device == "cpu"


def test_worker_that_came_without_its_cards_does_not_speak_for_its_pool():
    broken = worker("p1", "A100", 0, pool="a", state="offline")
    assert demands([AMPERE], (script(), 1), workers=[broken]) == [1]
    assert "(p1 joined with 0 of 2 cards)" in with_placeholders([broken], [AMPERE])[0].absence


def test_job_that_fills_a_pools_disk_is_not_sent_to_its_next_pod():
    member = worker("p1", "A100", 2, pool="a")
    booking = Booking(job="j", owner="o", worker="p1", cpus=1, gpus=["p1-0"])
    full = FailedAttempt(failure=failure("disk_full", "Full."))
    assert not decide_retry(full, script(), booking, [], with_placeholders([member], [AMPERE])).retry
