"""The files that hold logins, secrets and a worker's records."""

import pytest

from gpuyard.config import write_private


def test_write_that_fails_leaves_the_old_file_and_no_other(tmp_path):
    write_private(path := tmp_path / "record", "old")
    with pytest.raises(UnicodeEncodeError):
        write_private(path, "\ud800")
    assert (list(tmp_path.iterdir()), path.read_text(), path.stat().st_mode & 0o777) == ([path], "old", 0o600)
