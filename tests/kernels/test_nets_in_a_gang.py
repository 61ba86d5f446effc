"""The training loop with several members, each on its share of every batch."""

import numpy as np
import pytest
import torch

from gpuyard_kernels.nets.hardware import Hardware
from gpuyard_kernels.nets.splitting import Split
from gpuyard_kernels.nets.train_loop import Hooks, Training, train
from tests.kernels.net_cases import problem
from tests.kernels.thread_gang import together

pytestmark = pytest.mark.parametrize("kind", ["mlp", "lstm", "rbm"])


def in_a_gang(size, kind, rows=97, held_out=20, resume=None, states=None, **settings):
    """Each member's weights and history. `states` is given the first member's checkpoints, by their step."""
    torch.set_num_threads(1)
    problems = [problem(kind) for _ in range(size)]
    training = Training(**{"batch_size": 16, "epochs": 2, "seed": 1, "optimizer": "sgd"} | settings)

    def work(gang):
        network, arrays, split = problems[gang.rank]
        keeps = states is not None and not gang.rank
        hooks = Hooks(on_checkpoint=lambda state: states.append(state())) if keeps else None
        split, hardware = (
            Split(split.training[:rows], split.held_out[:held_out]),
            Hardware(gang=gang if size > 1 else None),
        )
        history = train(network, arrays, split, training, hardware, hooks, resume)
        return torch.cat([weight.detach().flatten() for weight in network.parameters()]).numpy(), history

    return together(size, work)


@pytest.mark.parametrize(
    ("size", "shape"),
    [
        (2, {"rows": 96}),
        (2, {"rows": 100, "batch_size": 15}),
        (3, {"rows": 97}),
        (3, {"rows": 9, "batch_size": 2, "held_out": 1}),
    ],
    ids=["even", "uneven", "one row in the last batch", "a member with no row at all"],
)
def test_members_that_add_up_every_step_follow_one_process(kind, size, shape):
    ((alone, told),), members = in_a_gang(1, kind, **shape), in_a_gang(size, kind, **shape)
    for weights, history in members:
        np.testing.assert_array_equal(weights, members[0][0])
        np.testing.assert_allclose(weights, alone, atol=1e-5)
        np.testing.assert_allclose(history.series["loss"], told.series["loss"], rtol=1e-4)
        # Each member starts its part of a held-out text with no state.
        assert history.best == pytest.approx(told.best, rel=0.02 if kind == "lstm" else 1e-4)


@pytest.mark.parametrize("size", [2, 3])
def test_members_that_average_now_and_then_learn_and_end_alike(kind, size):
    (first, history), *others = in_a_gang(size, kind, rows=177, epochs=20, sync_every=8, optimizer="adam")
    for weights, told in others:
        np.testing.assert_array_equal(weights, first)
        assert told.series == history.series
    assert history.best["loss"] < 0.8 * history.series["loss"][0][1]


@pytest.mark.parametrize(("before", "after", "sync_every"), [(3, 3, 1), (3, 2, 1), (1, 3, 1), (3, 1, 1), (3, 3, 8)])
def test_gang_of_any_size_resumes_from_the_first_members_checkpoint(kind, before, after, sync_every, monkeypatch):
    # So that a checkpoint falls between two points of the loss.
    monkeypatch.setattr("gpuyard_kernels.nets.train_loop._POINTS", 2)
    states, settings = [], {"sync_every": sync_every, "epochs": 3}
    weights, history = in_a_gang(before, kind, states=states, **settings)[0]
    members = in_a_gang(after, kind, resume=states[1 if sync_every > 1 else 9], **settings)
    # Only the first member's carry is saved, and of members that average, only its optimizer's memory.
    is_exact = sync_every == 1 and (kind != "lstm" or before == 1)
    for again, retold in members:
        np.testing.assert_array_equal(again, members[0][0])
        np.testing.assert_allclose(again, weights, atol=1e-5 if is_exact else 0.1)
        np.testing.assert_allclose(retold.series["loss"], history.series["loss"], rtol=1e-4 if is_exact else 0.03)
