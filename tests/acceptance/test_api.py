import hashlib
import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from gpuyard import Client
from tests.support import eventually
from tests.support.samples import TABLE, blobs

# No worker has this label, so the job stays queued.
PARKED = {"resources": {"labels": {"zone": "none"}}, "wait_for_hardware": True}


def upload(http, content=TABLE):
    return http.post("/v1/files", params={"name": "t.csv"}, content=content).json()["id"]


def stored(shared):
    return {path for path in (shared.home / "storage").rglob("*") if path.is_file()}


def spec_for(http, **more):
    return {"kind": "kmeans", "inputs": {"data": upload(http)}, "params": {"clusters": 2}, **more}


def test_file_is_stored_read_and_deleted(shared):
    before, http = stored(shared), shared.http_as(shared.new_token())
    made = http.post("/v1/files?name=../up/t.csv", content=TABLE)
    file, url = made.json(), f"/v1/files/{made.json()['id']}"
    assert made.status_code == 201
    assert (file["name"], file["size"]) == ("t.csv", len(TABLE))
    assert file["sha256"] == hashlib.sha256(TABLE.encode()).hexdigest()
    assert shared.http.get(url).json() == file
    assert shared.http.get(f"{url}/content").text == TABLE
    assert shared.http.delete(url).status_code == 204
    assert shared.http.get(url).status_code == 404
    assert stored(shared) <= before


@pytest.mark.parametrize("as_form", [False, True])
def test_upload_is_never_held_whole_in_memory(shared, tmp_path, as_form):
    def peak():
        status = [f"/proc/{process.pid}/status" for process in shared.part("gunicorn")]
        return sum(int(re.search(r"VmHWM:\s+(\d+)", Path(path).read_text())[1]) for path in status) * 1024

    with (tmp_path / "big").open("w+b") as file:
        file.truncate(400 << 20)
        before = peak()
        if as_form:
            assert shared.http.post("/v1/jobs", data={"spec": "{}"}, files={"data": file}).status_code == 422
        else:
            shared.http.delete(f"/v1/files/{upload(shared.http, file)}").raise_for_status()
    assert peak() - before < 60 << 20


def test_interrupted_upload_leaves_nothing(shared):
    storage = shared.home / "storage"
    before = stored(shared)
    with socket.create_connection(("127.0.0.1", shared.port)) as connection:
        head = (
            f"POST /v1/files HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {shared.token}\r\nContent-Length: 99\r\n\r\n"
        )
        connection.sendall(head.encode() + b"1,2\n")
        connection.shutdown(socket.SHUT_WR)
        assert b" 400 " in connection.recv(100)
    eventually(lambda: not list((storage / "incoming").iterdir()))
    assert stored(shared) <= before


@pytest.mark.parametrize(
    ("change", "field", "reason"),
    [
        ({"kind": "kmean"}, "kind", "did you mean 'kmeans'?"),
        ({"params": {}}, "params.clusters", "is required"),
        ({"params": {"clusters": 2, "max_itr": 5}}, "params.max_itr", "did you mean 'max_iter'?"),
        ({"params": {"clusters": 0}}, "params.clusters", "greater than or equal to 1"),
        ({"params": {"clusters": True}}, "params.clusters", "not a switch"),
        ({"params": {"clusters": 21}}, "params.clusters", "21 is more than the 20 rows of t.csv"),
        ({"params": {"clusters": 2, "columns": ["xx"]}}, "params.columns", "did you mean 'x'?"),
        ({"inputs": {}}, "inputs.data", "is required"),
        ({"inputs": {"data": "t.csv"}}, "inputs.data", "there is no file t.csv"),
        ({"resources": {"gpu_memroy": 1}}, "resources.gpu_memroy", "did you mean 'gpu_memory'?"),
        ({"resources": {"memory": "lots"}}, "resources.memory", "'8GiB'"),
        ({"resources": {"device": "cpu", "gpus": 1}}, "resources", "gpus asks for a GPU"),
        ({"name": "two\nlines"}, "name", "one line"),
        ({"prioirty": 1}, "prioirty", "did you mean 'priority'?"),
    ],
)
def test_wrong_spec_is_a_422_that_names_the_field(shared, change, field, reason):
    response = shared.http.post("/v1/jobs", json=spec_for(shared.http, **change))
    assert (response.status_code, response.headers["Content-Type"]) == (422, "application/problem+json")
    assert reason in response.json()["fields"][field]


@pytest.mark.parametrize(
    ("body", "status"),
    [(b"{", 422), (b"[]", 422), (b"", 422), (b"[" * 100_000, 422), (b'"\\ud800"', 422), (b" " * (2 << 20), 413)],
    ids=["cut", "list", "empty", "deep", "surrogate", "huge"],
)
def test_body_that_is_no_spec_is_refused(shared, body, status):
    assert shared.http.post("/v1/jobs", content=body).json()["status"] == status


def test_spec_may_be_a_field_or_a_file_of_the_form(shared):
    spec = json.dumps({"kind": "kmeans", "params": {"clusters": 2}})
    for part in ((None, spec), ("job.json", spec)):
        made = shared.http.post("/v1/jobs", files={"spec": part, "data": ("t.csv", TABLE)})
        assert made.status_code == 201
        assert shared.http.get(f"/v1/jobs/{made.json()['id']}?wait=1m").json()["state"] == "succeeded"


def test_idempotency_key_makes_one_job_and_binds_its_body(shared):
    spec, key = spec_for(shared.http), {"Idempotency-Key": "once"}
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda _: shared.http.post("/v1/jobs", json=spec, headers=key), range(8)))
    assert len({reply.json()["id"] for reply in replies}) == 1
    assert shared.http.post("/v1/jobs", json={**spec, "name": "other"}, headers=key).status_code == 422
    other = shared.http_as(shared.new_token())
    assert other.post("/v1/jobs", json=spec_for(other), headers=key).json()["id"] != replies[0].json()["id"]


def test_listing_filters_and_pages_newest_first(shared):
    http = shared.http_as(shared.new_token())
    ids = [http.post("/v1/jobs", json=spec_for(http, tags=[f"t{i % 2}"], **PARKED)).json()["id"] for i in range(7)]
    for job_id in ids[:5]:
        http.post(f"/v1/jobs/{job_id}/cancel")

    def listed(**query):
        page = http.get("/v1/jobs", params={"limit": 2, **query}).json()
        rest = listed(**{**query, "cursor": page["next_cursor"]}) if page["next_cursor"] else []
        return [job["id"] for job in page["items"]] + rest

    assert listed(state="") == ids[::-1]
    assert listed(state="queued") == [ids[6], ids[5]]
    assert listed(state="cancelled", tag="t0", kind="kmeans") == [ids[4], ids[2], ids[0]]
    assert "did you mean 'state'" in http.get("/v1/jobs?stat=queued").json()["fields"]["stat"]


def test_output_is_served_in_ranges(shared):
    job = shared.client.submit("kmeans", data=blobs(), clusters=3).wait()
    part = shared.http.get(f"/v1/jobs/{job.id}/outputs/labels.npy", headers={"Range": "bytes=1-5"})
    assert (part.status_code, part.content) == (206, b"NUMPY")
    assert "did you mean 'labels.npy'" in shared.http.get(f"/v1/jobs/{job.id}/outputs/label.npy").json()["detail"]


def test_unfinished_job_and_its_input_cannot_be_deleted(shared):
    before = stored(shared)
    job = Client(shared.url, shared.new_token()).submit("kmeans", data=blobs(), clusters=3, **PARKED)
    file_id = job.data["spec"]["inputs"]["data"]
    assert shared.http.delete(f"/v1/jobs/{job.id}").status_code == 409
    assert shared.http.delete(f"/v1/files/{file_id}").status_code == 409
    assert [job.cancel().state, job.cancel().state] == ["cancelled", "cancelled"]
    job.delete()
    assert shared.http.get(f"/v1/jobs/{job.id}").status_code == 404
    assert stored(shared) <= before


def test_deleting_a_job_frees_its_outputs_and_spares_an_uploaded_file(shared):
    client = Client(shared.url, shared.new_token())
    file_id, before = client.upload(blobs()), stored(shared)
    job = client.submit("kmeans", data=file_id, clusters=3).wait()
    assert len(stored(shared) - before) >= 3
    job.delete()
    assert stored(shared) <= before
    assert not list((shared.home / "storage").rglob(job.id))
    assert not shared.redis().keys(f"*{job.id}*")
    assert shared.http.get(f"/v1/files/{file_id}").status_code == 200


def test_waiting_clients_hold_no_thread_and_all_hear_the_end(shared):
    job = shared.client.submit("kmeans", data=blobs(), clusters=3, **PARKED)
    with ExitStack() as stack:
        replies = []
        for path in ("?wait=60", "/logs?follow=true") * 150:
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", shared.port), timeout=30))
            connection.sendall(
                f"GET /v1/jobs/{job.id}{path} HTTP/1.0\r\nAuthorization: Bearer {shared.token}\r\n\r\n".encode()
            )
            replies.append(stack.enter_context(connection.makefile("rb")))
        assert shared.client.submit("kmeans", data=blobs(), clusters=3).wait(30).state == "succeeded"
        assert sum(map(psutil.Process.num_threads, shared.part("gunicorn"))) < 40
        job.cancel()
        assert sum(b'"state":"cancelled"' in reply.read() for reply in replies) == 150


def test_jobs_outlive_the_token_that_made_them(shared):
    first = Client(shared.url, shared.client.create_token("laptop", owner="lab")["token"])
    job = first.submit("kmeans", data=blobs(), clusters=3)
    shared.client.revoke_token("laptop")
    assert Client(shared.url, shared.client.create_token("desk", owner="lab")["token"]).job(job.id).wait().result


def test_tokens_are_stored_hashed(shared):
    secret = shared.new_token()
    assert not any(secret.encode() in file.read_bytes() for file in (shared.home / "redis").rglob("*.aof"))


def test_openapi_describes_the_models_that_check_requests(shared):
    text = shared.http_as(None).get("/openapi.json").text
    schemas = json.loads(text)["components"]["schemas"]
    (kmeans,) = [kind for kind in shared.http.get("/v1/kinds").json()["items"] if kind["name"] == "kmeans"]
    assert schemas["KmeansParams"]["properties"] == kmeans["params"]["properties"]
    assert set(re.findall(r'"#/components/schemas/(\w+)"', text)) == set(schemas)
    assert shared.http_as(None).get("/readyz").json() == {"status": "ok"}


def test_follower_that_hangs_up_is_let_go(shared):
    def held():
        return sum(c.status == "CLOSE_WAIT" for process in shared.part("gunicorn") for c in process.net_connections())

    job = shared.client.submit("kmeans", data=blobs(), clusters=3, **PARKED)
    for _ in range(20):
        with shared.http.stream("GET", f"/v1/jobs/{job.id}/logs?follow=true"):
            pass
    eventually(lambda: held() == 0, 15)
    job.cancel()
