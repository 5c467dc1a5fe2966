"""What was found and what was checked, over all the simulations of a run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

from npurt import NO_ENGINE, Finding, Place
from npusim.report.observed import Observed
from npusim.report.wording import count


@dataclass
class Verdict:
    """A finding that several simulations share is one, with their counts added up.

    `findings` has the errors as they came, and then the advice, costliest first.
    `first_seen_in` gives, for each of them, the index of the simulation that its details describe.
    """

    simulations: int
    findings: list[Finding] = field(default_factory=list)
    first_seen_in: list[int] = field(default_factory=list)
    suppressed: list[Finding] = field(default_factory=list)
    refused: Counter[tuple[str, Place]] = field(default_factory=Counter)
    tasks: int = 0
    streams: int = 0
    host_accesses: int = 0
    ignoring: int = 0  # how many simulations ignored their findings

    @property
    def errors(self) -> int:
        return sum(finding.severity == "error" for finding in self.findings)

    @property
    def outcome(self) -> str:
        advice = len(self.findings) - self.errors
        words = [count(self.errors, "error") if self.errors else "no errors"]
        if advice:
            words.append(count(advice, "piece of advice", "pieces of advice"))
        if self.suppressed:
            words.append(count(len(self.suppressed), "suppressed finding"))
        return ", ".join(words)

    @property
    def checked(self) -> str:
        among = f" in {self.simulations:,} simulations" if self.simulations > 1 else ""
        text = f"checked {count(self.tasks, 'device task')} on {count(self.streams, 'stream')}"
        if self.host_accesses:
            text += f" and {count(self.host_accesses, 'host access', 'host accesses')} to their memory"
        return text + among

    @property
    def warnings(self) -> list[str]:
        """The reasons why the absence of errors may mean little."""
        found = []
        if not self.tasks and not self.findings:
            found.append("no device task ran, so nothing was checked; did the program choose the CPU?")
        if self.ignoring:
            where = f" in {count(self.ignoring, 'simulation')}" if self.simulations > 1 else ""
            found.append(f"findings were ignored{where}, since on_finding is 'ignore'")
        for (name, place), times in self.refused.items():
            again = f" ({times:,} times)" if times > 1 else ""
            found.append(f"refused {name}, which is not simulated, at {place}{again}")
        return found


def judge(runs: Sequence[Observed]) -> Verdict:
    verdict = Verdict(len(runs))
    merged: dict[Hashable, tuple[Finding, int]] = {}
    for index, run in enumerate(runs):
        runtime = run.runtime
        with run.up_to_date():
            verdict.tasks += sum(run.activity.tasks_by_engine[:NO_ENGINE])
            verdict.streams += len({stream.handle for stream in run.activity.streams})
            verdict.host_accesses += runtime.checker.host_accesses
            if runtime.options.on_finding == "ignore":
                verdict.ignoring += 1
            verdict.refused.update(runtime.refused)
            for finding in runtime.findings.all():
                lines = frozenset((site.file, site.line) for site in finding.sites if not site.is_allocation)
                key = finding.kind, finding.severity, finding.suppressed, lines
                total, _ = merged.setdefault(key, (replace(finding, count=0, cost_ns=0), index))
                total.count += finding.count
                total.cost_ns += finding.cost_ns
    for finding, index in sorted(merged.values(), key=lambda entry: _rank(entry[0])):
        if finding.suppressed:
            verdict.suppressed.append(finding)
        else:
            verdict.findings.append(finding)
            verdict.first_seen_in.append(index)
    return verdict


def _rank(finding: Finding) -> tuple[int, int]:
    return (0, 0) if finding.severity == "error" else (1, -finding.cost_ns)
