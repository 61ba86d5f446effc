"""How stages are run, and what their results add up to."""

import textwrap

import psutil
import pytest

from gpu_check.report import Verdict
from gpu_check.settings import STAGES
from tests.gpu_check.conftest import records_in
from tests.support import eventually

CHECKS = """
import os, subprocess, sys, time
from pathlib import Path
from gpu_check.report import Status
from gpu_check.stage import CheckError, Stage

def passes(): pass
def raises(): 1 / 0
def crashes(): os.kill(os.getpid(), 11)
def exits(): sys.exit(0)
def lacks_a_peer(): raise CheckError(Status.NOT_MEASURED, "No peer.")
def lacks_hardware(): raise CheckError(Status.NOT_APPLICABLE, "One card.")
def is_slower(): raise CheckError(Status.MISSED, "Too slow.")
def hangs():
    # An orphan in a session of its own, which neither a group's nor a parent's death would end.
    orphan = subprocess.check_output("setsid sleep 600 >/dev/null & echo $!", shell=True)
    Path(stage.settings.out, "orphan").write_bytes(orphan)
    time.sleep(600)
hangs_again = hangs
stage = Stage()
"""


def stage_of(*names):
    return f"{CHECKS}stage.run({{name: globals()[name] for name in {names}}})"


def orphan_of(supervised):
    return int(eventually(lambda: (path := supervised.folder / "orphan").exists() and path.read_text()))


def test_stage_goes_on_past_an_error_a_crash_and_an_exit(supervised):
    assert supervised.run(stage_of("raises", "crashes", "exits", "passes"), stages=["jobs", "tests"]) == Verdict.FAILED
    assert supervised.statuses == {"raises": "FAILED", "crashes": "FAILED", "exits": "FAILED", "passes": "passed"}
    assert "ZeroDivisionError" in supervised.report
    assert "SIGSEGV" in supervised.report
    assert "| tests      | 3 FAILED, 1 passed |" in supervised.report


def test_hung_check_is_killed_with_all_that_it_started_and_a_stage_out_of_time_can_be_resumed(supervised):
    program = stage_of("hangs", "lacks_hardware", "hangs_again", "passes")
    assert supervised.run(program, seconds=16) == Verdict.FAILED
    assert list(supervised.statuses.values()) == ["FAILED", "does not apply", "not run", "not run"]
    assert not psutil.pid_exists(orphan_of(supervised))
    assert supervised.run(program, only="passes") == Verdict.PASSED
    assert list(supervised.statuses.values()) == ["FAILED", "does not apply", "not run", "passed"]
    mended = program.replace("def passes(): pass", "def passes(): 1 / 0").replace("time.sleep(600)", "pass")
    assert supervised.run(mended, resume=True) == Verdict.PASSED
    assert list(supervised.statuses.values()) == ["passed", "does not apply", "passed", "passed"]


def test_check_that_is_stopped_kills_its_processes_and_keeps_what_it_had_found(supervised):
    supervised.run(stage_of("passes", "hangs").replace("time.sleep(600)", "pass"))
    (supervised.folder / "orphan").unlink()
    process = supervised.start(stage_of("passes", "hangs"))
    orphan = orphan_of(supervised)
    eventually(lambda: supervised.statuses["hangs"] == "not run")
    process.terminate()
    process.communicate()
    assert (process.returncode, psutil.pid_exists(orphan)) == (Verdict.INCOMPLETE, False)
    assert supervised.statuses == {"passes": "passed", "hangs": "not run"}


@pytest.mark.parametrize(
    ("checks", "rehearsal", "verdict"),
    [
        (["passes", "lacks_hardware"], False, Verdict.PASSED),
        (["passes", "lacks_a_peer"], False, Verdict.INCOMPLETE),
        (["lacks_hardware"], False, Verdict.INCOMPLETE),
        ([], False, Verdict.INCOMPLETE),
        (["passes", "is_slower"], False, Verdict.FAILED),
        (["passes"], True, Verdict.REHEARSED),
        (["raises"], True, Verdict.FAILED),
    ],
)
def test_only_what_was_measured_on_a_card_passes(supervised, checks, rehearsal, verdict):
    assert supervised.run(stage_of(*checks), rehearsal=rehearsal) == verdict
    assert ("passed" in supervised.report) == ("passes" in checks and not rehearsal)


def test_report_passes_once_every_stage_has_on_the_same_card_and_commit(supervised):
    assert supervised.run(stage_of("passes"), stages=STAGES[1:]) == Verdict.PASSED
    assert "Verdict: INCOMPLETE" in supervised.printed
    supervised.run(stage_of("passes"), stages=STAGES[:1], subject={"Card": "A", "Commit": "2"})
    assert "an earlier run that differs in Commit. It does not count" in supervised.printed
    assert [record["verdict"] for record in records_in(supervised.folder)] == ["INCOMPLETE", "INCOMPLETE"]
    supervised.run(stage_of("passes"), stages=STAGES[:1])
    assert [record["verdict"] for record in records_in(supervised.folder)] == ["PASSED", "INCOMPLETE"]
    assert "Not counted above: an earlier run that differs in Commit" in supervised.report


def test_stage_that_cannot_start_fails_until_it_can(supervised):
    supervised.run(stage_of("passes"))
    assert supervised.run("import absent_module", resume=True) == Verdict.FAILED
    assert "No module named 'absent_module'" in supervised.report
    assert supervised.run(stage_of("passes"), resume=True) == Verdict.PASSED


def test_each_test_is_a_check_and_a_cuda_error_gets_a_new_process(supervised, tmp_path):
    (tmp_path / "test_broken.py").write_text("import absent_module")
    tests = """
        import os, pytest
        spoilt = []
        @pytest.fixture
        def bad_end():
            yield
            1 / 0
        def test_faults():
            spoilt.append(True)
            raise RuntimeError("cudaErrorIllegalAddress")
        def test_after_the_fault(): assert not spoilt
        def test_crashes(): os.abort()
        def test_ends_badly(bad_end): pass
        def test_two_cards(): pytest.skip("needs two NVIDIA cards")
        def test_no_cupy(): pytest.skip("needs an NVIDIA card and CuPy")
        def test_no_torch(): pytest.skip("needs a card that PyTorch can use")
    """
    (tmp_path / "test_some.py").write_text(textwrap.dedent(tests))
    assert supervised.run(f"from gpu_check.stages import tests; exit(tests.run({str(tmp_path)!r}))") == Verdict.FAILED
    assert {name.rpartition("test_")[2]: status for name, status in supervised.statuses.items()} == {
        "broken.py": "FAILED",
        "faults": "FAILED",
        "after_the_fault": "passed",
        "crashes": "FAILED",
        "ends_badly": "FAILED",
        "two_cards": "does not apply",
        "no_cupy": "not measured",
        "no_torch": "not measured",
    }
