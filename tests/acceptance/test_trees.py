"""Folders on their way to a job, between jobs, and back."""

import json
import os
import subprocess
import warnings

import numpy as np
import pytest

from gpuyard import Client, RefusedError, UsageError
from tests.support.folders import describe, fill
from tests.support.samples import blobs, groups_as_blobs

NESTED = {
    "_meta.json": "{}",
    "__init__.py": "",
    ".zarray": "z",
    "cats/1.txt": "cat",
    "dogs/1.txt": "dog",
    "dogs/deep/er/big": "x" * 2**21,
    "名前 with spaces\n": "n",
    os.fsdecode(b"latin-\xe9"): "e",
}


def shell(yard, program, client=None, **more):
    job = (client or yard.client).submit("script", command=["sh", "-ec", program], **more).wait(60)
    assert job.state == "succeeded", job.logs()
    return job


def git(folder, *arguments):
    who = ["-c", "user.name=A", "-c", "user.email=a@example.com"]
    return subprocess.check_output(["git", *who, *arguments], cwd=folder, text=True).strip()


@pytest.mark.parametrize("role", ["trusted", "user"] if os.geteuid() == 0 else ["trusted"])
def test_tree_reaches_a_job_as_it_was_and_comes_back_as_the_job_left_it(shared, tmp_path, role):
    data = fill(tmp_path / "data", NESTED)
    (data / "empty").mkdir(0o750)
    (data / "pets").symlink_to("cats")
    (data / "dogs" / "first").symlink_to("../cats/1.txt")
    (data / "cats/1.txt").chmod(0o600)
    (data / "dogs/1.txt").chmod(0o751)
    (data / "dogs/deep/er/big").chmod(0o555)
    os.utime(data / ".zarray", ns=(1, 1_234_567_890_123_456_789))
    client = Client(shared.url, shared.new_token(role))
    job = shell(shared, 'cp -a "$GPUYARD_INPUTS/d" "$GPUYARD_OUTPUTS"', client, inputs={"d": data})
    job.download(tmp_path / "back")
    assert describe(tmp_path / "back" / "d") == describe(data)
    assert (job.load("d/pets/1.txt"), job.load(r"d/latin-\xe9")) == ("cat", b"e")
    assert shared.http.get(f"/v1/jobs/{job.id}/outputs/d/dogs/first").text == "cat"
    assert job.download(tmp_path / "some", "d/cats") == [tmp_path / "some/d/cats/1.txt"]


def test_folder_of_one_job_is_an_input_of_the_next_for_a_script_and_a_built_in_kind(shared, tmp_path):
    (parts := tmp_path / "parts").mkdir()
    for number, rows in zip((2, 10, 11), np.split(blobs(), 3), strict=True):
        np.save(parts / f"part-{number}.npy", rows)
    fill(parts, {"_SUCCESS": "", "README.md": "About"})
    copy = ["sh", "-c", "sleep 0.5; cp -r $GPUYARD_INPUTS/d $GPUYARD_OUTPUTS/made"]
    maker = shared.client.submit("script", command=copy, inputs={"d": parts})
    fit = shared.client.submit("kmeans", data=f"{maker.id}/made", clusters=3).wait(60)
    assert groups_as_blobs(fit.load("labels.npy"))
    assert "Passed over 2 files of made: README.md, _SUCCESS" in fit.notes
    listing = shell(shared, "ls $GPUYARD_INPUTS/d", inputs={"d": f"{maker.id}/made"}).logs()
    assert sorted(listing.split()) == sorted(path.name for path in parts.iterdir())


def test_many_files_in_a_list_keep_their_order(shared, tmp_path):
    paths = [tmp_path / f"{number * 7 % 60}.npy" for number in range(60)]
    for path, rows in zip(paths, np.split(blobs(), 60), strict=True):
        np.save(path, rows)
    assert groups_as_blobs(shared.client.submit("kmeans", data=paths, clusters=3).wait(60).load("labels.npy"))


def test_input_that_is_named_twice_has_both_and_a_glob_keeps_its_folders(shared, tmp_path):
    fill(tmp_path, {"a.txt": "a", "b.txt": "b", "set/cats/1.png": "c", "set/dogs/2.png": "d", "set/dogs/no.txt": ""})
    inputs = ["--input", "d=a.txt", "--input", "d=b.txt", "--input", "g=set/*/*.png"]
    listing = "cd $GPUYARD_INPUTS; find . -type f | sort"
    done = shared.cli("run", "--no-code", *inputs, "--", "sh", "-c", listing, cwd=tmp_path)
    assert done.stdout.split() == ["./d/a.txt", "./d/b.txt", "./g/cats/1.png", "./g/dogs/2.png"]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: path.symlink_to("../outside"), "odd' is a link that leads outside its folder. To send what it"),
        (os.mkfifo, "odd' is a device, a pipe or a socket"),
        (lambda path: path.joinpath(*"a" * 100).mkdir(parents=True), "is past the limit of 100 folders"),
    ],
)
def test_what_cannot_travel_is_refused_by_name_before_anything_is_sent(shared, tmp_path, make, cause):
    data = fill(tmp_path / "data", {"a": os.urandom(8).hex()})
    make(data / "odd")
    before = set((shared.home / "storage" / "content").glob("*"))
    with pytest.raises(UsageError, match=cause):
        shared.client.submit("script", command=["true"], inputs={"d": data})
    assert set((shared.home / "storage" / "content").glob("*")) <= before


def test_links_that_lead_outside_are_followed_on_request(shared, tmp_path):
    fill(tmp_path, {"blobs/1": "one", "more/2": "two", "data/own": ""})
    (tmp_path / "data/file").symlink_to("../blobs/1")
    (tmp_path / "data/folder").symlink_to(tmp_path / "more")
    given = {"inputs": {"d": tmp_path / "data"}, "follow_links": True}
    assert shell(shared, "cd $GPUYARD_INPUTS/d; cat file folder/2", **given).logs() == "onetwo"
    (tmp_path / "blobs/1").unlink()
    with pytest.raises(UsageError, match=r"file' is a link to '../blobs/1', which is not there"):
        shell(shared, "true", **given)


def test_project_travels_with_what_git_tracks_its_links_and_its_commit(shared, tmp_path):
    files = {"data/loader.py": "NAME = 'tracked'", "data/big": "", "lib/v1/tool.py": "", ".gitignore": "data/\n"}
    project = fill(tmp_path / "project", files | {"train.py": "import data.loader, current.tool"})
    (project / "current").symlink_to(project / "lib" / "v1")
    (project / "best").symlink_to("data/big")
    git(project, "init", "--quiet")
    git(project, "add", "--force", "data/loader.py", "lib", "best", "current", "train.py", ".gitignore")
    git(project, "commit", "--quiet", "--message", "First")
    commit, program = (
        git(project, "rev-parse", "HEAD"),
        "python train.py; cat best; echo $GPUYARD_GIT_COMMIT $GPUYARD_GIT_DIRTY",
    )
    with pytest.warns(UserWarning, match="private: data/big, .git/. To send one, add --include data/big"):
        job = shell(shared, f"{program}; ! ls data/big 2> /dev/null", code=project)
    assert (job.logs().split(), job.data["spec"]["git"]) == ([commit, "0"], {"commit": commit, "dirty": False})
    assert job.outputs == []

    (project / "lib/v1/tool.py").write_text("# changed")
    done = shared.cli("run", "--include", "data/big", "--", "sh", "-ec", f"{program}; ls data/big", cwd=project)
    assert done.stdout.split() == [commit, "1", "data/big"]
    assert f"{commit}, with changed files" in done.stderr


def test_job_never_takes_another_repository_for_its_own(shared, tmp_path):
    for folder in (shared.folder, tmp_path):
        git(folder, "init", "--quiet")
        git(folder, "commit", "--quiet", "--allow-empty", "--message", "Of another project")
    try:
        job = shell(
            shared, "! git rev-parse HEAD; cd $TMPDIR; ! git rev-parse HEAD", code=fill(tmp_path / "new", NESTED)
        )
    finally:
        subprocess.run(["rm", "-rf", shared.folder / ".git"], check=True)
    assert (job.logs().count("not a git repository"), job.data["spec"]["git"]) == (2, None)


def test_what_a_script_makes_or_changes_beside_its_code_is_an_output(shared, tmp_path):
    project = fill(tmp_path / "project", {"same.py": "", "logs/old.txt": "", "notes.txt": "a"})
    program = """
        echo w > model.pt; echo b >> notes.txt; echo 1 > logs/new.txt; ln -s model.pt best.pt; ln -s /etc/passwd odd
        mkdir -p env/lib __pycache__ .cache; touch env/pyvenv.cfg env/lib/x __pycache__/x .cache/x
        mkdir $GPUYARD_OUTPUTS/work; echo own > $GPUYARD_OUTPUTS/work/own
    """
    job = shell(shared, program, code=project)
    assert sorted(job.outputs) == ["work/logs/new.txt", "work/model.pt", "work/notes.txt", "work/own"]
    assert (job.load("work/best.pt"), job.load("work/notes.txt")) == (b"w\n", "ab\n")
    assert job.notes[-1] == "Not kept: 'work/odd' is a link that leads outside its folder"

    def kept(*flags):
        done = shared.cli("run", "--json", *flags, "--", "sh", "-c", program, cwd=project)
        return sorted(output["name"].removeprefix("work/") for output in json.loads(done.stdout)["outputs"])

    assert kept("--work-outputs", "./model.pt", "--work-outputs", ".cache") == [".cache/x", "model.pt", "own"]
    assert kept("--work-outputs", "!logs/") == ["model.pt", "notes.txt", "own"]
    assert kept("--no-work-outputs") == ["own"]


def test_unchanged_files_are_not_read_or_sent_again_and_a_changed_one_is(shared, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUYARD_HOME", str(tmp_path / "home"))
    small = {f"{number % 7}/{number}": os.urandom(500).hex() for number in range(6000)}
    data, client = (
        fill(tmp_path / "data", small | {"large": "x" * 2**23}),
        Client(shared.url, shared.new_token("trusted")),
    )
    stored, sent, call = shared.home / "storage" / "content", [], client.http.call

    def counting(method, path, **options):
        sent.extend([path] if path == "/v1/content" else [])
        return call(method, path, **options)

    monkeypatch.setattr(client.http, "call", counting)

    def run(program="true"):
        sent.clear()
        before = set(stored.glob("*"))
        job = shell(shared, program, client, inputs={"d": data, "one": data / "large"})
        return job.logs(), len(sent), sum(path.stat().st_size for path in set(stored.glob("*")) - before)

    _, first_parts, _ = run()
    assert 3 <= first_parts <= 20
    with monkeypatch.context() as patched, warnings.catch_warnings(action="error"):
        patched.setattr("gpuyard.trees.scan.Disk.open", None)
        assert run() == ("", 0, 0)
    before = (changed := data / "3" / "3").stat()
    changed.write_text("y" * 1000)
    os.utime(changed, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert run("head -c 3 $GPUYARD_INPUTS/d/3/3")[:2] == ("yyy", 1)


def test_folder_without_data_is_refused_at_submit(shared, tmp_path):
    with pytest.raises(RefusedError, match="there is no data file in empty"):
        shared.client.submit("kmeans", data=fill(tmp_path / "empty", {"_SUCCESS": ""}), clusters=2)


def test_glob_over_partitions_of_csv_files_is_refused_and_a_list_of_them_is_read(shared, tmp_path):
    for label in "ab":
        (tmp_path / f"label={label}").mkdir()
        (tmp_path / f"label={label}" / "part.csv").write_text("x,y\n1.5,2\n7.5,4\n")
    with pytest.raises(RefusedError, match="has its column 'label' in its folders' names"):
        shared.client.submit("kmeans", data=f"{tmp_path}/*/*.csv", clusters=2)
    assert shared.client.submit("kmeans", data=sorted(tmp_path.glob("*/*.csv")), clusters=2).wait().result["rows"] == 4
