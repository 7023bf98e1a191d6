"""A bar chart of a benchmark's ratios."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure


def draw_ratios(ratios: Mapping[str, float], title: str, measure: str, path: Path) -> None:
    """One bar for each name, the longest first, and a line at 1."""
    names = sorted(ratios, key=ratios.__getitem__)
    # Names are drawn as they are, and the same figures give the same file.
    with rc_context({"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}):
        figure = Figure((7.5, 1.1 + 0.21 * len(names)), layout="constrained")
        axes = figure.subplots()
        values = [ratios[name] for name in names]
        bars = axes.barh(names, values, color=["#2a7ab0" if x >= 1 else "#c8553d" for x in values])
        axes.bar_label(bars, fmt="{:.1f}x", padding=3)
        axes.axvline(1, color="#333333", linewidth=0.8, linestyle="--")
        axes.set(xlabel=measure, ymargin=0.01, xmargin=0.08)
        axes.spines[["top", "right"]].set_visible(False)
        figure.suptitle(title, fontsize=10)
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
