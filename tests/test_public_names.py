"""Every name in `public_names.toml` exists."""

import pkgutil
import tomllib
from pathlib import Path

import pytest

import npusim

LISTED = tomllib.loads(Path(__file__).with_name("public_names.toml").read_text())


def refill_too_early():
    staging = npusim.ones(4).pin_memory()
    uploaded = staging.to("npu", non_blocking=True)
    staging.fill_(2)
    return uploaded[0].item()


@pytest.fixture(scope="module")
def examples():
    """One of each kind of object that the list names."""
    exploration = npusim.explore(refill_too_early)
    with npusim.Simulation() as sim:
        tensor = npusim.ones(2, 2, device="npu")
        with pytest.raises(npusim.RaceError) as race:
            refill_too_early()
        with npusim.fail_allocation(required=False) as fault:
            pass
        npusim.synchronize()
        return {
            "a CopyRules": sim.profile.copy,
            "a Tensor": tensor,
            "a Tensor's storage": tensor.storage,
            "a Descriptor": tensor.storage.descriptor,
            "a device": tensor.device,
            "a dtype": tensor.dtype,
            "a Stream": npusim.Stream(),
            "an Event": npusim.Event(),
            "a Simulation": sim,
            "a trace record": sim.trace[0],
            "a Finding": race.value.finding,
            "a Finding's site": race.value.finding.sites[0],
            "a RaceError": race.value,
            "an Exploration": exploration,
            "an Outcome": exploration.outcomes[0],
            "a Witness": exploration.witnesses[0],
            "a fault": fault,
        }


@pytest.mark.parametrize("owner", LISTED)
def test_the_listed_names_exist(owner, examples):
    found = examples[owner] if owner in examples else pkgutil.resolve_name(owner)
    # `dir` comes first, since a property such as a real tensor's `imag` exists and yet raises.
    missing = [name for name in LISTED[owner].split() if name not in dir(found) and not hasattr(found, name)]
    assert not missing


def test_each_name_that_npusim_shows_is_listed_and_can_be_imported():
    imported = {}
    exec("from npusim import *", imported)
    submodules = {module.name for module in pkgutil.iter_modules(npusim.__path__)}
    listed = {name for name in LISTED["npusim"].split() if not name.startswith("_")}
    # pytest adds names of its own, such as "@pytest_ar", to the modules of a plugin.
    shown = {name for name in imported if name.isidentifier() and not name.startswith("_")}
    assert shown - submodules == listed - submodules
