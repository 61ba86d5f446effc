"""The user and group id that an owner's isolated scripts have."""

import json
from pathlib import Path

import pytest

from gpuyard import RefusedError
from tests.support import await_line, eventually, story

TEAM = "$GPUYARD_INPUTS/team"


def test_job_reopens_what_its_owners_last_job_wrote_to_a_mount_on_another_worker(stack):
    ada, bob = stack.owner(), stack.owner()
    uid, gid = stack.said(ada, f"echo first > {TEAM}/model; id -u; id -g")
    again = stack.owner(name=ada.name)
    assert stack.said(again, f"echo second >> {TEAM}/model; cat {TEAM}/model", "pod") == ["first", "second"]
    assert stack.said(bob, f"cat {TEAM}/model 2> /dev/null || echo refused") == ["refused"]
    assert {"name": ada.name, "uid": int(uid), "gid": int(gid)} in stack.client.owners()


def test_admin_sets_an_owners_ids_to_those_of_a_shared_file_system_and_resets_them(stack):
    ada = stack.owner()
    default = stack.said(ada, "id -u; id -g")
    assert stack.cli("owner", "set", ada.name, "--uid", 41001, "--gid", 41000).returncode == 0
    stack.said(ada, f"touch {TEAM}/hers $HOME/.cache/hers")
    found = (stack.folder / "team" / "hers").stat()
    assert (found.st_uid, found.st_gid) == (41001, 41000)
    listed = json.loads(stack.cli("owner", "list", "--json").stdout)["items"]
    assert {"name": ada.name, "uid": 41001, "gid": 41000} in listed
    with pytest.raises(RefusedError, match=f"The owner {ada.name} has the user id 41001"):
        stack.client.set_owner_ids("another", 41001)
    stack.client.reset_owner_ids(ada.name)
    assert stack.said(ada, "id -u; id -g") == default


@pytest.mark.parametrize("ids", [(0, 5), (5, 0), (-1, 5), (2**32, 5), (5, 0x7800_0000)])
def test_no_owner_gets_roots_ids_or_a_workers(stack, ids):
    with pytest.raises(RefusedError) as refusal:
        stack.client.set_owner_ids("ada", *ids)
    assert refusal.value.status == 422


@pytest.mark.parametrize("worker", ["host", "pod"])
def test_attempts_folder_is_closed_to_its_owners_other_jobs_and_to_owners_of_its_group(stack, worker):
    ada, bob = stack.owner(), stack.owner()
    for number, client in enumerate((ada, bob)):
        stack.client.set_owner_ids(client.name, 42001 + number, 42000)
    job = stack.hold(ada, "chmod 777 . $HOME/.cache/; echo at $(dirname $PWD) $(realpath $HOME/.cache)", worker)
    _, folder, cache = await_line(job, "at")
    look = "for path in {}; do ls $path > /dev/null 2>&1 && echo reached $path; done; true"
    assert stack.said(ada, look.format(f"{folder} {folder}/work"), worker) == []
    assert stack.said(bob, look.format(f"{folder} {folder}/work {cache}"), worker) == []
    for client in (ada, bob):
        stack.client.reset_owner_ids(client.name)


def test_each_of_an_owners_jobs_has_its_own_number_of_processes(stack):
    ada, forty = stack.owner(), "for _ in $(seq 40); do sleep 600 & done"
    stack.hold(ada, forty)
    stack.said(ada, forty)
    greedy = stack.start_script(ada, f"{forty}; {forty}; wait").wait(60)
    assert "more than 50 processes" in greedy.failure["message"]


def test_running_job_keeps_its_ids_its_tmp_and_its_cache_through_a_restart_of_its_worker(stack):
    ada, cue = stack.owner(), stack.folder / "team" / "cue"
    before = "head -c 5000000 /dev/zero > ~/.cache/model; echo kept > /tmp/file; echo at $(realpath ~/.cache)"
    after = "cat /tmp/file > $GPUYARD_OUTPUTS/tmp; ls ~/.cache > $GPUYARD_OUTPUTS/cache"
    job = stack.start_script(ada, f"{before}; until [ -e {cue} ]; do sleep 0.05; done; {after}")
    cache = Path(await_line(job, "at")[1])
    stack.client.set_owner_ids(ada.name, 43001)
    assert stack.cli("restart", "host", GPUYARD_HOME=str(stack.folder / "host")).returncode == 0
    # It is over its limit.
    eventually(lambda: not cache.with_name("open").exists())
    cue.touch()
    assert (job.wait(60).load("tmp"), job.load("cache"), story(job)) == (b"kept\n", b"model\n", [(["host"], None)])
    eventually(lambda: not cache.parent.exists())
