"""Runs each stage in a process of its own, within its time, and goes on after a check that crashes or hangs."""

import ctypes
import fcntl
import json
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import IO, Any

import psutil

from gpu_check import ROOT
from gpu_check.report import Report, Result, Status, Verdict, tally, verdict_of
from gpu_check.settings import Settings

# Stands for whatever a stage does outside its checks.
_ITSELF = "the stage's own process"
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
# Of a stage's time. The rest is for killing its processes.
_USABLE_SHARE = 0.98
_prctl = ctypes.CDLL(None).prctl


class StageRun:
    """Fills in `results`. gpu_check.stage is the other end of the events."""

    def __init__(
        self,
        command: Sequence[str],
        settings: Settings,
        results: dict[str, Result],
        log: IO[str],
        save: Callable[[], None],
    ) -> None:
        self._command, self._settings, self._results, self._log, self._save = command, settings, results, log, save
        self._deadline = time.monotonic() + _USABLE_SHARE * settings.seconds
        self._done = {name for name, result in results.items() if settings.resume and result.is_good}
        self._running: str | None = None
        self._since, self._has_plan, self._unread = time.monotonic(), False, ""

    def run(self) -> None:
        self._results.pop(_ITSELF, None)
        while True:
            before = len(self._done)
            self._run_process()
            if not self._pending() or len(self._done) == before or _ITSELF in self._results:
                break
            if time.monotonic() >= self._deadline:
                break
        if time.monotonic() >= self._deadline:
            for name in self._pending():
                self._results[name].detail = "The stage's time ran out. --resume goes on from here."
        self._save()

    def selected(self) -> dict[str, Result]:
        only = self._settings.only
        return {name: each for name, each in self._results.items() if name == _ITSELF or re.search(only, name)}

    def _pending(self) -> list[str]:
        return [name for name in self.selected() if name not in self._done] if self._has_plan else []

    def _run_process(self) -> None:
        # So that one check which hangs leaves time for the others.
        patience, self._running, self._since = self._settings.seconds / 2, None, time.monotonic()
        logged, self._unread = Path(self._log.name).stat().st_size, ""
        with tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch:
            Path(scratch, "done").write_text(json.dumps(sorted(self._done)))
            with Path(scratch, "events").open("a+") as events:
                process = subprocess.Popen(
                    [*self._command, scratch],
                    cwd=ROOT,
                    stdin=subprocess.DEVNULL,
                    stdout=self._log,
                    stderr=self._log,
                    start_new_session=True,
                    preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
                )
                try:
                    while process.poll() is None and time.monotonic() < min(self._deadline, self._since + patience):
                        time.sleep(0.1)
                        self._read(events)
                    status = process.poll()
                finally:
                    _kill_descendants()
                self._read(events)
        if status == 0 and self._has_plan and not self._running:
            return
        if status is None and time.monotonic() >= self._deadline and self._has_plan:
            return
        with Path(self._log.name).open(errors="replace") as log:
            log.seek(logged)
            tail = log.read()[-3000:]
        if status is None:
            cause = f"It had not ended after {time.monotonic() - self._since:.0f} s, and was killed."
        else:
            cause = f"Its process ended with {signal.Signals(-status).name if status < 0 else f'status {status}'}."
        self._record(self._running or _ITSELF, Status.FAILED, f"{tail}\n{cause}", time.monotonic() - self._since)

    def _read(self, events: IO[str]) -> None:
        *lines, self._unread = (self._unread + events.read()).split("\n")
        for line in lines:
            self._take(json.loads(line))
        if lines:
            self._save()

    def _take(self, event: dict[str, Any]) -> None:
        self._running, self._since = event.get("start"), time.monotonic()
        if "plan" in event:
            earlier, self._has_plan = dict(self._results), True
            self._results.clear()
            self._results.update({name: earlier.get(name, Result()) for name in event["plan"]})
            self._results.update({name: Result() for name in self._pending()})
        elif "status" in event:
            self._record(event["name"], Status(event["status"]), event["detail"], event["seconds"])

    def _record(self, name: str, status: Status, detail: str, seconds: float) -> None:
        if self._settings.rehearsal and status == Status.PASSED:
            status = Status.REHEARSED
        self._results[name] = result = Result(status, detail, round(seconds, 1))
        self._done.add(name)
        # Hundreds of tests would bury the failures.
        if len(self._results) < 50 or status == Status.FAILED:
            print(f"  {status:16}{name}" + ("" if result.is_good else f": {result.gist}"))


def _kill_descendants() -> None:
    """Those in sessions of their own too: an orphan becomes this process's child."""
    give_up = time.monotonic() + 8
    while (family := psutil.Process().children(recursive=True)) and time.monotonic() < give_up:
        for process in family:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(family, timeout=0.2)


def _versions() -> str:
    """Of the packages that stand between gpuyard and a card."""
    names = ["torch", "cupy", *(f"cupy-cuda{major}x" for major in (11, 12, 13)), "triton", "numba", "numpy"]
    found = [
        each for name in (*names, "flash-kmeans", "flashlib") for each in list(metadata.distributions(name=name))[:1]
    ]
    return ", ".join([f"Python {sys.version.split()[0]}", *(f"{each.name} {each.version}" for each in found)])


def _command_of(stage: str) -> list[str]:
    return [sys.executable, "-P", "-X", "faulthandler", "-m", f"gpu_check.stages.{stage}"]


def supervise(settings: Settings, command_of: Callable[[str], Sequence[str]] = _command_of) -> Verdict:
    """The verdict is that of the checks that were asked for."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    for number in (signal.SIGTERM, signal.SIGHUP):
        # Under nohup the check outlives its terminal.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    (folder := Path(settings.out)).mkdir(parents=True, exist_ok=True)
    with (folder / "log.txt").open("a", buffering=1) as log:
        try:
            fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            print(f"Another check is writing to {folder}: wait for it to end.", file=sys.stderr)
            return Verdict.INCOMPLETE
        report = Report(folder, settings.subject | {"Packages": _versions()}, settings.rehearsal)
        print(f"Checking the code in {ROOT}.")
        for other in report.others:
            print(f"The report holds an earlier run that differs in {report.difference(other)}. It does not count.")
        asked, interrupted = list[Result](), False
        try:
            for stage in settings.stages:
                print(stage)
                print(f"\n===== {stage}, {datetime.now(UTC):%F %T} UTC, {report.current.subject}", file=log)
                began, results = time.monotonic(), report.current.stages.setdefault(stage, {})
                (run := StageRun(command_of(stage), settings, results, log, report.save)).run()
                asked += run.selected().values()
                print(f"  {tally(run.selected().values())}, in {time.monotonic() - began:.0f} s")
        except KeyboardInterrupt:
            interrupted = True
        report.save()
    print("", *report.current.summary(), f"The report is {report.path}.", sep="\n")
    verdict = verdict_of([*asked, *([Result()] if interrupted else [])], settings.rehearsal)
    if verdict != report.current.verdict:
        print(f"The checks of this run alone: {verdict.name}.")
    return verdict


if __name__ == "__main__":
    sys.exit(supervise(Settings.inherited()))
