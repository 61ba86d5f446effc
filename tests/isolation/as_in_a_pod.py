"""Runs a command as process 1, with the chart's six capabilities, and a /tmp and a 64 MiB /dev/shm of its own."""

import os
import subprocess
import sys
from pathlib import Path

from gpuyard_worker.processes import namespaces
from gpuyard_worker.processes.messages import Namespaces

tmp, home, *command = sys.argv[1:]
needed = [Path(path).resolve() for path in (sys.base_prefix, sys.prefix, home, Path(__file__).parents[2])]
namespaces.enter(Namespaces(tmp=tmp, exposed=needed, has_own_processes=True))
subprocess.run(["mount", "-o", "remount,size=64m", "/dev/shm"], check=True)
os.execvp("setpriv", ["setpriv", "--bounding-set=-all,+chown,+dac_override,+fowner,+kill,+setgid,+setuid", *command])
