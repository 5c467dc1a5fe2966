"""A schedule as a sequence of choices, and the ways of making them.

Note [Option 0]
Option 0 of every choice is the plain one: racing accesses go in the order of issue, a poll is false, a freed
block stays held, and the oldest host task goes first. A schedule is thus told by its few departures from
that, and shrunk by dropping them.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from random import Random
from typing import NamedTuple

from npurt import Place, Site, Task, sites

# The kinds of choice. Tokens depend on these numbers.
ORDER = 0  # which of two racing accesses goes first
POLL = 1  # what `query()` answers
FREE = 2  # whether an allocator finds its event complete
UNSEEN = 3  # whether uploads run at once, ahead of the host's writes that no hook sees
HOST_TASK = 4  # which trio task steps next
WAKE = 5  # which awaited task or deadline comes next
EFFECT = 6  # when a task runs whose effect goes beyond its bytes, as a failure does

HOST = "host"


class Choice(NamedTuple):
    """`number` counts the choices of one run, while `key` names the same choice in any run."""

    number: int
    key: int
    kind: int
    options: int
    taken: int


class Lottery(NamedTuple):
    """A PCT schedule: its seed, the depth of bug that it is for, and about how many choices it will make."""

    seed: int
    depth: int
    length: int


class Plan(NamedTuple):
    """How to run one schedule.

    `departures` are matched by key or, from a token, by number. `fatal` labels the tasks that are known to
    fail. Races whose later access is at one of `reverse_at` are all reversed.
    """

    departures: tuple[Choice, ...] = ()
    fatal: tuple[int, ...] = ()
    lottery: Lottery | None = None
    by_number: bool = False
    reverse_at: frozenset[Place] = frozenset()
    explain: bool = False


class Event(NamedTuple):
    """Something that a task, a host task or the host does, as a choice's description needs it."""

    actor: object
    name: str
    site: Site | None

    @classmethod
    def of(cls, task: Task) -> Event:
        return cls(task.stream, task.op.name, task.site)

    def __str__(self) -> str:
        where = f" at {sites.place(self.site)}" if self.site else ""
        return f"{self.name}{where}" + ("" if self.actor is HOST else f" on {self.actor}")


class Step(NamedTuple):
    """A departure in words. One that reverses a race has the `places` of its earlier and later access."""

    choice: Choice
    text: str
    places: tuple[Place, ...] = ()


class Chooser:
    """Makes the choices of one run as its plan says, and keeps them. `on_choice` hears of each at once."""

    def __init__(self, plan: Plan, on_choice: Callable[[Choice], None] | None = None) -> None:
        self.plan = plan
        self.made: list[Choice] = []
        self.steps: list[Step] = []
        self.unmet = {
            choice.number if plan.by_number else choice.key: choice.taken for choice in plan.departures
        }
        self._priorities = Priorities(plan.lottery) if plan.lottery else None
        self._on_choice = on_choice

    def choose(self, kind: int, key: int, actors: Sequence[Hashable], later: Site | None = None) -> int:
        """Take one option. `actors` says who goes first under each, and `later` is a race's second line."""
        number = len(self.made)
        if self._priorities is not None:
            taken = self._priorities.pick(number, actors)
        elif later is not None and self.plan.reverse_at:
            taken = sites.place(later) in self.plan.reverse_at
        else:
            taken = min(self.unmet.pop(number if self.plan.by_number else key, 0), len(actors) - 1)
        choice = Choice(number, key, kind, len(actors), taken)
        self.made.append(choice)
        if self._on_choice is not None:
            self._on_choice(choice)
        return taken

    def describe(self, text: str, *racing: Event) -> None:
        """Put the newest choice into words."""
        places = tuple(sites.place(event.site) for event in racing if event.site)
        self.steps.append(Step(self.made[-1], text, places))

    def close(self, numbers: Sequence[int]) -> None:
        """Withdraw the other options of choices that have turned out to lead nowhere new."""
        for number in numbers:
            self.made[number] = self.made[number]._replace(options=1)


class Priorities:
    """Probabilistic concurrency testing (Burckhardt et al., ASPLOS 2010).

    Streams, the host and its tasks get random priorities, and the highest goes first. At `depth - 1` random
    moments, the one about to go drops to the bottom. Unlike in the paper, only choices count as steps, so
    the chance of meeting a bug does not fall with the work that races nothing.
    """

    def __init__(self, lottery: Lottery) -> None:
        # Only `random()` is used: Python promises the same sequence of it in every version.
        self._draw = Random(lottery.seed).random
        self._changes = {int(self._draw() * lottery.length) for _ in range(lottery.depth - 1)}
        self._ranks: dict[Hashable, float] = {}

    def pick(self, number: int, actors: Sequence[Hashable]) -> int:
        ranks = self._ranks
        for actor in actors:
            if actor not in ranks:
                ranks[actor] = self._draw()
        if number in self._changes:
            ranks[max(actors, key=ranks.__getitem__)] = -1 - number
        return actors.index(max(actors, key=ranks.__getitem__))
