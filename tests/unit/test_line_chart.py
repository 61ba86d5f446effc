import numpy as np
import pytest

from gpuyard_core.line_chart import lay_out


@pytest.mark.parametrize(
    "value_at", [lambda step: min(0.18 + step / 8, 0.8 + step / 1000), lambda step: 50 / (1 + step**2)]
)
def test_every_point_of_a_curve_is_drawn_where_its_value_lies(value_at):
    points = [(step, value_at(step)) for step in range(100)]
    chart = lay_out("loss", "step", {"a": points}, is_loss=True)
    (bottom, low), *_, (top, high) = [(place, float(label)) for place, label in chart.y_ticks]
    ((_, _, drawn),) = chart.lines
    assert len(drawn) > 90
    for x, y in drawn:
        shown = low + (y - bottom) / (top - bottom) * (high - low)
        assert shown == pytest.approx(np.interp(x * 99, *zip(*points, strict=True)))


@pytest.mark.parametrize(
    ("xs", "labels"), [([1, 2], ["0", "1", "2"]), ([0.05, 0.18], ["0", "0.05", "0.1", "0.15"])], ids=["steps", "epochs"]
)
def test_x_has_ticks_between_whole_numbers_only_if_it_has_points_there(xs, labels):
    chart = lay_out("loss", "x", {"a": [(x, x) for x in xs]})
    assert [label for _, label in chart.x_ticks] == labels


def test_line_keeps_its_colour_when_another_has_no_points():
    assert lay_out("loss", "step", {"a": [], "b": [(1, 1)]}).lines[0][:2] == (1, "b")
