from gpuyard_worker.files.input_cache import FileAttributes, InputCache


def test_cache_fetches_once_evicts_the_oldest_and_distrusts_a_changed_entry(tmp_path):
    (tmp_path / "cache").mkdir()
    cache, fetched, links = InputCache(tmp_path / "cache", limit=20), [], []

    def use(letter):
        def fetch(path):
            fetched.append(letter)
            path.write_text(letter * 10)

        links.append(tmp_path / str(len(links)))
        cache.link(letter, FileAttributes(10), links[-1], fetch, lambda: None)
        assert links[-1].read_text() == letter * 10

    for letter in "abacab":
        use(letter)
    assert (fetched, cache.size()) == (list("abcb"), 20)
    links[-1].chmod(0o644)
    links[-1].write_text("x" * 10)
    use("b")
    assert fetched == list("abcbb")


def test_jobs_that_need_one_content_with_other_modes_and_times_each_get_theirs_also_after_a_restart(tmp_path):
    (folder := tmp_path / "cache").mkdir()
    stamps = [FileAttributes(4, 0o444, 10**9), FileAttributes(4, 0o555, 2 * 10**9), FileAttributes(4, 0o444, 3 * 10**9)]
    (folder / "of another release").touch()
    cache = InputCache(folder, limit=20)
    cache.link("a", stamps[0], tmp_path / "0", lambda path: path.write_text("data"), lambda: None)
    cache.link("a", stamps[1], tmp_path / "1", None, lambda: None)
    assert [FileAttributes.of((tmp_path / name).stat()) for name in "01"] == stamps[:2]
    (tmp_path / "0").unlink()
    InputCache(folder, limit=20).link("a", stamps[2], tmp_path / "2", None, lambda: None)
    assert (FileAttributes.of((tmp_path / "2").stat()), (tmp_path / "2").read_text()) == (stamps[2], "data")
    assert [path.stat().st_nlink for path in folder.iterdir()] == [2]
