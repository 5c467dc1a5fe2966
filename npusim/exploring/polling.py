"""Choosing what `query()` answers, in such a way that a loop which polls always ends."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from npurt import Place, Runtime, Task, sites
from npusim.exploring.choices import HOST_ACTOR, Choices, Kind
from npusim.exploring.ordering import MOST_DELAYS

# A loop may poll a new task each time, and must end too.
_MOST_FALSE_POLLS_OF_A_LINE = 256


@dataclass
class _Row:
    """False polls with no task issued between them."""

    # The id of the newest task when the row began.
    last_id: int
    polls: Counter[tuple[Task, Place]] = field(default_factory=Counter)
    # The numbers of the choices for polls that only repeat an earlier one of the row.
    repeated_choices: list[int] = field(default_factory=list)
    has_other_host_tasks: bool = False


class PollAnswers:
    def __init__(self, runtime: Runtime, choices: Choices) -> None:
        self._executor = runtime.executor
        self._choices = choices
        self._row = _Row(0)
        self._rows_of_task: Counter[Task] = Counter()
        self._choices_of_task: Counter[Task] = Counter()
        # For each line, how many false answers it has had since its last true one, not counting repeats.
        self._false_at: dict[Place, int] = {}

    def start_row(self) -> None:
        self._row = _Row(self._executor.last_id)

    def note_other_host_tasks(self) -> None:
        """Each further turn of a loop would multiply the orders of the trio tasks that run beside it."""
        self._row.has_other_host_tasks = True

    def choose(self, task: Task) -> bool:
        """The answer to a poll of an unfinished task."""
        if self._row.last_id != self._executor.last_id:
            self.start_row()
        row = self._row
        place = sites.place(sites.here())
        repeats = row.polls[task, place]
        false_at_line = self._false_at.pop(place, 0)

        most_repeats = 1 if row.has_other_host_tasks else MOST_DELAYS
        if repeats >= most_repeats:
            # This loop only waits, so the number of turns that it takes is no choice of its own.
            self._choices.chooser.withdraw_other_options(row.repeated_choices)
            return True
        if not repeats:
            self._rows_of_task[task] += 1
            if self._rows_of_task[task] > MOST_DELAYS or false_at_line >= _MOST_FALSE_POLLS_OF_A_LINE:
                self._choices.limits.add(f"the query() at {place} was made true, so that its loop would end")
                return True

        self._choices_of_task[task] += 1
        name = (task.id, self._choices_of_task[task])
        if self._choices.choose(Kind.POLL, name, (HOST_ACTOR, task.stream)):
            self._choices.describe(f"query() at {place} answers True")
            return True

        row.polls[task, place] += 1
        if repeats:
            row.repeated_choices.append(self._choices.chooser.made[-1].number)
        else:
            false_at_line += 1
        self._false_at[place] = false_at_line
        return False
