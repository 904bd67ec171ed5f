"""Write the SVG files in figures/."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import polars as pl

import costheta as ct
from costheta import plot
from costheta.report.plots import BLUE, GREY, ORANGE

OUTPUT_DIRECTORY = Path(__file__).parent / "figures"


def create_axes(width, height):
    return plt.subplots(figsize=(width, height))[1]


def save_figure(name):
    plt.savefig(OUTPUT_DIRECTORY / f"{name}.svg", bbox_inches="tight", metadata={"Date": None})
    plt.close()


def draw_arrow(ax, tip, color, label, **text_options):
    ax.annotate("", tip, (0, 0), arrowprops={"arrowstyle": "-|>", "color": color, "shrinkA": 0})
    ax.text(*tip, label, color=color, **text_options)


def draw_cosine_range():
    ax = create_axes(4.6, 2.4)
    angles = np.radians(np.arange(181))
    ax.plot(np.cos(angles), np.sin(angles), color=GREY, linewidth=0.8)
    draw_arrow(ax, (1, 0), ORANGE, " b", va="bottom")
    for degrees in (30, 60, 90, 120, 150):
        x, y = np.cos(angles[degrees]), np.sin(angles[degrees])
        draw_arrow(ax, (x, y), BLUE, "")
        ax.text(1.12 * x, 1.1 * y, f"{degrees}°", color=BLUE, ha="center", va="center")
        ax.plot([x, x], [0, y], "--", color=GREY, linewidth=0.8)
    ax.set(aspect="equal", xlim=(-1.1, 1.1), ylim=(0, 1.15), yticks=[])
    ax.set_xticks([-1, -0.5, 0, 0.5, 1], ["-1\nopposite", "-0.5", "0\nunrelated", "0.5", "1\nsame"])
    ax.spines[["left", "top", "right"]].set_visible(False)
    save_figure("range")


def draw_dot_product():
    ax = create_axes(4, 3.2)
    query = (2, 1)
    draw_arrow(ax, query, ORANGE, "query ", ha="right", va="bottom")
    for name, tip in (("close", (3, 1)), ("long", (2, 8))):
        scores = f"dot {ct.dot(query, tip):g}, cosine {ct.cosine(query, tip):.2f}"
        draw_arrow(ax, tip, BLUE, f" {name}: {scores}", va="center")
    ax.set(aspect="equal", xlim=(0, 9), ylim=(0, 8.5), xlabel='"tea"', ylabel='"kettle"')
    ax.spines[["top", "right"]].set_visible(False)
    save_figure("dot")


def draw_plot_examples():
    plot.vectors([3, 4], [4, 1], ax=create_axes(3.4, 3.4))
    save_figure("projection")
    titles = pl.read_csv(OUTPUT_DIRECTORY.parent.parent / "examples/catalogue.csv")["title"]
    plot.heat_map(titles[:7], ax=create_axes(4.4, 3.2))
    save_figure("heat-map")
    generator = np.random.default_rng(0)
    rows = generator.normal(size=(1500, 32))
    rows[:150] = rows[150:300] + generator.normal(0, 0.4, (150, 32))
    plot.scores(ct.neighbors(rows, k=1), min_score=0.8, ax=create_axes(4.8, 2.6))
    save_figure("scores")


if __name__ == "__main__":
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "costheta"})
    draw_cosine_range()
    draw_dot_product()
    draw_plot_examples()
