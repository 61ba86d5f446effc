"""One rank of one attempt, from its claim to its commit."""

import errno
import logging
import shutil
import signal
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from gpuyard import RefusedError
from gpuyard.http import Http
from gpuyard_core.errors import NotFoundError
from gpuyard_core.failures import RULES, Code, failure
from gpuyard_core.job import Content, Report
from gpuyard_core.settings import WorkerSettings
from gpuyard_core.store import Store
from gpuyard_core.store.jobs import JobRecord
from gpuyard_worker.cache import InputCache
from gpuyard_worker.lease import EndedError, Ending, HeldLease
from gpuyard_worker.process.launcher import Launcher
from gpuyard_worker.process.messages import Event, InputFile, Task
from gpuyard_worker.shipper import LogShipper

log = logging.getLogger("gpuyard.worker")


@dataclass(frozen=True)
class Site:
    """What a worker's attempts share."""

    name: str
    store: Store
    http: Http
    cache: InputCache
    launcher: Launcher
    scratch: Path
    settings: WorkerSettings


class Attempt:
    def __init__(self, site: Site, lease: HeldLease) -> None:
        self._site, self._lease = site, lease
        self._folder = site.scratch / str(lease.id)
        self._url = f"/v1/leases/{lease.id}"
        self._report: Report | None = None

    def run(self) -> None:
        lease, counts = self._lease, True
        try:
            report = self._work()
        except (EndedError, NotFoundError):
            why = "was shut down" if lease.ending == Ending.HANDED_BACK else "lost touch with Redis"
            report, counts = _failed("worker_lost", f"Worker {self._site.name} {why}, and handed the job back."), False
        except Exception as error:
            report = self._diagnose(error)
        shutil.rmtree(self._folder, ignore_errors=True)
        retry = report.failure is not None and RULES[report.failure.code].retry
        finish = partial(self._site.store.leases.finish, lease.id, report, lease.progress, retry, counts)
        with suppress(EndedError):
            if lease.insist(finish, even_if_ended=True):
                log.info("Job %s: %s", lease.id.job, report.failure.message if report.failure else "succeeded.")

    def _work(self) -> Report:
        site, lease = self._site, self._lease
        record = lease.insist(lambda: site.store.jobs.get(lease.id.job))
        self._folder.mkdir()
        with closing(LogShipper(site.http, lease, self._folder / "log", site.settings.max_log)) as shipper:
            if lease.id.attempt > 1:
                shipper.write(f"\n--- attempt {lease.id.attempt}, on {site.name} ---\n".encode())
            task = self._prepare(record)
            report = self._supervise(task, shipper)
            if report.failure is None:
                for path in sorted(task.outputs.iterdir()):
                    lease.insist(partial(self._upload, path))
        return report

    def _prepare(self, record: JobRecord) -> Task:
        inputs = {}
        (self._folder / "inputs").mkdir()
        for name, (file,) in record.inputs.items():
            inputs[name] = InputFile(name=file.name, path=self._folder / "inputs" / name)
            self._site.cache.link(file, inputs[name].path, partial(self._download, file), self._lease.check)
        task = Task(
            job=record.job.id,
            name=record.job.name,
            kind=record.job.kind,
            params=record.job.spec.params,
            inputs=inputs,
            outputs=self._folder / "outputs",
            gpus=self._lease.booking.gpus,
            cpus=self._lease.booking.cpus,
        )
        task.outputs.mkdir()
        return task

    def _supervise(self, task: Task, shipper: LogShipper) -> Report:
        lease = self._lease
        lease.check()
        with closing(self._site.launcher.launch(task, self._folder / "task.json", lease.deadline)) as process:
            grace = self._site.settings.grace_seconds
            lease.on_change = lambda: process.steer(lease.deadline, grace if lease.ending else None)
            lease.on_change()
            exit_ = process.wait(shipper.write, self._hear)
        if self._report and exit_.status == 0:
            return self._report
        if exit_.overdue:
            lease.end(Ending.CUT_OFF)
        lease.check()
        if exit_.out_of_memory:
            return _failed("out_of_memory", f"Worker {self._site.name} ran out of memory, and Linux killed the job.")
        if exit_.status < 0:
            return _failed("crashed", f"The job's process was ended by {signal.Signals(-exit_.status).name}.")
        return _failed("crashed", f"The job's process ended with status {exit_.status} and no result.")

    def _hear(self, event: Event) -> None:
        self._lease.progress = event.progress or self._lease.progress
        self._report = event.report or self._report

    def _download(self, file: Content, target: Path) -> None:
        url = f"{self._url}/inputs/{file.sha256}"
        self._lease.insist(lambda: self._site.http.download(url, target, file.sha256, self._lease.check))

    def _upload(self, path: Path) -> None:
        with path.open("rb") as file:
            self._site.http.call("POST", f"{self._url}/outputs", params={"name": path.name}, content=file)

    def _diagnose(self, error: Exception) -> Report:
        name = self._site.name
        match error:
            case OSError(errno=errno.ENOSPC | errno.EDQUOT):
                return _failed("disk_full", f"Worker {name} ran out of disk space.")
            case RefusedError(code="storage_full"):
                return _failed("disk_full", str(error))
            case RefusedError():
                return _failed("internal", f"The server refused worker {name}: {error}")
        log.error("Job %s: the attempt failed.", self._lease.id.job, exc_info=error)
        return _failed("internal", f"Worker {name} met a fault of its own. Its log has the details.")


def _failed(code: Code, message: str) -> Report:
    return Report(failure=failure(code, message))
