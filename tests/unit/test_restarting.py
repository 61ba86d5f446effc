"""How `gpuyard restart` finds what is running."""

import os

from gpuyard_core.restarting import register, running


def test_server_is_found_although_nothing_else_has_made_its_home(tmp_path):
    register(home := tmp_path / "share" / "gpuyard", "server", "8750")
    assert [(entry.role, entry.pid) for entry in running(home)] == [("server", os.getpid())]
