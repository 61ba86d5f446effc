"""Builds compose/docker-bake.hcl's targets under a tag that follows the commit.

docs/operations/build-images.md has the variables.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from scripts.images import bases
from scripts.images.engine import BuildError, has_image, plugin, require_engine
from scripts.images.indexes import Indexes
from scripts.version import ROOT, version

# Where the chart finds the tag that was last built of each image, by registry.
_TAGS = ROOT / "helm/gpuyard/built-tags.json"
_FOR_COMPOSE = ["redis", "server", "worker-cpu"]


def push(targets: list[str]) -> None:
    if not os.environ.get("REGISTRY"):
        raise BuildError("Name the registry to push to, as in: make images REGISTRY=registry.example.com/team")
    os.environ.setdefault("PLATFORMS", "linux/amd64,linux/arm64")
    _bake("--push", *targets)
    _record_tag(_definitions(targets))


def build_locally(targets: list[str]) -> None:
    require_engine()
    indexes = Indexes(os.environ.get("WHEELS"))
    alias = os.environ.setdefault("ALIAS", _alias())
    definitions = _definitions(targets or _FOR_COMPOSE)
    if alias and not os.environ.get("REGISTRY"):
        definitions = _whole_stack(definitions, with_earlier=not targets)
    for name, definition in definitions.items():
        _bake_locally(name, _bases_for(definition["target"]), indexes, "--load")
    _record_tag(definitions)
    if alias and "redis" in definitions and not os.environ.get("REGISTRY"):
        with_cards = [name.removeprefix("worker-") for name in definitions if name.startswith("worker-cuda")]
        command = [
            *plugin("compose"),
            *(["--profile", with_cards[0]] if with_cards else []),
            "up",
            "--detach",
            "--wait",
        ]
        print(f"Start the stack with: {shlex.join(command).removeprefix(f'{ROOT}/')}")


def _alias() -> str:
    """The tag that Compose runs here, unless that is a commit's, which must go on naming that commit."""
    saved = ROOT / ".env"
    in_file = re.findall(r"(?m)^GPUYARD_TAG=['\"]?([\w.-]+)", saved.read_text()) if saved.exists() else []
    tag = os.environ.get("GPUYARD_TAG") or next(reversed(in_file), "latest")
    return "" if re.search(r"-g[0-9a-f]{10}", tag) else tag


def _whole_stack(asked: dict[str, Any], with_earlier: bool) -> dict[str, Any]:
    """A stack's images are built together, so that none is missing or from another commit."""
    stack = _definitions(["redis", "default"])
    if not stack.keys() & asked.keys():
        return asked
    earlier = [name for name, each in stack.items() if with_earlier and has_image(each["tags"][-1])]
    return {name: stack[name] for name in ("redis", "server", *earlier)} | asked


def download_wheels(targets: list[str]) -> None:
    """In the base that the images will have, so that the wheels are for its Python."""
    require_engine()
    indexes, folder = Indexes(None), Path(os.environ.get("WHEELS") or "wheels").expanduser().resolve()
    for name, definition in _definitions(["server", *(targets or _FOR_COMPOSE)]).items():
        if (stage := definition["target"]) == "redis":
            continue
        if stage == "team":
            raise BuildError("The team image also needs conda-forge, so it cannot be built from a folder of wheels.")
        arguments = _bases_for("server") | {"BUILD": definition["args"].get("BUILD") or stage.removeprefix("worker-")}
        arguments["WITH_TORCH"] = "yes" if stage == "worker-cuda-torch" else ""
        output = [f"--set={name}.target=downloaded", f"--set={name}.output=type=local,dest={folder}"]
        _bake_locally(name, arguments, indexes, f"--allow=fs.write={folder}", *output)
    print(f"Build from them with: make local-images WHEELS={shlex.quote(str(folder))}")


def _bake_locally(target: str, arguments: dict[str, str], indexes: Indexes, *flags: str) -> None:
    files = {"WHEELS_IMAGE": indexes.wheels, "MICROMAMBA_IMAGE": bases.micromamba() if target == "team" else {}}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as made:
        arguments = arguments | {name: made.enter_context(bases.holding(own)) for name, own in files.items() if own}
        indexes.write(secret := Path(folder, "indexes"))
        settings = [f"args.{name}={value}" for name, value in arguments.items()]
        settings += [f"secrets=id=indexes,src={secret}"]
        # The builder's own network, since its mirror may be on loopback or behind a VPN. Bake drops it from a --set.
        (network := Path(folder, "network.json")).write_text(json.dumps({"target": {target: {"network": "host"}}}))
        allowed = [f"--allow=fs.read={folder}", "--allow=network.host", f"--file={network}"]
        _bake(*flags, *allowed, *(f"--set={target}.{setting}" for setting in settings), target)


def _bases_for(stage: str) -> dict[str, str]:
    if stage == "redis":
        return {"REDIS_IMAGE": os.environ.get("REDIS_IMAGE") or bases.debian("redis", ["redis-server"])}
    # The base brings what the build would ask apt for, so that no image needs to know a mirror.
    purpose, more = ("compiler", ["g++", "python3-dev"]) if stage == "worker-cuda-torch" else ("python", [])
    return {"PYTHON_IMAGE": os.environ.get("PYTHON_IMAGE") or bases.debian(purpose, [*bases.PYTHON, *more])}


def _bake(*arguments: str, **options: Any) -> str:
    command = [*plugin("buildx"), "bake", "--file", "compose/docker-bake.hcl", *arguments]
    done = subprocess.run(command, cwd=ROOT, text=True, **options)
    if done.returncode:
        raise BuildError("The build failed, for the reason above.")
    return str(done.stdout)


def _definitions(targets: list[str]) -> dict[str, Any]:
    return dict(json.loads(_bake("--print", "--progress=quiet", *targets, stdout=subprocess.PIPE))["target"])


def _record_tag(definitions: dict[str, Any]) -> None:
    print("Built:", *(definition["tags"][0] for definition in definitions.values()), sep="\n  ")
    known = json.loads(_TAGS.read_text()) if _TAGS.exists() else {}
    for name, definition in definitions.items():
        image, _, tag = definition["tags"][0].rpartition(":")
        known.setdefault(image.rpartition("/")[0], {})[name] = tag
    _TAGS.write_text(json.dumps(known, indent=2) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser("python -m scripts.images", description=__doc__)
    actions = {"local": build_locally, "push": push, "wheels": download_wheels}
    parser.add_argument("action", choices=actions)
    parser.add_argument("targets", nargs="*")
    given = parser.parse_args()
    os.environ["VERSION"] = version()
    try:
        actions[given.action](given.targets)
    except BuildError as error:
        sys.exit(str(error))


main()
