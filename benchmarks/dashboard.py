"""How soon the dashboard's pages have loaded in Chromium, with 10,000 jobs and 200 cards."""

import multiprocessing
import statistics
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

from benchmarks.crowd import Crowd
from benchmarks.targets import report_targets
from gpuyard_core.placement.plan import RESERVE_AFTER_SECONDS
from tests.support import Yard
from tests.support.browser import chromium, signed_in

JOBS, CARDS, ENDED, LOADS = 10_000, 200, 300, 11
TIMES = "(([entry]) => [entry.responseEnd, entry.loadEventEnd])(performance.getEntriesByType('navigation'))"


def measure(yard: Yard) -> dict[str, list[float]]:
    """For each page, the medians of when its HTML had come and of when it had loaded."""
    crowd = Crowd(yard, CARDS)
    (alive := multiprocessing.get_context("fork").Process(target=crowd.keep_alive, daemon=True)).start()
    crowd.queue(JOBS)
    for _ in range(ENDED):
        while crowd.take(seconds=0.02 if crowd.running else RESERVE_AFTER_SECONDS):
            pass
        crowd.finish_one()
    waiting, *others = (job["id"] for job in yard.client.request("GET", "/v1/jobs?limit=8")["items"])
    pages = {
        "No data: sign in": "/sign-in",
        "Jobs, 50 that wait, each with its reason": "/",
        "Jobs that run": "/?state=running",
        "A search that reads all and finds none": "/?search=nothing",
        "A job that waits": f"/jobs/{waiting}",
        "Compare": "/compare?job=" + "&job=".join(others),
        "Fleet": "/fleet",
        "Usage": "/usage",
        "Submit": "/submit",
        "API": "/docs",
    }
    with chromium() as browser:
        page, medians = signed_in(browser, yard.client), {}
        for name, path in pages.items():
            loads = []
            for _ in range(LOADS):
                if not page.goto(path).ok:
                    sys.exit(f"{path} did not load.")
                page.wait_for_timeout(200)
                loads.append(page.evaluate(TIMES))
            medians[name] = [statistics.median(times) for times in zip(*loads, strict=True)]
    alive.kill()
    return medians


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(None), Yard(Path(folder), lease=30) as yard:
        medians = measure(yard.up("--no-worker"))
    for name, (answered, loaded) in medians.items():
        print(f"{name}: answered in {answered:.0f} ms, loaded in {loaded:.0f} ms")
    sys.exit(not report_targets({"every page loads within 300 ms": max(each[1] for each in medians.values()) < 300}))


if __name__ == "__main__":
    main()
