"""Finding, for a race, a smallest schedule in which it changes values."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import TypeVar

from npurt import Finding
from npusim.exploring.choices import ORDER, UNSEEN, Choice, Plan, Step
from npusim.exploring.results import Misread, Witness, finding_key
from npusim.exploring.steering import Run

Item = TypeVar("Item")

_CANDIDATES = 8
_SHRINK_TRIES = 64
_SHOWN_BYTES = 16


class WitnessFinder:
    """`examples` are the search's first run of each outcome. `on_unrepeatable` is told if reruns disagree."""

    def __init__(
        self,
        run: Callable[[Plan], Run],
        examples: Sequence[tuple[Plan, Run]],
        on_unrepeatable: Callable[[], None],
    ) -> None:
        self._run_afresh = run
        self._examples = examples
        self._on_unrepeatable = on_unrepeatable
        self._runs: dict[object, Run] = {}

    def find(self, finding: Finding) -> Witness | None:
        if finding.kind == "overlap":
            return None
        # A difference that the program shows is worth more than one that only a read saw.
        for must_show in (True, False):
            plan = next(
                (each for each in self._candidates(finding) if self._differs(each, finding, must_show)), None
            )
            if plan is not None and (not must_show or self._repeats(self._reference(plan, finding))):
                return self._build(plan, finding, must_show)
        return None

    def _repeats(self, plan: Plan) -> bool:
        """If not, every two runs differ, as when the program prints the time, and that proves nothing."""
        if self._run_afresh(plan).key == self._run(plan).key:
            return True
        self._on_unrepeatable()
        return False

    def _candidates(self, finding: Finding) -> Iterator[Plan]:
        """Schedules that reverse only this race, and then those that reverse others too, as it may need."""
        key = finding_key(finding)
        examples = list(
            islice(((plan, run) for plan, run in self._examples if key in run.key[1]), _CANDIDATES)
        )
        plans = [
            Plan(tuple(choice for choice in run.choices if choice.taken), plan.fatal)
            for plan, run in examples
        ]
        everywhere = frozenset(place for _, places in examples[0][1].key[1] for place in places)
        in_order = Plan(
            tuple(choice for choice in plans[0].departures if choice.kind != ORDER), plans[0].fatal
        )
        for plan in (in_order._replace(reverse_at=key[1]), *plans):
            run = self._run(plan)
            steps = (step for step in run.steps if step.choice.kind != ORDER or _reverses(step, finding, run))
            yield Plan(tuple(step.choice for step in steps), plan.fatal)
        for plan in (*plans, in_order._replace(reverse_at=everywhere)):
            yield Plan(tuple(step.choice for step in self._run(plan).steps), plan.fatal)

    def _run(self, plan: Plan) -> Run:
        key = frozenset((choice.key, choice.taken) for choice in plan.departures), plan.fatal, plan.reverse_at
        if key not in self._runs:
            self._runs[key] = self._run_afresh(plan._replace(explain=True))
        return self._runs[key]

    def _reference(self, plan: Plan, finding: Finding) -> Plan:
        """The same schedule with this race, and no other, going the way that the program's text suggests."""
        run = self._run(plan)
        kept = [step.choice for step in run.steps if not _reverses(step, finding, run)]
        if _is_from_backstop(finding):
            kept += (choice._replace(taken=1) for choice in run.choices if choice.kind == UNSEEN)
        return Plan(tuple(kept), plan.fatal)

    def _differs(self, plan: Plan, finding: Finding, must_show: bool) -> bool:
        run = self._run(plan)
        if finding_key(finding) not in run.key[1]:
            return False
        expected = self._run(self._reference(plan, finding))
        return run.key[0] != expected.key[0] if must_show else _misread(run, expected) is not None

    def _build(self, plan: Plan, finding: Finding, must_show: bool) -> Witness:
        fatal = plan.fatal

        def still_differs(departures: Sequence[Choice]) -> bool:
            return self._differs(Plan(tuple(departures), fatal), finding, must_show)

        plan = Plan(tuple(shrink(plan.departures, still_differs)), fatal)
        run, expected = self._run(plan), self._run(self._reference(plan, finding))
        assert run.outcome is not None and expected.outcome is not None
        steps = tuple(step.text for step in run.steps) or ("every task runs as late as it can",)
        return Witness(finding, steps, run.outcome, expected.outcome, _misread(run, expected))


def shrink(items: Sequence[Item], holds: Callable[[Sequence[Item]], bool]) -> list[Item]:
    """Drop ever smaller stretches of the items while `holds`, until no single one can go."""
    kept, tries = list(items), 0
    size = len(kept)
    while kept and tries < _SHRINK_TRIES:
        before, start = len(kept), 0
        while start < len(kept) and tries < _SHRINK_TRIES:
            rest = kept[:start] + kept[start + size :]
            tries += 1
            if holds(rest):
                kept = rest
            else:
                start += size
        if size == 1 and len(kept) == before:
            break
        size = max(1, min(size, len(kept)) // 2)
    return kept


def _is_from_backstop(finding: Finding) -> bool:
    """Such a finding is about a write by the host that no hook saw, so it names only the task."""
    return sum(not site.is_allocation for site in finding.sites) == 1


def _reverses(step: Step, finding: Finding, run: Run) -> bool:
    """Whether the step reverses this finding's race. A witness must not owe its wrong values to another."""
    if step.choice.kind != ORDER:
        return False
    _, places = finding_key(finding)
    if _is_from_backstop(finding):
        return step.places[0] in places
    # Of one stream's conflicting accesses, a finding names only the newest.
    owners = [others for _, others in run.key[1] if others == frozenset(step.places)]
    return places in owners if owners else step.places[1] in places


def _misread(run: Run, expected: Run) -> Misread | None:
    right = dict(expected.reads)
    for key, got in run.reads:
        wanted = right.get(key)
        if wanted is not None and wanted.place == got.place and wanted.digest != got.digest:
            pairs = enumerate(zip(got.start, wanted.start, strict=False))
            offset = next((index & ~3 for index, (a, b) in pairs if a != b), len(got.start))
            shown = slice(offset, offset + _SHOWN_BYTES)
            return Misread(got.place, offset, got.start[shown], wanted.start[shown])
    return None
