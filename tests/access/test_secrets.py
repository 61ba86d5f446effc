"""Secrets, and the values in a job's `env`, are in no log and in no other user's view."""

import json
import os
import subprocess
import sys

import httpx
import pytest

from gpuyard import Client
from tests.access.api_calls import PARKED, operations, reply_on, send
from tests.support import await_line, eventually
from tests.support.manual_worker import ManualWorker

VALUE = "s3cr3t-of-the-owner"


def own_logs(yard):
    return "".join(path.read_text() for path in (*yard.folder.glob("*.log"), *yard.home.rglob("redis.log")))


def test_only_its_owner_sees_a_jobs_env_and_an_admins_retry_still_has_it(yard):
    owner = Client(yard.url, yard.new_token("trusted"))
    job = owner.submit("script", command=["sh", "-c", "echo ${#KEY}"], env={"KEY": VALUE}).wait(60)
    assert job.data["spec"]["params"]["env"] == {"KEY": VALUE}
    calls = [call.replace("{job_id}", job.id).split() for call in operations(yard) if "/v1/jobs" in call]
    replies = [yard.http.request(*call) for call in calls if call[0] != "DELETE"]
    assert not any(VALUE in reply.text for reply in replies)
    (again,) = [owner.job(reply.json()["id"]) for reply in replies if reply.status_code == 201]
    assert yard.client.job(again.id).data["spec"]["params"]["env"] == {"KEY": "(hidden)"}
    assert again.wait(60).logs() == f"{len(VALUE)}\n"


@pytest.mark.parametrize("env", [{"KEY": [VALUE]}, {"KEY": VALUE + "\0"}, {"GPUYARD_X": VALUE}, [VALUE], VALUE])
def test_refusal_does_not_quote_an_env(yard, env):
    refusal = yard.http.post("/v1/jobs", json=PARKED | {"params": {"command": ["true"], "env": env}})
    assert (refusal.status_code, "params.env" in refusal.text, VALUE in refusal.text) == (422, True, False)


def test_no_log_of_a_server_a_worker_or_redis_holds_a_secret(yard):
    job = yard.client.submit("script", command=["sh", "-c", "echo $KEY; exit 1"], env={"KEY": VALUE}).wait(60)
    assert VALUE in job.failure["message"]
    eventually(lambda: yard.output_of("w").count(job.id) == 2)
    # gunicorn logs a header that it cannot read.
    with send(yard, "x", "GET /v1/jobs", f"Authorization Bearer {yard.token}") as connection:
        assert reply_on(connection).status == 400
    eventually(lambda: "Invalid request" in yard.output_of("up"))
    joined = ManualWorker(yard, yard.worker_token).redis_url
    secrets = [VALUE, yard.token, yard.worker_token, httpx.URL(joined).password, httpx.URL(yard.redis_url).password]
    assert [secret for secret in secrets if secret in own_logs(yard)] == []


@pytest.mark.parametrize("form", ["text", "json"])
def test_secrets_that_a_library_quotes_are_hidden_in_messages_and_tracebacks(form):
    quoted = f"gy_{VALUE * 3} redis://:{VALUE}@host/0 b'Bearer {VALUE}' https://s3/key?X-Amz-Signature={VALUE}&a=1"
    program = (
        "import logging, sys; from gpuyard_core.log_format import log_to_stderr; log_to_stderr(sys.argv[1] == 'json')\n"
        "logging.error('%s', sys.argv[2], exc_info=ValueError(sys.argv[2]))"
    )
    said = subprocess.run([sys.executable, "-c", program, form, quoted], capture_output=True, text=True).stderr
    assert (VALUE in said, said.count("(hidden)"), "@host/0" in said) == (False, 8, True)
    assert form == "text" or json.loads(said)["level"] == "error"


def test_redis_url_that_cannot_be_parsed_is_refused_without_its_password(yard):
    done = yard.cli("server", "--port", "0", GPUYARD_REDIS_URL=f"redis://:{VALUE}/1@127.0.0.1:1")
    assert (done.returncode, "percent-encoded" in done.stderr, VALUE in done.stderr) == (2, True, False)


PRYING = """
    import glob, os, resource, sys
    for path in glob.glob("/proc/[0-9]*/environ"):
        try:
            print("reached" * (sys.argv[1][::-1].encode() in open(path, "rb").read()), end="")
        except OSError:
            pass
    for path in sys.argv[2:]:
        try:
            os.listdir(path) if os.path.isdir(path) else open(path).close()
            print("reached", path)
        except OSError:
            pass
    print("processes", *resource.getrlimit(resource.RLIMIT_NPROC))
"""


def test_users_script_finds_no_env_or_file_of_a_neighbours_and_has_only_so_many_processes(yard):
    first, second = (Client(yard.url, yard.new_token("user")) for _ in range(2))
    if os.geteuid() != 0:
        assert "isolation" in yard.client.workers()[0]["lacks"]
        return
    script = "echo $KEY > $GPUYARD_OUTPUTS/key; echo folder $GPUYARD_OUTPUTS; sleep 600"
    neighbour = first.submit("script", command=["sh", "-c", script], env={"KEY": VALUE})
    folder = os.path.dirname(await_line(neighbour, "folder")[1])  # noqa: PTH120
    paths = [f"{folder}/{name}" for name in ("", "..", "outputs/key", "log")] + [yard.home / "storage" / "jobs"]
    job = yard.run(PRYING, VALUE[::-1], *paths, client=second).wait(60)
    neighbour.cancel()
    said, soft, hard = job.logs().split()
    assert (said, soft, 4096 <= int(hard) <= 4 * 4096) == ("processes", hard, True)
