"""A job's outputs and checkpoints, as its owner sees them in any state of the job."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Literal

from pydantic import Field

from gpuyard_api.server import Server
from gpuyard_api.services.trees import StoredTree
from gpuyard_api.thread_pool import in_thread
from gpuyard_core.job import Content
from gpuyard_core.store.jobs import JobRecord
from gpuyard_core.trees import Entry, as_text, within

Place = Literal["outputs", "checkpoints"]
# Clients give up on a reply after two minutes.
_STOPPING_SECONDS = 100


class Item(Content):
    link: str | None = Field(None, description="For a link, its target. It then has no size or checksum.")


def once_stopped(server: Server, job_id: str, sees: str | None) -> JobRecord:
    """A job that has just been cancelled may be writing its last checkpoint, and that is the one that is wanted."""
    deadline = time.monotonic() + _STOPPING_SECONDS
    while (record := server.store.jobs.get(job_id, sees)).is_stopping and time.monotonic() < deadline:
        time.sleep(0.1)
    return record


@dataclass(frozen=True)
class Subtree:
    """What a folder of a tree holds, or with `keeps_name` the folder itself."""

    tree: StoredTree
    folder: str = ""
    keeps_name: bool = False

    def entries(self) -> Iterator[Entry]:
        if self.keeps_name:
            return (entry for entry in self.tree.entries() if self._has(entry.path))
        return within(self.tree.entries(), self.folder)

    def find(self, name: str) -> Entry | None:
        if self.keeps_name:
            return self.tree.find(name) if self._has(name) else None
        return self.tree.find(f"{self.folder}/{name}".strip("/"))

    def _has(self, path: str) -> bool:
        return path.partition("/")[0] == self.folder


class JobFiles:
    def __init__(self, server: Server, record: JobRecord, place: Place) -> None:
        """Until an attempt has committed outputs, they are those that were saved with the last checkpoint."""
        saved = record.trees.get("saved")
        if place == "outputs" and (record.outputs or record.job.state == "succeeded"):
            self.subtrees = [Subtree(StoredTree(server, tree.manifest)) for tree in record.outputs]
        elif saved:
            tree = StoredTree(server, saved.manifest)
            self.subtrees = [Subtree(tree, place)]
            if place == "outputs":
                self.subtrees.append(Subtree(tree, "work", keeps_name=True))
        else:
            self.subtrees = []

    def entries(self) -> Iterator[Entry]:
        return (entry for subtree in self.subtrees for entry in subtree.entries())

    def page(self, start: int, count: int) -> list[Item]:
        """Of files and links."""
        named = (entry for entry in self.entries() if entry.kind != "folder")
        found = in_thread(lambda: list(islice(named, start, start + count)))
        return [Item(name=e.shown, size=e.size, sha256=e.sha256, link=as_text(e.target) or None) for e in found]

    def find(self, name: str) -> tuple[StoredTree, Entry] | None:
        found = ((subtree.tree, entry) for subtree in self.subtrees if (entry := subtree.find(name)))
        return in_thread(lambda: next(found, None))
