"""Jobs on two workers, each in a network namespace of its own."""

import re
import shutil
import signal
import socket
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_digits

from gpuyard_core.owners import UnixUser
from gpuyard_worker.processes.sandbox import inspecting_as
from tests.support import eventually, is_gone, story
from tests.support.network import FAST_ADDRESSES
from tests.support.samples import blobs

DIGITS, NUMBERS = load_digits(return_X_y=True)
IMAGES = (DIGITS * 15).astype(np.uint8).reshape(-1, 8, 8).repeat(2, 1).repeat(2, 2)
TRAIN = """
import os, sys, torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
model(torch.tensor([[1.0 + dist.get_rank()]])).sum().backward()
print("gradient", model.module.weight.grad.item(), "of", dist.get_world_size())
if sys.argv[1:] == [str(dist.get_rank())]:
    raise ValueError("no such shard")
dist.barrier()
dist.destroy_process_group()
"""
# Rank 1 raises, and lingers until rank 0 has failed for want of it. Then it aborts, as gloo's threads can make it.
LAST_TO_END = """
import atexit, os, pathlib, sys, time, torch.distributed as dist
def linger():
    dist.destroy_process_group()
    while not pathlib.Path(sys.argv[1]).exists():
        time.sleep(0.05)
    os.abort()
dist.init_process_group("gloo")
dist.barrier()
if dist.get_rank():
    atexit.register(linger)
    raise ValueError("no such shard")
dist.barrier()
"""


def lenet(yard, nodes, **more):
    return yard.client.submit("cnn", data=IMAGES, labels=NUMBERS, seed=1, resources={"nodes": nodes}, **more)


def done(job):
    assert job.wait(180).state == "succeeded", (job.failure, job.logs())
    return job


def test_lenet_follows_one_workers_loss_and_reaches_its_accuracy_in_both_modes(two):
    common = {"epochs": 6, "batch_size": 75, "optimizer": "sgd", "validation": 0.25}
    alone, together, averaged = (
        done(lenet(two, n, sync_every=every, **common)) for n, every in ((1, 1), (2, 1), (2, 4))
    )
    assert sorted(together.data["attempts"][0]["workers"]) == ["far", "near"]
    np.testing.assert_allclose(together.metrics()["loss"][:30], alone.metrics()["loss"][:30], rtol=1e-3)
    assert together.metrics()["loss"] != averaged.metrics()["loss"]
    for job in (together, averaged):
        assert job.result["accuracy"] == pytest.approx(alone.result["accuracy"], abs=0.015)
    assert alone.result["accuracy"] > 0.9
    assert set(together.outputs) == set(alone.outputs)
    assert all(re.match(r"\[rank [01]\] ", line) for line in together.logs().splitlines())


def test_kmeans_on_two_nodes_gives_one_nodes_inertia(two):
    points = pd.DataFrame(np.random.default_rng(0).random((5001, 8), np.float32), columns=list("abcdefgh"))
    # One category is all in the second node's share.
    points["town"] = np.repeat(["Bern", "Chur", "Sion"], [2000, 2000, 1001])
    how = {"data": points, "columns": list(points), "standardize": True, "clusters": 20, "seed": 1}
    alone, together = (done(two.client.submit("kmeans", **how, resources={"nodes": n})) for n in (1, 2))
    assert together.result["inertia"] == pytest.approx(alone.result["inertia"], rel=1e-9)
    assert np.array_equal(together.load("labels.npy"), alone.load("labels.npy"))


def test_plain_torchrun_works_and_its_first_failure_is_reported_with_its_rank(two, tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    given = {"code": tmp_path, "env": {"RES_OPTIONS": "attempts:0"}, "resources": {"nodes": 2}}
    job = done(two.client.submit("script", command=["torchrun", "train.py"], **given))
    assert {f"[rank {rank}] gradient 1.5 of 2" for rank in (0, 1)} <= set(job.logs().splitlines())
    failed = two.client.submit("script", command=["torchrun", "train.py", "1"], **given).wait(120)
    assert (len(story(failed)), failed.failure["code"]) == (1, "exit_code")
    assert re.match(
        r"Rank 1, on \w+: torchrun's process of rank 1 .* ValueError: no such shard", failed.failure["message"]
    )


def test_rank_that_raised_is_the_cause_though_it_ends_last_and_aborts_on_its_way_out(two, tmp_path):
    (tmp_path / "train.py").write_text(LAST_TO_END)
    given = {"code": tmp_path, "env": {"RES_OPTIONS": "attempts:0"}, "resources": {"nodes": 2}}
    job = two.client.submit("script", command=["torchrun", "train.py", str(tmp_path / "go")], **given)
    eventually(lambda: "Root Cause" in job.logs(), 120)
    eventually(lambda: not two.job_processes(job.refresh().data["attempts"][0]["workers"][0]))
    (tmp_path / "go").touch()
    assert [code for _, code in story(job.wait(120))] == ["exit_code"]
    assert re.match(r"Rank 1, on \w+: .* by SIGABRT.* ValueError: no such shard", job.failure["message"])


def long_job(yard):
    """Caught once it has a checkpoint, with the processes of each worker."""
    job = lenet(yard, 2, epochs=10, sync_every=2)
    eventually(lambda: job.checkpoints, 120)
    return job, {name: yard.job_processes(name) for name in yard.workers}


@pytest.mark.parametrize(
    ("fault", "code", "words"),
    [
        (signal.SIGKILL, "crashed", r"Rank \d, on far: .*SIGKILL"),
        (signal.SIGSTOP, "worker_lost", r"Rank \d, on far: Its process \d+ has been frozen"),
        (None, "network", r"heard nothing for 5 s.* from rank \d, on \w+ at 198.51.100.\d. The link is cut"),
    ],
    ids=["killed", "frozen", "cut"],
)
def test_fault_ends_in_a_finished_job_with_its_cause_and_no_process_left(two, fault, code, words):
    job, processes = long_job(two)
    if fault:
        processes["far"][0].send_signal(fault)
    else:
        two.set_link("eth1", "down")
    try:
        cause = eventually(lambda: job.refresh().data["attempts"][0]["failure"], 60)
    finally:
        two.set_link("eth1", "up")
    assert (cause["code"], bool(re.search(words, cause["message"]))) == (code, True), cause
    assert "Resuming the training" in done(job).logs()
    assert "[c10d]" not in job.logs()
    assert all(is_gone(process) for found in processes.values() for process in found)
    assert not any(map(two.job_processes, two.workers))


def test_built_in_kind_listens_at_its_workers_address_alone_and_answers_no_other_user(two):
    job, processes = long_job(two)
    for name, address in zip(("near", "far"), FAST_ADDRESSES, strict=True):
        (process,) = processes[name]
        own = {path.readlink().name for path in Path(f"/proc/{process.pid}/fd").iterdir()}
        tables = [Path(f"/proc/{process.pid}/net/{table}").read_text().splitlines()[1:] for table in ("tcp", "tcp6")]
        sockets = [line.split() for table in tables for line in table]
        listening = [each[1].split(":") for each in sockets if each[3] == "0A" and f"socket:[{each[9]}]" in own]
        assert {host for host, _ in listening} == {bytes(map(int, reversed(address.split(".")))).hex().upper()}
        for _, port in listening:
            with inspecting_as(UnixUser(uid=41000, gid=41000)), socket.socket() as stranger:
                stranger.settimeout(0.2)
                assert stranger.connect_ex((address, int(port, 16)))
    job.cancel()
    eventually(lambda: all(is_gone(process) for found in processes.values() for process in found))


def test_infiniband_port_that_is_down_means_tcp_and_a_note_that_names_the_host(two):
    for name, state in (("near", "4: ACTIVE"), ("far", "1: DOWN")):
        port = two.folder / f"sysfs-{name}/class/infiniband/mlx5_0/ports/1"
        port.mkdir(parents=True)
        (port / "state").write_text(f"{state}\n")
    try:
        job = done(two.run("import os; print(os.environ['NCCL_IB_DISABLE'])", resources={"nodes": 2}))
    finally:
        for name in two.workers:
            shutil.rmtree(two.folder / f"sysfs-{name}")
    assert sorted(job.logs().splitlines()) == ["[rank 0] 1", "[rank 1] 1"]
    (note,) = [note for note in job.notes if "TCP" in note]
    assert "far has its InfiniBand port mlx5_0/1 DOWN" in note


def test_gang_that_waits_says_for_whom_and_holds_no_worker(two):
    holder = two.run("import time; time.sleep(600)", resources={"cpus": 1})
    eventually(lambda: holder.refresh().state == "running")
    job = two.client.submit("kmeans", data=blobs(), clusters=3, resources={"nodes": 2})
    assert "It waits for 2 workers at once; 1 is free" in job.why()["summary"]
    assert not job.refresh().data["attempts"]
    holder.cancel()
    done(job)
