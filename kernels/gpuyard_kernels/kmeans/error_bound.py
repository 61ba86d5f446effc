"""How far a float32 distance can be from the float64 one. docs/internals/kmeans.md derives it.

For a row y and a centroid c in the frame's fast space, the squared distance computed in float32 is within
`relative_error(columns) * (|y|^2 + |c|^2) + FLOOR` of the true one.
"""

# The largest coordinate is scaled to just under 2^48. Squares then sum without overflow, and detail that is
# 1e30 times smaller than the largest value can still be squared.
TOP_EXPONENT = 48
# Covers all that underflow can lose.
FLOOR = 2.0**-110


def relative_error(columns: int) -> float:
    roundings = (columns + columns / 8 + 32) * 2.0**-24
    return roundings / (1 - roundings)
