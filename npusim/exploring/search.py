"""The two searches. Plans are made and their runs are read in one fixed order, whoever runs them."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Literal, TypeAlias, get_args

import xxhash

from npurt import ConfigError
from npusim.exploring.choices import FREE, UNSEEN, Lottery, Plan
from npusim.exploring.results import Exploration, Outcome, counted
from npusim.exploring.steering import OutcomeKey, Run
from npusim.exploring.tokens import MAX_DEPTH
from npusim.exploring.witnesses import WitnessFinder

Strategy: TypeAlias = Literal["exhaustive", "pct"]
# Takes plans from a queue until it is empty and gives their runs in order. The queue grows meanwhile.
Engine: TypeAlias = Callable[[deque[Plan]], Generator[tuple[Plan, Run], None, None]]

_PCT_AHEAD = 1 << 16
_UNREPEATABLE = (
    "the program does not repeat itself under one schedule (threads, the wall clock or kept state?)"
)


@dataclass(frozen=True)
class Settings:
    """`schedules` bounds the runs of the search. With `until_failure` it stops at the first that fails."""

    strategy: Strategy = "exhaustive"
    schedules: int = 1000
    seed: int = 0
    depth: int = 3
    until_failure: bool = False

    def __post_init__(self) -> None:
        if self.strategy not in get_args(Strategy):
            raise ConfigError(
                f"strategy must be one of {', '.join(get_args(Strategy))}, not {self.strategy!r}"
            )
        check_count("schedules", self.schedules, 1, 1 << 62)
        check_count("seed", self.seed, -(1 << 64), 1 << 64)
        check_count("depth", self.depth, 1, MAX_DEPTH)


def check_count(name: str, value: object, least: int, most: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise ConfigError(f"{name} must be a whole number from {least} to {most}, not {value!r}")


def check_timeout(seconds: object) -> None:
    if seconds is not None and (
        isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds > 0
    ):
        raise ConfigError(f"timeout must be a number of seconds above 0, not {seconds!r}")


def one_by_one(run: Callable[[Plan], Run]) -> Engine:
    def engine(queue: deque[Plan]) -> Generator[tuple[Plan, Run], None, None]:
        while queue:
            plan = queue.popleft()
            yield plan, run(plan)

    return engine


class Search:
    """`result` is kept up to date, so it holds all that was found even if `run` is interrupted."""

    def __init__(
        self, engine: Engine, settings: Settings, on_progress: Callable[[Search], None] | None = None
    ) -> None:
        self.result = Exploration()
        self.planned = 0
        self._engine = engine
        self._settings = settings
        self._on_progress = on_progress
        self._queue: deque[Plan] = deque()
        self._outcomes: dict[OutcomeKey, Outcome] = {}
        self._examples: list[tuple[Plan, Run]] = []
        self._fatal: tuple[int, ...] = ()
        # Plans that only move blocks, kept back until some run shows that this can matter.
        self._parked: list[Plan] | None = []
        self._lotteries: Iterator[Plan] | None = None

    def run(self) -> Exploration:
        settings, result = self._settings, self.result
        self._admit(Plan())
        with closing(self._engine(self._queue)) as runs:
            for plan, run in runs:
                outcome = self._record(plan, run)
                (self._branch if settings.strategy == "exhaustive" else self._draw)(plan, run)
                if self._on_progress is not None:
                    self._on_progress(self)
                if settings.until_failure and outcome.failed and result.schedules < self.planned:
                    self.limit("it stopped at the first failure")
                    break
        finder = WitnessFinder(self._run_for_witness, self._examples, lambda: self.limit(_UNREPEATABLE))
        for finding in result.findings:
            if witness := finder.find(finding):
                result.witnesses.append(witness)
        return result

    @property
    def expected(self) -> int:
        """How many schedules will be run, for all that is known now."""
        return self.planned if self._lotteries is None else self._settings.schedules

    def limit(self, reason: str) -> None:
        if reason not in self.result.limits:
            self.result.limits.append(reason)

    def _record(self, plan: Plan, run: Run) -> Outcome:
        result = self.result
        result.schedules += 1
        result.tasks += run.tasks
        outcome = self._outcomes.get(run.key)
        if outcome is None:
            assert run.outcome is not None
            outcome = self._outcomes[run.key] = run.outcome
            outcome.first = result.schedules
            result.outcomes.append(outcome)
            if outcome.findings:
                self._examples.append((plan, run))
        outcome.count += 1
        result.refused += (call for call in run.refused if call not in result.refused)
        for reason in run.cuts:
            self.limit(reason)
        if run.strayed:
            self.limit(_UNREPEATABLE)
        return outcome

    def _admit(self, plan: Plan) -> bool:
        if self.planned == self._settings.schedules:
            self.limit(f"it reached its limit of {counted(self.planned, 'schedule')}")
            return False
        self.planned += 1
        self._queue.append(plan)
        return True

    def _has_new_failures(self, run: Run) -> bool:
        """Only a run can tell that a task fails, and so conflicts with more than its bytes say."""
        new = [label for label in run.failed if label not in self._fatal]
        self._fatal += tuple(new)
        return bool(new)

    def _branch(self, plan: Plan, run: Run) -> None:
        """Breadth first: the schedules with the fewest departures show most bugs, and are the simplest."""
        if self._has_new_failures(run):
            self._admit(Plan(fatal=self._fatal))
        if plan.fatal != self._fatal:
            return
        if run.placement_matters and self._parked is not None:
            parked, self._parked = self._parked, None
        else:
            parked = []
        start = plan.departures[-1].number + 1 if plan.departures else 0
        for choice in run.choices[start:]:
            for taken in range(1, choice.options):
                child = Plan((*plan.departures, choice._replace(taken=taken)), plan.fatal)
                if self._parked is not None and choice.kind in (FREE, UNSEEN):
                    if len(self._parked) < self._settings.schedules:
                        self._parked.append(child)
                elif not self._admit(child):
                    return
        for child in parked:
            self._admit(child)

    def _draw(self, plan: Plan, run: Run) -> None:
        """The first run is the plain schedule, which tells how many choices there are."""
        if self._lotteries is None:
            if not self._has_new_failures(run) and not run.choices:
                return
            self.limit("it was a random sample")
            lotteries = _lotteries(self._settings, max(len(run.choices), 1))
            self._lotteries = (Plan(fatal=self._fatal, lottery=lottery) for lottery in lotteries)
        for child in islice(self._lotteries, _PCT_AHEAD - (self.planned - self.result.schedules)):
            self._admit(child)

    def _run_for_witness(self, plan: Plan) -> Run:
        ((_, run),) = self._engine(deque([plan]))
        self.result.witness_runs += 1
        if self._on_progress is not None:
            self._on_progress(self)
        return run


def _lotteries(settings: Settings, length: int) -> Iterator[Lottery]:
    """Each depth takes its turn, since a needless change of priority can hide a shallower bug."""
    for number in range(settings.schedules - 1):
        seed = xxhash.xxh32_intdigest(f"{settings.seed} {number}".encode())
        yield Lottery(seed, 1 + number % settings.depth, length)
