"""Scripts with no checkpoints, in a real container and as a process, run through every outage in one attempt.

With FULL_OUTAGES=1 the lease is the default and the outages have their full lengths, which takes a quarter of an hour.
"""

import os
import time
from contextlib import closing

import httpx

from tests.docker.engine import engine
from tests.docker.registry import Registry
from tests.support import START_SECONDS, Yard, await_line, eventually, family_of, kill, story
from tests.support.tcp_relay import Relay

IS_FULL = bool(os.environ.get("FULL_OUTAGES"))
LEASE = 300 if IS_FULL else 5
COUNTING = """
    trap 'echo signalled' TERM HUP INT
    count=0
    until [ -e $GPUYARD_INPUTS/cues/go ]; do echo line $count; count=$((count + 1)); sleep 0.1; done
    echo "{\\"count\\": $count}" > $GPUYARD_OUTPUTS/result.json
"""


def test_scripts_run_through_an_outage_a_cut_link_and_an_upgrade_and_lose_no_line(tmp_path):
    def await_new_lines():
        lengths = [len(job.logs()) for job in jobs]
        eventually(lambda: all(len(job.logs()) > length for job, length in zip(jobs, lengths, strict=True)), 60)

    def containers():
        return engine().containers.list(all=True, filters={"name": f"gpuyard-{jobs[0].id}"}, ignore_removed=True)

    engine()
    (cues := tmp_path / "cues").mkdir()
    with Registry() as registry, Yard(tmp_path, lease=LEASE) as yard:
        if IS_FULL:
            del yard.environment["GPUYARD_LEASE_SECONDS"]
        yard.up("--no-worker")
        with closing(Relay(yard.port)) as link, closing(Relay(httpx.URL(yard.redis_url).port)) as redis_link:
            joining = {"GPUYARD_URL": f"http://127.0.0.1:{link.port}", "GPUYARD_TOKEN": yard.new_token("worker")}
            joining["GPUYARD_WORKER_REDIS_URL"] = f"redis://127.0.0.1:{redis_link.port}/0"
            yard.add_worker("far", "--launcher", "docker", "--cpus", "2", "--mount", f"cues={cues}", **joining)
            spec = {"command": ["sh", "-c", COUNTING], "resources": {"mounts": ["cues"]}, "max_attempts": 1}
            jobs = [yard.client.submit("script", **spec, **more) for more in ({"image": registry.push("app")}, {})]
            try:
                for job in jobs:
                    await_line(job, "line")

                kill(family_of(yard.stack.pid))
                time.sleep(2 * LEASE)
                eventually(lambda: [each.status for each in containers()] == ["paused"])
                yard.up("--no-worker")
                await_new_lines()

                with link.cut(), redis_link.cut():
                    time.sleep(0.8 * LEASE)
                    assert not IS_FULL or [each.status for each in containers()] == ["running"]
                await_new_lines()

                (before,) = yard.client.workers()
                assert yard.start("restart", "restart").wait(2 * START_SECONDS) == 0
                assert yard.client.workers()[0]["boot"] != before["boot"]
                await_new_lines()
            finally:
                (cues / "go").touch()
                eventually(lambda: not containers(), 60)
            for job in jobs:
                assert (job.wait(60).state, story(job)) == ("succeeded", [(["far"], None)])
                lines = [line for line in job.logs().splitlines() if not line.startswith("Pull")]
                assert lines == [f"line {number}" for number in range(job.result["count"])]
                assert any(note.startswith("It was paused for") for note in job.notes)
