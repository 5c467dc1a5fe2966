"""The plugin's hooks, for a suite that uses the simulator."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import pytest
import trio

import npusim.torch
from npurt import ConfigError, Supervisor, entered
from npusim._simulation.simulation import Simulation, current_simulation
from npusim.exploring.replaying import Replay
from npusim.exploring.running import note_error
from npusim.exploring.steering import Steering
from npusim.plugin import asks_for_simulation
from npusim.plugin.exploration import CONCLUSION, REHEARSAL, explore_test
from npusim.plugin.options import Wishes, command_line, wishes_of
from npusim.plugin.trial import Books, Trial, has_failed
from npusim.report.wording import count

_SHARED_OPTIONS = ("profile", "devices", "memory", "schedule", "seed", "on_finding", "suppress")


class Session:
    """Under `--npusim`, tests that ask for no simulation of their own share one, as they would share a GPU.

    That is what lets a module's or a fixture's streams and tensors serve many tests.
    """

    def __init__(self, config: pytest.Config) -> None:
        self._stack = ExitStack()
        self._shared: Books | None = None
        self._trial: Trial | None = None
        self._account: dict[str, Any] = {}
        config.add_cleanup(self._stack.close)
        try:
            self._spelling, self._options = command_line(config)
            if config.known_args_namespace.npusim:
                self._share_a_simulation()
            if self._shared or self._spelling:
                npusim.torch.install_on_import(self._spelling)
        except ConfigError as error:
            raise pytest.UsageError(f"npusim: {error}") from None

    def _share_a_simulation(self) -> None:
        self._stack.close()
        defaults = {name: self._options.get(name) for name in _SHARED_OPTIONS}
        self._shared = Books(self._stack.enter_context(Supervisor(**defaults)))

    def pytest_report_header(self) -> str | None:
        if self._shared is None:
            return None
        runtime = self._shared.supervisor.default_runtime()
        spelling = f", as torch.{self._spelling}" if self._spelling else ""
        return (
            f"npusim: {count(runtime.devices.count, 'simulated device')} of {runtime.profile.name}{spelling}"
        )

    def _wishes(self, item: pytest.Item) -> Wishes | None:
        """None for a test with no simulation of its own."""
        is_steered = self._shared is not None and bool({"schedules", "replay"} & self._options.keys())
        return wishes_of(item, self._options) if is_steered or asks_for_simulation(item) else None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        """Explore, and leave it to pytest to run and report the test once, under the schedule that says most."""
        wishes = None
        with suppress(ConfigError):  # The test's setup reports it.
            wishes = self._wishes(item)
        # Other kinds of test may not bear a second run: a doctest loses its globals.
        if wishes and wishes.search and isinstance(item, pytest.Function) and REHEARSAL not in item.stash:
            item.stash[CONCLUSION] = explore_test(item, wishes.search)
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        try:
            wishes = self._wishes(item)
        except ConfigError as error:
            raise pytest.fail.Exception(f"npusim: {error}", pytrace=False) from None
        if wishes is not None:
            self._trial = Trial(wishes.defaults, _steering(item, wishes))
        if asks_for_simulation(item):
            _give_trio_the_clock(item)

    def pytest_sessionfinish(self) -> None:
        if self._trial is not None:  # The run was interrupted.
            self._trial.close()

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, Any, Any]:
        if self._trial is None or fixturedef.scope == "function":
            return (yield)
        with self._trial.paused():
            return (yield)

    @contextmanager
    def fresh_simulation(self, item: pytest.Item) -> Iterator[Simulation]:
        # A test that asks for the fixture by name at run time has no trial yet.
        self._trial = self._trial or Trial(wishes_of(item, self._options).defaults, None)
        with entered(self._trial.supervisor.default_runtime()):
            yield current_simulation()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        if call.excinfo is not None:
            npusim.torch.explain(call.excinfo.value)
        problems, verdict = "\n\n".join(self._problems(item, call)), None
        if problems and call.excinfo is None:
            failing = pytest.CallInfo.from_call(lambda: pytest.fail(problems, pytrace=False), call.when)
            verdict = call.excinfo = failing.excinfo
        report = yield
        # Only now does the call hold the failure of a unittest case.
        excinfo, rehearsal = call.excinfo, item.stash.get(REHEARSAL, None)
        if problems and excinfo is not verdict and hasattr(report.longrepr, "addsection"):
            report.longrepr.addsection("npusim", problems)  # type: ignore[union-attr]
        if rehearsal and excinfo and not excinfo.errisinstance(pytest.skip.Exception):
            note_error(rehearsal.outcome, excinfo.value)
            rehearsal.outcome.details = ""  # The run that is reported has pytest's own traceback.
        if call.when == "teardown":
            vars(report)["npusim"], self._account = self._account, {}
        return report

    def _problems(self, item: pytest.Item, call: pytest.CallInfo[None]) -> list[str]:
        """What npusim holds against one phase of a test. Setup's work is still in flight when the call starts."""
        if call.when == "setup" and call.excinfo is None:
            return []
        trial, books = self._trial, [each for each in (self._trial, self._shared) if each]
        # A rehearsal's findings are told apart from its values, and the report on them comes from the search.
        is_explored = REHEARSAL in item.stash or (CONCLUSION in item.stash and item.stash[CONCLUSION].failure)
        problems = []
        for each in books:
            if each is trial or REHEARSAL not in item.stash:
                problems += each.new_problems(
                    call.when == "teardown", with_findings=not (is_explored and each is trial)
                )
        if trial is not None and trial.steering is not None:
            trial.steering.end_program()
        if call.when == "teardown":
            problems += self._end_test(item, books)
        elif REHEARSAL not in item.stash and is_explored:
            problems.append(str(item.stash[CONCLUSION].failure))
        return problems

    def _end_test(self, item: pytest.Item, books: list[Books]) -> Iterator[str]:
        trial, self._trial = self._trial, None
        if trial is not None:
            trial.close()
            if isinstance(trial.steering, Replay) and (mismatch := trial.steering.mismatch()):
                yield mismatch
        if REHEARSAL in item.stash or not books:
            return
        totals = [each.close_test() for each in books]
        conclusion = item.stash.get(CONCLUSION, None)
        self._account = {
            "tasks": sum(tasks for tasks, _ in totals),
            "refused": [call for _, refused in totals for call in refused],
            "schedules": conclusion.schedules if conclusion else 0,
            "limits": conclusion.limits if conclusion else [],
        }
        if self._shared is not None:
            self._shared.forget_closed()
            if has_failed(self._shared.supervisor.default_runtime()):
                self._share_a_simulation()


def _give_trio_the_clock(item: pytest.Item) -> None:
    """By itself, pytest-trio looks for a clock only among the test function's own parameters."""
    markers = list(item.iter_markers("trio"))
    if not markers or any("run" in marker.kwargs for marker in markers):
        return
    if item.config.pluginmanager.has_plugin("trio") and item.config.getini("trio_run") == "trio":
        item.add_marker(pytest.mark.trio(run=_run_in_simulated_time))


def _run_in_simulated_time(test: Any, clock: trio.abc.Clock | None = None, **options: Any) -> Any:
    return trio.run(test, clock=clock or current_simulation(), **options)


def _steering(item: pytest.Item, wishes: Wishes) -> Steering | None:
    if REHEARSAL in item.stash:
        return item.stash[REHEARSAL].steering
    if CONCLUSION in item.stash:
        return Steering(item.stash[CONCLUSION].plan)
    return Replay(wishes.token) if wishes.token else None
