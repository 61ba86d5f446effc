"""A handle on one job."""

import codecs
import json
import os
import tempfile
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Literal, cast

from gpuyard.errors import GpuyardError, JobFailedError, UsageError
from gpuyard.response_types import Failure, FileItem, Progress, State, Why
from gpuyard.sdk import notebook
from gpuyard.sdk.handle import LONGEST_POLL, RESTART_SECONDS, Handle
from gpuyard.transport.retries import is_transient, with_retries


class Job(Handle):
    _collection = "jobs"

    def __repr__(self) -> str:
        return f"<Job {self.id} {self.data['kind']} {self.state}>"

    def _repr_html_(self) -> str:
        return notebook.of_job(self)

    @property
    def state(self) -> State:
        return cast(State, self.data["state"])

    @property
    def progress(self) -> Progress | None:
        return cast(Progress | None, self.data["progress"])

    @property
    def ended(self) -> bool:
        return self.data["ended_at"] is not None

    @property
    def result(self) -> dict[str, Any]:
        return self.data["result"] or {}

    @property
    def failure(self) -> Failure | None:
        return cast(Failure | None, self.data["failure"])

    @property
    def notes(self) -> list[str]:
        return list(self.data["notes"])

    @property
    def outputs(self) -> list[str]:
        if self.data["output_count"] > len(self.data["outputs"]):
            return [item["name"] for item in self.files("outputs") if not item["link"]]
        return [output["name"] for output in self.data["outputs"]]

    @property
    def checkpoints(self) -> list[str]:
        """The files of its last checkpoint, as of now."""
        return [item["name"] for item in self.files("checkpoints")]

    def files(self, place: Literal["outputs", "checkpoints"] = "outputs") -> Iterator[FileItem]:
        """Its files and links, with their sizes. While it runs, the outputs are those that have been saved so far."""
        return self._client.items(f"{self._path}/{place}", {"limit": 100_000})

    def why(self) -> Why:
        """Why it waits, and what each worker makes of it."""
        return cast(Why, self._client.request("GET", f"{self._path}/why"))

    def metrics(self) -> dict[str, list[tuple[int, float]]]:
        """Each series that it has reported so far, as pairs of step and value."""
        found = self._client.request("GET", f"{self._path}/metrics")["items"]
        return {each["name"]: list(zip(each["steps"], each["values"], strict=True)) for each in found}

    def retry(self, resume: bool = False, **changes: Any) -> "Job":
        """A new job with this one's spec. With `resume`, it starts from this one's last checkpoint.

        `changes` are fields of the spec, such as `timeout`. Those in `resources` are added to the ones that it had.
        """
        if changes:
            if self._client.request("GET", "/v1/me")["owner"] != self.data["owner"]:
                raise UsageError(f"Only {self.data['owner']} can run job {self.id} again with changes.")
            spec = self.data["spec"] | changes | ({"resume": self.id} if resume else {})
            spec["resources"] = self.data["spec"]["resources"] | changes.get("resources", {})
            once = {"Idempotency-Key": uuid.uuid4().hex}
            return Job(self._client, self._client.request("POST", "/v1/jobs", json=spec, headers=once))
        once, query = {"Idempotency-Key": uuid.uuid4().hex}, {"resume": resume}
        return Job(self._client, self._client.request("POST", f"{self._path}/retry", params=query, headers=once))

    def logs(self) -> str:
        """The log so far."""
        return "".join(self._read_log(follow=False))

    def follow(self) -> Iterator[str]:
        """The log as it is written, until the job has ended."""
        return self._read_log(follow=True)

    def download(self, folder: str | os.PathLike[str], *names: str) -> list[Path]:
        """Saves the named files and folders of its outputs, or all. While it runs, they are those saved so far."""
        return self._download("outputs", Path(folder), names)

    def download_checkpoints(self, folder: str | os.PathLike[str], *names: str) -> list[Path]:
        """As `download`, for its last checkpoint."""
        return self._download("checkpoints", Path(folder), names)

    def load(self, name: str) -> Any:
        """An output: .npy as an array, .json as its value, text as a str, and anything else as bytes."""
        with tempfile.TemporaryDirectory() as folder:
            saved = self.download(folder, name)
            if len(saved) != 1 or Path(folder, name).is_dir():
                raise UsageError(f"{name} is a folder, which `download` saves.")
            (path,) = saved
            if path.suffix == ".npy":
                import numpy as np

                return np.load(path, allow_pickle=False)
            if path.suffix == ".json":
                return json.loads(path.read_bytes())
            return path.read_text("utf-8") if path.suffix in (".csv", ".html", ".txt") else path.read_bytes()

    def _download(self, place: str, folder: Path, names: Sequence[str]) -> list[Path]:
        from gpuyard.trees.download import NothingSavedError, download

        has_ended = self.ended or self.refresh().ended
        try:
            return download(self._client, self.id, place, folder, names)
        except NothingSavedError:
            if not has_ended:
                raise UsageError(f"Job {self.id} is still {self.state}, and has saved no {place} yet.") from None
            if place == "outputs" and self.state != "succeeded":
                raise JobFailedError(self.id, self.failure) from None
            if names or place == "checkpoints":
                raise UsageError(f"Job {self.id} has no {place}.") from None
            return []

    def _read_log(self, follow: bool) -> Iterator[str]:
        offset, decoder = 0, codecs.getincrementaldecoder("utf-8")("replace")
        stream, stuck_since = partial(self._client.http.stream, "GET", f"{self._path}/logs"), None

        def connect(stack: ExitStack) -> Any:
            return stack.enter_context(stream(params={"follow": follow, "offset": offset}))

        while True:
            opened_at = None
            try:
                with ExitStack() as stack:
                    response, opened_at = with_retries(partial(connect, stack), RESTART_SECONDS), time.monotonic()
                    for data in response.iter_bytes():
                        offset, stuck_since = offset + len(data), None
                        yield decoder.decode(data)
                return
            except GpuyardError as error:
                if opened_at is None or not is_transient(error):
                    raise
                # A quiet job times the read out too. One that breaks at once, again and again, cannot be read.
                stuck_since = None if time.monotonic() > opened_at + LONGEST_POLL else stuck_since or opened_at
                if stuck_since and time.monotonic() > stuck_since + RESTART_SECONDS:
                    raise
                time.sleep(0.2)
