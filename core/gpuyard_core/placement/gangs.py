"""Which workers can run one job together."""

from collections.abc import Iterable

from gpuyard_core.fleet import Worker
from gpuyard_core.needs import Needs


def compatible_groups(needs: Needs, workers: Iterable[Worker]) -> list[list[Worker]]:
    """Groups whose members can talk to each other, each in the order given. A job takes all its workers from one."""
    found: dict[object, list[Worker]] = {}
    for worker in workers:
        likeness = (worker.network, _closed_pool(worker), worker.simulated, worker.build if needs.alike else None)
        found.setdefault(likeness if needs.nodes > 1 else None, []).append(worker)
    return list(found.values())


def _closed_pool(worker: Worker) -> str | None:
    """A pool that runs anyone's scripts is closed to other workers, since ranks do not authenticate each other."""
    return None if "isolation" in worker.lacks else worker.pool


def most_together(needs: Needs, workers: Iterable[Worker]) -> int:
    return max((sum(worker.copies for worker in group) for group in compatible_groups(needs, workers)), default=0)


def divide(needs: Needs, workers: Iterable[Worker]) -> str:
    """What keeps these workers from being one group, as a sentence, if anything does."""
    firsts = [group[0] for group in compatible_groups(needs, workers)]
    if len(firsts) < 2:
        return ""
    one, other = firsts[:2]
    if one.network != other.network:
        closed = one if one.network else other
        return f" {closed.name} has the address {closed.address}, which other machines cannot reach; set its --address."
    if _closed_pool(one) != _closed_pool(other):
        return (
            f" Pool {_closed_pool(one) or _closed_pool(other)} isolates scripts, so its workers join only each other."
        )
    if one.simulated != other.simulated:
        return " Simulated workers do not mix with real ones."
    return f" Their builds differ: {one.name} has {one.build}, and {other.name} has {other.build}."
