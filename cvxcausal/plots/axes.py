"""What the plots share: colours, figure sizes, and labels that stay text."""

from collections.abc import Iterable, Sequence
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

# Okabe and Ito's colours, which stay distinct for colour-blind readers.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
GREY = "#777777"
_INCHES_PER_ROW = 0.19
_LONGEST_LABEL = 48


def colour(position: int) -> str:
    return COLOURS[position % len(COLOURS)]


def axes_for(ax: Axes | None, n_rows: int = 0) -> Axes:
    """Return `ax`, or new axes that are tall enough for `n_rows` labels."""
    if ax is None:
        height = max(4.0, 1.3 + _INCHES_PER_ROW * n_rows)
        _, ax = plt.subplots(figsize=(7, height), layout="constrained")
        ax.spines[["top", "right"]].set_visible(False)
    return ax


def label_axes(ax: Axes, x: str, y: str = "") -> None:
    ax.set_xlabel(x, parse_math=False)
    ax.set_ylabel(y, parse_math=False)


def label_rows(ax: Axes, names: Sequence[Any]) -> None:
    """Write one name for each row from the top, in a size at which they do not overlap."""
    points_per_row = 72 * ax.bbox.height / ax.figure.dpi / max(len(names), 1)
    size = min(9.0, 0.9 * points_per_row)
    ax.set_yticks(range(len(names)), map(_shortened, names), parse_math=False, fontsize=size)
    ax.set_ylim(len(names) - 0.4, -0.6)
    ax.grid(axis="y", color="0.92")
    ax.set_axisbelow(True)


def add_legend(ax: Axes, entries: Iterable[tuple[Any, str]]) -> None:
    """Put a legend above the axes, where it covers no data."""
    handles, labels = zip(*entries, strict=True)
    legend = ax.legend(
        handles,
        [" "] * len(labels),
        loc="lower left",
        bbox_to_anchor=(0, 1),
        ncols=4 if max(map(len, labels)) <= 11 else 2,
        frameon=False,
    )
    # Set afterwards, because matplotlib hides labels that start with an underscore.
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)


def _shortened(name: Any) -> str:
    text, half = str(name), _LONGEST_LABEL // 2
    return text if len(text) <= _LONGEST_LABEL else f"{text[: half - 1]}…{text[-half:]}"
