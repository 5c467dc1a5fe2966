"""Assertions on order. They judge by happens-before, so their verdicts are the same in every schedule."""

from npusim._testing.assertions import assert_finding, assert_never_blocks
from npusim._testing.order import Work, assert_happens_before, assert_may_overlap, work

__all__ = [
    "Work",
    "assert_finding",
    "assert_happens_before",
    "assert_may_overlap",
    "assert_never_blocks",
    "work",
]
