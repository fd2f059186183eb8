"""Plots the table of targets in docs/performance.md, so the plot has no figures of its own."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"


def main() -> None:
    pattern = r"^\| ([^|]+) \|[^|]+\| ([^|]+) \|[^|]+\| ([\d.]+)x[^|]*\| ([\d.]+)x[^|]*\|$"
    rows = re.findall(pattern, (DOCS / "performance.md").read_text(), re.MULTILINE)[::-1]
    labels = [f"{re.sub(', ms$', '', work)}, beside {peer}" for work, peer, *_ in rows]
    ratios, targets = ([float(row[column]) for row in rows] for column in (2, 3))
    axes = Figure((10, 0.33 * len(rows) + 0.8), layout="constrained").subplots()
    colours = [
        "tab:blue" if ratio >= target else "tab:orange"
        for ratio, target in zip(ratios, targets, strict=True)
    ]
    axes.barh(labels, ratios, color=colours)
    axes.plot(targets, labels, "k|", markersize=16, markeredgewidth=2, label="target")
    axes.set(xlabel="times as good as the peer")
    axes.legend(loc="lower right")
    axes.figure.savefig(DOCS / "targets.png")


if __name__ == "__main__":
    main()
