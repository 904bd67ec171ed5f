"""`costheta.plot` and `compare --plot`."""

import io
import math
import re
import sys

import numpy as np
import polars as pl
import pytest
from PIL import Image

import costheta as ct
from costheta import plot
from tests.support.command_runner import assert_command_error, create_command_runner

pytest.importorskip("matplotlib").use("agg")
plt = pytest.importorskip("matplotlib.pyplot")

INVALID_MATHTEXT = r"_$\nonsense$ 5"


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture
def run_command(monkeypatch, capsys):
    return create_command_runner(monkeypatch, capsys)


def compute_cosine(a, b):
    return a @ b / math.hypot(*a) / math.hypot(*b)


@pytest.mark.parametrize(
    ("dimension_count", "scale"), [(1, 1), (2, 1), (50, 1), (2, 1e200), (3, 1e-200)]
)
def test_vectors_draws_true_angle_and_projection(dimension_count, scale):
    a, b = np.random.default_rng(dimension_count).normal(size=(2, dimension_count))
    ax = plot.vectors(a * scale, b * scale)
    drawn_a, drawn_b = (np.array(arrow.xy) for arrow in ax.texts)
    assert compute_cosine(drawn_a, drawn_b) == pytest.approx(compute_cosine(a, b))
    assert math.hypot(*drawn_a) == pytest.approx(math.hypot(*a) if scale == 1 else 1)
    assert ("length 1" in ax.get_xlabel()) == (scale != 1)
    (projection_line,) = (line for line in ax.lines if line.get_alpha())
    expected_projection = drawn_a @ drawn_b / (drawn_b @ drawn_b) * drawn_b
    assert projection_line.get_xydata()[1] == pytest.approx(expected_projection)


def test_vectors_requires_b_unless_a_is_explanation():
    assert plot.vectors(ct.explain([3, 4], [4, 3])).get_title() == "cos θ = 0.96"
    with pytest.raises(TypeError, match="b is required"):
        plot.vectors([3, 4])


def test_heat_map_draws_cosines_of_vectors():
    ax = plot.heat_map([[1, 0], [3, 4]], [[0, 1], [-1, 0], [1, 0]], b_labels=iter("xyz"))
    assert np.allclose(ax.images[0].get_array(), [[0, -1, 1], [0.8, -0.6, 0.6]])
    assert [label.get_text() for label in ax.get_xticklabels()] == ["x", "y", "z"]


def test_heat_map_draws_cosines_of_texts():
    ax = plot.heat_map(pl.Series(["red hat", "tea"]).to_arrow(), ["Hats, red"])
    assert np.allclose(ax.images[0].get_array(), [[1], [0]])


def test_plot_labels_are_not_parsed_as_mathtext():
    with plt.rc_context({"svg.fonttype": "none"}):
        for ax in (plot.vectors(INVALID_MATHTEXT, "5"), plot.heat_map([INVALID_MATHTEXT, "tea"])):
            svg = io.StringIO()
            ax.figure.savefig(svg, format="svg")
            assert INVALID_MATHTEXT in svg.getvalue()


def test_scores_aligns_bin_edge_with_min_score():
    scores = [*np.random.default_rng(0).uniform(0, 0.7, 200), 0.7, 0.7, 1, None]
    ax = plot.scores(pl.DataFrame({"score": scores}), min_score=0.7)
    assert sum(bar.get_height() for bar in ax.patches if bar.get_x() >= 0.7) == 3
    assert sum(bar.get_height() for bar in ax.patches) == 203


def test_scores_accepts_matches():
    assert plot.scores(ct.neighbors(np.eye(3), k=1), min_score=0).get_title().startswith("3 of 3")


@pytest.mark.parametrize(
    ("draw_plot", "pattern"),
    [
        (lambda: plot.vectors([0, 0], [1, 2], on_zero="zero"), "a has norm 0.*no direction"),
        (lambda: plot.heat_map(np.ones((6000, 2))), "got 36,000,000. Pass a sample"),
        (lambda: plot.heat_map(np.eye(2), labels=["a"]), "labels has 1 entries for 2 rows"),
        (lambda: plot.scores([]), "scores has no finite value"),
    ],
)
def test_plot_functions_reject_invalid_input(draw_plot, pattern):
    with pytest.raises(ValueError, match=pattern):
        draw_plot()


def test_compare_command_writes_plot(run_command, tmp_path):
    path = tmp_path / "angle.png"
    assert run_command("compare", "3,4", "4,3", "--plot", str(path))[:2] == (0, "0.96\n")
    with Image.open(path) as image:
        assert image.format == "PNG"


def test_compare_command_rejects_invalid_plot_path(run_command, tmp_path):
    path = str(tmp_path / "input.png")
    Image.new("RGB", (8, 8)).save(path)
    assert_command_error(run_command("compare", path, path, "--plot", path), "is also an input")
    result = run_command("compare", "1", "1", "--plot", "angle.txt")
    assert_command_error(result, r"angle\.txt.*\.png, \.svg, \.pdf")


def test_compare_command_names_missing_plot_extra(run_command, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    result = run_command("compare", "1", "1", "--plot", str(tmp_path / "angle.png"))
    assert_command_error(result, re.escape('pip install "costheta[plot]"'))
