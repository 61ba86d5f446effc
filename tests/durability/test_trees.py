"""Trees and their content over REST. The tests play the worker, so a job stays in a state as long as they need."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

from gpuyard import Client, RefusedError
from gpuyard_core import trees
from gpuyard_core.celery_transport import RedisAddress
from gpuyard_core.job import LeaseId
from gpuyard_core.placement.retries import RetryDecision
from gpuyard_core.store import Store
from gpuyard_core.worker_protocol import FinishCall
from tests.access.api_calls import PARKED, as_manifest, send_content, send_tree, sha256
from tests.integration.job_steps import CRASH
from tests.support import Yard, eventually
from tests.support.manual_worker import ManualWorker
from tests.support.samples import TABLE

MIB = 2**20
SCRIPT = {"kind": "script", "params": {"command": ["true"]}}
SAVED = {
    "checkpoints": None,
    "checkpoints/last": "step-7",
    "checkpoints/step-7": b"weights",
    "outputs": None,
    "outputs/empty": b"",
    "outputs/rows": b"row 1",
    "work": None,
    "work/notes": b"notes",
}
# It kills itself once so many bytes have moved.
KILLED = """
import contextlib, os, sys
from gpuyard import Client

url, token, most, *what = sys.argv[1:]
moved = []

def count(more):
    moved.append(more)
    if sum(moved) >= int(most):
        os.kill(os.getpid(), 9)

client = Client(url, token, meter=lambda *_: contextlib.nullcontext(count))
client.upload(*what) if len(what) == 1 else client.job(what[0]).download(what[1])
"""


@pytest.fixture(scope="module")
def yard(tmp_path_factory):
    with Yard(tmp_path_factory.mktemp("trees"), lease=3600).up("--no-worker") as yard:
        yard.store, yard.manual = Store(RedisAddress(yard.redis_url)), ManualWorker(yard)
        yard.worker = yard.manual.http
        yard.manual.heartbeat("w")
        yard.stored = lambda: set((yard.home / "storage").glob("content/*"))
        yield yard


class Owner:
    def __init__(self, yard):
        self.yard, self.token = yard, yard.new_token("trusted")
        self.http, self.client = yard.http_as(self.token), Client(yard.url, self.token)

    def start(self, spec=SCRIPT, saved=None):
        """Returns a job that is running, and its lease's URL."""
        job = self.client.submit_spec(spec)
        lease = self.yard.manual.claim(job)
        if saved:
            send_tree(self.yard.worker, saved, lease, place="saved").raise_for_status()
        return job, lease

    def missing(self, *checksums):
        return self.http.post("/v1/content/missing", json={"checksums": checksums}).json()["missing"]

    def read(self, job, place):
        """Each listed file's bytes by its name."""
        return {
            item["name"]: self.http.get(f"/v1/jobs/{job.id}/{place}/{item['name']}").raise_for_status().content
            for item in job.files(place)
        }


@pytest.fixture
def ada(yard):
    return Owner(yard)


@pytest.fixture
def bob(yard):
    return Owner(yard)


def finish(yard, job, decision=None):
    call = FinishCall(lease=LeaseId(job.id, 1, 0), keep_partial=job.data["kind"] == "script")
    yard.store.leases_of(yard.manual.instance_id).finish(call, decision)


@pytest.mark.parametrize("state", ["running", "queued", "failed", "cancelled", "succeeded"])
def test_checkpoints_and_the_outputs_so_far_are_listed_and_fetched_in_every_state(yard, ada, tmp_path, state):
    job, lease = ada.start(saved=SAVED)
    outputs = {"empty": b"", "rows": b"row 1", "work/notes": b"notes"}
    if state == "succeeded":
        send_tree(yard.worker, outputs := {"rows": b"row 1, row 2"}, lease, place="outputs").raise_for_status()
        finish(yard, job)
    elif state == "cancelled":
        job.cancel()
    elif state != "running":
        elsewhere = yard.store.jobs.get(job.id).job.needs.model_copy(update={"labels": {"zone": "none"}})
        finish(yard, job, RetryDecision(CRASH, retry=state == "queued", needs=elsewhere))
    assert (job.refresh().state, job.data["checkpoint_count"]) == (state, 1)
    assert ada.read(job, "checkpoints") == {"last": b"weights", "step-7": b"weights"}
    assert ada.read(job, "outputs") == outputs
    if state == "cancelled":
        # A download waits until its worker has let go.
        finish(yard, job)
    job.download(tmp_path)
    job.download_checkpoints(tmp_path / "saved")
    assert {name: (tmp_path / name).read_bytes() for name in outputs} == outputs
    assert ((tmp_path / "saved/last").readlink().name, (tmp_path / "saved/last").read_text()) == ("step-7", "weights")


def test_job_that_has_saved_nothing_lists_nothing_and_says_its_state(ada):
    job = ada.client.submit_spec(PARKED)
    for place in ("outputs", "checkpoints"):
        assert ada.http.get(f"/v1/jobs/{job.id}/{place}").json() == {"items": [], "next_cursor": None}
        assert ada.http.get(f"/v1/jobs/{job.id}/manifest?of={place}").headers["Content-Length"] == "0"
        assert "its state is queued" in ada.http.get(f"/v1/jobs/{job.id}/{place}/a").json()["detail"]


def test_outputs_come_in_pages_and_a_small_one_in_ranges(ada):
    job, _ = ada.start(saved=SAVED)
    names = [item["name"] for item in ada.client.items(f"/v1/jobs/{job.id}/outputs", {"limit": 2})]
    part = ada.http.get(f"/v1/jobs/{job.id}/outputs/rows", headers={"Range": "bytes=1-2"})
    assert (names, part.status_code, part.content) == (["empty", "rows", "work/notes"], 206, b"ow")


def test_checkpoint_is_read_whole_while_the_job_keeps_replacing_it(yard, ada):
    def saved(step):
        return {"checkpoints": None, "checkpoints/state": b"step %d" % step}

    def read_until(done):
        while not done():
            assert ada.read(job, "checkpoints")["state"].startswith(b"step ")

    job, lease = ada.start(saved=saved(0))
    with ThreadPoolExecutor() as pool:
        saving = pool.submit(lambda: [send_tree(yard.worker, saved(n), lease, place="saved") for n in range(20)])
        list(pool.map(read_until, [saving.done] * 3))


def test_parts_of_a_manifest_that_is_being_downloaded_outlast_the_next_checkpoint(yard, ada):
    job, lease = ada.start(saved=SAVED)
    lines = ada.http.get(f"/v1/jobs/{job.id}/manifest?of=checkpoints").content.splitlines()
    send_tree(yard.worker, {"checkpoints": None, "checkpoints/newer": b"newer"}, lease, place="saved")
    assert ada.http.get(f"/v1/jobs/{job.id}/content/{list(trees.read_manifest(lines))[-1].part}").status_code == 200


def test_files_that_storage_has_lost_are_gone_and_no_fault_of_the_servers(yard, ada):
    before = yard.stored()
    job, _ = ada.start(saved=SAVED)
    for path in yard.stored() - before:
        path.unlink()
    for path in ("outputs", "checkpoints/last", "manifest"):
        assert ada.http.get(f"/v1/jobs/{job.id}/{path}").json()["code"] == "gone"


def test_attempt_that_is_over_saves_no_tree(yard, ada):
    job, lease = ada.start(saved=SAVED)
    finish(yard, job, RetryDecision(CRASH, retry=False))
    for path in ("content/missing", f"content?sha256={sha256(b'')}", "trees?place=saved"):
        assert yard.worker.post(f"{lease}/{path}").json()["code"] == "stale_lease"
    assert job.checkpoints == ["last", "step-7"]


def test_resumed_job_keeps_the_checkpoint_of_one_that_is_deleted_and_frees_it_in_the_end(yard, ada):
    before = yard.stored()
    first, _ = ada.start(saved=SAVED)
    second = ada.client.submit_spec(PARKED | {"resume": first.id})
    first.cancel().delete()
    assert ada.read(second, "checkpoints")["last"] == b"weights"
    second.cancel().delete()
    assert yard.stored() <= before


def test_resume_is_refused_without_a_checkpoint_that_fits(yard, ada, bob):
    def refusal(spec, job, owner=ada):
        return owner.http.post("/v1/jobs", json=spec | {"resume": job.id}).json()["fields"]["resume"]

    table, other = (ada.http.post("/v1/files?name=t.csv", content=text).json()["id"] for text in (TABLE, TABLE + "\n"))
    kmeans = {"kind": "kmeans", "inputs": {"data": table}, "params": {"clusters": 2, "seed": 1}}
    (script, _), (fit, _) = ada.start(saved=SAVED), ada.start(kmeans | {"resources": {"cpus": 1}}, SAVED)
    only_outputs, _ = ada.start(saved={"outputs": None, "outputs/rows": b"row 1"})
    assert refusal(SCRIPT, script, bob) == f"there is no job {script.id}"
    assert refusal(SCRIPT, only_outputs) == f"job {only_outputs.id} has no checkpoint"
    assert refusal(kmeans, script) == f"job {script.id} is of the kind script"
    for change in ({"params": {"clusters": 3, "seed": 1}}, {"inputs": {"data": other}}):
        assert f"gpuyard retry {fit.id} --resume" in refusal(kmeans | change, fit)
    for job in (only_outputs, fit):
        finish(yard, job.cancel())
    with pytest.raises(RefusedError, match="has no checkpoint"):
        only_outputs.retry(resume=True)
    assert fit.retry(resume=True).data["checkpoint_count"] == 1


def test_tree_that_is_sent_again_is_stored_once_and_goes_at_once_with_its_last_job(yard, ada):
    before, jobs = yard.stored(), []
    for _ in range(3):
        tree = send_tree(ada.http, {"a": b"one", "b": b"two"}).json()["id"]
        jobs.append(ada.client.submit_spec(PARKED | {"inputs": {"data": tree}}).cancel())
    for job in jobs:
        assert len(yard.stored() - before) == 2
        job.delete()
    assert yard.stored() <= before


def test_tree_that_has_been_sent_for_a_job_to_come_outlasts_its_last_job(ada):
    spec = PARKED | {"inputs": {"data": send_tree(ada.http, {"a": b"one"}).json()["id"]}}
    earlier = ada.client.submit_spec(spec).cancel()
    send_tree(ada.http, {"a": b"one"})
    earlier.delete()
    assert ada.client.submit_spec(spec).state == "queued"


def test_owner_can_neither_use_anothers_content_nor_learn_that_it_is_there(yard, ada, bob):
    job, lease = bob.start()
    secret = sha256(b"secret")
    manifest = as_manifest(["part", secret, 6], ["file", "a", 0o644, 0, 6, secret, 0])
    scope = ada.http.get("/v1/me").json()["owner"]

    def answers():
        replies = [
            bob.http.post("/v1/content/missing", json={"checksums": [secret]}),
            bob.http.post("/v1/files", params={"content": secret}),
            bob.http.post("/v1/trees", params={"sha256": sha256(manifest)}),
            bob.http.post("/v1/trees", content=manifest + as_manifest(["link", "b", "a"])),
            bob.http.post("/v1/jobs", json=PARKED | {"inputs": {"data": f"tree-{sha256(manifest)}"}}),
            bob.http.get(f"/v1/jobs/{job.id}/content/{secret}"),
            yard.worker.post(f"{lease}/content/missing", json={"checksums": [secret]}),
            yard.worker.post(f"{lease}/trees", params={"place": "outputs", "sha256": sha256(manifest)}),
            yard.worker.get(f"{lease}/content/{secret}", params={"scope": scope}),
            yard.worker.get(f"{lease}/inputs/{secret}"),
        ]
        return [(reply.status_code, reply.text) for reply in replies]

    without = answers()
    assert [status for status, _ in without] == [200, 409, 409, 409, 422, 404, 200, 409, 404, 404]
    assert send_tree(ada.http, {"a": b"secret"}).json()["id"] == f"tree-{sha256(manifest)}"
    assert (answers(), ada.missing(secret)) == (without, {})
    before = yard.stored()
    send_content(bob.http, b"secret")
    assert [path.read_bytes() for path in yard.stored() - before] == [b"secret"]


def test_wrong_checksum_of_a_file_in_a_manifest_stands_for_nothing(yard, ada, bob):
    """The server takes its sender's word for it, so it must name no content, for that owner or another."""
    claimed = sha256(b"right")
    manifest = as_manifest(send_content(bob.http, b"wrong"), ["file", "a", 0o644, 0, 5, claimed, 0])
    _, lease = bob.start(SCRIPT | {"inputs": {"data": bob.http.post("/v1/trees", content=manifest).json()["id"]}})
    assert ada.missing(claimed) == bob.missing(claimed) == {claimed: 0}
    for owner in (ada, bob):
        file = owner.http.post("/v1/files", content=b"right").json()
        assert owner.http.get(f"/v1/files/{file['id']}/content").content == b"right"
    scope = {"scope": bob.http.get("/v1/me").json()["owner"]}
    assert yard.worker.get(f"{lease}/content/{claimed}", params=scope).json()["code"] == "gone"


def test_content_with_another_checksum_is_not_kept(yard, ada):
    before = yard.stored()
    refusal = ada.http.post("/v1/content", params={"sha256": sha256(b"right")}, content=b"wrong")
    assert (refusal.json()["code"], yard.stored() <= before) == ("wrong_checksum", True)
    assert len(ada.missing(sha256(b"right"), sha256(b"wrong"))) == 2


def folder(path):
    return ["folder", path, 0o755, 0]


def file(path, size=4, checksum=None, offset=0, mode=0o644):
    return ["file", path, mode, 0, size, checksum or sha256(b"data"), offset]


BAD = {
    "'out' is a link to '../x', which is outside": [["link", "out", "../x"]],
    "'out' is a link to '/x', which is outside": [["link", "out", "/x"]],
    "'a/out' is a link to 'up/..', which is outside": [folder("a"), ["link", "a/out", "up/.."], ["link", "a/up", ".."]],
    "'a/x' is listed twice, out of order, or without its folder": [["link", "a", "."], file("a/x")],
    "'a' is listed twice, out of order": [file("b"), file("a")],
    "'b' is listed twice": [file("b"), folder("b")],
    "'../x' has a name that cannot be stored": [file("../x")],
    "'a/..' has a name that cannot be stored": [folder("a"), folder("a/..")],
    "'/x' has a name that cannot be stored": [file("/x")],
    "xxx' has a name that cannot be stored": [file("x" * 256)],
    "\\udca9' has a name that cannot be stored": [["link", "é", "."], folder("\udcc3\udca9")],
    "'suid' has a mode or a time that no file has": [file("suid", mode=0o4755)],
    "'long' does not lie in its part": [file("long", size=5)],
    "'late' does not lie in its part": [file("late", offset=1)],
    "'odd' does not lie in its part": [file("odd", checksum="../x")],
    "'large' does not lie in its part": [["part", "0" * 64, 2 * MIB], file("large", size=2 * MIB)],
    f"the part {sha256(b'data')} has two sizes": [file("a"), ["part", sha256(b"data"), 5], file("b")],
    f"{'1' * 64} has not been sent": [["part", "1" * 64, 4], file("a")],
    f"{sha256(b'data')} has not been sent, has another size": [["part", sha256(b"data"), 5], file("a")],
    '["device", "null"]': [["device", "null"]],
    "is longer than 65,536 bytes": [file("x" * 70_000)],
    "is past the limit of 100 folders": [folder("/".join("d" * depth)) for depth in range(1, 102)],
    "3,000 bytes in a path": [folder("/".join(["d" * 250] * depth)) for depth in range(1, 13)],
}


@pytest.mark.parametrize("reason", BAD, ids=lambda reason: reason[:30])
def test_bad_manifest_is_refused_by_name(yard, reason):
    manifest = as_manifest(send_content(yard.http, b"data"), *BAD[reason])
    refusal = yard.http.post("/v1/trees", content=manifest)
    assert (refusal.status_code in (409, 422), reason in refusal.json()["detail"]) == (True, True), refusal.text
    unsent = yard.http.post("/v1/jobs", json=PARKED | {"inputs": {"data": f"tree-{sha256(manifest)}"}})
    assert "there is no file tree-" in unsent.json()["detail"]


def test_manifest_is_refused_at_the_first_entry_past_the_limit(monkeypatch):
    assert trees.MOST_ENTRIES == 2_000_000
    monkeypatch.setattr(trees, "MOST_ENTRIES", 2)
    with pytest.raises(trees.ManifestError, match="'c' is past the limit of 2 files and folders"):
        list(trees.checked(as_manifest(*map(folder, "abcd")).splitlines()))


def run_until_killed(owner, most, *what):
    command = [sys.executable, "-c", KILLED, owner.yard.url, owner.token, str(most), *map(str, what)]
    assert subprocess.run(command, env=owner.yard.environment, timeout=120).returncode == -9


def metered(owner):
    """A client, and the list of the bytes that it counts. Those that had moved before come first, in one."""
    moved = []
    return Client(owner.yard.url, owner.token, meter=lambda *_: nullcontext(moved.append)), moved


def test_upload_goes_on_from_where_its_client_was_killed(yard, ada, bob, tmp_path):
    (tmp_path / "large").write_bytes(data := os.urandom(20 * MIB))
    before, checksum = yard.stored(), sha256(data)
    run_until_killed(ada, 12 * MIB, tmp_path / "large")
    arrived = eventually(lambda: ada.missing(checksum)[checksum])
    assert (8 * MIB <= arrived <= 12 * MIB, bob.missing(checksum), yard.stored() <= before) == (
        True,
        {checksum: 0},
        True,
    )
    assert ada.http.post("/v1/files", params={"content": checksum}).json()["code"] == "missing_content"
    for http, offset in ((ada.http, arrived + 1), (bob.http, arrived)):
        refusal = http.post("/v1/content", params={"sha256": checksum, "offset": offset}, content=b"")
        assert refusal.json()["code"] == "wrong_offset"

    client, moved = metered(ada)
    assert ada.http.get(f"/v1/files/{client.upload(tmp_path / 'large')}/content").content == data
    assert (max(moved), sum(moved)) == (arrived, len(data))
    eventually(lambda: not any((yard.home / "storage" / "incoming").iterdir()))


def test_download_goes_on_from_where_its_client_was_killed(yard, ada, tmp_path, monkeypatch):
    job, lease = ada.start()
    part = send_content(yard.worker, data := os.urandom(6 * MIB), lease)
    manifest = as_manifest(part, file("large", len(data), part[1]))
    yard.worker.post(f"{lease}/trees?place=outputs", content=manifest).raise_for_status()
    finish(yard, job)
    run_until_killed(ada, 3 * MIB, job.id, tmp_path)
    (partial,) = tmp_path.iterdir()
    arrived, ranges, stream = partial.stat().st_size, [], ada.client.http.stream
    assert (partial.name[0], partial.suffix, 2 * MIB < arrived < len(data)) == (".", ".part", True)

    def noting(*arguments, **options):
        ranges.append(options.get("headers", {}).get("Range"))
        return stream(*arguments, **options)

    monkeypatch.setattr(ada.client.http, "stream", noting)
    job.download(tmp_path)
    assert [path.read_bytes() == data for path in tmp_path.iterdir()] == [True]
    assert ranges[-1] == f"bytes={arrived - 1}-"
