"""Makes a chaos run and checks it. `python -m tests.chaos.checker FOLDER` checks a run again."""

import argparse
import json
import os
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import docker

from gpuyard_worker.processes import cgroups
from scripts.images.engine import succeeds
from tests.chaos import checker, machine
from tests.chaos.stack import containers_of
from tests.docker.engine import engine
from tests.docker.registry import Registry


@contextmanager
def image():
    """One of the run's own. Its registry is out here, where the engine can reach it."""
    with Registry() as registry:
        reference = registry.push("chaos/job", 16)
        try:
            yield reference
        finally:
            for container in containers_of(engine().api, reference):
                with suppress(docker.errors.APIError):
                    engine().api.remove_container(container, v=True, force=True)


parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--jobs", type=int, default=1000)
parser.add_argument("--faults", type=int, default=1000)
parser.add_argument("--interval", type=float, default=1.8, help="the seconds from one fault to the next")
parser.add_argument("--minutes", type=float, default=float("inf"), help="after so long, no more jobs or faults begin")
parser.add_argument("--only", default="", help="a pattern for the kinds or groups of faults, such as outages|upgrades")
parser.add_argument("--workers", type=int, default=3)
parser.add_argument("--lease", type=float, default=4, help="in seconds")
parser.add_argument("--period", type=float, help="faults last up to 5 of these, and jobs 3; by default one lease")
parser.add_argument("--s3", action="store_true", help="keep the files in SeaweedFS, and not in a folder")
parser.add_argument("--no-containers", action="store_true", help="also if a Docker engine answers")
parser.add_argument("--source", type=os.path.abspath, help="another checkout, whose servers and workers are to run")
parser.add_argument("--folder", type=os.path.abspath, help="for the history and the logs; by default a temporary one")
options = parser.parse_args()
options.period = options.period or options.lease
if min(options.jobs, options.workers, options.lease, options.period) < 1 or min(options.faults, options.interval) < 0:
    parser.error("--faults and --interval must be at least 0, and the other numbers at least 1")
if options.source and not Path(options.source, "worker", "gpuyard_worker").is_dir():
    parser.error(f"{options.source} is no checkout of gpuyard")
if os.geteuid():
    parser.error("the run makes namespaces and mounts of its own, which takes root")
options.folder = options.folder or tempfile.mkdtemp(prefix="gpuyard-chaos-")
Path(options.folder).mkdir(parents=True, exist_ok=True)
print(f"Seed {options.seed}. The history and the logs go to {options.folder}.", flush=True)
with ExitStack() as held:
    socket = os.environ.get("DOCKER_HOST", "/var/run/docker.sock").removeprefix("unix://")
    has_engine = not options.no_containers and Path(socket).is_socket() and succeeds("docker", "info")
    options.engine_socket, options.image = (socket, held.enter_context(image())) if has_engine else (None, None)
    run = subprocess.run(machine.python("-m", "tests.chaos.run", json.dumps(vars(options))))
cgroups.remove_unused()
raise SystemExit(2 if run.returncode else checker.main(options.folder))
