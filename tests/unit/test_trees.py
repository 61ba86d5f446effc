"""From a folder to a manifest and parts, and back to a folder."""

import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuyard.trees.pack import Part, Reader, divide
from gpuyard.trees.project_files import Project
from gpuyard.trees.scan import OUTSIDE, ChangedError, Disk, Item, scan
from gpuyard.trees.unpack import Unpacker, set_mode_and_time
from gpuyard_core.trees import checked, write_manifest
from gpuyard_worker.files.job_files import JobFolder
from tests.support.folders import describe, fill

NAMES = st.sampled_from(["a", "a.b", "a b", "a-", "A", "é", "\n", '"', "\\", "..a", os.fsdecode(b"\xff"), "模"])
FILES = st.tuples(st.sampled_from([0, 1, 300_000, 2**20]), st.sampled_from([0o600, 0o644, 0o755, 0o444]))
LINKS = st.sampled_from(["a", "./a", "a/a", ".", "nowhere"])
TREES = st.recursive(FILES | LINKS, lambda inner: st.dictionaries(NAMES, inner, max_size=5), max_leaves=12)


class FromMemory(Unpacker):
    def __init__(self, root, parts):
        super().__init__(root)
        self.parts = parts

    def read_part(self, file):
        return self.parts[file.part]

    def place_large(self, file, target):
        target.write_bytes(self.parts[file.part])
        set_mode_and_time(target, file, file.mode)


def make(path, what):
    if isinstance(what, dict):
        path.mkdir()
        for name, inner in what.items():
            make(path / name, inner)
    elif isinstance(what, str):
        path.symlink_to(what)
    else:
        path.write_bytes(os.urandom(what[0]))
        path.chmod(what[1])


def listing(folder, **more):
    faults = {}
    return list(scan(Disk(folder), faults.__setitem__, **more)), faults


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.dictionaries(NAMES, TREES, min_size=1))
def test_any_tree_is_laid_out_as_it_was(tree):
    with tempfile.TemporaryDirectory() as name:
        make(first := Path(name, "first"), tree)
        parts, stored = [Part(group, Reader(Disk(first)), {}) for group in divide(listing(first)[0])], {}
        for part in parts:
            part.compute_checksums()
            if part.size:
                with part.open() as file:
                    stored[part.sha256] = file.read()
        (second := Path(name, "second")).mkdir()
        FromMemory(second, stored).unpack(checked(write_manifest(e for part in parts for e in part.entries())))
        assert describe(second) == describe(first)


def test_added_file_changes_one_part_of_many():
    items = [Item("file", f"{number:05}", "", size=2000) for number in range(20_000)]
    before, after = ({tuple(group) for group in divide(each)} for each in (items[1:], items))
    assert (len(before) > 15, len(after - before)) == (True, 1)


@pytest.mark.parametrize(
    ("target", "kept"),
    [("{root}/b/c", "../b/c"), ("../b/", "../b"), ("../../{name}/b", "../b"), ("x/../y", "y"), ("../..", None)],
)
def test_link_that_stays_inside_is_spelt_to_hold_anywhere(tmp_path, target, kept):
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / "link").symlink_to(target.format(root=tmp_path, name=tmp_path.name))
    items, faults = listing(tmp_path)
    assert ([item.target for item in items[1:]], faults) == (([kept], {}) if kept else ([], {"a/link": OUTSIDE}))


@pytest.mark.parametrize("size", [10, 2**20])
def test_file_that_changes_after_it_was_listed_is_not_sent(tmp_path, size):
    items, _ = listing(fill(tmp_path, {"a": "x" * size}))
    (tmp_path / "a").write_text("y" * (size + 1))
    with pytest.raises(ChangedError, match="'a' changed"):
        Part(items, Reader(Disk(tmp_path)), {}).compute_checksums()


def test_worker_reads_nothing_through_a_link_that_takes_a_folders_place(tmp_path):
    fill(tmp_path, {"attempt/outputs/d/key": "own", "private/key": "the worker's"})
    disk = JobFolder(tmp_path / "attempt")
    (_, file) = disk.scan("outputs", None)
    disk.close()
    (tmp_path / "attempt/outputs/d").rename(tmp_path / "attempt/moved")
    (tmp_path / "attempt/outputs/d").symlink_to(tmp_path / "private")
    with pytest.raises(ChangedError):
        Reader(disk).read(file)
    with pytest.raises(NotADirectoryError):
        disk.names("outputs/d")


@pytest.mark.parametrize(
    ("include", "more"),
    [
        ([], []),
        (["1"], ["data/a/1"]),
        (["./data/**/2", ".ssh"], ["data/a/2", ".ssh/1"]),
        (["data/a/1"], ["data/a/1"]),
        (["data/"], ["data/a/1", "data/a/2"]),
        ([".env", "*.log"], [".env", "x.log"]),
    ],
)
def test_include_sends_what_would_be_left_out_and_no_more(tmp_path, include, more):
    names = ["data/a/1", "data/a/2", "data/a/.netrc", ".ssh/1", ".env", "x.log", "main.py"]
    project = Project(fill(tmp_path, dict.fromkeys(names, "") | {".gitignore": "data/\n*.log"}), include)
    items, _ = listing(tmp_path, wanted=project.wants)
    assert sorted(item.path for item in items if item.kind == "file") == sorted([".gitignore", "main.py", *more])
    for name in set(names) - {"main.py", *more}:
        assert name.startswith(tuple(project.left_out))
