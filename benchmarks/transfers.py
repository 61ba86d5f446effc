"""The memory that the server, the worker and the client take to move a large file into a job and out again.

Each figure is the kernel's own peak of resident memory, less what was resident when idle, summed over the part's
processes. It takes four times the file's size on disk, and gives that back.
"""

import argparse
import hashlib
import os
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil

from benchmarks.targets import report_targets
from tests.support import Yard
from tests.support.seaweed import Seaweed

MB = 10**6
MOST_ADDED = 300 * MB
COPY = ["sh", "-c", 'cp "$GPUYARD_INPUTS/data" "$GPUYARD_OUTPUTS/data"']


def resident(process: psutil.Process, field: str) -> int:
    status = dict(line.split(":", 1) for line in Path(f"/proc/{process.pid}/status").read_text().splitlines())
    return int(status[field].split()[0]) * 1024


def write(path: Path, size: int) -> str:
    digest, block = hashlib.sha256(), os.urandom(MB)
    with path.open("wb") as file:
        for number in range(size // MB):
            file.write(data := number.to_bytes(8) + block[8:])
            digest.update(data)
    return digest.hexdigest()


def round_trip(yard: Yard, size: int) -> dict[str, float]:
    """The seconds of each step."""
    source, results = yard.folder / "data", yard.folder / "results"
    sha256, moments = write(source, size), [time.perf_counter()]
    job = yard.client.submit("script", command=COPY, inputs={"data": source})
    moments.append(time.perf_counter())
    source.unlink()
    job.wait()
    moments.append(time.perf_counter())
    (copy,) = job.download(results)
    moments.append(time.perf_counter())
    with copy.open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != sha256:
            sys.exit("The file that came back is not the one that was sent.")
    copy.unlink()
    job.delete()
    return {step: moments[at + 1] - moments[at] for at, step in enumerate(("upload", "job", "download"))}


def measure(yard: Yard, size: int) -> dict[str, int]:
    worker = psutil.Process(yard.add_worker("worker").pid)
    round_trip(yard, MB)
    parts = {"server": yard.part("gunicorn"), "worker": [worker, *worker.children()], "client": [psutil.Process()]}
    idle = {}
    for name, processes in parts.items():
        for process in processes:
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # Brings the peak down to what is resident now.
        idle[name] = sum(resident(process, "VmRSS") for process in processes)
    seconds = round_trip(yard, size)
    print(f"{size / 1000 / MB:g} GB: " + ", ".join(f"{step} {taken:.0f} s" for step, taken in seconds.items()))
    added = {name: sum(resident(process, "VmHWM") for process in parts[name]) - idle[name] for name in parts}
    for name in parts:
        print(f"  {name}: {idle[name] / MB:.0f} MB idle, and {added[name] / MB:.0f} MB more at its peak")
    return added


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=5)
    parser.add_argument("--s3", choices=["direct", "relayed"], help="store in SeaweedFS, and not in a folder")
    asked = parser.parse_args()
    with ExitStack() as stack:
        folder, variables = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}
        if asked.s3:
            (folder / "s3").mkdir()
            variables = stack.enter_context(Seaweed(folder / "s3")).variables | {"GPUYARD_STORAGE": "s3://yard/storage"}
            variables |= {"GPUYARD_S3_DIRECT_FROM": "1TiB"} if asked.s3 == "relayed" else {}
        yard = stack.enter_context(Yard(folder, lease=30, **variables)).up("--no-worker")
        added = measure(yard, int(asked.gigabytes * 1000 * MB))
        # Else the stack's logs would be printed as it ends.
        for log in folder.glob("*.log"):
            log.unlink()
    targets = {f"the {name} stays under 300 MB above idle": more < MOST_ADDED for name, more in added.items()}
    sys.exit(not report_targets(targets))


if __name__ == "__main__":
    main()
