import json

from gpuyard_worker.attempt.script_metrics import Reports, _new_lines


def read(*lines):
    reports = Reports()
    return reports, [tuple(point) for line in lines for point in reports.read(line.encode())]


def test_lines_give_progress_and_series():
    reports, points = read(
        '{"step": 5, "total": 9, "unit": "epochs", "loss": 1}', "", '{"loss": 0.5, "tag": "a", "ok": true}\r'
    )
    assert points == [("loss", 5, 1.0), ("loss", 5, 0.5)]
    assert (dict(reports.progress), reports.faults) == ({"done": 5, "total": 9, "unit": "epochs"}, {})


def test_lines_with_no_step_are_counted_and_groups_are_opened():
    assert read('{"a": 1}', '{"train": {"a": 2}}')[1] == [("a", 1, 1.0), ("train/a", 2, 2.0)]
    assert list(read('{"step": 2, "a": 1}', '{"step": 1, "a": 1}')[0].faults.values()) == [2]


def test_fifty_long_series_stay_far_within_the_stores_limit():
    assert len(read(*[json.dumps(dict.fromkeys(map(str, range(50)), 1))] * 3000)[1]) < 12_000


def test_bad_line_is_named_and_costs_no_other():
    reports, points = read("{'loss': 1}", '{"step": -1}', '{"a": NaN, "b": 2}', "[1]", '{"b": 1' + "0" * 400 + "}")
    assert points == [("b", 1, 2.0)]
    assert list(reports.faults.values()) == [1, 2, 3]


def test_long_series_is_thinned_and_keeps_its_start_and_its_end():
    reports, points = read(*(json.dumps({"loss": step}) for step in range(1, 20_001)))
    steps = [step for _, step, _ in points + reports.last_points()]
    assert (steps[:200], steps[-1]) == (list(range(1, 201)), 20_000)
    assert len(steps) < 1200


def test_line_is_read_once_it_is_whole(tmp_path):
    (path := tmp_path / "metrics").write_bytes(b"one\ntw")
    with path.open("rb") as file, path.open("ab", buffering=0) as script:
        assert _new_lines(file, to_the_end=False) == [b"one"]
        script.write(b"o\nthree")
        assert _new_lines(file, to_the_end=True) == [b"two", b"three"]
        path.write_bytes(b"anew\n")
        assert _new_lines(file, to_the_end=False) == [b"anew"]
