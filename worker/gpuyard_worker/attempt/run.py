"""One rank of one attempt, from its claim to its commit."""

import errno
import logging
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial

from gpuyard import RefusedError, UnreachableError
from gpuyard_core.errors import BadInputError, NotFoundError
from gpuyard_core.failures import Failure, failure
from gpuyard_core.job import Job, Report
from gpuyard_core.kinds import KINDS
from gpuyard_core.logs import JobLog
from gpuyard_core.placement.retries import RetryDecision, after_overrun, after_variant_crash, decide_retry
from gpuyard_core.store.jobs import JobRecord
from gpuyard_worker.attempt.built_in import BuiltInStep
from gpuyard_worker.attempt.script import ScriptStep
from gpuyard_worker.attempt.step import AttemptContext
from gpuyard_worker.attempt.worker_services import WorkerServices
from gpuyard_worker.connection.lease import FENCED, EndedError, Ending, HeldLease
from gpuyard_worker.connection.log_shipper import LogShipper
from gpuyard_worker.gang.member import Member
from gpuyard_worker.inventory.gpu_usage import GpuUsage
from gpuyard_worker.supervision.supervisor import Supervisor

log = logging.getLogger("gpuyard.worker")
# A job that takes down one card after another is, in the end, the cause.
_MOST_EXCUSED_FAULTS = 5
# A dead card can show as any of these.
_CARD_IN_DOUBT = ("gpu_fault", "crashed", "exit_code", "network", "internal")


class Attempt:
    def __init__(self, services: WorkerServices, lease: HeldLease) -> None:
        self._services, self._lease = services, lease
        self._report, self._log = Report(), JobLog(log, lease.id.job, lease.id.attempt)
        # What a built-in job was taken to hold on a card beside its arrays, and by how much it went past its share.
        self._context = self._overrun = 0
        # If a built-in job has crashed, the variants of kernels that it had used, as the supervisor has them.
        self._crashed_with: set[tuple[int, str]] | None = None

    def run(self) -> None:
        lease, store = self._lease, self._services.store
        self._log.info("attempt %d has started.", lease.id.attempt)
        with suppress(EndedError):
            try:
                record = lease.with_retries(lambda: store.jobs.get(lease.id.job), even_if_ended=True)
                ending = self._work(record)
                next_step = (
                    lease.with_retries(partial(self._sequel, ending, record), even_if_ended=True) if ending else None
                )
                salvage = not KINDS[record.job.kind].built_in
            except NotFoundError:
                next_step, salvage = RetryDecision(FENCED.failure), False
            lease.with_retries(lease.send_points, even_if_ended=True)
            finish = partial(store.leases.finish, lease.id, self._report, next_step, lease.progress, salvage)
            if lease.with_retries(finish, even_if_ended=True):
                # A failure's message may quote the job, and so the values in its `env`.
                self._log.info("%s", f"failed ({next_step.failure.code})." if next_step else "succeeded.")

    def _work(self, record: JobRecord) -> Ending | None:
        """None if the job has succeeded."""
        services, lease = self._services, self._lease
        held = ExitStack()
        try:
            folder = held.enter_context(services.folder.attempts.make(lease.id, self._first_job(record.job)))
            prefix = f"[rank {lease.id.rank}] " if record.job.needs.nodes > 1 else ""
            spool, notes = folder / "log", self._report.notes
            with LogShipper(services.http, lease, spool, services.settings.max_log, prefix, notes) as shipper:
                if lease.id.attempt > 1:
                    heading = f"--- attempt {lease.id.attempt}, on {services.options.name} ---\n"
                    shipper.write((heading if prefix else f"\n{heading}").encode())
                supervisor = Supervisor(services.launcher, services.settings, lease, shipper, folder)
                with Member(
                    services.options.name,
                    services.settings,
                    services.fabric,
                    services.store.leases,
                    lease,
                    record.job,
                    supervisor.pids_meant_to_run,
                ) as member:
                    attempt = AttemptContext(services, lease, record, folder, supervisor, member, self._report)
                    if found := self._run_step(attempt):
                        found = member.defer(found)
            return self._blame(found)
        except EndedError:
            return lease.ending
        except (UnreachableError, RefusedError) as error:
            if isinstance(error, RefusedError) and error.status not in (401, 403):
                return lease.ending or Ending(self._diagnose(error))
            services.withdraw()
            return Ending(failure("worker_lost", f"Its worker could not move the job's files: {error}"), blameless=True)
        except Exception as error:
            return lease.ending or Ending(self._diagnose(error))
        finally:
            held.close()

    def _first_job(self, job: Job) -> str:
        """The earliest in its chain of resumed jobs that is still known."""
        with suppress(NotFoundError):
            while job.spec.resume:
                job = self._lease.with_retries(partial(self._services.store.jobs.get, job.spec.resume)).job
        return job.spec.resume or job.id

    def _run_step(self, attempt: AttemptContext) -> Failure | None:
        services, lease = self._services, self._lease
        step = BuiltInStep(attempt) if KINDS[attempt.record.job.kind].built_in else ScriptStep(attempt)
        first_card = lease.id.rank * len(lease.booking.gpus)
        usage = GpuUsage(lease.booking, attempt.supervisor.pids, lease.end, lease.record, first_card, step.can_shrink)
        try:
            with services.monitor.tracking(usage), services.guard.watching(usage.pids, usage.end):
                return step.run()
        finally:
            self._context, self._crashed_with, self._overrun = step.cuda_context, step.crashed_with, usage.overrun
            self._report.use = usage.use()
            self._report.notes += usage.notes()

    def _blame(self, found: Failure | None) -> Ending | None:
        """A job's own words may classify the job, but only the worker's own check may quarantine a card."""
        ending, gpus = self._lease.ending, self._lease.booking.gpus
        if ending and ending.failure.code == "gpu_fault":
            # Even with exit status 0: a framework that finds no card carries on, quietly, on the CPU.
            return ending
        if found and found.code in _CARD_IN_DOUBT and (problem := self._services.monitor.examine(gpus)):
            return Ending(failure("gpu_fault", problem, found.output), blameless=True)
        if found and self._crashed_with is not None:
            for place, uuid in enumerate(gpus):
                used = {name for card, name in self._crashed_with if card == place}
                self._services.monitor.job_crashed(uuid, self._lease.id.job, used, found.message)
        return Ending(found) if found else None

    def _sequel(self, ending: Ending, record: JobRecord) -> RetryDecision:
        services, found = self._services, ending.failure
        if record.job.needs.nodes > 1 and not found.message.startswith("Rank "):
            where = f"Rank {self._lease.id.rank}, on {services.options.name}"
            found = found.model_copy(update={"message": f"{where}: {found.message}"})
        earlier = [attempt.failure.code for attempt in record.job.attempts if attempt.failure]
        if ending.final:
            return RetryDecision(found)
        if found.code == "gpu_fault":
            # The dispatcher must know of the card before it has the job to place again.
            services.beat()
        elif ending.blameless:
            return RetryDecision(found, retry=True, counts=False)
        if found.code == "crashed" and self._crashed_with:
            return after_variant_crash(found, record.job.needs, [name for _, name in self._crashed_with])
        fleet = services.store.workers.placeable()
        if found.code == "gpu_out_of_memory" and self._overrun:
            return after_overrun(found, record.job.needs, self._context + self._overrun, earlier, fleet)
        decided = decide_retry(
            found, record.job.needs, services.advert(), self._lease.booking, earlier, fleet, ending.suspects
        )
        excused = ending.blameless and earlier.count(found.code) < _MOST_EXCUSED_FAULTS
        return replace(decided, counts=False) if excused else decided

    def _diagnose(self, error: Exception) -> Failure:
        name = self._services.options.name
        match error:
            case BadInputError():
                return failure("bad_input", str(error))
            case OSError(errno=errno.ENOSPC | errno.EDQUOT):
                return failure("disk_full", f"Worker {name} ran out of disk space.")
            case RefusedError(code="gone"):
                return failure("bad_input", str(error))
            case RefusedError(code="storage_full"):
                return failure("disk_full", str(error))
            case RefusedError(code="too_large"):
                return failure("too_large", str(error))
            case RefusedError():
                return failure("internal", f"The server refused worker {name}: {error}")
        self._log.error("the attempt failed.", exc_info=error)
        return failure("internal", f"Worker {name} met a fault of its own. Its log has the details.")
