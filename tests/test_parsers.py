"""Damaged text either parses to something usable or gives a one-line ConfigError, whichever parser gets it."""

import random

import pytest

import npusim
from npurt.profiles import units
from npurt.reporting.findings import Finding, Mention
from npurt.reporting.suppressions import load_suppressions
from npurt.support.errors import ConfigError
from npusim.exploring import tokens
from npusim.exploring.choices import Choice, PctSeed, ScheduleSpec

PIECES = [
    *"[]{},:=>.-+_*?\\/\"' \t\n\0eE019µ²٣",
    *("0", "-1", "1e99", "1e-99", "nan", "9" * 19, "9" * 5000, "True", "true", "[" * 2000, "\r\n", "\ufeff"),
]


def damaged(samples, count):
    rng = random.Random(0)
    for _ in range(count):
        text = rng.choice(samples)
        for _ in range(rng.randint(1, 2)):
            start = rng.randrange(len(text) + 1)
            piece = rng.choice(["", rng.choice(PIECES), rng.choice(samples)[-rng.randrange(12) :]])
            text = text[:start] + piece + text[start + rng.choice([0, 1, 1, 4]) :]
        yield text


def fuzz(parse, samples, count):
    accepted = 0
    for text in damaged(samples, count):
        try:
            parse(text)
            accepted += 1
        except ConfigError as error:
            assert "\n" not in str(error), text
    assert 0 < accepted < count


@pytest.mark.parametrize(
    ("dimension", "samples"),
    [
        ("size", ["16GiB", "1_000 MB", "1.5e3 kb", "4096"]),
        ("time", ["10us", "0.5 ms", "3 µs"]),
        ("bandwidth", ["25 GB/s", "1.6TBps"]),
    ],
)
def test_quantities(dimension, samples):
    def parse(text):
        amount = units.parse(text, dimension, "it")
        assert type(amount) is int and amount >= 0
        again = units.parse(units.spell(amount, dimension), dimension, "it") if amount < 1 << 62 else amount
        assert again == pytest.approx(amount, rel=1e-4)

    fuzz(parse, samples, 3000)


@pytest.mark.parametrize("profile", ["ascend-910b", "cuda-h100"])
def test_allocator_settings(profile):
    def allocate(text):
        with npusim.Simulation(profile, alloc_conf=text, data=False):
            for size in (1, 700, 3 << 20, 70 << 20):
                try:
                    tensor = npusim.empty(size, dtype=npusim.uint8, device="npu")
                except npusim.OutOfMemoryError:
                    continue
                assert tensor.nbytes <= npusim.memory_allocated() <= npusim.memory_reserved()
                npusim.empty(size, dtype=npusim.uint8, pin_memory=True)

    samples = [
        "max_split_size_mb:128,max_non_split_rounding_mb:64",
        "roundup_power2_divisions:[256:1,512:2,>:4]",
        "roundup_power2_divisions:4",
        "expandable_segments:True,large_segment_size_mb:30",
        "expandable_segments:True,base_addr_aligned_kb:4,segment_size_mb:40",
        "garbage_collection_threshold:0.6,per_process_memory_fraction:0.5",
        "pinned_max_round_threshold_mb:1,pinned_max_cached_size_mb:2",
    ]
    fuzz(allocate, samples, 3000)


def test_suppressions(tmp_path):
    finding = Finding("overlap", "error", "", "", [Mention("/src/train.py", 12, "step", "read", ())])

    def parse(text):
        (tmp_path / "pyproject.toml").write_text(text, encoding="utf-8")
        for suppression in load_suppressions(tmp_path):
            assert suppression.matches(finding) in (True, False)

    samples = [
        '[tool.npusim]\nsuppress = [{ kind = "overlap", place = "src/*.py:12", reason = "known" }]\n',
        '[[tool.npusim.suppress]]\nkind = "overlap"\nplace = "train.py:step"\n',
        'tool = 1\nnpusim = { suppress = [["overlap"]] }\n',
    ]
    fuzz(parse, samples, 500)


def test_profiles(tmp_path):
    def simulate(text):
        (tmp_path / "mine.toml").write_text(text, encoding="utf-8")
        with npusim.Simulation(tmp_path / "mine.toml") as sim:
            assert npusim.ones(2).npu().sum().item() == 2
        assert sim.now > 0

    samples = [
        'extends = "cuda-h100"\n[timing]\nissue = "1us"\nupload_bandwidth = { value = "9 GB/s" }\n',
        'extends = ["ascend-910b"]\n[device]\nupload_engines = 2\ncompute_engines = 3\n',
    ]
    fuzz(simulate, samples, 600)


def test_replay_tokens():
    choices = [Choice(number, 0, 0, 0, 1 + number % 3) for number in range(0, 900, 70)]
    plans = [ScheduleSpec(), ScheduleSpec(failing_labels=(3, 500)), ScheduleSpec(pct=PctSeed(7, 3, 1000))]
    samples = [tokens.encode(plan, choices, 0xC0FFEE) for plan in plans]
    fuzz(tokens.decode, samples, 3000)
