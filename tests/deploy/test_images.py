"""The Dockerfile, the bake file and the version, with no engine. tests/docker builds the images."""

import json
import os
import re
import subprocess

import pytest

from gpuyard_core.placement.cuda import TOOLKITS, capability_of, runs_on
from scripts.version import RELEASE
from tests.deploy.chart import CHART, Release, container, helm
from tests.deploy.rendering import ROOT, baked
from tests.support.git_clone import Clone
from tests.support.programs import program

TOOLKIT = {toolkit.name: toolkit for toolkit in TOOLKITS}
# Those of cards that plug into a server or a workstation.
CAPABILITIES = ["3.5", "3.7", "5.0", "5.2", "6.0", "6.1", "7.0", "7.5", "8.0", "8.6", "8.9", "9.0", "10.0", "12.0"]


def passes(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **{"cwd": ROOT, **options})
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def architectures(target):
    return target["args"]["ARCHITECTURES"].split(",")


def test_dockerfile_passes_its_linter():
    passes(program("hadolint"), "compose/Dockerfile")


def test_shell_scripts_pass_their_linter():
    passes(program("shellcheck"), "compose/install", ".ci/run", *ROOT.glob("scripts/get-*"))


def test_workflows_pass_their_linter():
    passes(program("actionlint"), f"-shellcheck={program('shellcheck')}", *ROOT.glob(".github/workflows/*"))


def test_default_images_have_the_projects_version_and_no_public_registry():
    names = ["server", "worker-cpu", *(f"worker-{name}" for name in (*TOOLKIT, "cuda12-torch", "cuda13-torch"))]
    tags = {name: target["tags"] for name, target in baked().items()}
    assert tags == {name: [f"localhost/gpuyard-{name}:{RELEASE}"] for name in names}


def test_bases_are_pinned_to_a_release():
    dockerfile = (ROOT / "compose/Dockerfile").read_text()
    assert all(
        re.search(r":\d+\.\d+\.\d+|^(scratch|recipe)$", base)
        for base in re.findall(r"\nARG \w+_IMAGE=(.+)", dockerfile)
    )
    assert not re.search(r"\nFROM \S*[:/]", dockerfile)


@pytest.mark.parametrize("toolkit", TOOLKITS, ids=list(TOOLKIT))
def test_bake_file_and_docs_agree_with_placement(toolkit):
    targets = [target for name, target in baked().items() if toolkit.name in name]
    built = architectures(targets[0])
    for target in targets:
        assert (target["args"]["BUILD"], architectures(target)) == (toolkit.name, built)
        assert target["labels"]["gpuyard.driver"] == str(toolkit.driver)
    assert (capability_of(built[0]), capability_of(built[-1])) == (toolkit.oldest, toolkit.newest)
    assert all(runs_on(built, card) for card in CAPABILITIES if toolkit.targets(card))
    row = f"| `{toolkit.name}` | {toolkit.oldest} to {toolkit.newest} | {toolkit.driver} | {', '.join(built)} |"
    assert row in (ROOT / "docs/operations/build-images.md").read_text()


def test_each_architecture_has_a_target_with_a_toolkit_that_serves_it():
    singles, every = baked("single"), {each for target in baked("cuda").values() for each in architectures(target)}
    assert set(singles) == {f"worker-sm{each}" for each in every}
    for name, target in singles.items():
        assert architectures(target) == [name.removeprefix("worker-sm")]
        assert TOOLKIT[target["args"]["BUILD"]].targets(capability_of(name))


def test_architectures_can_be_narrowed():
    targets = baked("worker-cuda12", "worker-cuda12-torch", "team", ARCHITECTURES="70,86")
    assert [architectures(target) for target in targets.values()] == [["70", "86"]] * 3


@pytest.fixture
def clone(tmp_path):
    """Its `docker` prints what it would push."""
    (folder := tmp_path / "clone").mkdir()
    only_print = 'case "$*" in *--push*) set -- "$@" --print; esac'
    (tmp_path / "docker").write_text(f'#!/bin/sh\nshift\n{only_print}\nexec {program("docker-buildx")} "$@"\n')
    (tmp_path / "docker").chmod(0o755)
    clone = Clone(folder)
    clone.offline = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "DOCKER_HOST": f"unix://{tmp_path}/none.sock"}
    return clone


def pushed(clone, *arguments):
    done = clone.make("images", "REGISTRY=registry.example/ml", *arguments, **clone.offline)
    assert done.returncode == 0, done.stderr
    return json.JSONDecoder().raw_decode(done.stdout)[0]["target"]


def charts_images(clone, registry="registry.example/ml"):
    chart = clone.folder / CHART.relative_to(ROOT)
    pods = Release(helm("template", "gpuyard", chart, values={"image": {"registry": registry}}).stdout).pods
    return {container(pod)["image"] for name, pod in pods.items() if "redis" not in name}


def test_make_images_pushes_to_the_registry_and_builds_for_arm_too(clone):
    targets = pushed(clone)
    for name, target in targets.items():
        assert target["tags"] == [f"registry.example/ml/gpuyard-{name}:{clone.tag}"]
        assert target["output"][0]["push"] == "true"
    on_arm = {name for name, target in targets.items() if "linux/arm64" in target["platforms"]}
    assert on_arm == {"server", "worker-cpu"}


def test_chart_runs_the_tag_that_was_last_pushed_which_follows_the_commit_and_any_change(clone):
    def push():
        tags = {tag for target in pushed(clone).values() for tag in target["tags"]}
        assert charts_images(clone) < tags
        return tags.pop().rpartition(":")[2]

    seen = [push()]
    for name in ("worker/gpuyard_worker/node/lifecycle.py", "worker/gpuyard_worker/new.py"):
        (clone.folder / name).write_text("CHANGED = True\n")
        seen.append(push())
    clone.commit()
    assert (push(), len({*seen, clone.tag})) == (clone.tag, 4)
    pushed(clone, "TARGETS=team", "TAG=another")
    assert {image.rpartition(":")[2] for image in charts_images(clone)} == {clone.tag}
    assert {image.rpartition(":")[2] for image in charts_images(clone, "elsewhere.example")} == {RELEASE}


def test_chart_refuses_images_that_were_last_built_from_different_commits(clone):
    pushed(clone)
    clone.commit()
    pushed(clone, "TARGETS=worker-cuda12")
    with pytest.raises(AssertionError, match=f"worker-cuda12 was last built as {clone.tag} and server as"):
        charts_images(clone)


def test_make_images_needs_a_registry(clone):
    done = clone.make("images", **clone.offline)
    assert (done.returncode, done.stdout, "make images REGISTRY=" in done.stderr) == (2, "", True)


def test_make_local_images_with_no_engine_says_so_in_one_sentence(clone):
    program("docker")
    said, _ = clone.make("local-images", DOCKER_HOST=clone.offline["DOCKER_HOST"]).stderr.splitlines()
    assert said.startswith("The Docker engine does not answer: start it")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["pakages"], "Usage"),
        (["--build=cuda10", "packages"], "should be server, cpu"),
        (["--build=cuda12", "kernels"], "Name the architectures"),
        (["--build=cuda11", "torch"], "no build for cuda11"),
    ],
)
def test_install_refuses_what_it_cannot_build(tmp_path, arguments, message):
    command = [ROOT / "compose/install", f"--prefix={tmp_path}", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, message in done.stderr) == (2, True)
