"""Where a worker stands in a job that runs on several workers or in several processes."""

from pydantic import BaseModel


class RankAssignment(BaseModel):
    """A worker's place among those of an attempt, each of which runs so many processes."""

    node: int
    nodes: int
    processes: int
    leader: tuple[str, int]
    address: str
    variables: dict[str, str]
    # How long a process waits for the others' part of a sum.
    seconds: float
    # The group that its processes must have, if the worker's firewall knows them by that.
    group: int | None = None

    def for_scripts(self) -> dict[str, str]:
        """torchrun reads its flags from the PET_ ones."""
        plain = {"MASTER_ADDR": self.leader[0], "MASTER_PORT": self.leader[1], "NODE_RANK": self.node}
        flags = plain | {"NNODES": self.nodes, "NPROC_PER_NODE": self.processes}
        named = plain | {f"PET_{name}": value for name, value in flags.items()}
        return self.variables | {name: str(value) for name, value in named.items()}
