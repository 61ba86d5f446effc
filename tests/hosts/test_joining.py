"""Workstations with no cluster: one runs `up --host`, and another joins it."""

import json
import shlex
import subprocess
import sys

import pytest

from gpuyard.stack.certificate import self_signed
from tests.support import START_SECONDS, Yard, eventually, family_of, kill
from tests.support.network import DIRECT, two_machines
from tests.support.programs import program
from tests.support.samples import TABLE

CELERY = """
import sys
from gpuyard_core.celery_transport import RedisAddress
from gpuyard_core.celery_transport import celery_app

celery_app(RedisAddress(sys.argv[1], open(sys.argv[2]).read())).connection().ensure_connection(max_retries=0)
"""


@pytest.fixture
def machines(tmp_path):
    for name in ("server", "other"):
        (tmp_path / name).mkdir()
    with (
        two_machines() as ((address, on_server), (_, on_other)),
        Yard(tmp_path / "server", within=on_server, **DIRECT) as server,
        Yard(tmp_path / "other", within=on_other, **DIRECT) as other,
    ):
        other.within = on_other
        yield address, server, other


def printed_variables(server):
    *settings, name, command = shlex.split(server.cli("token", "create", "lab-2", "--role", "worker").stdout)
    assert (name, command) == ("gpuyard", "worker")
    return dict(setting.split("=", 1) for setting in settings)


def join(other, variables):
    worker = other.start("worker", "worker", "--name", "lab-2", **variables)
    eventually(lambda: "is online" in other.output_of("worker") or worker.poll() is not None, START_SECONDS)
    return worker


def runs_a_job(server):
    (server.folder / "t.csv").write_text(TABLE)
    done = server.cli("submit", "kmeans", "t.csv", "--clusters", 2, "--json")
    return (json.loads(done.stdout)["state"], json.loads(done.stdout)["attempts"][-1]["workers"])


def test_worker_on_another_machine_joins_with_the_printed_command_and_trusts_that_certificate_alone(machines):
    address, server, other = machines
    server.up("--host", "0.0.0.0", "--no-worker")
    variables = printed_variables(server)
    assert variables["GPUYARD_URL"] == f"https://{address}:{server.port}"

    wrong = self_signed(other.folder, address)
    for pin, words in ((wrong.fingerprint, "not the pinned"), ("", "is not trusted")):
        refused = other.cli("worker", **variables | {"GPUYARD_FINGERPRINT": pin})
        assert (refused.returncode, words in refused.stderr, "GPUYARD_FINGERPRINT" in refused.stderr) == (3, True, True)
    in_plain = other.cli("jobs", GPUYARD_URL=f"http://{address}:{server.port}", GPUYARD_TOKEN="any")
    assert (in_plain.returncode, "https://" in in_plain.stderr) == (3, True)

    worker = join(other, variables)
    assert runs_a_job(server) == ("succeeded", ["lab-2"])
    followed = server.cli("run", "--no-code", "--", "sh", "-c", "sleep 3; echo late")
    assert (followed.returncode, followed.stdout) == (0, "late\n")

    place = f":{(server.home / 'redis/password').read_text()}@{address}:{server.port + 1}"
    for url, trusted, works in (
        (f"rediss://{place}", server.home / "tls/certificate.pem", True),
        (f"rediss://{place}", wrong.chain, False),
        (f"redis://{place}", wrong.chain, False),
    ):
        tried = subprocess.run([*other.within, sys.executable, "-c", CELERY, url, trusted], capture_output=True)
        assert (tried.returncode == 0) == works, tried.stderr

    kill(family_of(server.stack.pid))
    server.up("--host", address, "--no-worker")
    assert (runs_a_job(server), worker.poll()) == (("succeeded", ["lab-2"]), None)
    assert "Traceback" not in server.output_of("up")

    kill(family_of(worker.pid))
    kill(family_of(server.stack.pid))
    server.up("--host", address, "--no-worker", "--cert", str(wrong.chain), "--key", str(wrong.key))
    assert "not the pinned" in other.cli("worker", **variables).stderr


def test_operators_certificate_from_a_private_authority_serves_the_api_and_redis(machines):
    address, server, other = machines

    def openssl(name, *more):
        made = ["-keyout", f"{name}.key", "-out", f"{name}.crt", "-subj", f"/CN={name}", *more]
        command = [program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", *made]
        subprocess.run(command, cwd=server.folder, check=True, capture_output=True)
        return ["--cert", str(server.folder / f"{name}.crt"), "--key", str(server.folder / f"{name}.key")]

    openssl("ca")
    signed = ["-CA", "ca.crt", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:false", "-addext"]
    own, foreign = (
        openssl("own", *signed, f"subjectAltName=IP:{address}"),
        openssl("b", *signed, "subjectAltName=DNS:b"),
    )
    for arguments, words in (
        (foreign, f"is for b, and not for {address}"),
        (own[:2] + foreign[2:], "and its unencrypted key"),
    ):
        refused = server.cli("up", "--host", address, *arguments)
        assert (refused.returncode, words in refused.stderr) == (2, True)
    server.up("--host", address, "--no-worker", *own)
    assert "already up" in server.cli("up", "--host", address).stderr
    assert (server.home / "tls/certificate.pem").read_text() == (server.folder / "own.crt").read_text()
    join(other, variables := printed_variables(server))
    assert runs_a_job(server) == ("succeeded", ["lab-2"])
    by_authority = {"GPUYARD_URL": variables["GPUYARD_URL"], "SSL_CERT_FILE": str(server.folder / "ca.crt")}
    assert "lab-2" in other.cli("workers", GPUYARD_TOKEN=server.token, **by_authority).stdout


def test_remote_join_to_a_closed_server_fails_and_names_the_setting(machines):
    address, server, other = machines
    server.up("--no-worker")
    made = server.cli("token", "create", "lab-2", "--role", "worker", "--json")
    assert "--host ADDRESS" in made.stderr
    token = {"GPUYARD_TOKEN": json.loads(made.stdout)["token"]}
    direct = other.start("direct", "worker", "--name", "a", GPUYARD_URL=f"http://{address}:{server.port}", **token)
    # As behind a proxy: the API is in reach, and Redis is not.
    server.start("front", "server", "--host", address, GPUYARD_REDIS_URL=server.redis_url)
    proxied = other.cli("worker", "--name", "b", GPUYARD_URL=f"http://{address}:8750", **token)
    assert (direct.wait(60), proxied.returncode) == (3, 2)
    for said in (other.output_of("direct"), proxied.stderr):
        assert "`gpuyard up --host ADDRESS` opens it, or GPUYARD_HOST=ADDRESS" in said.splitlines()[-1]
