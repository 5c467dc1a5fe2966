"""Finding the schedule that a version 1 token stands for.

A token counts its choices. Under version 1 only some `launch` kernels gave choices, mostly those with side
effects, and the token does not say which. Its fingerprint does tell whether a run was offered the same kinds of
choice. So the program is run with one set of kernels after another, the likeliest first, until it matches.

Two sets can have one fingerprint. The sets are therefore ranked by which kernels show a side effect: the
outcome changes when such a kernel is called once more, or not at all, while the bytes stay the same.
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
    with suppress(_OutOfTrialRuns):
        for kernels in migration.candidates():
            if migration.matches(kernels):
                return migration.spec_for(kernels)
    return token.spec


class _Migration:
    def __init__(self, token: Token, run: Callable[[ScheduleSpec], RunReport]) -> None:
        self._token = token
        self._run_afresh = run
        self._reports: dict[ScheduleSpec, RunReport] = {}
        # The most launches that each line has made in any trial run.
        self._launches: Counter[KernelId] = Counter()

    def spec_for(self, kernels: Kernels | None) -> ScheduleSpec:
        """The token's schedule if these kernels give choices. None stands for all."""
        if kernels is not None and not kernels:
            return self._token.spec
        return self._token.spec._replace(varies_side_effects=True, only_kernels=kernels)

    def matches(self, kernels: Kernels | None) -> bool:
        report = self._run(self.spec_for(kernels))
        return report.met_all_departures and report.fingerprint == self._token.fingerprint

    def candidates(self) -> Iterator[Kernels | None]:
        yield None
        yield frozenset()

        lines = list(self._launches)
        lines_with_effects = frozenset(filter(self._shows_side_effect, lines))
        launches_with_effects = frozenset(filter(self._shows_side_effect, self._split(lines_with_effects)))
        without_writes = frozenset(line for line in lines if not line.has_writes)
        yield launches_with_effects
        yield lines_with_effects
        yield lines_with_effects | without_writes
        yield without_writes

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
