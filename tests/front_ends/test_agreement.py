"""One program gets the same verdicts, waits and values through the native API and through PyTorch."""

import os
from collections import Counter

import pytest

from tests.front_ends.cases import ASCEND, CASES, PRIVATE
from tests.front_ends.comparing import first_disagreement
from tests.front_ends.interpreters import SPELLINGS, Program, natively, through_pytorch
from tests.front_ends.programs import Generator, Step

# For a longer search, set this variable.
SEEDS = int(os.environ.get("FRONT_END_SEEDS", "60"))
SCHEDULES = ("timed", "lazy", "eager", "random")
LEFT_OUT = {
    # The front ends differ here. If the cast is refused, PyTorch has already reported any race on the target.
    "in-place arithmetic that may need a cast, on the host",
}


def random_programs(profile, careful):
    for seed in range(SEEDS):
        generator = Generator(2 * seed + careful, profile == "ascend-910b", careful, LEFT_OUT)
        yield Program(generator.generate(40), profile, SCHEDULES[seed % 4])


def assert_agreement(programs):
    """Return how often each kind of finding occurred."""
    findings, problems = Counter(), []
    for program, pytorch in zip(programs, through_pytorch(programs), strict=True):
        native = natively(program)
        findings.update(kind for seen in native for kind in seen.findings)
        if disagreement := first_disagreement(program, native, pytorch):
            problems.append((disagreement.number, disagreement.explain(program)))
    assert not problems, f"{len(problems)} programs disagree. The shortest:\n{min(problems)[1]}"
    return findings


@pytest.mark.parametrize("profile", SPELLINGS)
def test_careless_programs_agree(profile):
    findings = assert_agreement(list(random_programs(profile, careful=False)))
    assert {"stream-race", "host-read-before-sync", "host-write-in-flight", "overlap"} <= set(findings)


@pytest.mark.parametrize("profile", SPELLINGS)
def test_race_free_programs_agree_and_give_the_cpus_values(profile):
    assert not assert_agreement(list(random_programs(profile, careful=True)))


@pytest.mark.parametrize(
    ("case", "profile"),
    [pytest.param(case, profile, id=f"{case.kind}-{profile}") for case in CASES for profile in case.profiles],
)
def test_a_small_program_agrees(case, profile):
    *setup, last = case.lines
    steps = [Step("setup", line, only_orders="api." in line) for line in setup]
    assert_agreement(
        [
            Program(
                [
                    *steps,
                    Step(
                        case.kind,
                        last,
                        "result",
                        may_be_refused=case.kind.startswith("float8") and profile in ASCEND,
                    ),
                ],
                profile,
            )
        ]
    )


@pytest.mark.parametrize("operator", ["t.max()", "t[0] + 1"])
def test_an_operator_on_a_private_format_puts_its_result_in_the_same_block(operator):
    """Where blocks land decides some verdicts, though in few random programs."""
    steps = [
        Step("setup", f"{PRIVATE}; result = {operator}", "result"),
        Step("placement", "value = result.data_ptr() - t.data_ptr()", only_orders=True),
    ]
    assert_agreement([Program(steps, "ascend-910b")])
