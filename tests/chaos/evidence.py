"""What the jobs' own processes write down while they run, past gpuyard: where they are, and at which step."""

import fcntl
import os
import threading
from collections import defaultdict
from dataclasses import dataclass, field


class EvidencePipe:
    """Jobs get its folder as a mount. That is read-only, and a named pipe can be written all the same."""

    def __init__(self, folder):
        self.folder, self.lines, path = folder, [], folder / "pipe"
        folder.mkdir(exist_ok=True)
        path.unlink(missing_ok=True)
        os.mkfifo(path)
        path.chmod(0o666)
        # Also for writing, so that it does not end when no job has it open.
        descriptor = os.open(path, os.O_RDWR)
        fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, 2**20)
        threading.Thread(target=self._read, args=[descriptor], daemon=True).start()

    def _read(self, descriptor):
        for line in os.fdopen(descriptor):
            self.lines.append(line.rstrip())


@dataclass
class Life:
    """One rank of one attempt. Its processes were running at each of the times."""

    job: str
    attempt: int
    rank: int
    cards: list[str]
    times: list[float] = field(default_factory=list)
    steps: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))

    def __str__(self):
        rank = f"rank {self.rank} of " if self.rank else ""
        return f"{rank}attempt {self.attempt} of {self.job} ({min(self.times)} to {max(self.times)} s)"


def lives(history):
    found = {}
    for line in history["evidence"]:
        job, attempt, rank, cards, time, word, step = line.split()
        key = (job, int(attempt), int(rank))
        life = found.setdefault(key, Life(*key, [] if cards == "-" else cards.split(",")))
        life.times.append(float(time))
        life.steps[word].append(int(step))
    return found


def grouped(pairs):
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return groups
