"""A handle on a sweep."""

import json
import os
import re
from pathlib import Path
from typing import Self

from gpuyard.errors import JobFailedError, UsageError
from gpuyard.response_types import Trial
from gpuyard.sdk import notebook
from gpuyard.sdk.handle import Handle
from gpuyard.sdk.job import Job
from gpuyard.words import assignments


class Sweep(Handle):
    _collection = "sweeps"

    def __repr__(self) -> str:
        return f"<Sweep {self.id} {self.data['kind']}: {self.tally}>"

    def _repr_html_(self) -> str:
        return notebook.of_sweep(self)

    @property
    def ended(self) -> bool:
        return bool(self.data["ended"])

    @property
    def tally(self) -> str:
        return ", ".join(f"{count} {state}" for state, count in self.data["counts"].items())

    @property
    def trials(self) -> list[Trial]:
        """The best first."""
        return list(self.data["items"])

    @property
    def best(self) -> Job:
        if (first := self.trials[0])["rank"]:
            return self._client.job(first["job"])
        if self.ended and "succeeded" not in self.data["counts"]:
            raise JobFailedError(first["job"], first["failure"])
        raise UsageError(self.data["summary"])

    def rank_by(self, figure: str | None) -> Self:
        """A number in the jobs' results, as in "accuracy", "min:loss" or "max:f1". None is as it was submitted."""
        self.data = self._client.request("GET", self._path, params={"rank_by": figure})
        self._query["rank_by"] = figure
        return self

    def table(self) -> tuple[list[str], list[list[object]]]:
        """Headings, and a row for each job."""
        trials, figures = self.trials, self.data["figures"]
        rows: list[list[object]] = [
            [t["rank"], *t["values"].values(), *map(t["result"].get, figures), t["job"], t["state"]] for t in trials
        ]
        return ["rank", *trials[0]["values"], *figures, "job", "state"], rows

    def elbow_svg(self) -> str:
        """The elbow plot of a k-means sweep over `clusters`."""

        def fetch() -> str:
            with self._client.http.stream("GET", f"{self._path}/elbow.svg") as response:
                return response.read().decode()

        return self._client.with_retries(fetch)

    def download(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Saves sweep.json, any elbow.svg, and each job's outputs in a folder that is named for its values."""
        if not self.ended and not self.refresh().ended:
            raise UsageError(f"{self.id} has not ended. Wait for it first.")
        (root := Path(folder)).mkdir(parents=True, exist_ok=True)
        texts = {"sweep.json": json.dumps(self.data, indent=2) + "\n"}
        texts |= {"elbow.svg": self.elbow_svg()} if self.data["elbow"] else {}
        for name, text in texts.items():
            (root / name).write_text(text, "utf-8")
        paths = [root / name for name in texts]
        names = [re.sub(r"[^\w=.,+-]+", "_", assignments(trial["values"]))[:60] for trial in self.trials]
        for trial, name in zip(self.trials, names, strict=True):
            if (job := self._client.job(trial["job"])).data["output_count"]:
                is_unique = [other.casefold() for other in names].count(name.casefold()) == 1
                paths += job.download(root / (name if is_unique else f"{name}_{job.id}"))
        return paths
