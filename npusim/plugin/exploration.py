"""Exploring a test: it is run unreported under many schedules, each with fresh fixtures."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import pytest

from npusim.exploring import tokens
from npusim.exploring.choices import ScheduleSpec
from npusim.exploring.controlled_run import ControlledRun, RunReport
from npusim.exploring.results import Outcome
from npusim.exploring.search import Search, Settings, one_by_one


class TrialRun(NamedTuple):
    """An unreported run in progress."""

    controlled: ControlledRun
    outcome: Outcome


class Conclusion(NamedTuple):
    """The schedule for the run that is reported. `failure` is the search's report, if it found any."""

    spec: ScheduleSpec
    schedules: int = 0
    limits: tuple[str, ...] = ()
    failure: str | None = None


TRIAL_RUN = pytest.StashKey[TrialRun]()
CONCLUSION = pytest.StashKey[Conclusion]()

_REPORTING_HOOKS = (
    "pytest_runtest_logstart",
    "pytest_runtest_logreport",
    "pytest_runtest_logfinish",
    "pytest_warning_recorded",
    "pytest_exception_interact",
)


def explore_test(item: pytest.Function, settings: Settings) -> Conclusion:
    with _trial_runs(item) as run:
        result = Search(one_by_one(run), settings).run()
    if not result.failed:
        return Conclusion(ScheduleSpec(), result.schedules, tuple(result.limits))
    if result.witnesses:
        token = result.witnesses[0].token
    else:
        token = next(outcome.token for outcome in result.outcomes if outcome.failed)
    failure = f"{result}\nTo repeat it, run this test with --npusim-replay {token}"
    return Conclusion(tokens.decode(token).spec, result.schedules, failure=failure)


@contextmanager
def _trial_runs(item: pytest.Function) -> Iterator[Callable[[ScheduleSpec], RunReport]]:
    """Give a function that runs the test. No plugin hears of those runs, and no debugger stops at a failure."""
    config = item.config
    plugins = config.pluginmanager
    properties = list(item.user_properties)
    # Wrappers give each run its own time-out and warning filters. A plugin that reruns tests must stay out.
    other_runners = [
        each.plugin
        for each in config.hook.pytest_runtest_protocol.get_hookimpls()
        if not (each.wrapper or each.hookwrapper or each.plugin_name == "runner")
    ]
    run_protocol = plugins.subset_hook_caller("pytest_runtest_protocol", remove_plugins=other_runners)

    def run(spec: ScheduleSpec) -> RunReport:
        trial = item.stash[TRIAL_RUN] = TrialRun(ControlledRun(spec), Outcome())
        try:
            # With its parent as what comes next, only the test's own fixtures are torn down.
            run_protocol(item=item, nextitem=item.parent)
        finally:
            del item.stash[TRIAL_RUN]
        item._report_sections.clear()
        item.user_properties[:] = properties
        if vars(item).pop("_instance", None) is not None:
            item.obj = None  # A method gets a new instance of its class, as another test would.
        trial.outcome.findings = trial.controlled.error_findings()
        return trial.controlled.report(trial.outcome)

    with pytest.MonkeyPatch.context() as patch:
        for name in _REPORTING_HOOKS:
            patch.setattr(config.hook, name, plugins.subset_hook_caller(name, plugins.get_plugins()))
        yield run
