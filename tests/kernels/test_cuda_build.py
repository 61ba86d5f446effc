import subprocess
import sys

import pytest

from gpuyard_kernels.cuda import build, nvrtc
from gpuyard_kernels.errors import CudaError
from tests.support.build_cache import build_cubins

ARCHITECTURES = [37, 50, 60, 70, 75, 80, 86, 89, 90, 100, 120]
SOURCE = next(source for source in build.sources() if source.match("kmeans/cuda/table.cu"))


@pytest.fixture(autouse=True)
def private_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("GPUYARD_KERNELS", raising=False)


@pytest.fixture(scope="module")
def prebuilt(tmp_path_factory):
    build_cubins(ARCHITECTURES, folder := tmp_path_factory.mktemp("cubins"))
    return folder


@pytest.fixture
def image(prebuilt, monkeypatch):
    """A machine with the cubins and no compiler."""
    monkeypatch.setenv("GPUYARD_KERNELS", str(prebuilt))
    monkeypatch.setattr(nvrtc, "installed", tuple)


@pytest.fixture
def cupy_that_must_not_be_imported(monkeypatch, tmp_path):
    (tmp_path / "cupy.py").write_text("raise AssertionError")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cupy", raising=False)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_kernel_compiles_under_nvrtc(image, architecture):
    for source in build.sources(divmod(architecture, 10)):
        cubin = build.cubin_for(source, divmod(architecture, 10))
        assert cubin.name.endswith(f".sm_{architecture}.cubin")
        assert cubin.read_bytes().startswith(b"\x7fELF")


def test_tensor_core_kernels_are_built_only_for_cards_that_have_them(prebuilt):
    for name, least in (("scan_tensor_deep", 70), ("scan_tensor_held", 75), ("scan_portable", 37)):
        built = {int(path.suffixes[-2][4:]) for path in prebuilt.glob(f"kmeans_{name}-*")}
        assert built == {each for each in ARCHITECTURES if each >= least}


def test_a_card_takes_the_newest_cubin_of_its_major_version(image):
    assert build.cubin_for(SOURCE, (8, 7)).name.endswith(".sm_86.cubin")


def test_a_cubin_from_a_newer_cuda_than_the_drivers_is_not_loaded(image):
    with pytest.raises(CudaError, match=r"capability 12\.0 under a driver for CUDA 11"):
        build.cubin_for(SOURCE, (12, 0), driver=11040)


def test_a_cubin_of_other_sources_is_not_loaded(image, tmp_path):
    edited = tmp_path / SOURCE.relative_to(SOURCE.parents[2])
    edited.parent.mkdir(parents=True)
    for name, text in {SOURCE.name: SOURCE.read_text(), **build.headers(SOURCE)}.items():
        edited.with_name(name).write_text(text)
    assert build.cubin_for(edited, (8, 0)) == build.cubin_for(SOURCE, (8, 0))
    # The source includes this one only through another.
    edited.with_name("ptx.cuh").write_text(build.headers(SOURCE)["ptx.cuh"] + "\n")
    with pytest.raises(CudaError, match="no prebuilt kernel"):
        build.cubin_for(edited, (8, 0))


def test_first_use_compiles_into_the_cache_once(tmp_path):
    first = build.cubin_for(SOURCE, (3, 7), driver=11040)
    written = first.stat()
    assert first.is_relative_to(tmp_path / "cache")
    assert build.cubin_for(SOURCE, (3, 7), driver=11040).stat().st_ino == written.st_ino
    assert list(first.parent.iterdir()) == [first]


def test_available_architectures_follow_the_compilers_that_the_driver_can_use(cupy_that_must_not_be_imported):
    assert {37, 90, 120} & set(build.available_architectures(11)) == {37, 90}
    assert {20, 37, 120} & set(build.available_architectures(12)) == {37, 120}


def test_available_architectures_follow_the_prebuilt_cubins(image, cupy_that_must_not_be_imported):
    assert build.available_architectures(12) == ARCHITECTURES


def test_nothing_is_available_without_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert build.available_architectures(12) == []


def test_importing_the_builder_loads_no_heavy_library():
    program = "import sys, gpuyard_kernels.cuda.build; sys.exit(bool({'cupy', 'numba', 'numpy'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("arch", "message"), [("70,volta", "'volta' is not an"), ("70,20", "sm_20"), ("", "'' is not")]
)
def test_a_bad_architecture_is_refused_in_one_sentence_and_nothing_is_built(arch, message, tmp_path, capsys):
    assert build.main(["--arch", arch, "--out", str(tmp_path / "out")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "out").exists()


def test_building_without_nvrtc_says_what_to_install(image, tmp_path, capsys):
    assert build.main(["--arch", "80", "--out", str(tmp_path)]) == 2
    assert "no NVRTC is installed; the cuda11 extra" in capsys.readouterr().err
