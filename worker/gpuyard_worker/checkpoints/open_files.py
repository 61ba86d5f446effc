"""The history of the files that a job has open, which tells a stream from a file that is being written anew."""

from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from gpuyard.trees.scan import Item

# A file that gains less than this in so long is not a checkpoint on its way to the disk.
_SLOW_BYTES, _SLOW_NS = 4 * 2**20, 2 * 10**9
_MOST_COUNTED = 10_000


@dataclass
class OpenFile:
    # It was opened at this time, by the files' clock, or else has not been changed since.
    since_ns: int
    inode: int
    # Moments at which it was looked at, with its size then.
    sizes: deque[tuple[int, int]] = field(default_factory=deque)

    @property
    def is_slow(self) -> bool:
        (first_ns, first), (last_ns, last) = self.sizes[0], self.sizes[-1]
        return last_ns - first_ns >= _SLOW_NS and last - first < _SLOW_BYTES


class OpenFileHistory:
    def __init__(self) -> None:
        self.current: dict[str, OpenFile] = {}
        # How often each file has been seen to be opened.
        self.counts = Counter[str]()

    def update(self, at_ns: int, open_files: Mapping[str, Item]) -> None:
        """A file that has shrunk has been opened again, also if it was never seen closed."""
        if len(self.counts) > _MOST_COUNTED:
            self.counts = Counter({path: count for path, count in self.counts.items() if count > 1})
        earlier, current = self.current, dict[str, OpenFile]()
        for path, item in open_files.items():
            opening = earlier.get(path)
            if not opening or opening.inode != item.inode or item.size < opening.sizes[-1][1]:
                opening = OpenFile(item.mtime_ns, item.inode)
                self.counts[path] += 1
            opening.sizes.append((at_ns, item.size))
            while len(opening.sizes) > 1 and opening.sizes[1][0] <= at_ns - _SLOW_NS:
                opening.sizes.popleft()
            current[path] = opening
        self.current = current
