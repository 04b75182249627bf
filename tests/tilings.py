"""Projections that take each kind of tiling on a Hopper of 132 multiprocessors."""

from typing import NamedTuple


class Shape(NamedTuple):
    tokens: int
    outputs: int
    columns: int
    second: int = 0  # a plain weight's outputs
    gated: bool = False


# None is a whole number of tiles, and some leave a pair of blocks one tile.
TILINGS = [
    Shape(500, 5136, 1152),
    Shape(520, 5136, 1152, 48),
    Shape(1030, 4112, 384, 48),
    Shape(129, 7184, 1152, gated=True),
    Shape(60, 5136, 3200, 48),
    Shape(250, 12304, 640, 48),
    Shape(1030, 4112, 384, gated=True),
    Shape(333, 2064, 8320),
    Shape(128, 4608, 2560, gated=True),
]
