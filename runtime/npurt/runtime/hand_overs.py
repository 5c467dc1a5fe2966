"""Passing order from one thread to another: the first calls `send`, and the second `receive`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeAlias
from weakref import ref

from npurt.core.host import Knowledge
from npurt.runtime import turns
from npurt.runtime.current import runtimes_in_use
from npurt.runtime.runtime import Runtime

# What a thread knew in each simulation. A lock may keep one for ever, so it does not keep those alive.
HandOver: TypeAlias = Mapping["ref[Runtime]", Knowledge]


def send() -> HandOver:
    turns.note_hand_over()
    known = {}
    for runtime in runtimes_in_use():
        host = runtime.host
        runtime.waits.note_hand_over(host)
        known[ref(runtime)] = host.knowledge()
    return known


def receive(hand_over: HandOver) -> None:
    for reference, knowledge in hand_over.items():
        runtime = reference()
        if runtime is not None:
            runtime.host.receive(knowledge)


def note_end_of_job() -> None:
    """This thread is about to take an item from a queue, or to start or join another."""
    turns.note_end_of_job()
