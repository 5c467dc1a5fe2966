import json
import os
from pathlib import Path

import pytest

import npusim
from npusim._runner.program import Program
from tests.torch_api.workers import call

CORPUS = Path(__file__).parents[1] / "corpus"
EXPECTED = json.loads((CORPUS / "expected.json").read_text())
RACES = [
    name for name, expected in EXPECTED.items() if expected["exit"] == 3 and expected["kinds"] != ["overlap"]
]


def fails_an_assertion(outcome):
    return str(outcome.error).startswith("AssertionError")


def check_race(script):
    found = npusim.explore(Program(script).execute, schedules=20, devices=2)
    wrong = [witness for witness in found.witnesses if fails_an_assertion(witness.outcome)]
    assert any(witness.expected.status == 0 and len(witness.steps) == 1 for witness in wrong), str(found)
    assert any(map(fails_an_assertion, found.outcomes))
    fixed = npusim.explore(Program(script, ("--fixed",)).execute, devices=2)
    assert (fixed.schedules, fixed.complete, fixed.failed) == (1, True, False), str(fixed)


# `npusim run` finds each of these. Exploration cannot yet show its harm by one step and call its correction complete.
NO_WITNESS = {
    "checkpoint_thread_saves_early": "OS threads are not varied",
    "kv_sender_thread_no_event": "OS threads are not varied",
    "library_stager_overtakes_step": "OS threads are not varied",
    "npu_thread_syncs_own_stream": "it is written for torch_npu",
    "forked_writer_reads_early": "children are not explored",
    "kept_memoryview_sent_early": "a read that only a guard sees is not varied",
}


def race_case(name):
    return pytest.param(name, marks=pytest.mark.xfail(name in NO_WITNESS, reason=NO_WITNESS.get(name, "")))


@pytest.mark.parametrize("name", [race_case(name) for name in RACES])
def test_every_race_of_the_corpus_has_a_witness_within_20_schedules(name):
    status, output = call("cuda", check_race, str(CORPUS / "buggy" / f"{name}.py"))
    assert status == 0, output


def check_addresses():
    import torch

    def program():
        side, old = torch.cuda.Stream(), torch.ones(1 << 18, device="cuda")
        address = old.data_ptr()
        old.record_stream(side)
        del old
        return torch.empty(1 << 18, device="cuda").data_ptr() == address, torch.rand(
            2, device="cuda"
        ).bfloat16()

    before = torch.Tensor.data_ptr
    first, second = npusim.explore(program).outcomes
    assert (first.value[0], second.value[0]) == (False, True) and (first.value[1] == second.value[1]).all()
    assert torch.Tensor.data_ptr is before


def test_a_program_that_compares_addresses_sees_blocks_come_free():
    status, output = call("cuda", check_addresses)
    assert status == 0, output


SCRIPT = """
import os
import torch

torch.library.define("explored::once", "(Tensor x) -> Tensor")
weights = torch.rand(4)
side, x = torch.cuda.Stream(), torch.zeros(4, device="cuda")
with torch.cuda.stream(side):
    x.copy_(weights.pin_memory(), non_blocking=True)
    x += torch.rand(4, device="cuda")
if side.query():
    os.abort()
print(x.tolist())
"""


def test_a_script_imports_torch_once_for_each_worker_and_replays_its_random_numbers(npusim_command, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    done = npusim_command("explore", "--jobs", 2, "--json", "out.json", "script.py", env=environment)
    assert sum(line.endswith(" torch._C") for line in done.stderr.splitlines()) == 2
    report = json.loads((tmp_path / "out.json").read_text())
    assert {outcome["ending"] for outcome in report["outcomes"]} == {"returned", "crashed"} and report[
        "complete"
    ]
    witness = report["witnesses"][0]
    again = npusim_command("run", "--replay", witness["token"], "script.py")
    assert (again.returncode, again.stdout) == (3, witness["outcome"]["stdout"]), again.stderr
