"""What holds for the training loop on any device. A subclass has the fixture `hardware`."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

from gpuyard_kernels.errors import DivergedError
from gpuyard_kernels.nets import inference
from gpuyard_kernels.nets.batches import BatchLoader
from gpuyard_kernels.nets.lenet import LeNet
from gpuyard_kernels.nets.lstm import CharLstm
from gpuyard_kernels.nets.mlp import CrossValidatedMlp, Mlp
from gpuyard_kernels.nets.piecewise_linear import Hats, Ramps
from gpuyard_kernels.nets.rbm import Rbm
from gpuyard_kernels.nets.splitting import Split, split_rows, split_runs
from gpuyard_kernels.nets.train_loop import Hooks, Training, train

KINDS = ["mlp", "regression", "folds", "cnn", "lstm", "peepholes", "rbm"]


def problem(kind):
    """A fresh network, its arrays and their split. Each can be learnt in a few dozen steps."""
    rng, rows = np.random.default_rng(0), np.arange(230)
    labels, split = rows % 3, split_rows(rows, 0.2, 0)
    if kind in ("lstm", "peepholes"):
        text = np.resize(rng.permutation(11) + 1, 230 * 8 + 1).astype(np.int16)
        runs = np.lib.stride_tricks.sliding_window_view(text, 9)[::8]
        return CharLstm(12, 16, 2, kind == "peepholes"), [runs], split_runs(230, 0.2, 0)
    pixels = (rng.random((3, 64)) < 0.5)[labels] ^ (rng.random((230, 64)) < 0.05)
    if kind == "cnn":
        return LeNet((8, 8, 1), [8], [16], 3), [pixels.astype(np.uint8), labels], split
    if kind == "rbm":
        return Rbm(64, [16], cd_steps=2), [pixels.astype(np.float32)], split
    table = np.column_stack([rng.normal(size=(230, 4)), np.where(rows % 10, labels, -1)]).astype(np.float32)
    if kind == "folds":
        bases = Ramps.across(table, [0, 1]), Hats.across(table, [2])
        network = CrossValidatedMlp(4, [3], [(48, "leaky_relu")], 3, 0, *bases)
        network.decays = True
        return network, [np.column_stack([table, rows % 5]).astype(np.float32), labels], Split(rows, rows)
    targets = labels if kind == "mlp" else (table[:, 0] + labels - 1).astype(np.float32)
    return Mlp(4, [3], [(16, "leaky_relu")], 3 if kind == "mlp" else 1), [table, targets], split


def trained(kind, hardware, hooks=None, resume=None, prepare=lambda _: None, **settings):
    network, arrays, split = problem(kind)
    prepare(network)
    training = Training(**{"batch_size": 16, "epochs": 3, "seed": 1} | settings)
    history = train(network, arrays, split, training, hardware, hooks, resume)
    return torch.cat([weight.detach().flatten() for weight in network.parameters()]).cpu().numpy(), history


def only_room_for(rows):
    """Makes a network run out of memory, late in its pass, on any more rows than these."""

    def prepare(network):
        for name in ("learn", "score"):
            own = getattr(network, name)

            def limited(*given, own=own):
                done = own(*given)
                if len(given[-1]) > rows:
                    raise torch.OutOfMemoryError("CUDA out of memory")
                return done

            setattr(network, name, limited)

    return prepare


def overflowing(steps):
    """Makes the forward pass of these steps give NaN."""

    def prepare(network):
        taken = itertools.count(1)

        def spoil(_module, _inputs, made):
            return made * torch.nan if network.training and next(taken) in steps else made

        (network.embedding if network.carry_width else network.layers[0]).register_forward_hook(spoil)

    return prepare


class TrainingCases:
    @pytest.mark.parametrize("kind", KINDS)
    @pytest.mark.parametrize("optimizer", ["adam", "sgd", "adagrad", "rmsprop"])
    def test_each_optimizer_learns_at_its_own_rate(self, hardware, kind, optimizer):
        network, arrays, split = problem(kind)
        before = inference.evaluate(
            network.to(hardware.device), BatchLoader(arrays, hardware), split.held_out, 16, hardware
        )
        assert trained(kind, hardware, optimizer=optimizer, epochs=12)[1].best["loss"] < 0.8 * before["loss"]

    @pytest.mark.parametrize("kind", KINDS)
    def test_batch_that_is_split_for_want_of_memory_gives_the_same_weights(self, hardware, kind):
        notes, full = [], replace(hardware, mixed=False)
        whole, _ = trained(kind, full, optimizer="sgd")
        tight = replace(full, note=notes.append)
        pieces, _ = trained(kind, tight, prepare=only_room_for(5), optimizer="sgd")
        np.testing.assert_allclose(pieces, whole, atol=2e-5)
        assert (tight.most_rows, len(notes)) == (4, 1)

    @pytest.mark.parametrize("kind", KINDS)
    def test_data_that_is_fetched_ahead_gives_the_same_weights(self, hardware, kind, monkeypatch):
        resident, _ = trained(kind, hardware)
        monkeypatch.setattr("gpuyard_kernels.nets.batches._CHUNK_BYTES", 1000)
        np.testing.assert_array_equal(trained(kind, replace(hardware, resident_bytes=100))[0], resident)

    @pytest.mark.parametrize("kind", KINDS)
    def test_run_resumed_at_any_step_ends_with_the_same_weights_and_history(self, hardware, kind):
        states = []
        weights, history = trained(kind, hardware, Hooks(on_checkpoint=lambda state: states.append(state())))
        for state in (states[4], states[history.steps_in_epoch - 1], states[-2], states[-1]):
            again, retold = trained(kind, hardware, resume=state)
            np.testing.assert_array_equal(again, weights)
            assert (retold.best, [list(p) for p in retold.series["loss"]]) == (
                history.best,
                [list(p) for p in history.series["loss"]],
            )

    @pytest.mark.parametrize("kind", ["mlp", "regression", "folds", "cnn", "peepholes", "rbm"])
    def test_mixed_precision_learns_as_full_precision_does(self, hardware, kind):
        (mixed, _), (full, _) = (trained(kind, replace(hardware, mixed=on), optimizer="sgd") for on in (True, False))
        assert 0 < np.abs(mixed - full).max() < 0.02

    def test_gradient_that_overflows_half_precision_is_skipped_until_the_scale_fits(self, hardware, monkeypatch):
        monkeypatch.setattr("gpuyard_kernels.nets.train_step._FIRST_SCALE", 2.0**40)
        monkeypatch.setattr("gpuyard_kernels.nets.train_step._MOST_SCALE", 2.0**40)
        assert trained("cnn", replace(hardware, mixed=True), epochs=10)[1].best["accuracy"] > 0.9

    def test_loss_that_goes_to_nan_has_diverged(self, hardware):
        with pytest.raises(DivergedError, match=r"by step \d+, with sgd at a learning rate of 1e\+06"):
            trained("regression", hardware, optimizer="sgd", learning_rate=1e6)

    @pytest.mark.parametrize("was_mixed", [True, False])
    def test_run_resumed_in_the_other_precision_goes_on_as_it_would_have(self, hardware, was_mixed):
        states, later = [], []
        first, second = (replace(hardware, mixed=on) for on in (was_mixed, not was_mixed))
        weights, _ = trained("mlp", first, Hooks(on_checkpoint=lambda state: states.append(state())), optimizer="sgd")
        hooks = Hooks(on_checkpoint=lambda state: later.append(state()))
        np.testing.assert_allclose(trained("mlp", second, hooks, states[4], optimizer="sgd")[0], weights, atol=0.02)
        assert later[0]["scale"] == pytest.approx(1 if was_mixed else 1024, rel=0.01)

    @pytest.mark.parametrize("kind", ["mlp", "peepholes"])
    def test_one_overflow_in_the_forward_pass_costs_one_step(self, hardware, kind):
        mixed = replace(hardware, mixed=True, record=None)
        (_, history), (_, usual) = trained(kind, mixed, prepare=overflowing({5})), trained(kind, mixed)
        assert [step for step, _ in history.series["loss"]][3:5] == [4, 6]
        assert history.best["loss"] == pytest.approx(usual.best["loss"], rel=0.2)

    def test_forward_pass_that_always_overflows_has_diverged(self, hardware):
        with pytest.raises(DivergedError):
            trained("mlp", replace(hardware, mixed=True, record=None), prepare=overflowing(range(100)))

    @pytest.mark.parametrize(("kind", "steps"), [("mlp", None), ("regression", None), ("lstm", None), ("mlp", 1)])
    def test_loss_of_a_hundred_times_its_start_has_diverged(self, hardware, kind, steps):
        with pytest.raises(DivergedError, match="The loss went from"):
            trained(kind, replace(hardware, mixed=False), learning_rate=1e6, steps=steps)

    def test_one_far_target_is_no_divergence(self, hardware):
        network, (table, targets), split = problem("regression")
        targets[split.training[7]] = targets[split.held_out[0]] = 100
        history = train(network, [table, targets], split, Training(16, epochs=2), hardware)
        assert max(loss for _, loss in history.series["loss"]) > 500

    def test_data_stays_on_the_device_only_if_it_fits_beside_the_model(self, hardware):
        notes = []
        data = sum(array.nbytes for array in problem("mlp")[1])
        trained("mlp", replace(hardware, resident_bytes=data + 100, note=notes.append), steps=1)
        assert ["fetched ahead" in note for note in notes] == [True]

    def test_best_epoch_is_kept_and_not_the_last(self, hardware):
        _, (table, _), split = problem("regression")
        network = Mlp(4, [3], [(64, "leaky_relu")] * 2, 1)
        arrays = [table, np.random.default_rng(1).normal(size=len(table)).astype(np.float32)]
        history = train(network, arrays, split, Training(16, learning_rate=0.02, epochs=30), hardware)
        kept = inference.evaluate(network, BatchLoader(arrays, hardware), split.held_out, 16, hardware)["loss"]
        losses = [loss for _, loss in history.series["held_out_loss"]]
        assert kept == pytest.approx([loss for loss in losses if loss <= 1.1 * min(losses)][-1])
        assert kept < 0.9 * losses[-1]

    def test_run_of_no_given_length_stops_once_nothing_is_gained_and_so_does_one_that_resumes(self, hardware):
        def run(resume=None, **length):
            network, (table, _), split = problem("regression")
            arrays = [table, np.random.default_rng(1).normal(size=len(table)).astype(np.float32)]
            hooks = Hooks(on_checkpoint=lambda state: states.append(state()))
            return train(network, arrays, split, Training(64, learning_rate=0.02, **length), hardware, hooks, resume)

        states = []
        stopped = run()
        assert 25 <= stopped.step / stopped.steps_in_epoch < 100
        for state in (states[-1], states[-10]):
            assert ((again := run(state)).step, again.best) == (stopped.step, stopped.best)
        assert run(epochs=100).step == 100 * stopped.steps_in_epoch
