"""Training scripts that know nothing of gpuyard, pointed at the checkpoint folder, outlive their worker."""

import io
import os
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

from tests.support import START_SECONDS, Yard, eventually, family_of, kill, story

CODE = Path(__file__).with_name("frameworks")
QUIET = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1", "OMP_NUM_THREADS": "1"}
# Each script stalls in the fourth of its five epochs, of 32 examples each.
READ_AFTER_RESUMING = "read 64 examples"
# One process for all three, since most of what they cost is their imports.
RUN_ALONE = """
import os, runpy, sys
code, *names = sys.argv[1:]
sys.path.insert(0, code)
for name in names:
    os.mkdir(name)
    sys.argv[1:] = ["--output_dir", name]
    runpy.run_path(f"{code}/with_{name}.py", run_name="__main__")
"""


def has_third_epoch_of_torch(yard, job):
    reply = yard.http.get(f"/v1/jobs/{job.id}/checkpoints/checkpoint.pt")
    return reply.is_success and torch.load(io.BytesIO(reply.content))["epoch"] == 2


HAS_THIRD_EPOCH = {
    "torch": has_third_epoch_of_torch,
    "lightning": lambda _, job: {"epoch=2-step=12.ckpt", "last.ckpt"} <= set(job.checkpoints),
    "transformers": lambda _, job: "checkpoint-12/trainer_state.json" in job.checkpoints,
}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """Where the scripts have run undisturbed, with no gpuyard."""
    folder = tmp_path_factory.mktemp("alone")
    variables = os.environ | QUIET | {"CUDA_VISIBLE_DEVICES": "", "HF_HOME": str(folder / "cache")}
    subprocess.run([sys.executable, "-c", RUN_ALONE, CODE, *HAS_THIRD_EPOCH], cwd=folder, env=variables, check=True)
    return folder


@pytest.fixture(scope="module")
def resumed(tmp_path_factory, alone):
    """The three jobs, after their worker was killed in their fourth epoch and another has finished them."""
    folder = tmp_path_factory.mktemp("frameworks")
    (stall := folder / "stall").touch()
    with Yard(folder, lease=10).up("--no-worker") as yard:
        first = yard.add_worker("first", "--cpus", "3")
        jobs = {
            name: yard.client.submit(
                "script",
                code=CODE,
                command=["sh", "-c", f"python with_{name}.py --output_dir $GPUYARD_CHECKPOINTS"],
                env=QUIET | {"STALL_WHILE": str(stall)},
                resources={"cpus": 1},
            )
            for name in HAS_THIRD_EPOCH
        }
        for name, job in jobs.items():
            eventually(lambda n=name, j=job: j.refresh().ended or HAS_THIRD_EPOCH[n](yard, j), START_SECONDS, 0.5)
            assert not job.ended, job.logs()
        processes = family_of(first.pid)
        first.kill()
        kill(processes)
        stall.unlink()
        yard.add_worker("second", "--cpus", "3")
        yield {name: job.wait(START_SECONDS) for name, job in jobs.items()}


def assert_resumed(job):
    assert story(job) == [(["first"], "worker_lost"), (["second"], None)], job.logs()
    assert READ_AFTER_RESUMING in job.logs().splitlines()


def assert_same(weights, expected):
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)


def test_plain_pytorch_resumes_and_gives_back_the_model_that_it_saves_beside_its_code(resumed, alone, tmp_path):
    assert_resumed(job := resumed["torch"])
    job.download(tmp_path)
    assert job.outputs == ["work/losses.csv", "work/model.pt"]
    assert_same(torch.load(tmp_path / "work/model.pt"), torch.load(alone / "model.pt"))
    assert (tmp_path / "work/losses.csv").read_text() == (alone / "losses.csv").read_text()


def test_lightning_resumes_from_the_link_to_its_last_checkpoint(resumed, alone, tmp_path):
    assert_resumed(job := resumed["lightning"])
    job.download_checkpoints(tmp_path)
    # Had the folder's path changed, Lightning would have left both behind, and made last-v1.ckpt.
    assert sorted(file.name for file in tmp_path.glob("*.ckpt")) == ["epoch=4-step=20.ckpt", "last.ckpt"]
    assert (tmp_path / "last.ckpt").readlink() == Path("epoch=4-step=20.ckpt")
    assert_same(*(torch.load(folder / "last.ckpt")["state_dict"] for folder in (tmp_path, alone / "lightning")))
    assert sorted(log.name for log in (tmp_path / "lightning_logs").iterdir()) == ["version_0", "version_1"]


def test_hugging_faces_trainer_resumes_from_its_last_folder_and_keeps_only_two(resumed, alone, tmp_path):
    assert_resumed(job := resumed["transformers"])
    job.download_checkpoints(tmp_path)
    assert sorted(folder.name for folder in tmp_path.glob("checkpoint-*")) == ["checkpoint-16", "checkpoint-20"]
    models = (folder / "model.safetensors" for folder in (tmp_path, alone / "transformers"))
    assert_same(*map(safetensors.torch.load_file, models))
