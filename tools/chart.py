"""Draws `performance.svg` and `budgets.svg` from the tables of `performance.md`."""

from itertools import dropwhile, takewhile
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
BLUE, ORANGE, GREY = "#1f6fb2", "#d9822b", "#b0b7bf"


def table(first_heading: str) -> list[list[str]]:
    """The headings and then the rows of the page's table whose first column has this heading."""
    lines = dropwhile(lambda line: not line.startswith(f"| {first_heading} |"), PAGE.read_text("utf-8").splitlines())
    headings, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in takewhile(bool, lines))
    return [headings, *rows]


def shares(axes: Axes) -> None:
    _, *rows = table("model, batch 1")
    for shift, column, name, colour in ((-0.2, 2, "vdcores", BLUE), (0.2, 4, "tuned Inductor", GREY)):
        heights = [100 * float(row[1]) / float(row[column]) for row in rows]
        bars = axes.bar([place + shift for place in range(len(rows))], heights, 0.4, label=name, color=colour)
        axes.bar_label(bars, fmt="%.0f")
    axes.set_xticks(range(len(rows)), [row[0] for row in rows])
    axes.set(ylabel="% of the floor's speed", title="One decode step on an H100, batch 1")


def budgets(axes: Axes) -> None:
    (_, *sms), *rows = table("`sms`")
    for (name, *times), colour in zip(rows, (ORANGE, BLUE), strict=True):
        speeds = [100 * float(times[-1]) / float(time) for time in times]
        axes.plot(list(map(int, sms)), speeds, "o-", drawstyle="steps-post", label=name, color=colour)
    axes.set_xticks(list(map(int, sms)))
    axes.set(xlabel="budget of SMs", ylabel="% of the speed on all SMs", title="A part of an H100, batch 1")


def main() -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "vdc", "font.size": 9})
    for name, draw in (("performance.svg", shares), ("budgets.svg", budgets)):
        figure, axes = plt.subplots(figsize=(8, 3), layout="constrained")
        draw(axes)
        axes.set(ylim=(0, 115))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, loc="upper left")
        figure.savefig(PAGE.with_name(name), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
