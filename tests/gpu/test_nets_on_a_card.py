"""The shared cases on a real card, where steps are CUDA graphs in mixed precision."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from gpuyard_kernels.nets import selftest
from gpuyard_kernels.nets.hardware import opened
from gpuyard_kernels.nets.lenet import LeNet
from gpuyard_kernels.nets.splitting import split_rows
from gpuyard_kernels.nets.train_loop import Training, train
from tests.kernels.net_cases import KINDS, TrainingCases, trained

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a card that PyTorch can use")


@pytest.fixture
def notes():
    return []


@pytest.fixture
def hardware(notes):
    with opened(0, 1, None, notes.append) as hardware:
        yield hardware


class TestOnACard(TrainingCases):
    pass


@pytest.mark.parametrize("kind", KINDS)
def test_steps_are_recorded_and_their_replay_gives_the_same_weights(hardware, notes, kind):
    np.testing.assert_allclose(trained(kind, hardware)[0], trained(kind, replace(hardware, record=None))[0], atol=1e-5)
    assert notes == []


def train_in_400_mib():
    images = np.random.default_rng(0).integers(0, 2, (4096, 64 * 64), np.uint8)
    arrays, split = [images, np.arange(4096) % 2], split_rows(np.arange(4096), 0.1, 0)
    with opened(0, 1, 400 << 20, print) as hardware:
        train(LeNet((64, 64, 1), [32, 32], [16], 2), arrays, split, Training(4096, epochs=2), hardware)


def test_batch_larger_than_the_jobs_share_of_the_card_is_split():
    # In a process of its own, as a job is. This one has a cuBLAS workspace for each stream of each earlier test.
    program = "from tests.gpu.test_nets_on_a_card import train_in_400_mib; train_in_400_mib()"
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    run = subprocess.run([sys.executable, "-c", program], env=variables, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    assert "batches were split" in run.stdout


def test_self_test_passes():
    assert selftest.built_for()
    selftest.check_training()
