"""A wall clock that a test can set, for the processes that it starts with `variables`."""

import struct
import subprocess
from pathlib import Path

HOUR = 3600


class Clock:
    def __init__(self, folder, name, seconds_ahead=0):
        library, self._file = folder / "clock.so", folder / f"{name}.clock"
        if not library.exists():
            source = Path(__file__).with_suffix(".c")
            subprocess.run(["gcc", "-w", "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)
        self._file.touch()
        self.set(seconds_ahead)
        self.variables = {"LD_PRELOAD": str(library), "CLOCK_OFFSET": str(self._file)}

    def set(self, seconds_ahead):
        # In place, since the processes have it mapped.
        with self._file.open("r+b") as file:
            file.write(struct.pack("q", seconds_ahead))
