import copy
import json
import os
import pty
import select
import signal
import stat
import subprocess
import sys
from contextlib import contextmanager, suppress
from itertools import pairwise

import numpy as np
import pytest

import gpuyard
from gpuyard import Client
from tests.access.api_calls import PARKED
from tests.support import Yard, eventually, kill

SLEEPS = "import time; print('ready'); time.sleep(600)"


@contextmanager
def on_a_terminal(yard, *arguments):
    """Yields the process, and a function that gives all that it has shown so far."""
    ours, theirs = pty.openpty()
    environment, shown = yard.environment | {"TERM": "xterm", "COLUMNS": "140", "LINES": "40"}, bytearray()

    def screen():
        with suppress(OSError):
            while select.select([ours], [], [], 0)[0]:
                shown.extend(os.read(ours, 1 << 16))
        return shown.decode(errors="replace")

    with subprocess.Popen(
        [*yard.command, *map(str, arguments)], env=environment, stdout=theirs, stderr=theirs
    ) as process:
        try:
            yield process, screen
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


def test_top_is_live_on_a_terminal_and_plain_in_a_pipe(yard):
    with on_a_terminal(yard, "top", "--every", "0.2") as (top, screen):
        eventually(lambda: "Cards busy: 0 of 1" in screen())
        holder, waiter = (yard.run(SLEEPS, name=name, resources={"gpus": 1}) for name in ("[red]holder", "waiter"))
        eventually(lambda: "Cards busy: 1 of 1" in screen() and "It waits for w" in screen())
        top.send_signal(signal.SIGINT)
        eventually(lambda: screen() and top.poll() == 0)
    piped = yard.cli("top").stdout
    assert "\x1b" not in piped
    assert [line for line in piped.splitlines() if "Tesla T4" in line and holder.id in line and "[red]holder" in line]
    others = yard.cli("top", GPUYARD_TOKEN=yard.new_token()).stdout
    assert ("(admin, " in others, holder.id in others, "holder" in others) == (True, False, False)
    waiter.cancel(), holder.cancel()


def test_usage_counts_cards_for_as_long_as_they_were_held(yard):
    client = Client(yard.url, token := yard.new_token("trusted"))
    on_card, on_cpu = (
        client.submit("script", command=["sleep", "0.5"], resources=asked).wait(60)
        for asked in ({"gpus": 1, "cpus": 1}, {"device": "cpu", "cpus": 2})
    )
    held = [
        (np.datetime64(job.data["ended_at"][:-1]) - np.datetime64(job.data["started_at"][:-1])) / np.timedelta64(1, "h")
        for job in (on_card, on_cpu)
    ]
    (usage,), owner, slept = client.usage(), on_card.data["owner"], 0.5 / 3600
    # It counts from the claim until the processes have ended, which lies within the attempt.
    assert (usage["owner"], slept <= usage["gpu_hours"] <= held[0]) == (owner, True)
    assert slept <= (usage["core_hours"] - usage["gpu_hours"]) / 2 <= held[1]
    assert owner in yard.cli("usage").stdout
    assert len(json.loads(yard.cli("usage", "--days", "2", "--json", GPUYARD_TOKEN=token).stdout)["items"]) == 1


def test_job_is_found_by_the_start_of_its_id_unless_another_shares_it(yard):
    http = yard.http_as(token := yard.new_token("trusted"))
    # There are 32 letters.
    ids = sorted(http.post("/v1/jobs", json=PARKED).json()["id"] for _ in range(33))
    one, other = next(pair for pair in pairwise(ids) if pair[0][0] == pair[1][0])
    refused = yard.cli("cancel", one[0], GPUYARD_TOKEN=token)
    assert (refused.returncode, one in refused.stderr, other in refused.stderr) == (2, True, True)
    assert yard.cli("cancel", one[:8].upper(), GPUYARD_TOKEN=token).stdout == f"Job {one} is cancelled.\n"
    assert "There is no job" in yard.cli("show", one[:8], GPUYARD_TOKEN=yard.new_token()).stderr
    for job_id in ids:
        http.post(f"/v1/jobs/{job_id}/cancel")


def test_search_finds_titles_and_tags_in_any_case_but_never_env(yard):
    client = Client(yard.url, yard.new_token("trusted"))
    named = client.submit_spec(PARKED | {"name": "Große Läufe 50%", "tags": ["Nightly"]})
    bare = client.submit_spec(PARKED | {"params": {"command": ["python", "fit.py"], "env": {"KEY": "hunter2"}}})
    asked = {
        "GROSSE nightly": [named.id],
        "50%": [named.id],
        "fit.py": [bare.id],
        bare.id[:7]: [bare.id],
        "hunter2": [],
    }
    assert {words: [job.id for job in client.jobs(search=words)] for words in asked} == asked
    assert list(client.jobs(owner="admin")) == []
    assert "It waits for other hardware" in yard.cli("jobs", "fit.py").stdout
    named.cancel(), bare.cancel()


def test_login_checks_its_token_and_remembers_each_servers(yard, tmp_path):
    def login(token):
        command, environment = (
            [*yard.command, "login", yard.url + "/"],
            yard.environment | {"GPUYARD_HOME": str(tmp_path)},
        )
        return subprocess.run(command, env=environment, input=token, capture_output=True, text=True)

    saved = tmp_path / "client.json"
    assert (login("wrong\n").returncode, login("").returncode, saved.exists()) == (2, 2, False)
    assert "with the role user" in login((token := yard.new_token()) + "\n").stdout
    saved.unlink()
    assert login("").returncode == 0
    assert json.loads(saved.read_text()) == {"url": yard.url, "token": token}
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*.json")} == {0o600}


def test_tab_completes_commands_jobs_kinds_and_their_flags(yard):
    job = yard.client.submit_spec(PARKED | {"name": "$(touch hit) `x`"}).cancel()

    def offered(line, **variables):
        asking = {"COMP_WORDS": line, "COMP_CWORD": str(len(line.split(" ")) - 1), "_GPUYARD_COMPLETE": "complete_bash"}
        return yard.cli(**asking, **variables).stdout.split()

    assert offered("gpuyard lo") == ["logs", "login"]
    assert offered(f"gpuyard why {job.id[:7]}") == [job.id]
    assert offered("gpuyard submit k") == ["kmeans", "knn"]
    assert offered("gpuyard submit kmeans points.csv --clu") == ["--clusters"]
    assert offered("gpuyard why ", GPUYARD_TOKEN="wrong") == []
    for_zsh = yard.cli(_GPUYARD_COMPLETE="complete_zsh", _TYPER_COMPLETE_ARGS=f"gpuyard why {job.id[:7]}").stdout
    assert f'"{job.id}":"touch hit x"' in for_zsh


def test_large_transfers_show_a_bar_only_on_a_terminal(yard, tmp_path):
    (tmp_path / "big.bin").write_bytes(os.urandom(9 << 20))
    command = ["run", "--no-code", "--input", f"data={tmp_path}/big.bin", "--out", tmp_path / "out", "--", "sh", "-c"]
    command.append("cp $GPUYARD_INPUTS/data $GPUYARD_OUTPUTS/copy.bin")
    with on_a_terminal(yard, *command) as (process, screen):
        eventually(lambda: screen() and process.poll() == 0, 60)
        for name in ("big.bin", "copy.bin"):
            assert [line for line in screen().split("\r") if name in line and "9.0/9.0 MiB" in line]
    assert "/9.0" not in yard.cli(*command).stderr


def test_help_loads_no_library_that_it_has_no_use_for():
    program = "import sys, gpuyard.cli\ntry: gpuyard.cli.main()\nfinally: print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program, "--help"], capture_output=True, text=True).stdout.split()
    assert "submit" in loaded
    assert not {"httpx", "yaml", "pathspec"} & set(loaded)


def test_following_outlives_the_server_and_misses_no_line(tmp_path):
    with Yard(tmp_path, lease=30).up() as yard:
        script = f"echo before; while [ ! -e {tmp_path}/go ]; do sleep 0.1; done; echo after"
        command = [*yard.command, "run", "--no-code", "--", "sh", "-c", script]
        with subprocess.Popen(command, env=yard.environment, stdout=subprocess.PIPE, text=True) as follower:
            assert follower.stdout.readline() == "before\n"
            kill(yard.part("gunicorn"))
            (tmp_path / "go").touch()
            assert (follower.stdout.read(), follower.wait()) == ("after\n", 0)


def test_job_shows_in_a_notebook_with_users_text_as_text(yard):
    job = yard.run("print('ready <b>'); exit(3)", name="<script>1</script>").wait(60)
    shown = job._repr_html_()
    assert ("<script>" in shown, "<b>" in shown) == (False, False)
    assert shown.index("&lt;script&gt;") < shown.index("exit_code") < shown.index("remedy") < shown.index("attempt 1")
    assert f'href="{yard.url}/jobs/{job.id}"' in shown


def test_every_exception_has_a_code_and_a_remedy(yard):
    failed = yard.run("exit(3)").wait(60)
    calls = {
        "not_found": lambda: yard.client.job("0" * 12),
        "no_worker_fits": lambda: yard.run("", resources={"gpus": 9}),
        "unauthorized": lambda: Client(yard.url, "wrong").workers(),
        "usage": lambda: yard.client.submit("kmeans", data="missing.csv", clusters=2),
        "exit_code": lambda: failed.load("out"),
    }
    remedies = set()
    for code, call in calls.items():
        with pytest.raises(gpuyard.GpuyardError) as raised:
            call()
        assert (raised.value.code, str(copy.copy(raised.value))) == (code, str(raised.value))
        remedies.add(raised.value.remedy)
    assert len(remedies - {None, ""}) == len(calls)
