"""One run of a program under a plan: its simulations' schedulers, and what the search learns from it."""

from __future__ import annotations

import gc
import os
import random
import sys
import threading
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import xxhash

import npusim.torch
from npurt import RECORD, Finding, Place, Runtime, Site, Span, Task, current_runtime, regions, sites
from npusim._simulation import trio_private
from npusim.exploring import tokens, values
from npusim.exploring.choices import Choice, Chooser, Plan, Step
from npusim.exploring.results import FindingKey, Outcome, finding_key
from npusim.exploring.scheduler import Exploring
from npusim.torch._compat import importing

# A digest of the result and the output, and the error findings.
OutcomeKey: TypeAlias = tuple[int, frozenset[FindingKey]]

_KEPT_READS = 256
_KEPT_BYTES = 1 << 16
_FINGERPRINTED_TASKS = 2000


class Read(NamedTuple):
    """What a racing access read: a digest of all of it, and its first bytes."""

    place: Place
    digest: int
    start: bytes


class Run(NamedTuple):
    """`outcome` is None where the receiver has been given one with this key before.

    `cuts` says where choices were left out, `failed` labels the tasks that failed, and `strayed` tells that
    some departure of the plan was never met. `steps` and `reads` are filled in when the plan asks to explain.
    """

    key: OutcomeKey
    outcome: Outcome | None
    choices: Sequence[Choice]
    tasks: int = 0
    refused: Sequence[str] = ()
    cuts: Sequence[str] = ()
    failed: Sequence[int] = ()
    placement_matters: bool = True
    strayed: bool = False
    steps: Sequence[Step] = ()
    reads: Sequence[tuple[object, Read]] = ()


def outcome_key(outcome: Outcome) -> OutcomeKey:
    result = values.digest(outcome.value, (outcome.ending, outcome.status, outcome.error, outcome.stdout))
    return result, frozenset(map(finding_key, outcome.findings))


class Steering:
    """Force `schedule_for` on each simulation, run the program within `repeatably`, and then `conclude`."""

    def __init__(self, plan: Plan, on_choice: Callable[[Choice], None] | None = None) -> None:
        self.chooser = Chooser(plan, on_choice)
        self.schedulers: list[Exploring] = []
        self.cuts: set[str] = set()
        self.failed: set[int] = set()
        self.thread = threading.get_ident()
        self._reads: list[tuple[object, Read]] = []
        # How many choices had been made when the program ended, and the last task of each simulation.
        self._end: tuple[int, list[int]] | None = None

    def schedule_for(self, runtime: Runtime) -> Exploring:
        """This overrides a schedule that the program names itself, which would leave nothing to explore."""
        self.schedulers.append(Exploring(runtime, self))
        return self.schedulers[-1]

    @contextmanager
    def repeatably(self) -> Iterator[None]:
        """Pin what else differs between two runs.

        That is the global generators, when cycles of tensors are freed, and the order of trio's tasks on any clock.
        """
        seed_generators()
        try:
            with no_collection(), trio_private.order_tasks_with(_shuffle):
                yield
        finally:
            for scheduler in self.schedulers:
                if scheduler.placement is not None:
                    scheduler.placement.close()

    def note_other_thread(self) -> None:
        # A thread that Python did not start is autograd's, which works only while its caller waits.
        if type(threading.current_thread()).__name__ != "_DummyThread":
            self.cuts.add("another OS thread issued device work, and the order of threads is not varied")

    def note_read(self, key: object, site: Site, spans: Sequence[Span]) -> None:
        if len(self._reads) < _KEPT_READS:
            for number, span in enumerate(spans):
                data = _bytes_of(span)
                read = Read(sites.place(site), xxhash.xxh3_64_intdigest(data), data[:_KEPT_BYTES])
                self._reads.append(((key, number), read))

    def end_program(self) -> None:
        """Leave what follows out of the fingerprint: reading the result, reporting and debugging issue tasks too."""
        self._end = self._end or (
            len(self.chooser.made),
            [each.runtime.executor.last_id for each in self.schedulers],
        )

    def findings(self) -> tuple[Finding, ...]:
        """Those that are errors."""
        found = (finding for each in self.schedulers for finding in each.runtime.findings.all())
        return tuple(finding for finding in found if finding.severity == "error" and not finding.suppressed)

    def fingerprint(self) -> int:
        """Of the choices that were offered and the tasks that were issued, but not of lines or values."""
        self.end_program()
        assert self._end is not None
        choices, last_ids = self._end
        described: list[object] = [choice.kind for choice in self.chooser.made[:choices]]
        for scheduler, last_id in zip(self.schedulers, last_ids, strict=False):
            # Records are left out, as frees issue some, and which tensors die at the end depends on the caller.
            tasks = [
                (item.id, item.op.name, item.op.nbytes, item.stream.handle)
                for item in scheduler.runtime.trace.items()
                if isinstance(item, Task) and item.op is not RECORD and item.id <= last_id
            ]
            described += sorted(tasks)[-_FINGERPRINTED_TASKS:]
        return xxhash.xxh32_intdigest(repr(described).encode()) or tokens.NO_FINGERPRINT + 1

    def conclude(self, outcome: Outcome, known: Container[OutcomeKey] = ()) -> Run:
        """The account of the run. The outcome is left out if its key is `known`."""
        chooser, schedulers = self.chooser, self.schedulers
        key = outcome_key(outcome)
        is_wanted = chooser.plan.explain or key not in known
        if is_wanted:
            outcome.token = tokens.encode(chooser.plan, chooser.made, self.fingerprint())
        has_raced = any(scheduler.has_raced for scheduler in schedulers)
        placement_matters = bool(has_raced or outcome.findings or self.failed) or any(
            scheduler.placement.matters for scheduler in schedulers if scheduler.placement
        )
        if placement_matters and any(scheduler.hurried for scheduler in schedulers):
            self.cuts.add("a freed block was held for so long that it was let come free")
        if has_raced and any(scheduler.has_run_ahead for scheduler in schedulers):
            self.cuts.add("an operator had to be run at its issue to learn its shape, ahead of racing work")
        return Run(
            key,
            outcome if is_wanted else None,
            chooser.made,
            sum(scheduler.runtime.executor.last_id for scheduler in schedulers),
            [f"{name} at {place}" for each in schedulers for name, place in each.runtime.refused],
            sorted(self.cuts),
            sorted(self.failed),
            placement_matters,
            bool(chooser.unmet),
            chooser.steps,
            self._reads,
        )


def _shuffle(host_tasks: list[Any]) -> None:
    current_runtime().schedule.shuffle(host_tasks)


@contextmanager
def no_collection() -> Iterator[None]:
    collects = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collects:
            gc.enable()


def seed_generators() -> None:
    random.seed(0)
    np.random.seed(0)
    if torch_random := sys.modules.get("torch.random"):
        torch_random.default_generator.manual_seed(0)
    if generators := sys.modules.get("npusim.torch._backend.generators"):
        generators.default_generator.cache_clear()


def fixed_hashes() -> dict[str, str]:
    """An environment for new processes, in all of which a set of strings has one order."""
    return {"PYTHONHASHSEED": "0", **os.environ}


def prepare_process(spelling: str | None) -> None:
    """For a process that exists to run the program: make it alike whether or not a run has imported torch yet."""
    npusim.torch.install_on_import(spelling)
    if spelling is not None:
        npusim.torch.install()
    seed_generators()
    importing.after_import(
        "torch.random", lambda: sys.modules["torch.random"].default_generator.manual_seed(0)
    )


@contextmanager
def generators_kept() -> Iterator[None]:
    """Leave the caller's global generators as they were."""
    torch = sys.modules.get("torch")
    states = random.getstate(), np.random.get_state(), torch and torch.default_generator.get_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        if torch:
            torch.default_generator.set_state(states[2])


def _bytes_of(span: Span) -> bytes:
    allocation, region = span
    data = allocation.bytes()
    starts, ends = (edges - allocation.address for edges in regions.runs(region))
    return b"".join(
        data[start:end].tobytes() for start, end in zip(starts.tolist(), ends.tolist(), strict=True)
    )
