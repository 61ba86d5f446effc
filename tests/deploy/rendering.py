"""The compose file and the bake file, as Docker's own programs read them. These need no engine."""

import json
import subprocess
import tempfile
from pathlib import Path

from tests.support.programs import program

ROOT = Path(__file__).parents[2]


def without_engine(name, *arguments, **variables):
    """Runs one of Docker's programs, with no engine in its reach and none of the developer's settings."""
    with tempfile.TemporaryDirectory() as folder:
        own = {"HOME": folder, "DOCKER_HOST": f"unix://{folder}/none.sock", "COMPOSE_DISABLE_ENV_FILE": "1"}
        command = [program(name), *arguments]
        return subprocess.run(command, env=own | variables, cwd=ROOT, capture_output=True, text=True)


def baked(*targets, **variables):
    done = without_engine("docker-buildx", "bake", "-f", "compose/docker-bake.hcl", "--print", *targets, **variables)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["target"]


def rendered(*arguments, file="compose.yaml", **settings):
    done = without_engine("docker-compose", "-f", file, *arguments, "config", "--format", "json", **settings)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout.replace("$$", "$"))
