import re
import signal
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import redis

from gpuyard_core.store.connection import FORMAT
from tests.support import START_SECONDS, Yard, eventually, family_of, is_gone
from tests.support.samples import blobs, slow_job


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_up_leaves_no_process_behind(tmp_path, number):
    with Yard(tmp_path, lease=30).up() as yard:
        job = slow_job(yard.client)
        eventually(lambda: job.refresh().data["progress"])
        everything = family_of(yard.stack.pid)
        yard.stack.send_signal(number)
        assert yard.stack.wait(60) == (0 if number == signal.SIGINT else -number)
        eventually(lambda: all(map(is_gone, everything)))
        assert "Traceback" not in yard.output_of("up")


# As `nohup gpuyard ... &` in a shell script starts it.
IN_THE_BACKGROUND = ["sh", "-c", 'trap "" HUP INT QUIT; exec "$@"', "sh"]


def test_stack_in_the_background_outlives_its_terminal_and_its_jobs_ignore_no_signal(tmp_path):
    with Yard(tmp_path, lease=30, within=IN_THE_BACKGROUND).up() as yard:
        yard.stack.send_signal(signal.SIGHUP)
        job = yard.client.submit("script", command=["grep", "-E", "Sig(Ign|Blk)", "/proc/self/status"]).wait(60)
        masks = [int(line.split()[1], 16) for line in job.logs().splitlines()]
        # glibc keeps two more for itself, and ignores them in a child of make.
        assert [[number for number in signal.valid_signals() if mask >> number - 1 & 1] for mask in masks] == [[], []]
        assert "Stopping" not in yard.output_of("up")
        worker = yard.add_worker("w")
        server = yard.start("second", "server", "--port", "0", GPUYARD_REDIS_URL=yard.redis_url)
        url = eventually(lambda: re.search(r"http://\S+", yard.output_of("second")), START_SECONDS)[0]
        assert yard.http.get(f"{url}/healthz").is_success
        for process in (worker, server, yard.stack):
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 0


def test_stack_listens_on_loopback_and_keeps_its_secrets(shared):
    processes = family_of(shared.stack.pid) + family_of(shared.workers["w1"].pid)
    listening = [c.laddr for process in processes for c in process.net_connections() if c.status == "LISTEN"]
    assert {address.ip for address in listening} == {"127.0.0.1"}
    access = shared.redis().connection_pool.connection_kwargs
    with pytest.raises(redis.AuthenticationError):
        redis.Redis("127.0.0.1", access["port"]).ping()
    assert not any(access["password"] in " ".join(process.cmdline()) for process in processes)
    for secret in ("client.json", "admin-token", "redis/redis.conf", "redis/password"):
        assert stat.S_IMODE((shared.home / secret).stat().st_mode) == 0o600


def test_fork_servers_have_no_secret_and_no_thread(yard):
    token = yard.new_token("worker")
    worker = yard.add_worker("w", GPUYARD_URL=yard.url, GPUYARD_TOKEN=token, AWS_SECRET_ACCESS_KEY="hidden")
    assert yard.client.submit("kmeans", data=blobs(), clusters=3).wait(30).state == "succeeded"
    fork_servers = psutil.Process(worker.pid).children()
    assert len(fork_servers) == 2
    for fork_server in fork_servers:
        assert not {token, "hidden"} & set(fork_server.environ().values())
        assert fork_server.num_threads() == 1


def test_second_up_and_second_worker_of_one_name_are_refused(shared):
    second_up, second_worker = shared.cli("up", "--port", "0"), shared.cli("worker", "--name", "w1")
    assert (second_up.returncode, second_worker.returncode) == (2, 2)
    assert "already up" in second_up.stderr
    assert "--name" in second_worker.stderr
    assert shared.cli("workers").returncode == 0


@pytest.mark.parametrize(("version", "said"), [(None, "neither is on the PATH"), ("6.0.16", "is version 6.0.16")])
def test_up_and_doctor_without_a_redis_that_will_do_say_how_to_install_one(tmp_path, version, said):
    python = tmp_path / "env" / "bin" / "python"
    python.parent.mkdir(parents=True)
    python.symlink_to(sys.executable)
    for name in ("pyvenv.cfg", "lib"):
        (tmp_path / "env" / name).symlink_to(Path(sys.prefix, name))
    environment = {"PATH": "", "GPUYARD_HOME": str(tmp_path / "home")}
    if version:
        (old := python.with_name("redis-server")).write_text(f"#!/bin/sh\necho Redis server v={version} bits=64\n")
        old.chmod(0o755)
    options = {"env": environment, "capture_output": True, "text": True, "timeout": 60}
    done = subprocess.run([python, "-m", "gpuyard", "up"], **options)
    assert (done.returncode, said in done.stderr) == (2, True)
    assert "conda install -c conda-forge redis-server" in done.stderr
    # The findings that follow take seconds.
    program = "from gpuyard.doctor import examine; found = examine({}); next(found); print(*next(found)[1:3])"
    assert (
        subprocess.run([python, "-c", program], **options).stdout == f"{'fault' if version else 'note'} {done.stderr}"
    )


def test_revoked_admin_token_does_not_come_back(yard):
    leaked = yard.token
    yard.client.revoke_token("admin")
    yard.stack.terminate()
    yard.stack.wait(30)
    yard.up("--no-worker")
    assert yard.http_as(leaked).get("/v1/jobs").status_code == 401
    assert yard.http.get("/v1/tokens").status_code == 200


def test_server_refuses_a_store_of_another_format(yard):
    yard.redis().set("gy:format", FORMAT + 1)
    refused = yard.cli("server", "--port", "0", GPUYARD_REDIS_URL=yard.redis_url)
    assert refused.returncode == 2
    assert f"has format {FORMAT + 1}, and this gpuyard reads format {FORMAT}" in refused.stderr


def test_second_server_with_another_storage_folder_is_refused(yard, tmp_path):
    refused = yard.cli(
        "server", "--port", "0", GPUYARD_REDIS_URL=yard.redis_url, GPUYARD_HOME=str(tmp_path / "elsewhere")
    )
    assert (refused.returncode, "set GPUYARD_STORAGE" in refused.stderr) == (2, True)
