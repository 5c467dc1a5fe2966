"""`npusim calibrate`: measure a real device through PyTorch, and write its profile."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import date
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import click

import npusim.torch
from npurt import ConfigError, load_profile, profile_text
from npusim._support.files import replacing
from npusim.cli.options import OutputFile

if TYPE_CHECKING:
    from npusim.calibrate.bench import Bench

DEFAULT_OUTPUT = "calibrated.toml"
GOAL = 0.05
# The keys of a profile's [device] table, and PyTorch's names for them. A backend may lack some.
_PROPERTIES = {
    "name": "name",
    "memory": "total_memory",
    "multiprocessors": "multi_processor_count",
    "l2_cache": "L2_cache_size",
    "capability_major": "major",
    "capability_minor": "minor",
}


@click.command("calibrate")
@click.option("-o", "--output", type=OutputFile(), help=f"Where to write the profile [{DEFAULT_OUTPUT}].")
def command(output: Path | None) -> int:
    """Measure this machine's CUDA or Ascend device, and write a profile of it.

    Then print predicted beside measured time for pipelines that the profile was not fitted to.
    """
    from npusim.calibrate.fitting import measure
    from npusim.calibrate.pipelines import predict_pipelines, time_pipelines

    if output is None and Path(DEFAULT_OUTPUT).exists():
        raise ConfigError(f"{DEFAULT_OUTPUT} exists; name the file to write with --output")
    output = output or Path(DEFAULT_OUTPUT)
    try:
        bench = _find_device()
        base = npusim.torch.default_profile("cuda" if bench.device == "cuda" else "npu")
        click.echo(f"Measuring {bench.module.get_device_name()}; nothing else should be using it.", err=True)
        _write(output, bench, base, measure(bench, load_profile(base)))
        click.echo(f"Wrote {output}; use it with: npusim run --profile {output} SCRIPT\n")
        measured = time_pipelines(bench)
    except (ImportError, OSError, RuntimeError) as error:  # A bad driver, too little memory, a full disk.
        raise click.ClickException(f"calibration failed: {error}".splitlines()[0]) from error
    _print_errors(predict_pipelines(load_profile(output)), measured)
    return 0


def _find_device() -> Bench:
    from npusim.calibrate.bench import Bench

    if find_spec("torch") is None:
        raise ConfigError("calibrate measures a device through PyTorch, which is not installed")
    import torch

    # Not `torch.accelerator`: the machine with the device may have a PyTorch from before it.
    if torch.cuda.is_available():
        return Bench(torch, torch.cuda, "cuda")
    if find_spec("torch_npu") and import_module("torch_npu").npu.is_available():
        return Bench(torch, import_module("torch_npu").npu, "npu")
    raise ConfigError(f"no device to calibrate: PyTorch {torch.__version__} finds no CUDA or Ascend device")


def _write(path: Path, bench: Bench, base: str, figures: Mapping[str, int]) -> None:
    properties = bench.module.get_device_properties(0)
    device = {key: getattr(properties, name, None) for key, name in _PROPERTIES.items()}
    known = {key: value for key, value in device.items() if value or (key, value) == ("capability_minor", 0)}
    # A fit to the simulator tests the fitting, but says nothing of any hardware.
    is_real = npusim.torch.installed() is None
    subject = properties.name if is_real else "the simulator"
    text = profile_text(
        base,
        {"device": known, "timing": figures},
        source=f"npusim calibrate on {subject}, PyTorch {bench.library.__version__}, {date.today()}",
        measured=is_real,
    )
    with replacing(path) as file:
        file.write(text.encode())


def _print_errors(predicted: Mapping[str, float], measured: Mapping[str, float]) -> None:
    from npusim.report.wording import duration

    errors = {name: predicted[name] / ns - 1 for name, ns in measured.items()}
    click.echo(f"{'pipeline':<20}{'predicted':>11}{'measured':>11}{'error':>9}")
    for name, error in errors.items():
        click.echo(f"{name:<20}{duration(predicted[name]):>11}{duration(measured[name]):>11}{error:>+z9.1%}")
    worst = max(map(abs, errors.values()))
    verdict = "within" if worst < GOAL else "over"
    click.echo(f"\nThe largest error is {worst:.1%}, {verdict} the goal of {GOAL:.0%}.")
