import gzip
import inspect

import numpy as np
import pytest
from gensim.models import KeyedVectors

from benchmarks.word_pairs import GCIDE, WORDSIM, agreement, purity, topical_text
from gpuyard import RefusedError
from gpuyard_kernels import word2vec
from gpuyard_kinds.word2vec.schema import Word2vecParams
from tests.support import eventually, story
from tests.support.samples import card


def vectors_of(job, folder, name="vectors.bin"):
    return KeyedVectors.load_word2vec_format(*job.download(folder, name), binary=name.endswith(".bin"))


def written(folder, text):
    (folder / "text.txt").write_text(text, encoding="utf-8")
    return folder / "text.txt"


def test_schemas_defaults_are_the_kernels_own():
    own, fields = inspect.signature(word2vec.train).parameters, Word2vecParams.model_fields
    assert [name for name in fields if name != "text_fields" and fields[name].default != own[name].default] == ["seed"]


def test_gensim_loads_both_files_and_finds_the_librarys_vectors(shared, tmp_path):
    text = topical_text(2000, 5, 12).replace("t0w0", "t0w<é>")
    (packed := tmp_path / "second.txt.gz").write_bytes(gzip.compress(text.encode()))
    options = {"tokens": "whitespace", "epochs": 3, "dimensions": 30, "seed": 4}
    job = shared.client.submit("word2vec", data=[written(tmp_path, text), packed], **options).wait()
    expected = word2vec.train(text + text, **options)
    for name in ("vectors.txt", "vectors.bin"):
        loaded = vectors_of(job, tmp_path, name)
        assert loaded.index_to_key == expected.words
        assert np.array_equal(loaded.vectors, expected.vectors)
    assert (job.result["vocabulary"], job.result["words"]) == (60, 40_000)
    assert job.result["words_per_second"] > 0
    assert job.data["progress"] == {"done": 120_000, "total": 120_000, "unit": "words"}
    assert [loss for _, loss in job.metrics()["loss"]] == pytest.approx([loss for _, loss in expected.losses])
    report, (nearest, cosine) = job.load("report.html"), loaded.most_similar(expected.words[-1])[0]
    assert "<polyline" in report
    assert "t0w&lt;é&gt;" in report
    assert f"<b>{expected.words[-1]}</b>" in report
    assert f'"words"><span>{nearest} <small>{cosine:.2f}</small>' in report


@pytest.mark.skipif(not GCIDE.exists(), reason=f"needs {GCIDE}")
def test_defaults_on_the_dictionary_agree_with_people_about_word_pairs(shared, tmp_path):
    loaded = vectors_of(shared.client.submit("word2vec", data=GCIDE, seed=1).wait(), tmp_path)
    assert len(loaded) == 44_077
    # gensim 4.4 reaches 0.62 to 0.64 with these settings.
    assert agreement(loaded.index_to_key, loaded.vectors, WORDSIM) > 0.6


@pytest.mark.parametrize(
    ("text", "field", "cause"),
    [
        ("", "inputs.data", "text.txt is empty"),
        ("?! ...", "inputs.data", "the vocabulary is empty: text.txt has no words"),
        ("To be, or not to", "params.min_count", "empty at 5: the commonest word of text.txt, 'to', occurs 2 times"),
        ("a " * 9 + "b", "params.min_count", "has one word at 5: the next commonest word of text.txt, 'b', occurs 1"),
        ("a\nb\n" * 9, "inputs.data", "no line of text.txt has two words"),
        ("字" * 99, "inputs.data", "put spaces between the words"),
    ],
)
def test_text_with_no_vocabulary_is_refused_at_submit_with_its_cause(shared, tmp_path, text, field, cause):
    with pytest.raises(RefusedError) as refusal:
        shared.client.submit("word2vec", data=written(tmp_path, text))
    assert cause in refusal.value.fields[field]


def test_empty_vocabulary_of_a_long_text_fails_the_job_with_its_cause(shared, tmp_path):
    job = shared.client.submit("word2vec", data=written(tmp_path, " ".join(map(str, range(200_000))))).wait()
    assert job.failure["code"] == "bad_input"
    assert job.failure["message"].startswith("text.txt: the vocabulary is empty: min_count is 5, and the commonest")


def test_vocabulary_that_the_start_of_the_text_does_not_show_has_room(shared, tmp_path):
    text = "the same few words\n" * 60_000 + 5 * (" ".join(map(str, range(30_000))) + "\n")
    job = shared.client.submit("word2vec", data=written(tmp_path, text), epochs=1, dimensions=200).wait()
    assert job.result.get("vocabulary") == 30_004, job.failure


def test_wild_learning_rate_is_diverged(shared, tmp_path):
    job = shared.client.submit("word2vec", data=written(tmp_path, topical_text(300, 4, 10)), learning_rate=1e3).wait()
    assert job.failure["code"] == "diverged"


def test_200_000_ten_word_sentences_land_on_a_card_of_1_5_gb_and_outlive_its_worker(patient, tmp_path):
    text, small = topical_text(200_000, 20, 100), card("GeForce GT 710", "3.5", 1.39)
    patient.simulate("doomed", small)
    resources = {"device": "gpu", "cpus": 1}
    job = patient.client.submit("word2vec", data=written(tmp_path, text), seed=1, resources=resources)
    # Held until its first checkpoint is due, and again until that is stored, so that no machine is too fast.
    (process,) = eventually(lambda: patient.job_processes("doomed"))
    eventually(lambda: process.cpu_times().user > 0.1)
    process.suspend()
    job.refresh(wait=2)
    process.resume()
    eventually(lambda: any(patient.home.rglob("state.safetensors")))
    process.suspend()
    eventually(lambda: job.checkpoints)
    patient.workers["doomed"].kill()
    patient.simulate("spare", small)
    loaded = vectors_of(job.wait(120), tmp_path)
    assert story(job) == [(["doomed"], "worker_lost"), (["spare"], None)]
    assert "Resuming after" in job.logs()
    assert np.array_equal(loaded.vectors, word2vec.train(text, seed=1).vectors)
    assert purity(loaded.index_to_key, loaded.vectors) > 0.99
