import json
import pickle
import subprocess
import sys

import pytest
from click.testing import CliRunner

from npurt.support.errors import ConfigError
from npusim.cli.replay import command
from tests.allocator.mock import ASCEND, MIB, make
from tests.replay.recorder import perform, plain
from tests.replay.test_comparison import growing_buffers


@pytest.fixture
def snapshot(tmp_path):
    allocators = [make(ASCEND), make(ASCEND)]
    for allocator, lines in zip(allocators, (3, None), strict=True):
        allocator.start_history()
        perform(allocator, growing_buffers()[:lines])
    path = tmp_path / "[red]run.pickle"
    path.write_bytes(pickle.dumps(plain(*allocators)))
    return path


def replay(*arguments):
    return CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False).stdout


def test_the_table_and_the_json_agree(snapshot, tmp_path):
    text = replay(snapshot, "--memory", "320MiB", "--json", tmp_path / "out.json")
    found = json.loads((tmp_path / "out.json").read_text())
    assert "Device 1: reproduced 16 of 16 addresses" in text
    assert (found["recorded"]["exact"], found["memory"]) == (True, 320 * MIB)
    assert f"Use PYTORCH_NPU_ALLOC_CONF={found['recommended']}:" in text
    for setting in found["settings"]:
        assert setting["least_memory"] == setting["devices"][1]["least_memory"]
        row = next(line for line in text.splitlines() if f" {setting['alloc_conf'] or 'default (as'}" in line)
        assert f"{setting['least_memory'] // MIB} MiB" in row


def test_given_settings_replace_the_sensible_ones(snapshot):
    text = replay(snapshot, "--alloc-conf", "roundup_power2_divisions:[32:2, >:4]", "--memory", "100MiB")
    assert "roundup_power2_divisions:[32:2,>:4]" in text
    assert "expandable" not in text
    assert "No setting fits in 100.00 MiB" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--alloc-conf", "max_split_size_mb:1"], "at least 20"),
        (["--recorded-with", "nonsense"], "option:value"),
        (["--memory", "plenty"], "must be a size"),
        (["--memory", "0"], "memory must be"),
        (["--profile", "tpu"], "unknown profile"),
        (["--json", "/nonexistent/out.json"], "cannot write"),
    ],
)
def test_bad_options(snapshot, arguments, message):
    with pytest.raises(ConfigError, match=message):
        replay(snapshot, *arguments)


def test_the_json_never_replaces_the_snapshot(snapshot):
    with pytest.raises(ConfigError, match="would overwrite"):
        replay(snapshot, "--json", snapshot)


def test_it_needs_no_torch(snapshot):
    script = "import sys; sys.modules['torch'] = None; from npusim.cli.replay import command; command()"
    done = subprocess.run(
        [sys.executable, "-c", script, snapshot], capture_output=True, text=True, check=True
    )
    assert "Recorded on Ascend" in done.stdout
