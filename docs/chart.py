"""Draws `performance.svg` from the first table of `performance.md`."""

from itertools import dropwhile, takewhile
from pathlib import Path

import matplotlib.pyplot as plt


def first_table(text: str) -> list[list[str]]:
    lines = takewhile(bool, dropwhile(lambda line: not line.startswith("|"), text.splitlines()))
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in lines][2:]


def main() -> None:
    page = Path(__file__).with_name("performance.md")
    rows = first_table(page.read_text(encoding="utf-8"))
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "vdc", "font.size": 9})
    figure, axes = plt.subplots(figsize=(8, 3), layout="constrained")
    for shift, column, name, colour in ((-0.2, 2, "vdcores", "#1f6fb2"), (0.2, 4, "tuned Inductor", "#b0b7bf")):
        shares = [100 * float(row[1]) / float(row[column]) for row in rows]
        bars = axes.bar([place + shift for place in range(len(rows))], shares, 0.4, label=name, color=colour)
        axes.bar_label(bars, fmt="%.0f")
    axes.set_xticks(range(len(rows)), [row[0] for row in rows])
    axes.set(ylim=(0, 105), ylabel="% of the floor's speed", title="One decode step on an H100, batch 1")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")
    figure.savefig(page.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
