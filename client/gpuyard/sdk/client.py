"""The way in to the SDK."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.parse import quote

from gpuyard.config import find_server
from gpuyard.errors import RefusedError, UsageError
from gpuyard.response_types import OwnerUsage, State
from gpuyard.sdk import submission
from gpuyard.sdk.inputs import is_folder
from gpuyard.sdk.job import Job
from gpuyard.sdk.sweep import Sweep
from gpuyard.transport.multipart_upload import OnProgress
from gpuyard.transport.retries import with_retries

T = TypeVar("T")
Meter = Callable[[str, int], AbstractContextManager[OnProgress]]
_ID_LENGTH = 12
_SPEC_FIELDS = {
    "rank_by",
    "name",
    "tags",
    "resources",
    "priority",
    "timeout",
    "after",
    "max_attempts",
    "wait_for_hardware",
    "resume",
    "git",
    "include",
    "follow_links",
}
# A server that has never answered is more likely absent than restarting.
_FIRST_CONTACT_SECONDS = 2.0


class Client:
    """Finds its server by `url` and `token`, else by GPUYARD_URL and GPUYARD_TOKEN, else by client.json.

    `fingerprint`, or GPUYARD_FINGERPRINT, pins the server's certificate. A call is tried again for `patience` seconds
    while the server is away, busy, or without its Redis or its storage. `meter` is called with the name and the size of
    each file that is moved, and gives a context whose value is told of its bytes.
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        fingerprint: str | None = None,
        patience: float = 30,
        meter: Meter = lambda *_: nullcontext(lambda _: None),
    ) -> None:
        # httpx takes as long to load as all the rest, and `gpuyard --help` has no use for it.
        from gpuyard.transport.file_transfer import FileTransfer
        from gpuyard.transport.http import Http

        self.patience, self.meter = patience, meter
        self.http = Http(find_server(url, token, fingerprint))
        self.file_transfer = FileTransfer(self.http)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.http.close()

    def request(self, method: str, path: str, **options: Any) -> Any:
        """Any call that is safe to repeat. Returns its JSON."""
        return self.with_retries(lambda: self.http.call(method, path, **options))

    def with_retries(self, call: Callable[[], T]) -> T:
        return with_retries(
            call, lambda: self.patience if self.http.has_answered else min(self.patience, _FIRST_CONTACT_SECONDS)
        )

    def delete(self, path: str) -> None:
        """A try whose reply was lost may have done it, so only the first must find something there."""
        tries = 0

        def delete() -> None:
            nonlocal tries
            tries += 1
            self.http.call("DELETE", path)

        try:
            self.with_retries(delete)
        except RefusedError as error:
            if error.status != 404 or tries == 1:
                raise

    @cached_property
    def kinds(self) -> dict[str, dict[str, Any]]:
        return {kind["name"]: kind for kind in self.request("GET", "/v1/kinds")["items"]}

    def submit(self, kind: str, /, **arguments: Any) -> Job:
        """Submits a job. Each argument is one of the kind's inputs or parameters, or a field of the spec.

        An input is a path, an array, a data frame, the id of an upload, JOB_ID/OUTPUT_NAME, JOB_ID/FOLDER, an s3://
        URL, or a folder, glob or list of files. A script's other inputs go in `inputs`, and its `code` may be a folder.
        `include` are patterns for files of that folder which would be left out, and with `follow_links` a link that
        leads out of a folder stands for what it leads to.
        """
        return self.submit_spec(self._spec(kind, arguments))

    def sweep(self, kind: str, over: Mapping[str, Iterable[Any] | str], /, **arguments: Any) -> Sweep:
        """Submits a job for each combination of the values in `over`, and uploads their inputs once."""
        grid = {
            name: list(values) if isinstance(values, Iterable) and not isinstance(values, str) else values
            for name, values in over.items()
        }
        return self.submit_sweep(self._spec(kind, arguments) | {"sweep": grid})

    def _spec(self, kind: str, arguments: dict[str, Any]) -> dict[str, Any]:
        inputs = self.kinds.get(kind, {}).get("inputs", {})
        spec: dict[str, Any] = {"kind": kind, "inputs": dict(arguments.pop("inputs", {})), "params": {}}
        for name, value in arguments.items():
            if value is not None:
                (spec if name in _SPEC_FIELDS else spec["inputs" if name in inputs else "params"])[name] = value
        return spec

    def submit_spec(self, spec: Mapping[str, Any]) -> Job:
        """Submits a spec as the REST API takes it, except that an input may be whatever `submit` takes."""
        return Job(self, submission.post(self, "/v1/jobs", spec, dry_run=False))

    def submit_sweep(self, spec: Mapping[str, Any]) -> Sweep:
        """Like `submit_spec`, for a spec that has a `sweep`."""
        return Sweep(self, submission.post(self, "/v1/sweeps", spec, dry_run=False))

    def dry_run(self, spec: Mapping[str, Any]) -> dict[str, Any]:
        """What a job would need and where it would run, with no job made."""
        return dict(submission.post(self, "/v1/sweeps" if "sweep" in spec else "/v1/jobs", spec, dry_run=True))

    def upload(self, data: Any) -> str:
        """Uploads an input once, for many jobs to use. Returns its id.

        A folder's id holds for a day, or for as long as a job that has it is kept.
        """
        if is_folder(data):
            from gpuyard.trees.upload import upload_folder

            return upload_folder(self, Path(data).expanduser(), follow_links=False)
        return submission.upload(self, "data", data, attached=False)

    def job(self, job_id: str) -> Job:
        """By its id, or by the start of it that no other job shares."""
        if job_id.startswith("sweep-"):
            raise UsageError(f"{job_id} is a sweep. Name one of its jobs, which `gpuyard show {job_id}` lists.")
        return Job(self, self.request("GET", f"/v1/jobs/{_segment(self.whole_id(job_id))}"))

    def whole_id(self, start: str) -> str:
        if not start:
            raise UsageError("The job's id is empty.")
        found = self.titles(start) if len(start) < _ID_LENGTH else {}
        if len(found) > 1:
            some = "".join(f"\n  {job_id}  {title}" for job_id, title in islice(found.items(), 10))
            raise UsageError(f"Several jobs start with {start}. Give more of its id:{some}")
        return next(iter(found), start)

    def titles(self, start: str) -> dict[str, str]:
        """Those of the newest jobs whose ids start so."""
        if not (start.isascii() and start.isalnum()):
            return {}
        found = self.request("GET", "/v1/job-ids", params={"prefix": start})["items"]
        return {each["id"]: each["title"] for each in found}

    def find_sweep(self, sweep_id: str) -> Sweep:
        return Sweep(self, self.request("GET", f"/v1/sweeps/{_segment(sweep_id)}"))

    def jobs(
        self, state: State | None = None, kind: str | None = None, tag: str | None = None, **more: Any
    ) -> Iterator[Job]:
        """The caller's jobs, newest first. `more` is for GET /v1/jobs, as `search` and `owner` are."""
        return (Job(self, data) for data in self.items("/v1/jobs", {"state": state, "kind": kind, "tag": tag, **more}))

    def files(self) -> Iterator[dict[str, Any]]:
        """The caller's uploads."""
        return self.items("/v1/files", {})

    def items(self, path: str, query: dict[str, Any]) -> Iterator[Any]:
        """Those of every page of a listing."""
        while True:
            page = self.request("GET", path, params=query)
            yield from page["items"]
            if not page["next_cursor"]:
                return
            query["cursor"] = page["next_cursor"]

    def workers(self) -> list[dict[str, Any]]:
        return list(self.request("GET", "/v1/workers")["items"])

    def usage(self, days: int = 30) -> list[OwnerUsage]:
        return list(self.request("GET", "/v1/usage", params={"days": days})["items"])

    def sign_in_link(self) -> str:
        """It signs one browser in to the dashboard, within an hour."""
        return self.http.url + str(self.request("POST", "/v1/sign-in-links")["path"])

    def pools(self) -> list[dict[str, Any]]:
        return list(self.request("GET", "/v1/pools")["items"])

    def drain(self, worker: str, drained: bool = True) -> dict[str, Any]:
        return dict(self.request("POST", f"/v1/workers/{_segment(worker)}/{'drain' if drained else 'undrain'}"))

    def events(self, after: str = "0") -> Iterator[dict[str, Any]]:
        """The caller's jobs' changes of state, for ever. Each has the `cursor` to resume from."""
        while True:
            page = with_retries(partial(self.http.call, "GET", "/v1/events", params={"after": after, "wait": 30}), 60)
            yield from page["items"]
            after = page["next_cursor"]

    def create_token(self, name: str, role: str = "user", owner: str | None = None) -> dict[str, Any]:
        """The new token's record, with its secret under "token"."""
        make = partial(self.http.call, "POST", "/v1/tokens", json={"name": name, "role": role, "owner": owner})
        # It is repeated only where the server has said that it did nothing: a secret is shown once.
        return dict(with_retries(make, self.patience, lambda error: error.code == "too_many_requests"))

    def tokens(self) -> list[dict[str, Any]]:
        return list(self.request("GET", "/v1/tokens")["items"])

    def revoke_token(self, name: str) -> None:
        self.delete(f"/v1/tokens/{_segment(name)}")


def _segment(text: str) -> str:
    """Text as one part of a URL's path."""
    return quote(text, safe="").replace(".", "%2E")
