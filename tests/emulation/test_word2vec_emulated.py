import shutil
from functools import partial

import numpy as np
import pytest

from benchmarks.word_pairs import purity
from gpuyard_kernels import selftest, word2vec
from gpuyard_kernels.cuda.card import Card, CardMemoryError
from gpuyard_kernels.errors import CudaError
from gpuyard_kernels.word2vec import schedule
from gpuyard_kernels.word2vec.cuda.engine import FOLDER, CardEngine
from gpuyard_kinds.shared import footprint
from gpuyard_kinds.word2vec import schema as kind
from tests.emulation.compiler import compile_for_cpu
from tests.kernels.word2vec_cases import ARCHITECTURES, CardTrainingCases, TrainingCases, quick, topics


class TestOnTheEmulatedCard(TrainingCases, CardTrainingCases):
    @pytest.fixture
    def engine(self, machine):
        return partial(CardEngine, Card(0), note=pytest.fail)


def test_200_000_ten_word_sentences_finish_on_a_card_of_1_5_gb_that_is_mostly_taken(machine):
    machine.install(35, memory=1_500_000_000)
    # Beside the driver's 64 MiB, others have left room for the model and not for all of a step's sums.
    machine.cards[0].charge(1_500_000_000 - 2**26 - 620_000)
    notes, options = [], {"dimensions": 16, "epochs": 1, "sample": 1e-5, "seed": 0, "device": "gpu"}
    found = word2vec.train(topics(200_000, 20, 100), **options, on_note=notes.append)
    assert (found.length, len(found.words)) == (2_000_000, 2000)
    assert purity(found.words, found.vectors, most=200) > 0.95
    assert "pieces, with the same result" in notes[0]


def test_a_card_that_fills_after_it_was_measured_is_survived_with_the_same_bits(machine, monkeypatch):
    options = {"dimensions": 150, "epochs": 1, "device": "gpu"}
    whole = quick(**options)
    machine.install(80, memory=machine.cards[0].peak - 1)
    monkeypatch.setattr(Card, "room", lambda card: 2**33)
    assert np.array_equal(quick(**options).vectors, whole.vectors)
    assert machine.cards[0].used == 0


def test_a_model_that_no_pieces_can_fit_says_what_to_lower(device):
    with pytest.raises(CardMemoryError, match="the model of 40 words takes 320,000; raise min_count"):
        quick(dimensions=1000, device=device, card_memory=300_000)


def test_of_several_cards_the_first_is_used_and_a_note_says_so(machine):
    notes = []
    quick(cards=[2, 0], epochs=1, on_note=notes.append)
    assert [card.launches > 0 for card in machine.cards] == [False, False, True]
    assert notes == ["word2vec trains on one card, so only the first of the 2 was used."]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_longest_steps_stay_on_the_card_in_the_estimate_and_run_in_the_least(device, architecture, monkeypatch):
    monkeypatch.setattr(footprint, "CUDA_CONTEXT", 0)
    monkeypatch.setattr(kind, "_BLOCKS", 200_000)
    monkeypatch.setattr(schedule, "_FEWEST_STEPS", 1)
    monkeypatch.setattr(CardEngine, "learn", lambda engine, block: (1, 1))
    params = kind.Word2vecParams(architecture=architecture, min_count=1, sample=0, epochs=2)
    given = params.model_dump(exclude={"text_fields"})
    train, notes = partial(word2vec.train, topics(20_000, 200, 250), **given, device=device), []
    words = len(train().words)
    estimate = kind.footprint_of(params, 200_000, words, words, words)
    train(card_memory=int(estimate.gpu_memory), on_note=pytest.fail)
    train(card_memory=int(estimate.least_gpu_memory), on_note=notes.append)
    assert len(notes) == 1


def test_a_faulty_kernel_fails_the_workers_self_test(machine, libraries, tmp_path):
    broken = shutil.copy(FOLDER / "step.cu", tmp_path / "step.cu")
    broken.write_text(
        broken.read_text().replace("    __syncthreads();\n    float predictions", "    float predictions")
    )
    libraries[FOLDER / "step.cu"] = compile_for_cpu(broken)
    with pytest.raises(CudaError, match="word2vec's skip-gram differs from float64's answer"):
        selftest.check_card()
