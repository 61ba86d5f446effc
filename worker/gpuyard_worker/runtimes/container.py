"""Starts a script in its image, with nothing of the host's but its own folders and cards."""

from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from gpuyard_core.failures import failure
from gpuyard_core.job import Report
from gpuyard_worker.inventory.host import host_memory
from gpuyard_worker.processes.messages import Bind, Container, Pull
from gpuyard_worker.runtimes.docker import relay
from gpuyard_worker.runtimes.docker.driver_requirements import unmet_requirement
from gpuyard_worker.runtimes.docker.engine import Engine
from gpuyard_worker.runtimes.interface import OWN_FOLDERS, Stage

# The attempt's folder, as the job sees it.
INSIDE = Path("/gpuyard")
_PULL_SECONDS = 3600


@contextmanager
def in_container(stage: Stage, engine: Engine, notes: list[str]) -> Iterator[Container]:
    with engine.images.using(stage.params.image or "") as note_pulled:
        image = _pull(stage, engine, notes)
        note_pulled()
        work = _container(stage, engine, image)
        try:
            yield work
        finally:
            # Its reaper has done so, unless that was killed.
            relay.remove(work)


def _container(stage: Stage, engine: Engine, image: dict[str, Any]) -> Container:
    _check_driver(stage, image["variables"] | stage.params.env)
    binds = [Bind(source=stage.folder / name, target=INSIDE / name, read_only=False) for name in OWN_FOLDERS]
    # Inputs are hard links into the cache, which other jobs read.
    binds.append(Bind(source=stage.folder / "inputs", target=INSIDE / "inputs", read_only=True))
    for name, path in stage.mounts.items():
        (stage.folder / "inputs" / name).mkdir()
        binds.append(Bind(source=path, target=INSIDE / "inputs" / name, read_only=True))
    return Container(
        engine=engine.variables,
        name=f"gpuyard-{stage.lease.id}",
        labels=engine.labels(stage.lease.id),
        image=image["id"],
        argv=stage.params.command,
        env=stage.variables(INSIDE, own_home=True) | stage.params.env,
        folder=INSIDE / "work",
        binds=binds,
        user=engine.user(stage.uid),
        host_users=engine.remaps_users,
        host_network=stage.job.needs.nodes > 1,
        # PyTorch's data loaders die in the engine's default of 64 MiB.
        shared_memory=stage.job.spec.resources.memory or host_memory() // 2,
    )


def _pull(stage: Stage, engine: Engine, notes: list[str]) -> dict[str, Any]:
    supervisor, reference, shared = stage.supervisor, stage.params.image or "", stage.services.settings.shared_images
    public = "isolation" in stage.job.needs.features and not any(fnmatchcase(reference, each) for each in shared)
    exit_ = supervisor.run(Pull(engine=engine.variables, reference=reference, public=public), [], _PULL_SECONDS, None)
    stage.lease.check()
    stage.lease.progress, pulled = None, supervisor.report or Report()
    if not pulled.result:
        stage.fail(pulled.failure or supervisor.diagnose(exit_))
    notes += pulled.notes
    return pulled.result


def _check_driver(stage: Stage, variables: dict[str, str]) -> None:
    reading = stage.services.monitor.reading
    if stage.lease.booking.gpus and (unmet := unmet_requirement(variables, reading.driver or "0", reading.cuda or "0")):
        there = f"worker {stage.services.options.name} has driver {reading.driver}, for CUDA {reading.cuda}"
        stage.fail(failure("driver_too_old", f"The image {stage.params.image} requires {unmet}, and {there}."))
