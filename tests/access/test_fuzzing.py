"""Schemathesis over the OpenAPI document. FUZZ_EXAMPLES and FUZZ_SEED make a longer run, or another one.

The stack has no worker process, so no command that is made up here ever runs.
"""

import os
import re
from collections import Counter
from contextlib import suppress
from itertools import product
from unittest import SkipTest

import pytest
import requests
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from hypothesis.errors import Unsatisfiable
from schemathesis import GenerationMode

from tests.access.api_calls import PARKED, as_manifest, operations, send_content, send_tree, sha256
from tests.support import Yard, eventually
from tests.support.manual_worker import ManualWorker

EXAMPLES, SEED = int(os.environ.get("FUZZ_EXAMPLES", 5)), int(os.environ.get("FUZZ_SEED", 1))
# It will do as a table, as images of 16 by 16, and as text.
DATA = "\n".join(
    [",".join([*(f"c{at}" for at in range(256)), "label"])]
    + [",".join(str(row * at % 7) for at in range(256)) + f",{'ab'[row % 2]}" for row in range(40)]
)
schemathesis.serializer.alias("application/x-ndjson", "text/plain")


@pytest.fixture(scope="module")
def idle(tmp_path_factory):
    with Yard(tmp_path_factory.mktemp("fuzzed"), lease=3600, GPUYARD_MAX_RATE="1e6").up("--no-worker") as yard:
        # No made-up request will guess this one's name, and revoke it.
        yard.token = yard.new_token("admin")
        yard.http, yard.worker = yard.http_as(yard.token), ManualWorker(yard, yard.token)
        yard.ids = real_ids(yard)
        yield yard


def real_ids(yard):
    """For each path parameter, values that get a request past its 404."""
    yard.worker.heartbeat("w")
    running = yard.client.submit("script", command=["true"])
    eventually(lambda: running.refresh().state == "running")
    queued, ended = (yard.http.post("/v1/jobs", json=PARKED).json()["id"] for _ in range(2))
    yard.client.job(ended).cancel()
    saved = {"checkpoints": None, "checkpoints/w": b"1", "outputs": None, "outputs/w": b"2"}
    send_tree(yard.worker.http, saved, f"/v1/leases/{running.id}.1.0", place="saved").raise_for_status()
    return {
        "job_id": [queued, ended, running.id],
        "sha256": [sha256(b"12")],
        "file_id": [yard.http.post("/v1/files?name=t.csv", content=DATA).json()["id"]],
        "lease": [f"{running.id}.1.0"],
        "sweep_id": [yard.client.submit_sweep(PARKED | {"params": {"command": ["{x}"]}, "sweep": {"x": "1,2"}}).id],
        "name": ["w"],
        "backup_id": [yard.http.post("/v1/backups").json()["id"]],
    }


def make_real(case, ids, pick):
    for name in set(case.path_parameters or ()) & set(ids):
        case.path_parameters[name] = ids[name][pick % len(ids[name])]
    if isinstance(case.body, dict) and "kind" in case.body:
        case.body |= {"after": [], "inputs": {"data": ids["file_id"][0]}, "wait_for_hardware": True}
        if isinstance(params := case.body.get("params"), dict) and "target" in params:
            params["target"] = "label"


def fuzz(yard, document, modes):
    """How often each operation has given each status."""
    schema, statuses = schemathesis.openapi.from_dict(document), Counter()
    schema.config.update(base_url=yard.url)
    schema.config.generation.update(with_security_parameters=False)
    options = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}

    def ask(case, pick):
        if pick < 4:
            make_real(case, yard.ids, pick)
        if isinstance(case.query, dict) and re.match(r"[^-]*\d", str(case.query.get("wait"))):
            case.query["wait"] = 0.001
        request = case.as_transport_kwargs(headers={"Authorization": f"Bearer {yard.token}"} | yard.worker.headers)
        # A log that is followed has no end.
        with session.request(**request, timeout=60, stream=True, allow_redirects=False) as reply:
            statuses[case.operation.label, reply.status_code] += 1
            # 507 says that content of the size that was asked about would not fit.
            assert reply.status_code < 500 or reply.status_code == 507, request

    every = [found.ok() for found in schema.get_all_operations()]
    with requests.Session() as session:
        session.trust_env = False
        # What deletes comes last, so that the ids stay real.
        for operation in sorted(every, key=lambda each: each.method.upper() == "DELETE" or "cancel" in each.path):
            # Any text will do in a path, so only a query or a body can be wrong.
            for mode in modes if operation.query or operation.body else [GenerationMode.POSITIVE]:
                run = given(operation.as_strategy(generation_mode=mode), st.integers(0, 4))(ask)
                # Nor can raw bytes be.
                with suppress(Unsatisfiable, SkipTest):
                    seed(SEED)(settings(max_examples=EXAMPLES, phases=[Phase.generate], **options)(run))()
    print(f"{statuses.total():,} requests: {dict(statuses)}")
    assert "Traceback" not in yard.output_of("up")
    return statuses


def test_no_parameters_that_a_kinds_schema_allows_get_a_500(idle):
    document, accepted = idle.http.get("/openapi.json").json(), 0
    for kind in document["paths"]["/v1/jobs"]["post"]["requestBody"]["content"]["application/json"]["schema"]["oneOf"]:
        content = {"application/json": {"schema": kind | {"type": "object", "required": ["kind", "params"]}}}
        content["application/json"]["schema"]["additionalProperties"] = False
        submit = {"requestBody": {"required": True, "content": content}, "responses": {}}
        statuses = fuzz(idle, document | {"paths": {"/v1/jobs": {"post": submit}}}, [GenerationMode.POSITIVE])
        accepted += bool(statuses["POST /v1/jobs", 201])
    assert accepted >= 5


def test_no_request_to_any_route_gets_a_500(idle):
    statuses, calls = fuzz(idle, idle.http.get("/openapi.json").json(), GenerationMode), operations(idle)
    assert {call for call, _ in statuses} == set(calls)
    assert len({call for call, status in statuses if status < 300}) > len(calls) / 2


def test_no_manifest_gets_a_500_at_its_upload_or_at_a_jobs_submit(idle):
    part = send_content(idle.http, DATA.encode())
    sound = [["folder", "a", 0o755, 0], part, ["file", "a/t.csv", 0o644, 0, part[2], part[1], 0], ["link", "b", "a"]]
    odd = [None, True, -1, 0, 1.5, 10**400, [], "", ".", "b", "a/", "\0", "\ud800", "\udce9", "0" * 64, "é" * 200]
    statuses = Counter()
    for row, line in enumerate(sound):
        for at, value in product(range(1, len(line)), odd):
            changed = [*sound[:row], [*line[:at], value, *line[at + 1 :]], *sound[row + 1 :]]
            statuses[(sent := idle.http.post("/v1/trees", content=as_manifest(*changed))).status_code] += 1
            for spec in (PARKED, {"kind": "kmeans", "params": {"clusters": 2}}) if sent.is_success else ():
                asked = idle.http.post("/v1/jobs?dry_run=true", json=spec | {"inputs": {"data": sent.json()["id"]}})
                assert asked.status_code < 500, changed
    assert set(statuses) == {201, 409, 422}


def test_form_with_a_nameless_part_is_a_422(idle):
    for filename in ("", '; filename="a"'):
        body = f"--b\r\nContent-Disposition: form-data{filename}\r\n\r\nx\r\n--b--\r\n"
        refusal = idle.http.post("/v1/jobs", content=body, headers={"Content-Type": "multipart/form-data; boundary=b"})
        assert refusal.json()["fields"] == {"body": "has a part with no name"}


def test_impossible_date_is_ignored(idle):
    file = idle.http.post("/v1/files", content=b"abc").json()["id"]
    for name in ("If-Modified-Since", "If-Range"):
        headers = {name: "Mon, 9 Jan 99999999999 00:00:00 GMT", "Range": "bytes=0-1"}
        assert idle.http.get(f"/v1/files/{file}/content", headers=headers).content == b"ab"
