import json
import os
from xml.etree import ElementTree

import pytest

from gpuyard import Client, RefusedError
from tests.access.api_calls import PARKED
from tests.support import eventually
from tests.support.samples import blobs

SCORES = """
import json, os, sys
x = int(sys.argv[1])
assert x < 9
json.dump({"score": -abs(x - 2)}, open(os.environ["GPUYARD_OUTPUTS"] + "/result.json", "w"))
"""


def test_sweep_uploads_once_shares_a_seed_and_finds_the_elbow(yard, tmp_path):
    sweep = yard.client.sweep("kmeans", {"clusters": range(1, 8)}, data=blobs()).wait(120)
    specs = [job.data["spec"] for job in yard.client.jobs(sweep=sweep.id)]
    assert [spec["params"]["clusters"] for spec in specs] == [7, 6, 5, 4, 3, 2, 1]
    ((file, _),) = {(spec["inputs"]["data"], spec["params"]["seed"]) for spec in specs}
    assert sweep.best.data["sweep"] == {"id": sweep.id, "values": {"clusters": 3}, "rank_by": None}
    assert "<img" in sweep._repr_html_()
    sweep.download(tmp_path)
    assert (tmp_path / "clusters=3" / "labels.npy").is_file()
    assert len(ElementTree.parse(tmp_path / "elbow.svg").findall(".//{*}circle")) == 7 + 1
    waiter = yard.client.submit_spec(PARKED | {"after": sweep.trials[-1]["job"][:8]})
    with pytest.raises(RefusedError, match="waits for job"):
        sweep.delete()
    assert len(sweep.refresh().trials) == 7
    waiter.cancel()
    sweep.delete()
    assert [yard.http.get(f"/v1/{path}").status_code for path in (f"sweeps/{sweep.id}", f"files/{file}")] == [404, 404]


def test_one_bad_value_refuses_the_whole_sweep_and_is_named(yard):
    client = Client(yard.url, yard.new_token())
    with pytest.raises(RefusedError, match=r"301 is more than the 300 rows .*\(with clusters=301\)"):
        client.sweep("kmeans", {"clusters": [2, 301]}, data=blobs())
    with pytest.raises(RefusedError, match="did you mean 'clusters'"):
        client.sweep("kmeans", {"cluster": "2..4"}, data=blobs(), clusters=2)
    assert list(client.jobs()) == []


def test_sweep_is_made_once_and_cancelled_as_one(yard):
    http = yard.http_as(yard.new_token("trusted"))
    body = PARKED | {"params": {"command": ["echo", "{a}", "{b}"]}, "sweep": {"a": "1..3", "b": ["x", "y"]}}
    first, again = (http.post("/v1/sweeps", json=body, headers={"Idempotency-Key": "k"}).json() for _ in range(2))
    assert (first["id"], first["counts"]) == (again["id"], {"queued": 6})
    assert len(http.get("/v1/jobs").json()["items"]) == 6
    assert http.delete(f"/v1/sweeps/{first['id']}").status_code == 409
    assert yard.cli("cancel", first["id"]).stdout == f"{first['id']}: 6 cancelled.\n"


def test_scripts_sweep_ends_in_a_ranked_table_and_says_what_failed(yard):
    done = yard.cli("run", "--no-code", "--sweep", "x=1..3,9", "--", "python", "-c", SCORES, "{x}")
    lines = done.stdout.splitlines()
    assert (done.returncode, lines[-1]) == (1, "The highest score is at x=2.")
    assert [line.split()[:3] for line in lines[2:5]] == [["RANK", "X", "SCORE"], ["1", "2", "0"], ["2", "1", "-1"]]
    assert "x=9 failed: It exited with status 1" in done.stdout
    worst_first = json.loads(yard.cli("show", lines[0].split()[0], "--rank-by", "min:score", "--json").stdout)
    assert [trial["values"]["x"] for trial in worst_first["items"]] == [1, 3, 2, "9"]


def test_ranking_that_is_asked_for_at_submit_stays_with_the_sweep(yard):
    asked = ["--sweep", "x=2,4", "--rank-by", "min:score", "--", "python", "-c", SCORES, "{x}"]
    sweep_id = yard.cli("run", "--no-code", "--detach", *asked).stdout.strip()
    assert yard.cli("wait", sweep_id).stdout.endswith("The lowest score is at x=4.\n")


def test_script_reports_progress_and_series_while_it_runs(yard):
    job = yard.run("""
        import os, time
        with open(os.environ["GPUYARD_METRICS"], "a") as file:
            print('{"step": 1, "total": 4, "loss": 0.5}\\nnonsense\\n{"step": 2, "loss": 0.25}', file=file)
        time.sleep(600)
    """)
    eventually(lambda: job.metrics().get("loss") == [(1, 0.5), (2, 0.25)])
    assert job.refresh().progress == {"done": 2, "total": 4, "unit": "steps"}
    job.cancel()


def test_isolated_scripts_last_line_is_kept_and_no_link_is_followed(yard, tmp_path):
    (tmp_path / "secret").write_text('{"secret": 1}\n')
    script = f"""printf 'oops\\n{{"loss": 3}}' >> $GPUYARD_METRICS; ln -sf {tmp_path}/secret $GPUYARD_METRICS"""
    client = Client(yard.url, yard.new_token("user" if os.geteuid() == 0 else "trusted"))
    job = client.submit("script", command=["sh", "-c", script], resources={"device": "cpu"}).wait(60)
    assert job.metrics() == {"loss": [(1, 3.0)]}
    assert job.notes == ["Line 1 of $GPUYARD_METRICS is not a JSON object of at most 16 KiB, and is left out"]
