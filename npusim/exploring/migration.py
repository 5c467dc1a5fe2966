"""Finding the schedule that a version 1 token stands for.

A token counts its choices. Under version 1 only some `launch` kernels gave choices, mostly those with side
effects, and the token does not say which. Its fingerprint does tell whether a run was offered the same kinds of
choice. So the program is run with one set of kernels after another, the likeliest first, until it matches.

Two sets can have one fingerprint and give two outcomes, so more evidence is used:

- Sets are ranked by which kernels show a side effect. The outcome changes when such a kernel is called once
  more, on copies of its arrays.
- A token was made only for a new outcome. A set under which the token gives the outcome of a simpler schedule
  is taken only if no other matches.

That does not settle every case, and docs/testing.md says so.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import combinations
from typing import TypeAlias

from npusim.exploring.choices import KernelId, ScheduleSpec
from npusim.exploring.controlled_run import RunReport
from npusim.exploring.tokens import Token

MOST_TRIAL_RUNS = 256
# The launches of one line are told apart only if there are no more than this.
_MOST_SINGLE_LAUNCHES = 16

Kernels: TypeAlias = frozenset[KernelId]


class _OutOfTrialRuns(Exception):
    pass


def spec_of(token: Token, run: Callable[[ScheduleSpec], RunReport]) -> ScheduleSpec:
    """The token's schedule. `run` is called only for version 1. If no trial matches, nor will the replay."""
    if token.version > 1:
        return token.spec
    migration = _Migration(token, run)
    first_match = None
    with suppress(_OutOfTrialRuns):
        for spec in migration.candidates():
            if not migration.matches(spec):
                continue
            if not migration.has_kernels or migration.gives_new_outcome(spec):
                return spec
            first_match = first_match or spec
    return first_match or token.spec


class _Migration:
    def __init__(self, token: Token, run: Callable[[ScheduleSpec], RunReport]) -> None:
        self._token = token
        self._run_afresh = run
        self._reports: dict[ScheduleSpec, RunReport] = {}
        # The most launches that each line has made in any trial run.
        self._launches: Counter[KernelId] = Counter()

    @property
    def has_kernels(self) -> bool:
        return bool(self._launches)

    def matches(self, spec: ScheduleSpec) -> bool:
        report = self._run(spec)
        return report.met_all_departures and report.fingerprint == self._token.fingerprint

    def gives_new_outcome(self, spec: ScheduleSpec) -> bool:
        """Whether its outcome differs from those of the plain schedule, and of itself less its last departure."""
        simpler = [spec._replace(departures=(), pct=None), spec._replace(departures=spec.departures[:-1])]
        return all(self._run(each).key != self._run(spec).key for each in simpler if each != spec)

    def candidates(self) -> Iterator[ScheduleSpec]:
        with_all = self._token.spec._replace(varies_side_effects=True)
        report = self._run(with_all)
        # A run that crashed tells of no kernels, and has no outcome by which to rank them.
        if report.kernels:
            for kernels in self._sets_of_kernels():
                yield with_all._replace(only_kernels=kernels)
        yield with_all
        yield self._token.spec

    def _sets_of_kernels(self) -> Iterator[Kernels]:
        lines = list(self._launches)
        lines_with_effects = frozenset(filter(self._shows_side_effect, lines))
        launches_with_effects = frozenset(filter(self._shows_side_effect, self._split(lines_with_effects)))
        without_writes = frozenset(line for line in lines if not line.has_writes)
        yield launches_with_effects
        yield lines_with_effects
        yield lines_with_effects | without_writes
        yield without_writes
        yield frozenset()
        yield frozenset(lines)

        launches = self._split(frozenset(lines))
        for differences in range(1, len(launches) + 1):
            yield from _sets_near(lines_with_effects, lines, differences)
            yield from _sets_near(launches_with_effects, launches, differences)

    def _split(self, lines: Kernels) -> list[KernelId]:
        """The single launches of these lines. A line with one launch, or with too many, stands for them all."""
        launches = []
        for line, count in self._launches.items():
            if line not in lines:
                continue
            if 1 < count <= _MOST_SINGLE_LAUNCHES:
                launches += [line._replace(number=number) for number in range(count)]
            else:
                launches.append(line)
        return launches

    def _shows_side_effect(self, kernel: KernelId) -> bool:
        spec = self._token.spec
        return self._run(spec._replace(probed_kernel=kernel)).key != self._run(spec).key

    def _run(self, spec: ScheduleSpec) -> RunReport:
        if spec not in self._reports:
            if len(self._reports) == MOST_TRIAL_RUNS:
                raise _OutOfTrialRuns
            self._reports[spec] = self._run_afresh(spec)
            self._launches |= Counter(self._reports[spec].kernels)
        return self._reports[spec]


def _sets_near(likeliest: Kernels, kernels: Sequence[KernelId], differences: int) -> Iterator[Kernels]:
    """The sets that differ from the likeliest in so many kernels."""
    # Version 1 mostly gave choices to kernels that write nothing, and seldom to the others. So the kernels
    # for which the likeliest set says otherwise are changed first.
    ranked = sorted(kernels, key=lambda kernel: kernel.has_writes != (kernel in likeliest))
    for changed in combinations(ranked, differences):
        yield likeliest.symmetric_difference(changed)
