"""What the PyTorch backend needs to step in at a launch, and to keep signal handlers out of C++ code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from npusim._simulation.interrupts import deliver
from npusim._simulation.safe_points import must_not_raise, runs_users_code, under_noexcept

__all__ = ["before_launch", "deliver", "must_not_raise", "runs_users_code", "under_noexcept"]

#: Called before each launch, with the operator's name and arguments. Nearly always empty.
before_launch: list[Callable[[str, Sequence[Any]], None]] = []
