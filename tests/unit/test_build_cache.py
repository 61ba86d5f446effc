import pytest

from tests.support import build_cache


def test_file_is_made_again_only_when_its_inputs_change_or_it_was_not_finished(tmp_path, monkeypatch):
    monkeypatch.setattr(build_cache, "FOLDER", tmp_path)

    def fail_halfway(path):
        path.write_text("half")
        raise OSError

    def read(inputs, text):
        return build_cache.cached("a.so", inputs, lambda path: path.write_text(text)).read_text()

    with pytest.raises(OSError):
        build_cache.cached("a.so", ["-O2"], fail_halfway)
    assert [read(["-O2"], "first"), read(["-O2"], "second"), read(["-O3"], "third")] == ["first", "first", "third"]
