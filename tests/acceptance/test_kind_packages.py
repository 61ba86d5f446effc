"""Kinds in packages of their own: examples/own_kind as pip installs it, and others that are written here."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

from gpuyard import GpuyardError
from tests.support import Yard, eventually

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_kind"
T4 = {"name": "Tesla T4", "capability": "7.5", "memory": "16GiB"}
SCHEMA = """
    import enum, itertools
    from gpuyard_core.kinds import Estimate, Kind
    from gpuyard_core.validation import Request

    class Mood(enum.StrEnum):
        calm = "calm"
        loud = "loud"

    class Params(Request):
        {field}: Mood = Mood.calm

    READINGS = itertools.count(1)

    def examine(params, files):
        return Estimate(disk=files.read_once(next, READINGS) * 2**24)

    KIND = Kind("{name}", "For a test.", {{}}, Params, {{}}, examine, "{package}.run", {more})
"""
RUN = """
    from gpuyard_kinds import report

    def run(context):
        report.write(context, {})
        return dict(context.task.params)
"""


def write_kind(folder, name, package=None, field="mood", more="", before="", run=RUN):
    """As pip would leave it."""
    package = package or f"team_{name}"
    schema = textwrap.dedent(SCHEMA).format(name=name, package=package, field=field, more=more)
    files = {
        f"{package}/__init__.py": "",
        f"{package}/schema.py": before + schema,
        f"{package}/run.py": textwrap.dedent(run),
        f"{package}/report.html": '{% extends "gpuyard_kinds/page.html" %}',
        f"{package}-1.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {package}\nVersion: 1\n",
        f"{package}-1.dist-info/entry_points.txt": f"[gpuyard.kinds]\n{name} = {package}.schema:KIND\n",
    }
    for path, text in files.items():
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).write_text(text)


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    install = ["install", "--quiet", "--no-index", "--no-build-isolation", "--target", folder, EXAMPLE]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    return str(folder)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory, example):
    """The server and the worker `with` have the packages, and `without` has none. Each worker has a card."""
    others = tmp_path_factory.mktemp("others")
    write_kind(others, "oncard", more='gpu="own"')
    write_kind(others, "evaluates", field="temper", more="runs_users_code=True")
    write_kind(others, "unimportable", before="import a_library_that_is_missing\n")
    write_kind(others, "exits", before="raise SystemExit(3)\n")
    write_kind(others, "reserved", field="timeout")
    write_kind(others, "kmeans", package="a_rival")
    write_kind(others, "halfway", run="import another_that_is_missing")
    write_kind(others, "crashes", run="import os; os.abort()")
    path = os.pathsep.join([example, str(others)])
    with Yard(tmp_path_factory.mktemp("mixed"), lease=30, PYTHONPATH=path).up("--no-worker") as yard:
        yard.simulate("without", T4, arguments=["--label", "has=none"], variables={"PYTHONPATH": None})
        yard.simulate("with", T4)
        (yard.folder / "t.csv").write_text("a,b\n-1,2.5\n3,4.5\n")
        yield yard


def test_kind_of_another_package_gets_its_flags_its_form_and_its_reference(mixed):
    assert list(mixed.client.kinds)[:10] == [
        *("kmeans", "knn", "mlp", "cnn", "lstm", "rbm", "word2vec", "predict", "script", "crashes")
    ]
    shown = mixed.cli("submit", "means", "--help", PYTHONPATH="").stdout
    assert "--absolute / --no-absolute" in shown
    assert "Drop the signs first." in shown
    assert 'name="params.absolute"' in mixed.http.get("/submit?kind=means").text
    assert "Drop the signs first." in mixed.http.get("/docs").text.partition('id="MeansParams"')[2]
    schemas = mixed.http.get("/openapi.json").json()["components"]["schemas"]
    assert "absolute" in schemas["MeansParams"]["properties"]
    # Both of their classes are called Params.
    assert [list(schemas[f"{name}Params"]["properties"]) for name in ("Oncard", "Evaluates")] == [["mood"], ["temper"]]


def test_its_jobs_go_to_the_worker_that_has_it_and_leave_a_report(mixed):
    done = mixed.cli("submit", "means", "t.csv", "--absolute", "--out", "out", PYTHONPATH="")
    assert done.returncode == 0, done.stdout + done.stderr
    assert np.load(mixed.folder / "out" / "means.npy").tolist() == [2, 3.5]
    assert "<th>b</th><td>3.5</td>" in (mixed.folder / "out" / "report.html").read_text()
    jobs = [mixed.client.submit("means", data=mixed.folder / "t.csv") for _ in range(4)]
    attempts = [attempt for job in jobs for attempt in job.wait().data["attempts"]]
    assert [(attempt["workers"], attempt["gpus"], attempt["failure"]) for attempt in attempts] == [
        (["with"], [], None)
    ] * 4


@pytest.mark.parametrize("words", [["means", "t.csv"], ["oncard", "--gpus", "1"]], ids=["cpu", "gpu"])
def test_refusal_says_that_the_other_worker_lacks_the_kind(mixed, words):
    done = mixed.cli("submit", *words, "--label", "has=none")
    assert done.returncode
    assert f"does not have the kind {words[0]}. Install its package there" in " ".join(done.stderr.split())


def test_kind_gets_a_card_only_if_it_says_that_it_can_use_one(mixed):
    job = mixed.client.job(mixed.cli("submit", "oncard", "--mood", "loud", "--detach").stdout.strip()).wait()
    (attempt,) = job.data["attempts"]
    assert (job.result, attempt["workers"], len(attempt["gpus"])) == ({"mood": "loud"}, ["with"], 1)
    assert "means" not in mixed.cards("with")[0]["kinds"]
    with pytest.raises(GpuyardError, match="means runs only on the CPU"):
        mixed.client.submit("means", data=mixed.folder / "t.csv", resources={"gpus": 1})


def test_jobs_of_one_sweep_share_a_reading_and_the_next_job_does_not(mixed):
    mixed.client.submit_sweep({"kind": "oncard", "sweep": {"mood": ["calm", "loud"]}})
    mixed.client.submit("oncard")
    alone, second, first = (job.wait().data["needs"]["disk"] for job in list(mixed.client.jobs())[:3])
    assert first == second < alone


def test_kind_that_runs_the_users_code_is_refused_to_the_untrusted(mixed):
    replies = [
        mixed.http_as(mixed.new_token(role)).post("/v1/jobs", json={"kind": "evaluates"})
        for role in ("user", "trusted")
    ]
    assert [reply.status_code for reply in replies] == [422, 201]
    assert "takes the role `trusted`" in replies[0].json()["fields"]["kind"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("unimportable", "ModuleNotFoundError: No module named 'a_library_that_is_missing'"),
        ("exits", "SystemExit: 3"),
        ("reserved", "TypeError: its input or parameter 'timeout' needs another name, to have a flag of its own"),
    ],
)
def test_schema_that_does_not_load_gives_one_sentence(mixed, name, cause):
    sentence = f"The kind {name} of the package team_{name} did not load ({cause})."
    assert [mixed.output_of(part).count(sentence) for part in ("up", "with")] == [1, 1]
    assert name not in mixed.client.kinds
    assert mixed.http.post("/v1/jobs", json={"kind": name}).json()["fields"] == {"kind": sentence}


def test_package_cannot_take_a_name_that_is_in_use(mixed):
    sentence = "The kind kmeans of the package a_rival is left out: gpuyard has one of that name."
    assert [mixed.output_of(part).count(sentence) for part in ("up", "with")] == [1, 1]
    assert mixed.client.submit("kmeans", data=mixed.folder / "t.csv", clusters=2).wait().result["rows"] == 2


@pytest.mark.parametrize(("name", "cause"), [("halfway", "another_that_is_missing"), ("crashes", "status -6")])
def test_worker_does_not_offer_a_kind_whose_run_does_not_load(mixed, name, cause):
    (worker,) = [worker for worker in mixed.client.workers() if worker["name"] == "with"]
    assert name not in [*worker["kinds"], *worker["gpus"][0]["kinds"]]
    refused = mixed.http.post("/v1/jobs", json={"kind": name}).json()
    reasons = {verdict["worker"]: verdict["message"] for verdict in refused["workers"]}
    assert cause in reasons["with"]
    assert reasons["without"].startswith(f"does not have the kind {name}.")


def test_server_loads_schemas_and_nothing_that_runs_a_job(tmp_path, example):

    (tmp_path / "sitecustomize.py").write_text(
        textwrap.dedent(f"""
            import sys
            class Witness:
                @staticmethod
                def find_spec(name, *_):
                    with open({str(tmp_path / "imported")!r}, "a") as file:
                        print(name, file=file)
            if "gunicorn" in sys.orig_argv:
                sys.meta_path.insert(0, Witness)
        """)
    )
    (tmp_path / "t.csv").write_text("a,b\n" + "1,x\n2,y\n" * 50)
    given = {"means": {}, "kmeans": {"clusters": 2}, "knn": {"neighbors": 1}, "mlp": {"target": "b"}, "rbm": {}}
    given |= {"lstm": {}, "word2vec": {}}
    with Yard(tmp_path, PYTHONPATH=os.pathsep.join([example, str(tmp_path)])).up("--no-worker") as yard:
        for kind, params in given.items():
            job = yard.client.submit(kind, data=tmp_path / "t.csv", **params)
            assert yard.http.get(f"/jobs/{job.id}").is_success
    imported = set((tmp_path / "imported").read_text().split())
    assert {"gpuyard_means.schema", "gpuyard_kinds.cnn.schema"} <= imported
    tops = {name.partition(".")[0] for name in imported}
    assert not tops & {"gpuyard_kernels", "gpuyard_worker", "cupy", "numba", "onnx", "torch"}
    assert not [name for name in imported if name.startswith("gpuyard_") and name.endswith((".run", ".context"))]


def test_jobs_of_a_kind_that_was_uninstalled_are_still_shown_and_managed(tmp_path, example):
    (tmp_path / "t.csv").write_text("a,b\n-1,2.5\n3,4.5\n")
    with Yard(tmp_path, lease=30, PYTHONPATH=example).up("--no-worker") as yard:
        worker = yard.add_worker("w")
        spec = {"kind": "means", "inputs": {"data": tmp_path / "t.csv"}}
        sweep = yard.client.submit_sweep({**spec, "sweep": {"absolute": [True, False]}})
        finished = [job.wait() for job in yard.client.jobs()]
        worker.terminate()
        worker.wait()
        queued, first = yard.client.submit_spec(spec), yard.client.submit("script", command=["true"])
        blocked = yard.client.submit_spec({**spec, "after": [first.id]})
        yard.stack.terminate()
        yard.stack.wait()
        del yard.environment["PYTHONPATH"]
        yard.up("--no-worker").add_worker("w")

        assert "means" not in yard.client.kinds
        assert "does not have the kind means" in yard.cli("why", queued.id).stdout
        eventually(lambda: yard.client.job(blocked.id).state == "failed")
        assert "unknown kind" in yard.client.job(blocked.id).data["failure"]["message"]
        assert 'kind="means"} 1' in yard.http.get("/metrics").text
        pages = ["/", "/fleet", f"/sweeps/{sweep.id}", f"/v1/sweeps/{sweep.id}", f"/compare?job={finished[0].id}"]
        for path in [*pages, *(f"/jobs/{job.id}" for job in (queued, finished[0]))]:
            assert yard.http.get(path).status_code == 200, path
        for reply in (yard.http.get(f"/submit?like={queued.id}"), yard.http.post(f"/v1/jobs/{finished[0].id}/retry")):
            assert (reply.status_code, "unknown kind" in reply.text) == (422, True)
        for words in (
            ["jobs"],
            ["show", finished[0].id],
            ["wait", finished[0].id, "--out", "out"],
            ["backup", "saved"],
            ["cancel", queued.id],
            ["delete", queued.id],
        ):
            done = yard.cli(*words)
            assert done.returncode == 0, (words, done.stderr)
        assert queued.id not in [job.id for job in yard.client.jobs()]
