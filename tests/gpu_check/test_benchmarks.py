import os
import subprocess
import sys

import pytest

from benchmarks import kmeans_gpu, knn_gpu
from benchmarks.card import no_more_than
from benchmarks.targets import Targets
from gpu_check import ROOT
from gpu_check.report import Status
from gpu_check.stage import CheckError
from gpu_check.stages.benchmarks import conclude


def test_missing_peer_is_not_measured_and_no_pass(monkeypatch, capsys):
    for module in ("flash_kmeans", "flashlib"):
        monkeypatch.setitem(sys.modules, module, None)
    # As on a card, where the times count.
    monkeypatch.setattr(Targets, "report", lambda targets, _, report=Targets.report: report(targets, False))
    for targets in (kmeans_gpu.report(True, *kmeans_gpu.SMALL_SHAPE), knn_gpu.report(True)):
        assert {met for target, met in targets.goals.items() if "flash" in target.lower()} == {None}
        beating_the_rest = targets._replace(
            goals={k: None if met is None else True for k, met in targets.goals.items()}
        )
        assert not beating_the_rest.met
        with pytest.raises(CheckError) as raised:
            conclude(beating_the_rest)
        assert raised.value.status == Status.NOT_MEASURED
    assert "NOT MEASURED: the default fit no slower than FlashLib's" in capsys.readouterr().out


def test_peer_is_beaten_only_if_all_its_forms_were_measured():
    assert [no_more_than(2, theirs) for theirs in ([3, 2], [3, 1], [3, None], [1, None])] == [True, False, None, False]


@pytest.mark.parametrize("name", ["kmeans_gpu", "knn_gpu", "word2vec_gpu"])
def test_documented_command_runs_from_a_bare_tree(name):
    """Without `site`, Python reads no .pth file, and so knows nothing of an installed gpuyard."""
    packages = os.pathsep.join(entry for entry in sys.path if entry.endswith("site-packages"))
    variables = os.environ | {"PYTHONPATH": packages, "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-S", "-m", f"benchmarks.{name}"]
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert (done.returncode, done.stderr[:20]) == (1, "This benchmark needs")
