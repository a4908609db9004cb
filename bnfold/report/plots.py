"""Inline SVG plots with a logarithmic axis."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 960, 280, 50, 12, 34
# Pruned channels reach far below everything else, and would flatten the plot.
_MAX_DECADES = 12


@dataclass(frozen=True)
class Mark:
    """A bar, or a dot if both ends are equal. The tooltip is markup."""

    low: float
    high: float
    tooltip: str


def log_plot(columns: Sequence[tuple[Mark, Mark]], caption: str) -> str:
    ends = [end for pair in columns for mark in pair for end in (mark.low, mark.high)]
    decades = [math.log10(end) for end in ends if 0 < end < math.inf] or [0]
    top = math.floor(max(decades)) + 1
    bottom = max(math.floor(min(decades)), top - _MAX_DECADES)

    def y(value: float) -> float:
        decade = min(max(math.log10(value), bottom), top) if value > 0 else bottom
        return _TOP + (top - decade) / (top - bottom) * (_HEIGHT - _TOP - _BOTTOM)

    shapes = []
    for decade in range(bottom, top + 1):
        level = y(10.0**decade)
        shapes.append(
            f'<path class="grid" d="M{_LEFT} {level:.1f}H{_WIDTH}"/>'
            f'<text x="{_LEFT - 6}" y="{level + 4:.1f}" text-anchor="end">1e{decade}</text>'
        )
    step = (_WIDTH - _LEFT) / len(columns)
    thickness = min(max(step / 3, 2), 7)
    for index, pair in enumerate(columns):
        for mark, style, side in zip(pair, ("first", "second"), (1, -1), strict=True):
            x = _LEFT + (index + 0.5) * step + side * thickness / 2
            shapes.append(
                f'<path class="{style}" d="M{x:.1f} {y(mark.low):.1f}V{y(mark.high):.1f}" '
                f'stroke-width="{thickness:.1f}" stroke-linecap="round">'
                f"<title>{mark.tooltip}</title></path>"
            )
    shapes.append(f'<text x="{_WIDTH / 2}" y="{_HEIGHT - 8}" text-anchor="middle">{caption}</text>')
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img">{"".join(shapes)}</svg>'
