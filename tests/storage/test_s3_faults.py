"""A bucket that fails some requests, or all of them for a while."""

import hashlib
import os
from collections import Counter
from contextlib import nullcontext, suppress
from itertools import islice

import httpx
import pytest

from gpuyard import Client, UnreachableError
from gpuyard.doctor import examine
from gpuyard.transport import file_transfer
from tests.storage.proxy import CUT, EXPIRED, SLOW_DOWN, Proxy
from tests.support import Yard, await_line, eventually, family_of, kill, story
from tests.support.programs import free_port

MIB = 2**20
DOWN = (503, "ServiceUnavailable")
PARKED = {"resources": {"labels": {"zone": "late"}}, "wait_for_hardware": True}


@pytest.fixture(scope="module")
def stack(tmp_path_factory, seaweed):
    with Proxy(seaweed.endpoint) as proxy:
        settings = {"GPUYARD_STORAGE": "s3://yard/faults", "GPUYARD_S3_DIRECT_FROM": "8MiB", **seaweed.variables}
        settings["AWS_ENDPOINT_URL"] = proxy.endpoint
        with Yard(tmp_path_factory.mktemp("faults"), **settings).up("--cpus", "4") as yard:
            yield yard, proxy


@pytest.fixture
def yard(stack):
    return stack[0]


@pytest.fixture
def proxy(stack):
    stack[1].mend()
    yield stack[1]
    stack[1].mend()


@pytest.fixture
def large(tmp_path):
    """Of three parts, and new to the server."""
    (path := tmp_path / "large").write_bytes(os.urandom(33 * MIB))
    return path


def first(count, condition, fault):
    faults = [fault] * count
    return lambda call: faults.pop() if faults and condition(call) else None


def parts_put(proxy):
    assert all(call.signed_at for call in proxy.calls if call.method == "PUT"), "it went through the server"
    return Counter(call.part for call in proxy.calls if call.method == "PUT")


def assert_stored(yard, file, path):
    assert yard.http.get(f"/v1/files/{file}/content", follow_redirects=True).content == path.read_bytes()
    assert yard.http.get(f"/v1/files/{file}").json()["sha256"] == hashlib.sha256(path.read_bytes()).hexdigest()


def test_part_that_meets_a_503_is_sent_again_alone_and_counted_once(yard, proxy, large):
    proxy.fault, moved = first(1, lambda call: call.part == 2, SLOW_DOWN), []
    file = Client(yard.url, yard.token, meter=lambda *_: nullcontext(moved.append)).upload(large)
    assert (parts_put(proxy), sum(moved)) == ({1: 1, 2: 2, 3: 1}, large.stat().st_size)
    assert_stored(yard, file, large)


def test_part_whose_url_has_ended_with_the_roles_session_is_signed_again(yard, proxy, large):
    def has_expired(call):
        return call.part == 3 and call.signed_at == min(each.signed_at for each in proxy.calls if each.signed_at)

    proxy.fault = lambda call: EXPIRED if has_expired(call) else None
    file = yard.client.upload(large)
    assert (parts_put(proxy)[1], parts_put(proxy)[2], parts_put(proxy)[3] > 1) == (1, 1, True)
    assert_stored(yard, file, large)


def test_upload_keeps_its_parts_through_an_outage_and_a_failed_completion(yard, proxy, large):
    def from_the_last_part_on(call):
        return DOWN if call.part not in (1, 2) and any(each.part == 3 for each in proxy.calls) else None

    proxy.fault = from_the_last_part_on
    with large.open("rb") as file:
        upload = yard.client.file_transfer.uploader("/v1/uploads", "/v1/files", {}, file)
        with pytest.raises(UnreachableError, match="cannot use S3"):
            upload()
        proxy.fault = lambda call: DOWN if call.method == "POST" else None
        with pytest.raises(UnreachableError, match="cannot use S3"):
            upload()
        proxy.fault = lambda _: None
        stored = upload()["id"]
    assert parts_put(proxy) == {1: 1, 2: 1, 3: 2}
    assert_stored(yard, stored, large)


@pytest.mark.parametrize("meanwhile", ["the file changes", "the server forgets the upload"])
def test_upload_starts_over_if_its_parts_are_of_no_more_use(yard, proxy, tmp_path, meanwhile):
    (path := tmp_path / "data").write_bytes(os.urandom(9 * MIB))
    proxy.fault = lambda call: DOWN if call.method == "POST" and "uploadId" in call.query else None
    with path.open("rb") as file:
        upload = yard.client.file_transfer.uploader("/v1/uploads", "/v1/files", {}, file)
        with pytest.raises(UnreachableError):
            upload()
        if meanwhile == "the file changes":
            path.write_bytes(os.urandom(9 * MIB))
        else:
            yard.redis().delete(*yard.redis().keys("gy:upload:upload-*"))
        proxy.mend()
        assert_stored(yard, upload()["id"], path)


def test_only_its_own_sender_has_an_upload_signed_again(yard):
    asked = {"size": 9 * MIB}
    asked["upload"] = yard.http.post("/v1/uploads", params=asked).json()["id"]
    assert yard.http.post("/v1/uploads", params=asked).json()["id"] == asked["upload"]
    assert yard.http_as(yard.new_token()).post("/v1/uploads", params=asked).status_code == 404


def test_download_goes_on_from_where_it_was_cut_and_in_the_end_through_the_server(
    yard, proxy, large, tmp_path, monkeypatch
):
    monkeypatch.setattr(file_transfer, "_FIRST_PAUSE", 0.001)
    url, data = f"/v1/files/{yard.client.upload(large)}/content", large.read_bytes()
    for then, through_server in (([SLOW_DOWN, EXPIRED], False), ([SLOW_DOWN] * 99, True)):
        proxy.mend()
        faults, moved = [CUT, *then], []
        proxy.fault = lambda call, faults=faults: faults.pop(0) if faults and call.signed_at else None
        yard.client.file_transfer.download(
            url, tmp_path / "copy", hashlib.sha256(data).hexdigest(), on_progress=moved.append
        )
        assert ((tmp_path / "copy").read_bytes() == data, sum(moved)) == (True, len(data))
        assert {call.range for call in proxy.calls if call.signed_at} == {None, f"bytes={len(data) // 2}-"}
        # The server reads one byte before it answers.
        read = [call.range for call in proxy.calls if not call.signed_at and call.range not in (None, "bytes=0-0")]
        assert (bool(read), any(each.startswith("bytes=0-") for each in read)) == (through_server, False)


def test_upload_goes_through_the_server_if_the_bucket_refuses_every_url(yard, proxy, large, monkeypatch):
    monkeypatch.setattr(file_transfer, "_FIRST_PAUSE", 0.001)
    proxy.fault = lambda call: (403, "AccessDenied") if call.signed_at else None
    file = yard.client.upload(large)
    proxy.mend()
    assert_stored(yard, file, large)


def start_server(yard, name, **variables):
    port = free_port()
    process = yard.start(name, "server", "--port", str(port), GPUYARD_REDIS_URL=yard.redis_url, **variables)
    http = httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=yard.http.headers, timeout=60, trust_env=False)

    def answers():
        assert process.poll() is None, yard.output_of(name)
        with suppress(httpx.TransportError):
            return http.get("/healthz")

    eventually(answers, 120)
    return process, http


def readiness(http):
    reply = http.get("/readyz", params={"wait": True})
    return reply.json()["status"]


def test_jobs_are_listed_cancelled_and_run_through_an_outage_that_doctor_and_metrics_show(
    yard, proxy, tmp_path, monkeypatch
):
    script = f"echo ready; until [ -e {tmp_path}/go ]; do sleep 0.05; done; seq 30000 | tee $GPUYARD_OUTPUTS/out"
    ends, sleeps = (yard.client.submit("script", command=["sh", "-c", each]) for each in (script, "sleep 600"))
    await_line(ends, "ready")
    (tmp_path / "data").write_text("data")
    reads = yard.client.submit(
        "script", command=["sh", "-c", "cat $GPUYARD_INPUTS/d"], inputs={"d": tmp_path / "data"}, **PARKED
    )
    proxy.fault = lambda _: DOWN
    (tmp_path / "go").touch()
    yard.add_worker("late", "--label", "zone=late")

    assert (readiness(yard.http), yard.cli("probe", "server").returncode) == ("degraded", 0)
    assert "\ngpuyard_storage_up 0.0\n" in yard.http.get("/metrics").text
    monkeypatch.setenv("GPUYARD_URL", yard.url)
    monkeypatch.setenv("GPUYARD_TOKEN", yard.token)
    server, storage = islice(examine({}), 2)
    assert (server.status, storage[:2], "cannot use S3" in storage.message) == ("ok", ("storage", "fault"), True)
    assert {job.id for job in yard.client.jobs()} >= {ends.id, sleeps.id, reads.id}
    assert sleeps.cancel().state == "cancelled"
    # A worker that cannot reach a server gives an input up after one lease.
    assert not reads.refresh(wait=2 * yard.lease).ended
    assert yard.cli("probe", "worker").returncode == 0

    proxy.mend()
    assert (ends.wait(60).load("out")[-6:], ends.logs()[-6:], reads.wait(60).logs()) == (b"30000\n", "30000\n", "data")
    assert [code for job in (ends, reads) for _, code in story(job)] == [None, None]
    assert (readiness(yard.http), "\ngpuyard_storage_up 1.0\n" in yard.http.get("/metrics").text) == ("ok", True)
    assert f"Job {ends.id}: its files wait for storage" in yard.output_of("up")


def test_server_starts_in_an_outage_and_then_uses_only_the_right_bucket(yard, proxy, seaweed):
    seaweed.put("mistaken/identity", b"another")
    file = yard.http.post("/v1/files", content=b"data").json()["id"]
    proxy.fault = lambda _: DOWN
    assert readiness(yard.http) == "degraded"
    started = [start_server(yard, "right"), start_server(yard, "wrong", GPUYARD_STORAGE="s3://yard/mistaken")]
    try:
        (_, right), (_, wrong) = started
        for http in (right, wrong):
            assert (readiness(http), http.get("/v1/jobs").status_code) == ("degraded", 200)
        proxy.mend()
        for reply in (wrong.post("/v1/files", content=b"data"), wrong.get(f"/v1/files/{file}/content")):
            assert (reply.status_code, "another folder or bucket" in reply.text) == (503, True)
        assert (right.get(f"/v1/files/{file}/content").content, seaweed.keys("mistaken/")) == (
            b"data",
            {"mistaken/identity"},
        )
        # It gives way to one that has storage, and is needed again once that has lost it too.
        assert (readiness(right), readiness(wrong)) == ("ok", 503)
        proxy.fault = lambda _: DOWN
        assert (readiness(right), readiness(wrong)) == ("degraded", "degraded")
    finally:
        kill([each for process, _ in started for each in family_of(process.pid)])
