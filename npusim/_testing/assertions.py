"""Assertions on what happens within a block of code."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from npurt import (
    ADVICE_KINDS,
    ERROR_KINDS,
    ConfigError,
    Finding,
    HostStep,
    Instrument,
    Item,
    RaceError,
    current_runtime,
    sites,
    wait_causes,
)


class _WaitCounter(Instrument):
    """Counts the host's waits for the device, by their description."""

    def __init__(self) -> None:
        self.waits: Counter[str] = Counter()

    def traced(self, items: Sequence[Item]) -> None:
        for item in items:
            if isinstance(item, HostStep) and _waited_for_device(item):
                line = f"{item.name} at {sites.place(item.site)}"
                if (task := item.awaited) is not None:
                    line += f" waits for {task.op.name} at {sites.place(task.site)} on {task.stream}"
                self.waits[line] += 1


def _waited_for_device(step: HostStep) -> bool:
    if step.cause is None or step.cause is wait_causes.END_OF_SIMULATION:
        return False
    # A wait for the task queue counts only if the queue itself had to wait for the device.
    return not step.cause.for_submission or step.awaited is not None


@contextmanager
def assert_never_blocks() -> Iterator[None]:
    """Assert that the host never waits for the device in the block.

    A call that synchronises counts even if the device happened to be idle. `await npusim.wait()` does not.
    """
    __tracebackhide__ = True
    runtime = current_runtime()
    counter = _WaitCounter()
    with runtime.up_to_date():
        runtime.instruments.add(counter)
    try:
        yield
    finally:
        with runtime.up_to_date():
            runtime.instruments.remove(counter)
    if counter.waits:
        lines = (f"{line} ({times} times)" if times > 1 else line for line, times in counter.waits.items())
        raise AssertionError("\n  ".join(["the block makes the host wait for the device", *lines]))


@contextmanager
def assert_finding(kind: str, *, match: str = "") -> Iterator[list[Finding]]:
    """Assert that the block gives a finding of this kind, with `match` somewhere in its text.

    Those that it gives are then in the list, and are taken from the simulation: they neither raise nor fail
    the test. The block's work is completed at its end, as some findings need that, but the host learns nothing.
    """
    __tracebackhide__ = True
    if kind not in ERROR_KINDS + ADVICE_KINDS:
        raise ConfigError(f"{kind!r} is no kind of finding: {', '.join(ERROR_KINDS + ADVICE_KINDS)}")
    runtime = current_runtime()
    findings = runtime.findings
    before = {id(finding): finding.count for finding in findings.all()}
    expected: list[Finding] = []
    on_finding = findings.on_finding
    findings.on_finding = "collect"
    try:
        yield expected
        runtime.waits.complete_without_order()
    finally:
        findings.on_finding = on_finding
    others = []
    for finding in findings.all():
        new = finding.count - before.get(id(finding), 0)
        if new and finding.kind == kind and match in str(finding):
            expected.append(replace(finding, count=new))
            finding.count -= new
        elif new:
            others.append(finding)
    if not expected:
        headline = f"the block gives no {kind} finding"
        if match:
            headline += f" with {match!r} in it"
        if others:
            headline += ", but:"
        raise AssertionError("\n".join([headline, *map(str, others)]))
    for finding in others:
        if on_finding == "raise" and finding.severity == "error" and not finding.suppressed:
            raise RaceError(finding)
