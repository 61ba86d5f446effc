"""The files that a job's page offers, in any state of the job."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpuyard_api.routes.job_files import Item
from gpuyard_api.server import current
from gpuyard_api.services.job_files import JobFiles, Place
from gpuyard_core.errors import BadInputError, StorageUnavailableError
from gpuyard_core.job import LISTED_OUTPUTS, Content, Job
from gpuyard_core.store.jobs import JobRecord
from gpuyard_core.trees import as_text


@dataclass(frozen=True)
class Downloads:
    # Of files. The items may be only the first of them, and may include links.
    count: int = 0
    items: Sequence[Content] = ()

    @property
    def listed_count(self) -> int:
        return sum(not (isinstance(item, Item) and item.link) for item in self.items)


def outputs(job: Job) -> Downloads:
    return Downloads(job.output_count, job.outputs[:LISTED_OUTPUTS])


def saved_outputs(record: JobRecord) -> Downloads:
    """Those of a job that still runs, or that has ended with no chance to hand in its outputs."""
    saved = record.trees.get("saved")
    if not saved or record.outputs or record.job.state == "succeeded":
        return Downloads()
    return _list(record, "outputs", saved.files - saved.checkpoints)


def checkpoint(record: JobRecord) -> Downloads:
    return _list(record, "checkpoints", record.job.checkpoint_count)


def _list(record: JobRecord, place: Place, count: int) -> Downloads:
    try:
        found = JobFiles(current(), record, place).page(0, LISTED_OUTPUTS) if count else []
    except (StorageUnavailableError, BadInputError, OSError):
        # Storage is away, or the job has just replaced what it had saved. The rest of the page needs neither.
        found = []
    items = [Item(name=e.shown, size=e.size, sha256=e.sha256, link=as_text(e.target) or None) for e in found]
    return Downloads(count, items)
