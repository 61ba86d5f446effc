"""Runs the `script` kind."""

import os
from contextlib import closing
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from gpuyard_core.failures import Failure
from gpuyard_core.job import Report
from gpuyard_core.store.jobs import JobRecord
from gpuyard_core.units import MIB
from gpuyard_kinds.script.schema import ScriptParams
from gpuyard_worker.attempt import script_metrics
from gpuyard_worker.attempt.worker_services import WorkerServices
from gpuyard_worker.checkpoints.saver import Checkpoints
from gpuyard_worker.connection.lease import FENCED, HeldLease
from gpuyard_worker.connection.transfers import Transfers
from gpuyard_worker.files import job_files
from gpuyard_worker.files.inputs import InputFetcher
from gpuyard_worker.files.job_files import JobFiles
from gpuyard_worker.files.outputs import Outputs
from gpuyard_worker.files.working_directory import WorkingDirectory
from gpuyard_worker.gang.member import Member
from gpuyard_worker.runtimes.container import INSIDE, in_container
from gpuyard_worker.runtimes.interface import METRICS, OWN_FOLDERS, Stage
from gpuyard_worker.runtimes.isolated_process import fresh_id
from gpuyard_worker.runtimes.process import as_process
from gpuyard_worker.supervision.supervisor import Supervisor


class Script:
    def __init__(
        self,
        services: WorkerServices,
        lease: HeldLease,
        record: JobRecord,
        supervisor: Supervisor,
        transfers: Transfers,
        folder: Path,
    ) -> None:
        params = ScriptParams.model_validate(record.job.spec.params)
        self._engine = services.engine if params.image else None
        # A worker that cannot change its user isolates by the container alone.
        own_user = "isolation" in record.job.needs.features and not (self._engine and os.geteuid())
        self._folder, self._uid = folder, fresh_id() if own_user else None
        self._stage = Stage(services, lease, record.job, params, supervisor, folder, self._uid)
        self._disk = JobFiles(folder, self._uid, INSIDE if self._engine else None)
        self._work = WorkingDirectory(self._disk, params.work_outputs)
        self._outputs = Outputs(self._disk, transfers, services.max_outputs(), self._work)
        self._checkpoints = Checkpoints(record, lease, services.store.leases, supervisor, self._outputs)

    def run(self, fetcher: InputFetcher, member: Member, report: Report) -> Failure | None:
        """Adds the result and notes to `report`. Raises EndedError if the script was stopped."""
        with closing(self._disk):
            self._lay_out(fetcher, report.notes)
            return self._run(member, report)

    def _run(self, member: Member, report: Report) -> Failure | None:
        stage, engine = self._stage, self._engine
        lease, supervisor, spec = stage.lease, stage.supervisor, stage.job.spec
        gpus = [] if engine and stage.services.monitor.hardware.simulated else lease.booking.gpus
        with (
            script_metrics.following(self._folder / METRICS, self._uid, lease, report.notes) as read_metrics,
            in_container(stage, engine, report.notes) if engine else as_process(stage) as work,
        ):
            seat, listener = member.meet(max(1, len(lease.booking.gpus)), report.notes, contained=bool(engine))
            # It has only kept the port free for the script's own.
            listener.close()
            work.env = seat.for_scripts() | work.env
            with self._checkpoints.saving():
                exit_ = supervisor.run(work, gpus, spec.timeout, spec.resources.memory, on_tick=read_metrics)
                found = supervisor.diagnose(exit_) if exit_.status else None
                member.report_failure(found := supervisor.report.failure if supervisor.report else found)
        report.notes += self._checkpoints.save_last(exit_)
        # A cancel shows as FENCED. Any other blameless ending leads to another attempt.
        if lease.ending is FENCED or not (lease.ending and lease.ending.blameless and exit_.stopped):
            incomplete = self._outputs.upload(lease.id.rank, report.notes)
            report.notes += [incomplete.message] if incomplete and (found or lease.ending) else []
            found, report.result = found or incomplete, _read_result(self._disk, report.notes)
        # A script that obeys SIGTERM may well exit with 0, but it has not finished.
        if exit_.stopped or exit_.status:
            lease.check()
        return found

    def _lay_out(self, fetcher: InputFetcher, notes: list[str]) -> None:
        own = [self._folder / name for name in OWN_FOLDERS]
        for folder in own:
            folder.mkdir()
        code = fetcher.for_script(self._uid)
        if self._uid is not None:
            for folder in own:
                job_files.hand_over(folder, self._uid)
        self._work.note_code(code)
        notes += self._checkpoints.restore(fetcher)
        if self._uid is not None:
            # The job may enter this folder but not change it, so it cannot swap those inside for links.
            os.chown(self._folder, -1, self._uid)
            self._folder.chmod(0o750)


def _read_result(disk: JobFiles, notes: list[str]) -> dict[str, Any] | None:
    try:
        with disk.open("outputs/result.json") as file:
            result = from_json(file.read(MIB))
    except OSError:
        return None
    except ValueError:
        result = None
    if isinstance(result, dict):
        return result
    notes.append("result.json is not the job's result: it should be one JSON object of at most 1 MiB")
    return None
