"""Sweeps. One is no more than its jobs, and is gone with the last of them."""

from flask import Response, render_template

from gpuyard_api.auth.caller import PEOPLE, caller, wait
from gpuyard_api.http.request_bodies import receive_spec
from gpuyard_api.http.routing import Routes
from gpuyard_api.routes.jobs import SubmitHeaders, SubmitQuery, WaitQuery, spec_bodies
from gpuyard_api.server import current
from gpuyard_api.services.admission import DryRun, Submission
from gpuyard_api.services.charts import of_elbow
from gpuyard_api.services.sweep_ranking import Sweep, rank
from gpuyard_core.errors import ConflictError, NotFoundError
from gpuyard_core.sweeps import MOST_JOBS, RankBy, SweepSpec

routes = Routes("sweeps", PEOPLE, for_browsers=True)


class SweepQuery(WaitQuery):
    rank_by: RankBy | None = None
    """In place of that in its spec."""


@routes.add("POST /v1/sweeps", 201, takes=spec_bodies(SweepSpec))
def submit_sweep(query: SubmitQuery, headers: SubmitHeaders) -> Sweep | DryRun:
    """Submit a job for each combination of some parameters' values, all or none"""
    submission = Submission(current(), caller(), *receive_spec(), SweepSpec)
    if query.dry_run:
        return submission.dry_run()
    first = current().store.jobs.get(submission.submit(headers.key)).job
    assert first.sweep
    return _find(first.sweep.id)


@routes.add("GET /v1/sweeps/<sweep_id>")
def get_sweep(sweep_id: str, query: SweepQuery) -> Sweep:
    """A sweep's jobs, with the best first"""

    def has_ended() -> bool:
        return not any(_members(sweep_id, state=state) for state in ("queued", "running"))

    wait(f"events:{caller().sees or '*'}", has_ended, bool, query.wait)
    return _find(sweep_id, query.rank_by)


@routes.add("GET /v1/sweeps/<sweep_id>/elbow.svg", gives={"image/svg+xml": {"type": "string"}})
def get_elbow(sweep_id: str) -> Response:
    """The elbow plot of a k-means sweep over `clusters`"""
    if not (sweep := _find(sweep_id)).elbow:
        raise ConflictError("Only a sweep over clusters has an elbow plot, once one of its jobs has succeeded.")
    return Response(render_template("elbow.svg", chart=of_elbow(sweep), sweep=sweep), mimetype="image/svg+xml")


@routes.add("POST /v1/sweeps/<sweep_id>/cancel")
def cancel_sweep(sweep_id: str) -> Sweep:
    """Cancel those of its jobs that have not ended, at one instant"""
    current().store.jobs.cancel(*_members(sweep_id))
    return _find(sweep_id)


@routes.add("DELETE /v1/sweeps/<sweep_id>", 204)
def delete_sweep(sweep_id: str) -> None:
    """Delete the jobs of an ended sweep"""
    if not (sweep := _find(sweep_id)).ended:
        raise ConflictError(f"{sweep_id} has not ended. Cancel it first.", "job_unfinished")
    current().store.trash.check_unawaited([trial.job for trial in sweep.items])
    for trial in sweep.items:
        current().garbage_collector.delete_job(trial.job)


def _members(sweep_id: str, **filters: str) -> list[str]:
    return current().store.listing.ids(caller().sees, {"sweep": sweep_id, **filters}, MOST_JOBS)[0]


def _find(sweep_id: str, rank_by: str | None = None) -> Sweep:
    if not (sweep := rank(current().store.listing.every(caller().sees, {"sweep": sweep_id}), rank_by)):
        raise NotFoundError(f"There is no sweep {sweep_id}.")
    return sweep
