"""When a checkpoint folder is taken to hold a whole checkpoint."""

import copy
import random

import pytest

from gpuyard.trees.scan import Item
from gpuyard_worker.checkpoints.detector import CheckpointDetector, FolderScan
from gpuyard_worker.checkpoints.open_files import WriteMode

LARGE = 10**6


class Folder:
    """Is looked at ten times a second, and saved whenever it may be."""

    def __init__(self):
        self.now, self.items, self.open, self.watch, self.saves = 10**18, {}, {}, CheckpointDetector(), []
        self.at_death = []

    def write(self, path, size=LARGE, left_open=None):
        if "/" in path:
            folder = path.rpartition("/")[0]
            if path not in self.items:
                self.items[folder] = Item("folder", folder, folder, mtime_ns=self.now)
        inode = self.items[path].inode if path in self.items else self.now
        self.items[path] = Item("file", path, path, mtime_ns=self.now, size=size, inode=inode)
        self.open.pop(path, None)
        self.open |= {path: left_open} if left_open else {}

    def rename(self, old, new):
        self.items[new] = self.items.pop(old)._replace(path=new, source=new)
        self.open.pop(old, None)

    def look(self):
        return FolderScan(self.now, dict(sorted(self.items.items())), dict(self.open))

    def wait(self, seconds):
        for _ in range(round(seconds * 10)):
            self.now += 10**8
            self.verdict = self.watch.judge(self.look())
            if self.verdict.is_new:
                self.watch.saved = {item.path: item for item in self.verdict.items}
                self.watch.begin_waiting()
                self.saves.append({i.path: i.target or i.size for i in self.verdict.items if i.kind != "folder"})

    def die(self, alive):
        self.now, self.open = self.now + 10**7, {}
        return self.watch.judge_last(self.look(), alive, self.now, is_abrupt=True)


@pytest.fixture
def folder():
    folder = Folder()
    folder.write("model", 1)
    folder.write("optimizer", 1)
    folder.wait(1)
    assert folder.saves.pop() == {"model": 1, "optimizer": 1}
    return folder


@pytest.mark.parametrize("suffix", ["", ".tmp"])
def test_new_model_is_never_paired_with_the_old_optimizer_however_slowly_that_is_written(folder, suffix):
    folder.write("model", 2)
    folder.wait(0.2)
    for tenth in range(1200):
        folder.write(f"optimizer{suffix}", tenth * LARGE, WriteMode.WRITES)
        folder.wait(0.1)
    assert (folder.saves, folder.verdict.why) == ([], f"'optimizer{suffix}' is being written")
    folder.write(f"optimizer{suffix}", 2)
    folder.rename(f"optimizer{suffix}", "optimizer")
    folder.wait(1)
    assert folder.saves == [{"model": 2, "optimizer": 2}]


def test_new_folder_is_saved_only_once_its_last_file_is_whole(folder):
    folder.write("step-9/model", 2)
    folder.write("step-9/optimizer", 0, WriteMode.WRITES)
    folder.wait(100)
    folder.write("step-9/optimizer", 2)
    folder.wait(1)
    assert folder.saves == [{"model": 1, "optimizer": 1, "step-9/model": 2, "step-9/optimizer": 2}]


def test_job_that_never_rests_is_saved_all_the_same(folder):
    for step in range(100):
        folder.write("model.tmp", step)
        folder.rename("model.tmp", "model")
        folder.write("model.tmp", 0, WriteMode.WRITES)
        folder.wait(0.1)
    assert len(folder.saves) >= 4


@pytest.mark.parametrize("how", [WriteMode.APPENDS, WriteMode.WRITES])
def test_log_that_stays_open_is_saved_with_the_checkpoints_beside_it(folder, how):
    for tenth in range(200):
        folder.write("run/events", tenth, how)
        if tenth % 70 == 69:
            folder.write("run/last.ckpt", tenth)
        folder.wait(0.1)
    assert [each["run/last.ckpt"] for each in folder.saves] == [69, 139]
    assert all(each["run/events"] >= each["run/last.ckpt"] for each in folder.saves)


def restless(folder, *steps):
    """Goes through the steps again and again, with a look after most."""
    draw = random.Random(1)
    for number in range(10, 70):
        for step in steps:
            step(number)
            folder.wait(draw.choice([0, 0.1, 0.1]))
            # As it would be after a kill at this moment.
            if last := copy.deepcopy(folder).die(folder.look()).items:
                folder.at_death.append({item.path: item.target or item.size for item in last if item.kind != "folder"})
    assert len(folder.saves) > 1
    return folder.saves + folder.at_death


def test_restless_job_is_never_saved_with_a_file_that_it_has_just_emptied(folder):
    saves = restless(folder, lambda _: folder.write("model", 0), lambda number: folder.write("model", number))
    assert all(each["model"] for each in saves)


def test_restless_job_is_never_saved_between_two_files_of_a_new_folder():
    folder = Folder()
    steps = [lambda number, name=name: folder.write(f"checkpoint-{number}/{name}") for name in "abc"]
    assert all(len(each) % 3 == 0 for each in restless(folder, *steps))


def test_restless_job_is_never_saved_between_deleting_a_checkpoint_and_linking_the_next():
    folder = Folder()

    def link(number):
        folder.items["last"] = Item("link", "last", "last", target=f"{number}.ckpt")

    folder.write("9.ckpt")
    link(9)
    folder.wait(1)
    steps = (
        lambda n: folder.write(f"{n}.ckpt"),
        lambda n: folder.items.pop(f"{n - 1}.ckpt"),
        lambda _: folder.items.pop("last"),
        link,
    )
    assert all(each["last"] in each for each in restless(folder, *steps))


def test_database_that_stays_open_is_saved_and_never_without_its_journal():
    folder = Folder()
    for tenth in range(100):
        folder.write("study.db", LARGE + tenth, WriteMode.UPDATES)
        folder.wait(0.1)
    assert folder.saves
    folder.write("study.db-journal", LARGE, WriteMode.UPDATES)
    folder.wait(2)
    assert folder.verdict.items is None
    assert [item.path for item in folder.die(folder.look()).items] == ["study.db", "study.db-journal"]


@pytest.mark.parametrize("growth", [1, 30 * LARGE])
def test_checkpoint_is_never_saved_without_a_file_that_was_open_when_it_was_written(growth):
    folder = Folder()
    for tenth in range(100):
        folder.write("rows", tenth * growth, WriteMode.WRITES)
        if tenth % 15 == 14:
            folder.write("step", tenth)
        folder.wait(0.1)
        assert [item.path for item in copy.deepcopy(folder).die(folder.look()).items or ()] != ["step"]
    assert len(folder.saves) > 3
    assert all(each["rows"] >= each["step"] * growth for each in folder.saves)


def test_shard_that_another_process_still_writes_holds_up_the_checkpoint(folder):
    for tenth in range(200):
        folder.write("shard-1", tenth * 10 * LARGE, WriteMode.WRITES)
        if tenth == 100:
            folder.write("shard-0")
        folder.wait(0.1)
    assert (folder.saves, folder.die(folder.look()).items) == ([], None)


def test_save_that_hangs_never_replaces_the_whole_one(folder):
    folder.write("model", 0, WriteMode.WRITES)
    folder.wait(600)
    assert (folder.saves, folder.die(folder.look()).why) == ([], "'model' may have been cut short")


def test_deleting_the_old_checkpoint_takes_effect_only_with_a_new_one(folder):
    folder.items.clear()
    folder.wait(600)
    assert (folder.saves, folder.die(folder.look()).items) == ([], None)
    folder.write("newer", 2)
    folder.wait(1)
    assert folder.saves == [{"newer": 2}]


@pytest.mark.parametrize(
    ("path", "size", "is_taken"),
    [("model", 5, True), ("model", 0, False), ("model", LARGE, False), ("new", LARGE, False), ("new/a", 5, False)],
)
def test_file_that_was_written_between_the_last_look_and_a_kill_is_taken_only_if_it_must_be_whole(
    folder, path, size, is_taken
):
    alive = folder.look()
    folder.write(path, size)
    verdict = folder.die(alive)
    assert (folder.items[path] in (verdict.items or ())) == is_taken
    assert is_taken or verdict.why or verdict.left_out == [path]
