"""Draws the drain rates as an SVG file. It runs in an environment of its own, which has matplotlib."""

import json
import sys

import matplotlib
from matplotlib.figure import Figure

INK = "#768390"  # on a transparent ground, this reads on both white and near black
STYLES: dict[str, dict[str, object]] = {
    "treadle": {"color": "#2f81f7"},
    "peer": {"color": "#8b949e"},
    "ceiling": {"fill": False, "edgecolor": INK, "linestyle": "--"},
}


def draw(path: str, stores: dict[str, list[tuple[str, str, float]]]) -> None:
    matplotlib.rcParams.update({"text.color": INK, "ytick.labelcolor": INK, "font.size": 11, "svg.hashsalt": "bench"})
    heights = [len(bars) for bars in stores.values()]
    figure = Figure(figsize=(8, 0.5 + 0.28 * sum(heights) + 0.45 * len(heights)), layout="constrained")
    figure.suptitle("Jobs a second through one worker process", fontweight="bold")
    panels = figure.subplots(len(stores), squeeze=False, sharex=True, height_ratios=heights)[:, 0]
    for panel, (store, bars) in zip(panels, stores.items(), strict=True):
        for name, kind, rate in sorted(bars, key=lambda bar: bar[2]):
            bar = panel.barh(f"{name} (ceiling)" if kind == "ceiling" else name, rate, height=0.7, **STYLES[kind])
            panel.bar_label(bar, [f"{float(f'{rate:.3g}'):,.0f}"], padding=4)
        panel.set_title(store, loc="left", fontweight="bold", fontsize=11)
        panel.set_xticks([])
        panel.margins(x=0.13)
        panel.tick_params(length=0)
        panel.spines[:].set_visible(False)
    figure.savefig(path, transparent=True, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw(sys.argv[1], json.load(sys.stdin))
