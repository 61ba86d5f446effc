import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

from gpuyard_worker.supervision.memory_guard import MemoryGuard
from tests.support import eventually

GIB = 2**30


@pytest.mark.parametrize("grouped", [1, 0])
def test_largest_job_is_stopped_before_a_cgroup_that_dies_as_one_is_full(tmp_path, grouped):
    def use(anon):
        (tmp_path / "new").write_text(f"anon {anon}\nfile {8 * GIB - anon}\nshmem {GIB}\n")
        (tmp_path / "new").replace(tmp_path / "memory.stat")

    (tmp_path / "memory.oom.group").write_text(f"{grouped}\n")
    (tmp_path / "memory.max").write_text(f"{8 * GIB}\n")
    use(6 * GIB)
    guard, ended = MemoryGuard(tmp_path), {}
    with ExitStack() as stack:
        for size in (1, 50, 10):
            command = [sys.executable, "-c", f"held = b'x' * ({size} << 20); print(flush=True); input()"]
            job = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            stack.callback(job.kill)
            job.stdout.readline()
            stack.enter_context(guard.watching(lambda j=job: {j.pid}, lambda why, s=size: ended.update({s: why})))
        time.sleep(0.2)
        assert not ended
        use(int(6.8 * GIB))
        eventually(lambda: ended or not grouped)
        time.sleep(0.3)
        assert {size: why.failure.code for size, why in ended.items()} == ({50: "out_of_memory"} if grouped else {})
