import re
from pathlib import Path
from typing import get_args

import pytest

from gpuyard_core.failures import RULES, Code, recognise

TRACE = 'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\n    step()\n'
WORDINGS = {
    "gpu_out_of_memory": [
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.",
        "RuntimeError: CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported",
        "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cupy.cuda.memory.OutOfMemoryError: Out of memory allocating 8,000,000,000 bytes (allocated so far: 0 bytes).",
        "ResourceExhaustedError: OOM when allocating tensor with shape[16,112] and type float by allocator GPU_0_bfc",
        "jaxlib.xla_extension.XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 4096 bytes.",
        "DistBackendError: NCCL error in: NCCLUtils.hpp:275, unhandled cuda error\nCuda failure 2 'out of memory'",
    ],
    "out_of_memory": [
        "MemoryError",
        "numpy._core._exceptions._ArrayMemoryError: Unable to allocate 74.5 GiB for an array with shape (9, 9)",
        "RuntimeError: [enforce fail at alloc_cpu.cpp:117] DefaultCPUAllocator: can't allocate memory: you tried to",
        "ResourceExhaustedError: OOM when allocating tensor with shape[1,512] and type float on CPU:0 by allocator cpu",
    ],
    "wrong_arch": [
        "RuntimeError: CUDA error: no kernel image is available for execution on the device",
        "cudaMemcpyToSymbol failed: invalid device symbol",
        "RuntimeError: cuda runtime error (8) : invalid device function at THCTensorMath.cu:35",
        "cupy_backends.cuda.api.driver.CUDADriverError: CUDA_ERROR_NO_BINARY_FOR_GPU: no kernel image",
    ],
    "driver_too_old": [
        "CUDARuntimeError: cudaErrorInsufficientDriver: CUDA driver version is insufficient for CUDA runtime version",
        "RuntimeError: The NVIDIA driver on your system is too old (found version 11040).",
        "XlaRuntimeError: INTERNAL: CUDA_ERROR_UNSUPPORTED_PTX_VERSION: the provided PTX was compiled with an",
    ],
    "gpu_fault": [
        "RuntimeError: CUDA error: uncorrectable ECC error encountered",
        "RuntimeError: No CUDA GPUs are available",
        "Failed to initialize NVML: Unknown Error",
    ],
    "crashed": [
        "RuntimeError: CUDA error: an illegal memory access was encountered",
        "torch.AcceleratorError: CUDA error: device-side assert triggered",
        "CUDARuntimeError: cudaErrorLaunchTimeout: the launch timed out and was terminated",
        "CUDARuntimeError: cudaErrorInvalidAddressSpace: operation not supported on global/shared address space",
    ],
    "network": [
        "[rank1]: DistBackendError: NCCL error in: x.cpp:1970\n[rank1]: ncclRemoteError: A call failed",
        "RuntimeError: [/pytorch/third_party/gloo/gloo/transport/tcp/pair.cc:534] Connection closed by peer",
    ],
    "disk_full": ["OSError: [Errno 28] No space left on device"],
}


@pytest.mark.parametrize(
    ("code", "words"), [(code, words) for code, all_words in WORDINGS.items() for words in all_words]
)
def test_real_wording_is_recognised_and_quoted(code, words):
    for output in (f"epoch 1\n{TRACE}{words}\n", f"epoch 1\n{words}\n"):
        found, message = recognise(output, on_gpu=True)
        assert found == code
        assert message.partition(": ")[2] in words


@pytest.mark.parametrize(
    "output",
    [
        f"CUDA out of memory, halving the batch\n{TRACE}KeyError: 'label'\n",
        f"{TRACE}    assert fits, 'CUDA out of memory'\nAssertionError\n",
        "2021-10-12 20:59:07.627384: W tensorflow/x.cc:729] Resource exhausted: Out of memory while trying\nbad flag\n",
        f"{TRACE}MemoryError: probe\n" + "epoch\n" * 50 + "accuracy too low\n",
    ],
    ids=["got over", "source code", "a warning", "long ago"],
)
def test_words_that_are_not_the_cause_are_passed_over(output):
    assert recognise(output, on_gpu=True) is None


def test_cause_is_found_under_torchruns_own_traceback():
    output = f"{TRACE}{WORDINGS['gpu_out_of_memory'][0]}\n{TRACE}ChildFailedError:\ntrain.py FAILED\n"
    assert recognise(output, on_gpu=True)[0] == "gpu_out_of_memory"


def test_job_that_had_no_card_cannot_have_failed_on_one():
    assert recognise(WORDINGS["gpu_fault"][1], on_gpu=False) is None


def test_manual_lists_every_code_with_its_remedy():
    rows = re.findall(
        r"^\| `(\w+)` \|.*\| (.*) \|$", (Path(__file__).parents[2] / "docs/reference/failures.md").read_text(), re.M
    )
    assert dict(rows) == {code: RULES[code].remedy for code in get_args(Code)}


def test_nccls_own_words_are_found_under_its_stacks_and_name_infiniband():
    stacks = "".join(f"frame #{n}: c10d::ProcessGroupNCCL::Watchdog::run()\n" for n in range(30))
    dump = (
        "Fatal Python error: Aborted\n\n"
        + '  File "loop.py", line 9 in finish\n' * 30
        + "\nExtension modules: torch._C\n"
    )
    assert recognise(f"Watchdog caught collective operation timeout\n{stacks}{dump}", on_gpu=True)[0] == "network"
    remote = "ncclRemoteError: A call failed.\nLast error:\nNET/IB : Got completion from peer 192.0.2.2 with error 12"
    assert "NET/IB" in recognise(TRACE + remote, on_gpu=True)[1]
