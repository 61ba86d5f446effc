"""A seeded run of faults against a whole stack, and a checker of the history that it leaves.

See docs/internals/fault-tolerance.md.
"""
