"""How long a folder takes to reach a job, beside its tar, and what a second run with an unchanged input costs.

Each time is from the start of `gpuyard run` until the job has every file. The tar is made, sent as one input and
unpacked by the job. Every round has new files, so that no cache helps either. Memory is measured as in `transfers`.
"""

import argparse
import os
import random
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.targets import report_targets
from benchmarks.transfers import MB, MOST_ADDED, resident, write
from tests.support import Yard

FILES, ROUNDS = 20_000, 5
# The job says when it has the files, and then counts them.
SAYS = 'date +%s.%N; find "$1" -type f | wc -l'


def fill(folder: Path, count: int) -> None:
    """Of 100 bytes to 4 KB, a thousand in a folder."""
    shutil.rmtree(folder, ignore_errors=True)
    for number in range(count):
        if not number % 1000:
            (below := folder / f"class-{number // 1000}").mkdir(parents=True)
        (below / f"{number}.bin").write_bytes(os.urandom(random.randrange(100, 4000)))
    os.sync()


def reach(yard: Yard, given: Path, count: int, as_tar: bool = False) -> float:
    """In seconds."""
    started, program = time.time(), f'set -- "$GPUYARD_INPUTS/d"; {SAYS}'
    if as_tar:
        subprocess.run(["tar", "-cf", given.with_suffix(".tar"), "-C", given, "."], check=True)
        given, program = given.with_suffix(".tar"), f'tar -xf "$GPUYARD_INPUTS/d"; set -- .; {SAYS}'
    done = yard.cli("run", "--no-code", "--no-work-outputs", "--input", f"d={given}", "--", "sh", "-ec", program)
    if done.returncode or int(done.stdout.split()[1]) != count:
        sys.exit(f"The job did not get its {count:,} files: {done.stdout} {done.stderr}")
    return float(done.stdout.split()[0]) - started


def stored_bytes(yard: Yard) -> int:
    return sum(path.stat().st_size for path in (yard.home / "storage" / "content").glob("*"))


def received_bytes(processes: list[psutil.Process]) -> int:
    """A server writes to a file all that it is sent. Its replies count too."""
    return sum(process.io_counters().write_chars for process in processes)


def measure(yard: Yard, gigabytes: float) -> dict[str, bool]:
    worker, folder = psutil.Process(yard.add_worker("worker").pid), yard.folder / "files"
    fill(folder, 10)
    reach(yard, folder, 10)
    parts = {"server": yard.part("gunicorn"), "worker": [worker]}
    for process in (*parts["server"], worker):
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")
    idle = {name: sum(resident(process, "VmRSS") for process in processes) for name, processes in parts.items()}
    idle_client = 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss

    rounds = []
    for _ in range(ROUNDS):
        fill(folder, FILES)
        rounds.append((reach(yard, folder, FILES), reach(yard, folder, FILES, as_tar=True)))
    few, tar = map(statistics.median, zip(*rounds, strict=True))
    print(f"{FILES:,} files: {few:.2f} s as a folder and {tar:.2f} s as a tar, which is {few / tar:.2f}x")
    fill(folder, 10 * FILES)
    many = reach(yard, folder, 10 * FILES)
    print(f"{10 * FILES:,} files: {many:.1f} s, which is {many / few:.1f}x as long")
    targets = {"a folder takes at most 2x its tar's time": few <= 2 * tar, "10x the files take 12x": many <= 12 * few}

    for shape, count in (("one file", 1), ("a folder of 200 files", 200)):
        shutil.rmtree(folder)
        folder.mkdir()
        for number in range(count):
            write(folder / str(number), int(gigabytes * 1000 * MB / count))
        given = folder if count > 1 else folder / "0"
        first = reach(yard, given, count)
        before = stored_bytes(yard), received_bytes(parts["server"])
        second = reach(yard, given, count)
        stored, sent = stored_bytes(yard) - before[0], received_bytes(parts["server"]) - before[1]
        print(f"{gigabytes:g} GB in {shape}: {first:.1f} s, then {second:.2f} s")
        print(f"  The second time, the server wrote {sent:,} bytes and stored {stored:,}.")
        # Its replies and its calls to Redis remain.
        targets[f"{shape} again: nothing is sent or stored, and it starts within 1 s"] = (
            second <= 1 and not stored and sent < MB
        )

    added = {name: sum(resident(process, "VmHWM") for process in parts[name]) - idle[name] for name in parts}
    added["command"] = 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss - idle_client
    print("Above idle at the peak: " + ", ".join(f"{name} {more / MB:.0f} MB" for name, more in added.items()))
    return targets | {"memory stays under 300 MB above idle": max(added.values()) < MOST_ADDED}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=2)
    gigabytes = parser.parse_args().gigabytes
    with tempfile.TemporaryDirectory() as folder, Yard(Path(folder), lease=30).up("--no-worker") as yard:
        targets = measure(yard, gigabytes)
        # Else the stack's logs would be printed as it ends.
        for log in yard.folder.glob("*.log"):
            log.unlink()
    sys.exit(not report_targets(targets))


if __name__ == "__main__":
    main()
