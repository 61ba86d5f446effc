"""`match`, `plan` and `why` on a mixed fleet, held against rules that are written out again here."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuyard_core.failures import failure
from gpuyard_core.fleet import Booking, Card, Fleet, Worker
from gpuyard_core.needs import Needs
from gpuyard_core.placement.cuda import build_problem, runs_on
from gpuyard_core.placement.match import Fit, match, settle_device
from gpuyard_core.placement.plan import Queued, plan
from gpuyard_core.placement.retries import FailedAttempt, decide_retry
from gpuyard_core.placement.why import explain, refusal
from gpuyard_worker.inventory.monitor import GpuMonitor
from gpuyard_worker.inventory.readings import CardReading, visible
from gpuyard_worker.inventory.simulated_hardware import SimulatedHardware

MIB, GIB = 2**20, 2**30
MODELS = {
    "K80": ("3.7", 12, "470.256.02"),
    "GTX 1080": ("6.1", 8, "535.104.05"),
    "V100": ("7.0", 32, "535.104.05"),
    "T4": ("7.5", 15, "550.54.15"),
    "A100": ("8.0", 40, "570.86.15"),
    "H100": ("9.0", 80, "580.65.06"),
}
# Each build, and the cards that it serves.
BUILDS = {
    ("sm_60",): {"GTX 1080"},
    ("sm_35", "sm_70"): {"K80", "V100", "T4"},
    ("sm_75", "sm_80", "sm_90a"): {"T4", "A100", "H100"},
    ("compute_70",): {"V100", "T4", "A100", "H100"},
}


def worker(name, model, count=1, build=("compute_35",), **more):
    capability, memory, driver = MODELS[model]
    problem = build_problem(model, capability, driver, list(build))
    kinds, cannot = (["script"], {"kmeans": problem}) if problem else (["kmeans", "script"], {})
    described = {"name": model, "capability": capability, "memory": memory * GIB, "sees_processes": True}
    cards = [Card(uuid=f"{name}-{index}", kinds=kinds, cannot=cannot, **described) for index in range(count)]
    host = {"cpus": 8, "memory": 64 * GIB, "disk": 100 * GIB, "kinds": ["kmeans", "script"], "driver": driver}
    return Worker(name=name, instance_id=name, gpus=cards, **host | more)


def script(**needs):
    return Needs(kind="script", built_in=False, **{"device": "gpu", **needs})


@st.composite
def fleets(draw):
    builds = {model: draw(st.sampled_from(list(BUILDS))) for model in MODELS}
    chosen = draw(st.lists(st.sampled_from(list(MODELS)), min_size=1, unique=True))
    return [worker(model, model, draw(st.integers(1, 4)), builds[model]) for model in chosen], builds


@st.composite
def jobs(draw):
    kind, device = draw(st.sampled_from(["kmeans", "script"])), draw(st.sampled_from(["gpu", "gpu", "auto", "cpu"]))
    host = {"cpus": draw(st.sampled_from([None, None, 1, 8, 9])), "memory": draw(st.sampled_from([0, 1, 40])) * GIB}
    gpu = {
        "gpus": draw(st.sampled_from([1, 1, 2, 4])),
        "gpu_memory": draw(st.sampled_from([0, 3, 7, 14, 30, 70])) * GIB,
        "share": draw(st.booleans()),
        "min_capability": draw(st.sampled_from([None, None, "7.0", "8.0"])),
        "archs": list(draw(st.sampled_from([(), (), *BUILDS]))),
    }
    needs = Needs(kind=kind, built_in=kind == "kmeans", device=device, **host, **gpu if device == "gpu" else {})
    return draw(st.sampled_from("abc")), needs, draw(st.integers(1, 4))


def may_run(needs, worker, builds):
    """Whether the job could use this worker's cards, or with device cpu its cores."""
    model, (capability, memory, _) = worker.name, MODELS[worker.name]
    on_card = (
        needs.gpus <= len(worker.gpus)
        and needs.gpu_memory < memory * GIB
        and float(capability) >= float(needs.min_capability or 0)
        and (not needs.archs or model in BUILDS[tuple(needs.archs)])
        and (needs.kind == "script" or model in BUILDS[builds[model]])
    )
    return (needs.cpus or 1) <= worker.cpus and (on_card or needs.device == "cpu")


def assert_not_overbooked(workers, bookings):
    for each in workers:
        here = [booking for booking in bookings if booking.worker == each.name]
        assert sum(booking.cpus for booking in here) <= each.cpus
        assert sum(booking.memory for booking in here) <= each.memory
        for card in each.gpus:
            assert sum(booking.gpu_share or card.memory for booking in here if card.uuid in booking.gpus) <= card.memory


@settings(derandomize=True, deadline=None, max_examples=150)
@given(fleets(), st.lists(jobs(), min_size=5, max_size=25))
def test_jobs_start_only_where_they_can_and_all_that_can_start_as_why_says(fleet, drawn):
    workers, builds = fleet
    queue = [Queued(str(n), owner, needs, n, since=5 * (n // 3)) for n, (owner, needs, _) in enumerate(drawn)]
    running, usage = [], Counter()
    for now in range(0, 600, 5):
        running = [(end, booking) for end, booking in running if end > now]
        arrived = [waiting for waiting in queue if waiting.since <= now]
        state = Fleet(workers, [booking for _, booking in running], now)
        started = {assignment.job: assignment for assignment in plan(state, arrived, usage)}
        for waiting in arrived[:6]:
            why = explain(waiting, state, arrived, usage, [], None)
            fitting = [verdict.worker for verdict in why.workers if verdict.verdict == "fits"]
            assert bool(fitting) == (waiting.job in started)
            assert not fitting or f"start now on {started[waiting.job].placement.workers[0]} " in why.summary
        for waiting in (waiting for waiting in arrived if waiting.job in started):
            ((_, booking),) = started[waiting.job].ranks
            needs, _ = settle_device(waiting.needs, workers)
            (place,) = [each for each in workers if each.name == booking.worker]
            assert isinstance(match(needs, place, state.bookings), Fit)
            assert may_run(needs, place, builds)
            assert len(booking.gpus) == (needs.gpus if needs.device == "gpu" else 0)
            running.append((now + 5 * drawn[int(waiting.job)][2], booking))
            usage[waiting.owner] += 5 * booking.weight
        assert_not_overbooked(workers, [booking for _, booking in running])
        queue = [waiting for waiting in queue if waiting.job not in started]
        if not running and len(arrived) == len(queue):
            break
    left = {waiting.job for waiting in queue}
    for number, (_, needs, _) in enumerate(drawn):
        anywhere = needs.model_copy(update={"device": "cpu"}) if needs.device == "auto" else needs
        impossible = not any(may_run(anywhere, each, builds) for each in workers)
        assert (str(number) in left) == impossible == bool(refusal(needs, workers))


@pytest.mark.parametrize(
    ("wide", "narrow"),
    [
        (script(gpus=4), script()),
        (script(), script(share=True, gpu_memory=3 * GIB)),
        (script(device="cpu", cpus=8), script()),
        (script(device="cpu", memory=60 * GIB), script(device="cpu", memory=8 * GIB)),
    ],
    ids=["cards", "a card of its own", "cores", "memory"],
)
def test_endless_stream_of_small_jobs_does_not_starve_a_wide_one(wide, narrow):
    workers, queue, running = [worker("w", "T4", 4)], [], []
    for now in range(100):
        queue += [Queued(f"{now}.{n}", "a", narrow, 10 * now + n + 1, now) for n in range(6)]
        if now == 5:
            queue.append(Queued("wide", "a", wide, 10 * now, now))
        running = [(end, booking) for end, booking in running if end > now]
        started = plan(Fleet(workers, [booking for _, booking in running], now), queue, {})
        if any(assignment.job == "wide" for assignment in started):
            return
        running += [(now + 3 + hash((now, n)) % 5, each.ranks[0][1]) for n, each in enumerate(started)]
        queue = [waiting for waiting in queue if waiting.job not in {each.job for each in started}]
    pytest.fail("the wide job never started")


def places(workers, *queue, bookings=(), usage=()):
    found = plan(Fleet(workers, bookings), [Queued(*each) for each in queue], dict(usage))
    return [(assignment.job, *assignment.placement.workers) for assignment in found]


def test_known_memory_takes_the_smallest_card_and_unknown_the_largest():
    workers = [worker(model, model) for model in ("A100", "T4", "H100", "V100")]
    queue = [("known", "a", script(gpu_memory=20 * GIB), 1), ("unknown", "a", script(), 2)]
    assert places(workers, *queue) == [("known", "V100"), ("unknown", "H100")]


def test_owners_take_turns_and_priority_orders_only_their_own():
    queue = [
        (f"{owner}{order}", owner, script(), order)
        for owner, order in (("a", -9), ("a", -8), ("a", 1), ("b", 5), ("b", 4))
    ]
    assert [job for job, _ in places([worker("w", "T4", 4)], *queue, usage={"a": 1})] == ["b4", "a-9", "b5", "a-8"]


def test_card_that_two_workers_see_is_booked_once():
    twins = [worker("w", "T4"), worker("w", "T4").model_copy(update={"name": "twin"})]
    assert places(twins, ("1", "a", script(), 1), ("2", "a", script(), 2)) == [("1", "w")]


def test_mig_instance_serves_only_jobs_on_one_card():
    split = worker("w", "A100", 2)
    for card in split.gpus:
        card.mig = True
    assert (match(script(gpus=2), split, []).code, type(match(script(), split, []))) == ("mig", Fit)


@pytest.mark.parametrize(("code", "moved_to"), [("out_of_memory", "large"), ("disk_full", "same"), ("crashed", "same")])
def test_failure_sends_the_job_to_a_worker_that_may_do_better(code, moved_to):
    workers = [worker("first", "T4"), worker("same", "T4"), worker("large", "T4", memory=256 * GIB)]
    booking = Booking(job="j", owner="a", worker="first", cpus=1)
    after = decide_retry(FailedAttempt(failure=failure(code, "It failed.")), script(device="cpu"), booking, [], workers)
    assert places(workers, ("j", "a", after.needs, 1)) == [("j", moved_to)]


@pytest.mark.parametrize(
    ("arch", "capabilities"),
    [
        ("sm_70", "7.0 7.5"),
        ("sm_86", "8.6 8.9"),
        ("compute_86", "8.6 8.9 9.0 10.0 12.0"),
        ("sm_90a", "9.0"),
        ("sm_100", "10.0"),
    ],
)
def test_code_runs_on_the_cards_that_cuda_promises(arch, capabilities):
    cards = ["6.1", "7.0", "7.5", "8.0", "8.6", "8.9", "9.0", "10.0", "12.0"]
    assert [card for card in cards if runs_on([arch], card)] == capabilities.split()


@pytest.mark.parametrize(
    ("setting", "chosen"),
    [(None, "ab1 ab2 c"), ("", ""), ("-1", ""), ("2, 0", "c ab1"), ("GPU-c,GPU-ab,0", "c"), ("1,7,0", "ab2")],
)
def test_cuda_visible_devices_is_read_as_cuda_reads_it(setting, chosen):
    cards = [CardReading(index, f"GPU-{name}", "T4", "7.5", GIB) for index, name in enumerate(["ab1", "ab2", "c"])]
    assert [card.uuid[4:] for card in visible(cards, setting)] == chosen.split()


def test_quarantined_card_is_waited_for_but_not_by_auto():
    lab = worker("lab", "T4", 2)
    lab.gpus[0].state, lab.gpus[0].problem = "quarantined", "T4 is quarantined: Xid 79."
    assert refusal(script(gpus=2), [lab]) is None
    assert (match(script(gpus=2), lab, ()).verdict, match(script(), lab, ()).cards) == ("busy", (lab.gpus[1],))
    lab.gpus.pop()
    assert settle_device(script(device="auto"), [lab])[1].endswith("lab: T4 is quarantined: Xid 79.")


def test_job_that_ran_out_beside_another_program_waits_for_an_idle_card_of_that_size():
    crowded, idle = worker("crowded", "A100"), worker("idle", "A100")
    crowded.gpus[0].used_by_others = 19 * GIB
    booking = Booking(job="j", owner="o", worker="crowded", gpus=["crowded-0"], cpus=1)
    after = decide_retry(
        FailedAttempt(failure=failure("gpu_out_of_memory", "Full.")), script(), booking, [], [crowded, idle]
    )
    assert (after.retry, isinstance(match(after.needs, idle, ()), Fit)) == (True, True)
    assert match(after.needs, crowded, ()).message.startswith("other programs hold 19.0 GiB")


def test_refusal_sums_up_with_the_worker_that_came_nearest():
    fleet = [worker("new", "A100"), worker("old", "K80")]
    assert "old: needs capability 7.0" in refusal(script(gpu_model=["K80"], min_capability="7.0"), fleet).summary


def test_wait_for_a_share_says_how_much_is_left():
    half = Booking(job="j", owner="o", worker="lab", gpus=["lab-0"], gpu_share=32 * GIB, cpus=1)
    found = match(script(share=True, gpu_memory=16 * GIB), worker("lab", "A100"), [half])
    assert found.message == "needs 16.0 GiB of a shared GPU; it has 7.8 GiB left."


def sharing(gpu_memory, **more):
    more = {"context_allowed": 512 * MIB, "share": True} | more
    return Needs(kind="kmeans", device="gpu", gpu_memory=gpu_memory, **more)


def test_built_in_job_books_what_the_cards_own_context_takes_beyond_the_estimate():
    lab = worker("lab", "H100")
    assert match(sharing(GIB), lab, ()).gpu_share == GIB
    lab.gpus[0].context, lab.gpus[0].torch_context = 620 * MIB, 800 * MIB
    assert match(sharing(GIB), lab, ()).gpu_share == GIB + (620 + 16 - 512) * MIB
    assert match(sharing(GIB, features=["torch"]), lab, ()).gpu_share == GIB + (800 + 16 - 512) * MIB
    assert match(sharing(GIB, context_allowed=700 * MIB), lab, ()).gpu_share == GIB
    assert match(script(share=True, gpu_memory=GIB), lab, ()).gpu_share == GIB
    rest = Booking(job="j", owner="o", worker="lab", gpus=["lab-0"], gpu_share=79 * GIB - 256 * MIB, cpus=1)
    assert match(sharing(GIB), lab, [rest]).message == "needs 1.1 GiB of a shared GPU; it has 1.0 GiB left."
    assert match(sharing(80 * GIB - 256 * MIB), lab, ()).verdict == "never"


def test_simulated_card_advertises_the_context_that_its_file_gives(tmp_path, monkeypatch):
    card = '{"name": "H200", "capability": "9.0", "memory": "140GiB", "context": "620MiB"}'
    (tmp_path / "cards.json").write_text(f'{{"gpus": [{card}]}}')
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (found,) = GpuMonitor(SimulatedHardware(tmp_path / "cards.json", "w"), 60, claiming=False).cards
    assert (found.context, found.torch_context) == (620 * MIB, 620 * MIB)


def test_built_in_job_past_its_share_shrinks_twice_and_then_gets_a_card_of_its_own():
    fleet, found = [worker("lab", "T4")], failure("gpu_out_of_memory", "")
    booking = Booking(job="j", owner="o", worker="lab", cpus=1)

    def decide(context, before):
        failed = FailedAttempt(failure=found, context_bytes=context)
        return decide_retry(failed, sharing(2 * GIB), booking, [found.code] * before, fleet)

    steps = [decide(GIB, before) for before in range(3)]
    assert [(step.retry, step.counts) for step in steps] == [(True, False)] * 3
    assert [(step.needs.share, step.needs.context_seen > GIB) for step in steps] == [(1, 1), (1, 1), (0, 0)]
    assert not decide(15 * GIB, 0).needs.share


def test_built_in_job_takes_the_smallest_card_that_holds_it_and_streams_only_if_none_is_free():
    fleet = [worker(model, model) for model in ("GTX 1080", "T4", "V100", "A100")]
    needs = Needs(kind="kmeans", device="gpu", gpu_memory=20 * GIB, least_gpu_memory=GIB)
    queue = [Queued(str(order), "owner", needs, order) for order in range(4)]
    assert [made.placement.workers[0] for made in plan(Fleet(fleet), queue, {})] == ["V100", "A100", "T4", "GTX 1080"]


def test_built_in_job_larger_than_every_host_streams_through_half_of_one():
    needs = Needs(kind="kmeans", device="cpu", gpus=0, memory=200 * GIB, least_memory=GIB)
    small, large = worker("small", "T4"), worker("large", "T4", memory=256 * GIB, cpus=1)
    assert match(needs, small, ()).memory == 32 * GIB
    assert plan(Fleet([small, large]), [Queued("j", "owner", needs, 0)], {})[0].placement.workers == ["large"]
