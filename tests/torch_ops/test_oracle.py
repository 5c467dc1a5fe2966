"""npusim finds the races of random PyTorch programs and no others, and gives the CPU's values where there is none."""

import contextlib
from collections import defaultdict
from itertools import product
from unittest.mock import Mock, patch

import pytest
import torch
import torch.nn.functional as F

import npusim
from tests.torch_ops.random_programs import CALLS, DEVICES, ROWS, STREAMS, TENSORS, generate

SEEDS_EACH = 40
SCHEDULES = ["timed", "lazy", "eager", "random"]


def run(steps, devices, streams, on):
    """The tensors' values at the end."""
    values = torch.rand(DEVICES, TENSORS, ROWS, 4, generator=torch.Generator().manual_seed(0))
    tensors = [[each.to(device, copy=True) for each in values[index]] for index, device in enumerate(devices)]
    constants = {"one": torch.tensor(1.0), "even": torch.tensor([0, 2]), "diagonal": torch.eye(4).bool()}
    placed = [{name: value.to(device) for name, value in constants.items()} for device in devices]
    names = {"torch": torch, "F": F, "aten": torch.ops.aten, "t": tensors, "streams": streams, "on": on}
    for source, stream in steps:
        with on(stream):
            exec(source, names | placed[stream[0]])
    for index in range(DEVICES):
        torch.cuda.synchronize(index)
    return [[each.cpu() for each in row] for row in tensors]


def on_cpu(steps):
    with patch("torch.cuda.synchronize"):
        return run(steps, ["cpu"] * DEVICES, defaultdict(Mock), contextlib.nullcontext)


def simulated(steps, schedule):
    with npusim.Simulation(
        profile="cuda-h100", devices=DEVICES, schedule=schedule, on_finding="collect"
    ) as sim:
        streams = {
            (device, number): torch.cuda.Stream(device) if number else torch.cuda.default_stream(device)
            for device, number in product(range(DEVICES), range(STREAMS))
        }
        devices = [f"cuda:{index}" for index in range(DEVICES)]
        values = run(steps, devices, streams, lambda stream: torch.cuda.stream(streams[stream]))
    return values, {finding.kind for finding in sim.findings if finding.severity == "error"}


def check(seed, schedule):
    steps, racing = generate(seed)
    listing = "\n".join(map(str, [f"seed {seed}", *steps, racing]))
    values, kinds = simulated(steps, schedule)
    assert not kinds, listing
    torch.testing.assert_close(values, on_cpu(steps), equal_nan=True, msg=listing)
    assert simulated([*steps, racing], schedule)[1] == {"stream-race"}, listing


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_random_programs(sim, schedule):
    first = SEEDS_EACH * SCHEDULES.index(schedule)
    for seed in range(first, first + SEEDS_EACH):
        check(seed, schedule)


def test_the_programs_use_every_call():
    sources = [step.source for seed in range(SEEDS_EACH * len(SCHEDULES)) for step in generate(seed)[0]]
    assert all(any(source.endswith(call.source) for source in sources) for call in CALLS)
