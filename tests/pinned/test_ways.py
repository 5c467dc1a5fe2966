"""Each way to touch pinned memory is a finding at its own line exactly when it meets a byte in flight.

The values must be those that the same statement gives on pageable memory.
"""

import json
import subprocess
import sys

import pytest

from npurt import SCHEDULES
from npurt.memory.guards.traps import IS_SUPPORTED
from tests.pinned.ways import READS, VIEWS, WRITES, program

pytestmark = [
    pytest.mark.skipif(not IS_SUPPORTED, reason="guards need Linux on x86-64"),
]

SOURCE, LINE_OF = program(list(SCHEDULES))


@pytest.fixture(scope="module", params=["file", "standard input"])
def reports(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ways")
    script = folder / "ways.py"
    script.write_text(SOURCE)
    command = [sys.executable, script if request.param == "file" else "-", folder]
    done = subprocess.run(command, input=SOURCE, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def check(statement, report, finding, is_racy):
    if "parallel" in statement:  # While a page is open for one worker thread, the others pass unseen.
        report = {name: outcome for name, outcome in report.items() if not name.endswith(" byte")}
    assert {name: findings for name, (findings, _) in report.items()} == {
        name: [finding] if is_racy(name) else [] for name in report
    }
    assert [name for name, (_, is_right) in report.items() if not is_right] == []


def meets_bytes_in_flight(situation):
    return situation.startswith("racy") or situation.endswith(" byte")


@pytest.mark.parametrize("statement", READS)
def test_a_read(reports, statement):
    check(statement, reports[statement], ["host-read-before-sync", LINE_OF[statement]], meets_bytes_in_flight)


@pytest.mark.parametrize("statement", WRITES)
def test_a_write(reports, statement):
    report = dict(reports[statement])
    finding = ["host-write-in-flight", LINE_OF[statement]]
    against_download, _ = report.pop("other direction")
    assert {line for _, line in against_download} == {LINE_OF[statement]}
    check(statement, report, finding, meets_bytes_in_flight)


@pytest.mark.parametrize("statement", VIEWS)
def test_a_view_is_no_access(reports, statement):
    check(statement, reports[statement], None, lambda situation: False)
