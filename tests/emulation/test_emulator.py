"""The emulator must object to what would go wrong on a card."""

import numpy as np
import pytest

from tests.emulation import emulator
from tests.emulation.compiler import compile_for_cpu

_SOURCE = """
extern "C" __global__ void fill(float* out, int count) { if (int(threadIdx.x) < count) out[threadIdx.x] = 1; }
extern "C" __global__ void divergent_shuffle(float* out, int) { if (threadIdx.x % 2) *out = __shfl_sync(~0u, 1, 0); }
extern "C" __global__ void divergent_barrier(float*, int) { if (threadIdx.x < 32) __syncthreads(); }
"""


@pytest.fixture(scope="module")
def module(tmp_path_factory):
    source = tmp_path_factory.mktemp("faulty") / "faulty.cu"
    source.write_text(_SOURCE)
    return emulator.RawModule(path=str(compile_for_cpu(source)))


@pytest.mark.parametrize(
    ("kernel", "dtype", "count", "message"),
    [
        ("fill", np.float32, 8, "takes i4, but got int"),
        ("fill", np.float32, np.int64(8), "takes i4, but got int64"),
        ("fill", np.float64, np.int32(8), r"takes \*f4, but got Array float64"),
        ("fill", np.float32, np.int32(9), "wrote outside"),
        ("divergent_shuffle", np.float32, np.int32(8), "part of a warp"),
        ("divergent_barrier", np.float32, np.int32(8), "part of a block"),
    ],
)
def test_a_faulty_launch_is_caught(module, kernel, dtype, count, message):
    with pytest.raises(emulator.KernelFaultError, match=message):
        module.get_function(kernel)((1,), (64,), (emulator.empty((8,), dtype), count))


def test_memory_that_no_kernel_wrote_is_garbage(module):
    out = emulator.empty((8,), np.float32)
    module.get_function("fill")((1,), (64,), (out, np.int32(5)))
    assert (out.get()[:5] == 1).all()
    assert (np.abs(out.get()[5:]) > 1e6).all()
