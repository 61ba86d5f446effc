"""`predict` with an lstm's model."""

from itertools import islice

import numpy as np
import pytest
import torch

from gpuyard_core.errors import InvalidError
from gpuyard_kernels.nets.lstm import CharLstm
from gpuyard_kinds.shared.models import LstmModel
from gpuyard_kinds.shared.networks.training import tensors_of
from tests.support.in_process import examine, run

ALPHABET = "\n <>abi"


def network(peepholes=False):
    """Untrained, with weights large enough for each character to depend on those before."""
    made = CharLstm(len(ALPHABET) + 1, 16, 2, peepholes).eval()
    made.load_state_dict({name: 6 * weights for name, weights in made.state_dict().items()})
    return made


def saved(folder, peepholes=False):
    model = LstmModel(alphabet=ALPHABET, hidden=16, layers=2, peepholes=peepholes)
    model.write(folder / "model.safetensors", tensors_of(network(peepholes)))
    return folder / "model.safetensors"


def logits_after(made, text):
    numbers = torch.tensor([[ALPHABET.index(character) + 1 for character in text]])
    return made(numbers, torch.zeros(1, made.carry_width))[0][:, 0, 1:].detach()


@pytest.mark.parametrize("peepholes", [False, True])
def test_temperature_0_goes_on_from_the_whole_prompt_with_the_likeliest_characters(tmp_path, peepholes):
    job = run(tmp_path, "predict", model=saved(tmp_path, peepholes), prompt="<i>a\r\nb ", length=30, temperature=0)
    text = job.load("text.txt")
    assert (text[:7], len(text), job.result) == ("<i>a\nb ", 37, {"characters": 30})
    assert text[7:] == "".join(ALPHABET[at] for at in logits_after(network(peepholes), text).argmax(1)[6:-1])
    assert "<b>&lt;i&gt;a" in job.load("report.html")
    assert "<i>" not in job.load("report.html")


def test_characters_are_drawn_by_the_temperature_and_repeat_with_the_seed(tmp_path):
    made = network()
    drawn = [next(made.sample([5], seed, 3)) - 1 for seed in range(1000)]
    chances = (logits_after(made, "a")[-1] / 3).softmax(0).numpy()
    assert np.bincount(drawn, minlength=7) / 1000 == pytest.approx(chances, abs=0.04)
    assert list(islice(made.sample([5], 0, 1e-320), 9)) == list(islice(made.sample([5], 1, 0), 9))
    texts = [
        run(tmp_path, "predict", model=saved(tmp_path), length=60, seed=seed).load("text.txt") for seed in (1, 1, 2)
    ]
    assert texts[0] == texts[1] != texts[2]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"prompt": "a é!é"}, "params.prompt: has characters that the model did not learn from its text: 'é', '!'$"),
        ({"data": "ab"}, "inputs.data: .* reads no data"),
        ({"columns": ["a"]}, "params.columns: .* reads no data"),
        ({"length": 100_001}, "params.length"),
        ({"temperature": -1}, "params.temperature"),
    ],
)
def test_what_an_lstm_cannot_take_is_refused(tmp_path, given, words):
    with pytest.raises(InvalidError, match=words):
        examine(tmp_path, "predict", model=saved(tmp_path), **given)


def test_other_models_need_data_and_take_no_prompt(tmp_path):
    model = run(tmp_path, "kmeans", data=np.eye(3), clusters=2).model
    with pytest.raises(InvalidError, match=r"inputs\.data: is required: model\.safetensors is a model of kmeans"):
        examine(tmp_path, "predict", model=model)
    with pytest.raises(InvalidError, match=r"params\.temperature: is only for a model of lstm"):
        examine(tmp_path, "predict", model=model, data=np.eye(3), temperature=0)
