"""`npusim run`: run a program on simulated devices and report what it did."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO, get_args

import click

import npusim.torch
from npurt import (
    SCHEDULES,
    ConfigError,
    DeadlockError,
    OnFinding,
    RaceError,
    Runtime,
    Supervisor,
    TaskError,
    current_runtime,
)
from npusim import report
from npusim._runner import children
from npusim._runner.program import INTERRUPTED, Program, exit_status, print_error
from npusim._simulation.simulation import Simulation
from npusim.cli.options import FOUND_ERRORS, PROGRAM_SETTINGS, OutputFile, program_options, read_program
from npusim.cli.signals import TERMINATED, Notices, before_termination

if TYPE_CHECKING:
    from npusim.exploring.replaying import ScriptReplay


@click.command("run", context_settings=PROGRAM_SETTINGS)
@program_options
@click.option("--schedule", type=click.Choice(list(SCHEDULES)), help="When tasks run [timed].")
@click.option("--replay", "token", metavar="TOKEN", help="Repeat a schedule that `npusim explore` found.")
@click.option(
    "--on-finding",
    type=click.Choice(get_args(OnFinding)),
    default="collect",
    help="What a race does [collect].",
)
@click.option("--json", type=OutputFile(), help="Write the findings and the figures as JSON.")
@click.option("--trace", type=OutputFile(), help="Write a Chrome trace, for Perfetto.")
@click.option("--html", type=OutputFile(), help="Write a page with the timeline and the findings.")
@click.option("--snapshot", type=OutputFile(), help="Write a memory snapshot in PyTorch's format.")
def command(
    token: str | None,
    json: Path | None,
    trace: Path | None,
    html: Path | None,
    snapshot: Path | None,
    **options: Any,
) -> int:
    """Run a script on simulated devices.

    Exits 3 if it has an ordering bug, 2 on a usage error, and otherwise with the script's own status.
    """
    program, spelling, defaults = read_program(**options)
    replay = None if token is None else _replay_of(token, spelling, defaults)
    runs: list[report.Observed] = []
    streams = sys.stdout, sys.stderr
    notices = Notices()

    def on_start(runtime: Runtime) -> None:
        runs.append(report.Observed(Simulation.of(runtime)))
        runtime.instruments.add(notices)
        mailbox.subscribe(runtime)

    supervisor = Supervisor(
        on_start,
        forced_schedule=None if replay is None else replay.controlled.schedule_for,
        keep_trace=bool(trace or html),
        memory_history=bool(snapshot),
        **defaults,
    )

    def conclude(own_status: int) -> int:
        sys.stdout, sys.stderr = streams
        flushed = _flush(sys.stdout, "standard output")
        mailbox.deliver(supervisor)
        found_errors = any(map(_has_errors, supervisor.runtimes))
        status = FOUND_ERRORS if found_errors else own_status
        with suppress(OSError):  # The files are still wanted, even if standard error is full.
            report.print_summary(runs, own_status)
        outputs: list[tuple[Path | None, Callable[[Path], None]]] = [
            (json, lambda path: report.write_json(path, runs, status)),
            (trace, lambda path: report.write_trace(path, runs)),
            (html, lambda path: report.write_html(path, runs, program.target)),
            (snapshot, lambda path: _write_snapshot(path, supervisor)),
        ]
        written = [_write(path, writer) for path, writer in outputs if path is not None]
        _flush(sys.stderr, "standard error")
        return status or int(not (flushed and all(written)))

    with children.gathering() as mailbox, supervisor:
        npusim.torch.install_on_import(spelling)
        if replay is not None:
            replay.start()
        with before_termination(lambda: conclude(TERMINATED), mailbox.close):
            status = _run(program, supervisor)
        mismatch = None
        if replay is not None and status != INTERRUPTED:
            mismatch = replay.end()
        # From here on an exception is safe, and it removes the draft of a file.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(TERMINATED))
        status = conclude(status)
    if mismatch is not None:
        raise ConfigError(mismatch)
    return status


def _has_errors(runtime: Runtime) -> bool:
    return any(finding.severity == "error" for finding in Simulation.of(runtime).findings)


def _replay_of(token: str, spelling: str | None, defaults: dict[str, Any]) -> "ScriptReplay":
    from npusim.exploring.replaying import ScriptReplay, restart_with_fixed_hashes

    if defaults["schedule"] is not None:
        raise ConfigError("--replay gives the schedule, so it cannot be used with --schedule")
    restart_with_fixed_hashes(token)
    return ScriptReplay(token, spelling)


def _run(program: Program, supervisor: Supervisor) -> int:
    """Run the program, complete the work that it left, and return the program's own status."""
    status = 0
    process = os.getpid()
    streams = sys.stdout, sys.stderr
    try:
        program.execute()
    except BaseException as error:
        npusim.torch.explain(error)
        print_error(error)
        status = exit_status(error)
    if os.getpid() != process:
        sys.exit(status)  # The program forked, and the report is its parent's to give.
    sys.stdout, sys.stderr = streams
    if status == INTERRUPTED:
        return status
    for runtime in supervisor.runtimes:
        try:
            runtime.waits.finish()
        except (RaceError, TaskError, DeadlockError, KeyboardInterrupt) as error:
            print_error(error)
            status = status or exit_status(error)
    return status


def _flush(stream: TextIO | None, name: str) -> bool:
    """False if some of what was printed is lost."""
    if stream is None or stream.closed:
        return True
    try:
        stream.flush()
    except RuntimeError:  # A signal's handler got here from inside a write.
        return False
    except OSError as error:
        _complain(name, error)
        with suppress(OSError):
            stream.close()  # Or Python would try again at exit, and replace the status.
        return False
    return True


def _write_snapshot(path: Path, supervisor: Supervisor) -> None:
    from npusim._simulation.snapshot import write_snapshot

    used = [runtime for runtime in supervisor.runtimes if runtime.devices]
    if len(used) > 1:
        click.echo(f"npusim: the snapshot is of the last of {len(used)} simulations", err=True)
    write_snapshot(used[-1] if used else current_runtime(), path)


def _write(path: Path, writer: Callable[[Path], None]) -> bool:
    try:
        writer(path)
    except OSError as error:
        _complain(path, error)
        return False
    return True


def _complain(target: object, error: OSError) -> None:
    with suppress(OSError):
        click.echo(f"npusim: cannot write {target}: {error.strerror or error}", err=True)
