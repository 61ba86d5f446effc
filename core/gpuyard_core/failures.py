"""Each way that an attempt can fail, with its remedy and what happens next."""

from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel

Code = Literal["bad_input", "crashed", "disk_full", "gpu_out_of_memory", "internal", "out_of_memory", "worker_lost"]


class Failure(BaseModel):
    code: Code
    message: str
    remedy: str


@dataclass(frozen=True)
class Rule:
    remedy: str
    retry: bool = False


RULES: dict[Code, Rule] = {
    "bad_input": Rule("Correct the file or the parameter that the message names, and submit again."),
    "crashed": Rule("Read the stack trace in the job's log.", retry=True),
    "disk_full": Rule("Free some space in the worker's home folder.", retry=True),
    "gpu_out_of_memory": Rule("Ask for a larger card with resources.gpu_memory, or set resources.device to cpu."),
    "internal": Rule("This is a fault in gpuyard. Report it, with the job's log."),
    "out_of_memory": Rule("Ask for a larger worker with resources.memory."),
    "worker_lost": Rule("Read that worker's log, and check its host for a lack of memory or a reboot.", retry=True),
}


def failure(code: Code, message: str) -> Failure:
    return Failure(code=code, message=message, remedy=RULES[code].remedy)
