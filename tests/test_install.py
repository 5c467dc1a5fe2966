"""What a user gets from the wheel, outside the checkout."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(folder), versions=["standard"])
    zipfile.ZipFile(wheel).extractall(folder / "site")
    return folder / "site"


def test_the_wheel_holds_two_typed_packages(unpacked):
    assert sorted(path.parent.name for path in unpacked.glob("*/py.typed")) == ["npurt", "npusim"]
    assert {path.name for path in unpacked.iterdir() if "dist-info" not in path.name} == {
        "npurt",
        "npusim",
        "npusim.pth",
    }


def test_the_demo_runs_from_the_wheel_without_torch_and_beside_a_users_runtime(unpacked, tmp_path):
    (tmp_path / "runtime.py").write_text("raise SystemExit('the wrong runtime')")
    (tmp_path / "demo.py").write_text((ROOT / "scenarios" / "prefetch.py").read_text())
    launcher = f"""
import sys
sys.path.insert(0, {str(unpacked)!r})
sys.modules["torch"] = None
import npurt, npusim.cli
assert npurt.__file__.startswith(sys.path[0]) and npusim.__file__.startswith(sys.path[0])
npusim.cli.main()
"""
    command = [sys.executable, "-c", launcher, "run", "--html", "page.html", "demo.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "8 of 8 batches are right\n"), result.stderr
    assert "<canvas" in (tmp_path / "page.html").read_text()
