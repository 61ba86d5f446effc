"""Each way that an attempt can fail: how it is recognised, its remedy, and what happens next."""

import re
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, Field

Code = Literal[
    "bad_input",
    "environment",
    "exit_code",
    "crashed",
    "gpu_out_of_memory",
    "out_of_memory",
    "wrong_arch",
    "driver_too_old",
    "gpu_fault",
    "network",
    "worker_lost",
    "disk_full",
    "too_large",
    "diverged",
    "timeout",
    "dependency_failed",
    "internal",
]

# What a job books of a worker, and a neighbour can take from it.
SHORTAGES: dict[Code, Literal["memory", "disk"]] = {"out_of_memory": "memory", "disk_full": "disk"}


class Failure(BaseModel):
    code: Code
    message: str
    remedy: str
    output: str | None = Field(None, description="The job's last lines, with any stack trace.")


@dataclass(frozen=True)
class Rule:
    # For the manual. A failure's own message has the particulars.
    cause: str
    remedy: str
    # `retry` is up to max_attempts. `move` rules out hardware like that which failed: see placement/retries.py.
    then: Literal["fail", "retry", "retry_once", "move"] = "fail"
    # The wording of CUDA, CuPy, PyTorch, TensorFlow, JAX and NCCL. It is matched whatever its case.
    signs: tuple[str, ...] = ()
    # What the signs mean, as the start of a message.
    meaning: str = ""
    needs_gpu: bool = False


# Where one error shows the signs of several, as when NCCL reports a lack of memory, the first here wins.
RULES: dict[Code, Rule] = {
    "gpu_fault": Rule(
        "The card had an Xid or ECC error, was lost, or failed its self-test.",
        "Have the card looked at: `gpuyard doctor` on that worker, and Xid lines in `dmesg`.",
        "retry",
        (
            r"uncorrectable (ECC|NVLink) error|ECC_?UNCORRECTABLE|NVLINK_?UNCORRECTABLE|fallen off the bus|GPU is lost",
            r"no CUDA-capable device is detected|CUDA_ERROR_NO_DEVICE|cudaErrorNoDevice|No CUDA GPUs are available",
            r"Failed to initialize NVML: Unknown Error|CUDA unknown error|CUDA error: unknown error|CUDA_ERROR_UNKNOWN",
            r"CUDA-capable device\(s\) is/are busy or unavailable|all CUDA-capable devices are busy or unavailable",
        ),
        "The job could not use its card",
        needs_gpu=True,
    ),
    "wrong_arch": Rule(
        'The job has no code for its card, as in "no kernel image is available".',
        "Build the code for this card, or say what it was built for in resources.archs.",
        "move",
        (
            r"no kernel image is available|invalid device (symbol|function)|device kernel image is invalid",
            r"NO_BINARY_FOR_GPU|cudaError(NoKernelImageForDevice|InvalidDeviceFunction|InvalidSymbol)",
            r"(CUBLAS|CUDNN)_STATUS_(NOT_SUPPORTED_)?ARCH_MISMATCH|invalid value for --gpu-architecture",
        ),
        "The job has no code for its card",
        needs_gpu=True,
    ),
    "driver_too_old": Rule(
        "The job's CUDA is newer than the driver supports.",
        "Update that worker's driver, use a build for an older CUDA, or set resources.min_cuda.",
        "move",
        (
            r"driver version is insufficient for CUDA runtime|InsufficientDriver|driver on your system is too old",
            r"PTX was compiled with an unsupported toolchain|UNSUPPORTED_?PTX_?VERSION|CALL_?REQUIRES_?NEWER_?DRIVER",
            r"forward compatibility was attempted on non supported HW|COMPAT_NOT_SUPPORTED_ON_DEVICE",
            r"requirement error: unsatisfied condition: (cuda|driver)",
        ),
        "The worker's driver is too old for the job",
        needs_gpu=True,
    ),
    "out_of_memory": Rule(
        "The host's memory was full, or the job used more than its `memory`.",
        "Use less memory, or ask for more with resources.memory.",
        "move",
        (
            r"^MemoryError\b|ArrayMemoryError|std::bad_alloc|DefaultCPUAllocator: (can't allocate|not enough) memory",
            r"\[Errno 12\] Cannot allocate memory|OOM when allocating tensor .* by allocator (cpu|mklcpu|\w+_host_bfc)",
        ),
        "The job ran out of host memory",
    ),
    "gpu_out_of_memory": Rule(
        "The card's memory was full, or the job used more than its share.",
        "Use smaller batches, or ask for a larger card with resources.gpu_memory.",
        "move",
        (
            r"CUDA (error: |failure \d* ?')?out of memory|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation",
            r"OutOfMemoryError: Out of memory allocating|(CUBLAS|CUDNN)_STATUS_ALLOC_FAILED|cuda.*: out of memory",
            r"OOM when allocating tensor|RESOURCE[_ ]EXHAUSTED: (Out of memory|Failed to allocate)",
        ),
        "The job ran out of GPU memory",
        needs_gpu=True,
    ),
    "crashed": Rule(
        "A signal ended the process, or a CUDA error such as an illegal access did.",
        "Read the stack trace. For a CUDA error, CUDA_LAUNCH_BLOCKING=1 shows the call at fault.",
        "retry_once",
        (
            r"illegal (memory access|instruction) was encountered|ILLEGAL_?(ADDRESS|INSTRUCTION)|misaligned address",
            r"device-side assert triggered|unspecified launch failure|CUDA_ERROR_(LAUNCH_FAILED|ASSERT)",
            r"launch timed out and was terminated|hardware stack error|invalid program counter",
            r"operation not supported on global/shared address space",
        ),
        "The job's CUDA code crashed",
        needs_gpu=True,
    ),
    "disk_full": Rule(
        "The worker's disk was full, or nearly so while the job used more of it than it had booked.",
        "Free some space in the worker's home folder, or ask for more with resources.disk.",
        "move",
        (r"No space left on device|Disk quota exceeded",),
        "The job ran out of disk space",
    ),
    "network": Rule(
        "The ranks of a gang lost touch with each other, over NCCL, gloo or InfiniBand.",
        "Check the links between the workers. NCCL_DEBUG=INFO shows which one NCCL used.",
        "retry",
        (
            r"nccl(System|Remote)Error|NCCL (error|operation).*(unhandled system error|remote process exited)",
            r"DistNetworkError|Watchdog caught collective operation timeout|NCCL communicator was aborted",
            r"gloo.*Connection (reset|closed) by peer|Failed to register memory region|ibv_\w+ failed",
            r"NET/IB ?: (Got completion|Got async)",
            r"gloo/transport/tcp/|DistStoreError|Rendezvous(Connection|Timeout)Error|Gloo connectFullMesh failed",
        ),
        "The job's processes lost touch with each other",
    ),
    "bad_input": Rule(
        "The data does not fit the job. The message names the file, the line and the column.",
        "Correct the file or the parameter that the message names, and submit again.",
    ),
    "environment": Rule(
        "The job's packages could not be installed, or its image could not be pulled or started.",
        "Correct the requirements, the conda environment or the image, and submit again.",
    ),
    "exit_code": Rule(
        "The command ended with a status other than 0.",
        "Read the job's log, correct the command or the code, and submit again.",
    ),
    "worker_lost": Rule(
        "The worker's lease on the job expired, or the worker handed the job back.",
        "Read that worker's log, and check its host for a lack of memory or a reboot.",
        "retry",
    ),
    "too_large": Rule(
        "The outputs are past their limit or cannot be read, or the job has too many processes.",
        "Keep fewer or smaller files, or have the server's limit raised.",
    ),
    "diverged": Rule(
        "The training loss is not finite, or has grown a hundredfold.",
        "Lower the learning rate, or standardize the inputs.",
    ),
    "timeout": Rule("An attempt ran for longer than the job's `timeout`.", "Raise timeout, or leave it out."),
    "dependency_failed": Rule(
        "A job that this one waited for failed or was cancelled.",
        "Get the job that it waited for to succeed, then submit this one again.",
    ),
    "internal": Rule(
        "Something happened that no other code describes.", "This is a fault in gpuyard. Report it, with the job's log."
    ),
}
_SIGNS = {code: re.compile("|".join(rule.signs), re.IGNORECASE) for code, rule in RULES.items() if rule.signs}
_TRACEBACK = "Traceback (most recent call last)"


def failure(code: Code, message: str, output: str | None = None) -> Failure:
    return Failure(code=code, message=message, remedy=RULES[code].remedy, output=output or None)


def recognise(output: str, on_gpu: bool) -> tuple[Code, str] | None:
    """The cause that a failed job's last words show, and a message that quotes them."""
    # The stacks that follow an abort, as by NCCL's watchdog, would push its words out of sight.
    output = re.sub(r"(?ms)^frame #\d+:.*?$|^Fatal Python error: Aborted.*?^Extension modules:.*?$", "", output)
    # An error that was printed and got over, before the last traceback, is not the cause. torchrun adds one of its own.
    blocks = [block for block in output.split(_TRACEBACK) if "ChildFailedError" not in block] or [output]
    lines = [line for line in blocks[-1].splitlines() if line.strip()][-(200 if _TRACEBACK in output else 20) :]
    # Nor is one after which the job went on for long. A long message of the error's own is indented.
    lines = lines[min([at for at, line in enumerate(lines) if not line[0].isspace()][-30:], default=0) :]
    # A traceback quotes source code, and TensorFlow logs warnings about what it then retries.
    said = [
        line.strip()[:2000] for line in lines if not re.match(r"(\[rank\d+\]: )?    |.{0,40}: [IW] \w|[IW]\d{4} ", line)
    ]
    for code, signs in _SIGNS.items():
        if (on_gpu or not RULES[code].needs_gpu) and (line := next(filter(signs.search, reversed(said)), None)):
            return code, f"{RULES[code].meaning}: {line[:300]}"
    return None
