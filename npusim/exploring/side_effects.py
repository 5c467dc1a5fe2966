"""Users' kernels, which may do more than their `reads` and `writes` say.

Note [Side effects]
A kernel is a Python function. Unless `launch` was given `pure=True`, it may print, or use an object that
another kernel or the host changes, and nothing tells whether it does. So any two such kernels conflict.

They conflict with the host's own code too, but no hook sees that code, and a kernel could run between any two
of its steps. Only the two extremes are tried: all such kernels run as soon as they are issued, or all run as
late as they can. The search therefore never calls itself complete once one has been queued.

These orders are many, and most change nothing. Fixing the order of two kernels can also fix that of a race
among the tasks around them. So a search first runs the schedules in which side effects give no choice, which
hold every order of the races, and spends what is left of its budget on those in which they do.
"""

from __future__ import annotations

from npurt import Task, sites
from npusim.exploring import version_1
from npusim.exploring.choices import HOST_ACTOR, Choices, Kind
from npusim.exploring.conflicts import Conflicts


class SideEffects:
    def __init__(self, choices: Choices, conflicts: Conflicts) -> None:
        # Whether a kernel that may have side effects has been queued.
        self.are_possible = False
        self._choices = choices
        self._conflicts = conflicts
        self._run_at_once: bool | None = None

    def note_issue(self, task: Task) -> bool:
        """Return whether the task is a kernel that has been chosen to run at once."""
        command = task.command
        if command is None or command.action is None or not command.has_other_effects:
            return False
        if not self.are_possible:
            self.are_possible = True
            self._choices.limits.add(
                f"kernels such as the one at {sites.place(task.site)} may have side effects, and only some of "
                "their orders were tried (give launch() pure=True if a kernel touches only its reads and writes)"
            )
        spec = self._choices.spec
        if not spec.varies_side_effects or (spec.is_version_1 and not version_1.gives_choices(command)):
            return False
        self._conflicts.add_side_effects(task)
        return self._choose_to_run_at_once(task)

    def _choose_to_run_at_once(self, task: Task) -> bool:
        if self._run_at_once is None:
            self._run_at_once = bool(self._choices.choose(Kind.EFFECT, (), (HOST_ACTOR, task.stream)))
            if self._run_at_once:
                self._choices.describe("every kernel that may have side effects runs as soon as it is issued")
        return self._run_at_once
