"""What `make local-images` builds. GPUYARD_TEST_IMAGES names bake targets to try beside the light ones."""

import json
import os
import re
import subprocess
import threading
from base64 import b64encode
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from gpuyard_core.placement.cuda import TOOLKITS, capability_of
from gpuyard_kernels.cuda import build
from tests.docker.engine import HEAVY, Images, cli, engine, unique_name
from tests.support.fake_nvidia import Host
from tests.support.git_clone import ROOT

CONFINED = ("run", "--rm", "--pull=never", "--network=none", "--read-only", "--cap-drop=ALL", "--tmpfs=/tmp")
# What CuPy does for any operation on an array, short of loading the result on a card.
CUPY_COMPILES = """
import sys
import cupy
from cupy._core import core
from gpuyard_kernels.cuda.nvrtc import Nvrtc

if cupy.__version__.startswith("13."):
    # With no driver it stops before NVRTC, which it would open by this name.
    cubin = Nvrtc("libnvrtc.so.11.2").compile("twice.cu", "__global__ void twice() {}", {}, int(sys.argv[1]))
else:
    source = "#include <cupy/carray.cuh>\\n#include <cuda_fp16.h>\\n__global__ void twice(__half* x) { x[0] = x[1]; }"
    program = cupy.cuda.compiler._NVRTCProgram(source, "twice.cu", method="cubin")
    options = core.add_cupy_include_dirs(core.add_runtime_include_dirs(core.assemble_cupy_compiler_options(())))
    cubin, _ = program.compile((*options, "--device-as-default-execution-space", f"-arch=sm_{sys.argv[1]}"))
assert b"twice" in cubin
"""


@pytest.fixture(scope="module")
def run(images):
    """Runs a program in an image."""
    home = engine().volumes.create(unique_name())

    def run(image, program, *arguments, flags=()):
        mounts = [f"--volume={home.name}:/var/lib/gpuyard", f"--volume={images.kernels}:/var/lib/gpuyard/numba"]
        return cli(*CONFINED, *mounts, *flags, f"--entrypoint={program}", image, *arguments).stdout.strip()

    yield run
    home.remove()


def doctor(run, image, flags=()):
    findings = json.loads(run(image, "/opt/gpuyard/bin/gpuyard", "doctor", "--json", flags=flags))["items"]
    print(image, f"{engine().images.get(image).attrs['Size'] / 2**20:,.0f} MiB", *findings, sep="\n")
    return {finding["subject"]: finding["message"] for finding in findings}


def assert_is_ours(run, images, image):
    config = engine().images.get(image).attrs["Config"]
    assert config["Entrypoint"] == ["/opt/gpuyard/bin/tini", "--", "/opt/gpuyard/bin/gpuyard"]
    assert (config["User"], run(image, "id", "-un")) == ("10001:10001", "gpuyard")
    pins = "".join(path.read_text() for path in (ROOT / "constraints.txt", *(ROOT / "compose/pins").iterdir())).split()
    frozen = run(image, "/opt/gpuyard/bin/python", "-I", "-m", "pip", "list", "--format=freeze").split()
    # Python brings these, and PyTorch names its own CUDA libraries.
    exempt = ("pip=", "setuptools=", *(("nvidia-", "cuda-toolkit", "torch=") if "torch" in image else ()))
    unpinned = [line for line in frozen if line not in pins and not line.startswith(exempt)]
    assert unpinned == [f"gpuyard=={images.tag.replace('-', '+')}"]
    return {line.partition("=")[0].lower() for line in frozen}


@pytest.mark.parametrize(("target", "has", "lacks"), [("server", "s3fs", "numba"), ("worker-cpu", "numba", "flask")])
def test_light_image_runs_confined_with_only_its_own_pinned_packages(run, images, target, has, lacks):
    assert {has, lacks} & assert_is_ours(run, images, images.name(target)) == {has}
    assert ("toolkit" in doctor(run, images.name(target))) == (target != "server")


def check_cuda_image(run, images, tmp_path, target):
    """It has its kernels, and `doctor` names its architectures."""
    (image,) = images.build(target)
    assert_is_ours(run, images, image)
    labels = engine().images.get(image).labels
    (toolkit,) = [each for each in TOOLKITS if each.name == labels["gpuyard.build"]]
    built = labels["gpuyard.architectures"].split(",")
    cubins = re.findall(r"\.(cuda\d+)\.sm_(\d+)\.cubin", run(image, "ls", "/opt/gpuyard/kernels"))
    assert sorted(cubins) == sorted(
        (toolkit.name, each) for each in built for _ in build.sources(divmod(int(each), 10))
    )

    host = Host(tmp_path)
    host.set(driver=f"{toolkit.driver}.80.02", cuda=1000 * toolkit.major)
    (library := host.folder / "libcuda.so.1").unlink()
    library.symlink_to("libnvidia-ml.so.1")
    # Where GKE puts the driver.
    driver = [
        f"--volume={host.folder}:/usr/local/nvidia/lib64:ro",
        "--env=NVIDIA_STAND_IN=/usr/local/nvidia/lib64/facts",
    ]
    found = doctor(run, image, driver)
    named = re.findall(r"\d+\.\d", found["toolkit"])
    assert (found["driver"].partition(".")[0], named[0], named[-1]) == (
        str(toolkit.driver),
        toolkit.oldest,
        toolkit.newest,
    )
    assert set(map(capability_of, built)) <= set(named)
    run(image, "python", "-c", CUPY_COMPILES, built[0])
    if target.endswith("torch"):
        flags = run(image, "python", "-c", "import torch; print(torch._C._cuda_getArchFlags())").split()
        assert {"sm_60", "sm_70"} <= set(flags) if "cuda12" in target else "sm_120" in flags


def check_team_image(run, images):
    """gpuyard goes on top of a team's image, and leaves its programs and libraries first."""
    base = f"localhost/{unique_name()}"
    container = engine().containers.create(images.name("redis"))
    try:
        changes = ["ENV LD_LIBRARY_PATH=/team/lib", "ENV PATH=/team/bin:/usr/bin:/bin", "ENV OF_THE_TEAM=yes"]
        container.commit(base, changes=changes)
    finally:
        container.remove()
    try:
        (image,) = images.build("team", BASE_IMAGE=base, TEAM_BUILD="cuda12")
    finally:
        cli("image", "rm", base)
    assert_is_ours(run, images, image)
    assert "toolkit" in doctor(run, image)
    assert run(image, "printenv", "LD_LIBRARY_PATH") == "/team/lib:/usr/local/nvidia/lib64:/opt/gpuyard/nvrtc"
    assert run(image, "printenv", "PATH").startswith("/team/bin:/usr/bin:/bin:/opt/gpuyard/bin")
    assert run(image, "sh", "-c", "grep -rIl conda-forge/linux /opt/gpuyard/python || true") == ""
    names = set(run(image, "cat", "/opt/gpuyard/image-variables").split())
    assert ({"PATH", "OF_THE_TEAM"} <= names, {"HOME", "GPUYARD_HOME", "BUILD"} & names) == (True, set())


if HEAVY:

    @pytest.mark.parametrize("target", HEAVY)
    def test_heavy_image_holds_what_it_is_for(run, images, tmp_path, target):
        check_team_image(run, images) if target == "team" else check_cuda_image(run, images, tmp_path, target)


@pytest.fixture(scope="module")
def wheels(images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheels")
    done = images.make("wheels", "TARGETS=server", f"WHEELS={folder}")
    assert done.returncode == 0, done.stderr[-4000:]
    return folder


class PrivateIndex(SimpleHTTPRequestHandler):
    """Lists every wheel for every project."""

    def log_message(self, *_):
        pass

    def translate_path(self, path):
        return super().translate_path("/" + path.rpartition("/")[2])

    def do_GET(self):
        if self.headers["Authorization"] != f"Basic {b64encode(self.server.login.encode()).decode()}":
            self.send_error(401)
        else:
            self.server.served.append(self.path)
            super().do_GET()


def test_build_uses_the_builders_private_index_and_the_image_keeps_nothing_of_it(run, images, wheels, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(PrivateIndex, directory=wheels)) as index:
        password, address = os.urandom(8).hex(), f"127.0.0.1:{index.server_port}"
        index.login, index.served = f"builder:{password}", []
        threading.Thread(target=index.serve_forever, daemon=True).start()
        (tmp_path / "pip.conf").write_text(f"[global]\nindex-url = http://{index.login}@{address}/simple\n")
        (tmp_path / "clone").mkdir()
        own = Images(tmp_path / "clone")
        # So that no layer of packages comes from the builder's cache.
        with (own.folder / "constraints.txt").open("a") as constraints:
            print(f"# {own.tag}", file=constraints)
        own.commit()
        try:
            (image,) = own.build("server", PIP_CONFIG_FILE=str(tmp_path / "pip.conf"), PIP_INDEX_URL="")
            assert any("flask" in path and path.endswith(".whl") for path in index.served)
            saved = subprocess.Popen(["docker", "save", image], stdout=subprocess.PIPE)
            # The first is in every image, and shows that the layers can be searched.
            sought = ["gpuyard_api/__main__.py", password, address, str(tmp_path)]
            search = ["grep", "-aoF", *(f"--regexp={each}" for each in sought)]
            found = subprocess.run(search, stdin=saved.stdout, capture_output=True, text=True)
            assert (saved.wait(), set(found.stdout.split())) == (0, {sought[0]})
            assert run(image, "sh", "-c", "cat /etc/apt/sources.list /etc/apt/sources.list.d/* || true") == ""
        finally:
            index.shutdown()
            own.remove()


if HEAVY:

    def test_build_from_a_folder_of_wheels_asks_no_index(run, wheels, tmp_path):
        own = Images(tmp_path)
        try:
            (image,) = own.build("server", WHEELS=str(wheels), PIP_INDEX_URL="http://127.0.0.1:9/simple")
            assert_is_ours(run, own, image)
        finally:
            own.remove()


def test_worker_is_built_with_the_rest_of_its_stack_under_the_tag_that_compose_runs(images):
    alias = unique_name()
    names = [f"localhost/gpuyard-{target}:{alias}" for target in ("redis", "server", "worker-cpu")]
    try:
        done = images.make("local-images", "TARGETS=worker-cpu", GPUYARD_TAG=alias)
        assert done.stdout.endswith(" up --detach --wait\n"), done.stderr[-4000:]
        cli("image", "inspect", *names)
    finally:
        cli("image", "rm", *names, check=False)
