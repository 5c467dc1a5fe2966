import random
import subprocess
import sys
from dataclasses import replace

import pytest

from npurt.allocator.config import UNLIMITED, AllocatorConfig, load_config, update_config
from npurt.support.errors import ConfigError, OutOfMemoryError
from tests.allocator.mock import ASCEND, CUDA, MIB, make

ACCEPTED = [
    "",
    "max_split_size_mb:20",
    " max_split_size_mb : 64 ,\tgarbage_collection_threshold:.6\r\n",
    "max_split_size_mb:64,",
    "large_segment_size_mb:11,max_split_size_mb:12",
    "roundup_power2_divisions:[2:0]",
    "roundup_power2_divisions:[256:1,512:2,>:4],expandable_segments:False",
    "garbage_collection_threshold:5e-1",
]
REFUSED = {
    "max_split_size_mb:19": "at least 20",
    "max_non_split_rounding_mb:19": "at least 20",
    "large_segment_size_mb:10": "at least 11",
    "max_split_size_mb": "option:value",
    "max_split_size_mb=64": "option:value",
    "max_split_size_mb:": "whole number",
    "expandable_segments:true": "True or False",
    "garbage_collection_threshold:1.0": "below 1",
    "garbage_collection_threshold:0": "above 0",
    "roundup_power2_divisions:3": "powers of two",
    "roundup_power2_divisions:0": "powers of two",
    "roundup_power2_divisions:[3:2]": "powers of two",
    "roundup_power2_divisions:[2:2": "a list such as",
}


@pytest.mark.parametrize(("text", "message"), REFUSED.items())
def test_a_bad_setting_names_its_fault(text, message):
    with pytest.raises(ConfigError, match=message):
        load_config(CUDA, text)


def test_pytorch_accepts_and_refuses_the_same():
    pytest.importorskip("torch")
    for text in ACCEPTED:
        load_config(CUDA, text)
    # In a process of its own, since the settings are global.
    script = f"""
import torch
for text in {[*ACCEPTED, *REFUSED]!r}:
    try:
        torch._C._accelerator_setAllocatorSettings("large_segment_size_mb:20")
        torch._C._accelerator_setAllocatorSettings(text)
    except Exception:
        print(repr(text))
"""
    refused = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout
    assert refused.splitlines() == [repr(text) for text in REFUSED]


@pytest.mark.parametrize(
    ("rules", "text", "message"),
    [
        (ASCEND, "expandable_segments:True,max_split_size_mb:64", "refuses expandable_segments"),
        (ASCEND, "garbage_collection_threshold:0.5,expandable_segments:True", "refuses expandable_segments"),
        (ASCEND, "backend:native", "NPU allocator has no option backend"),
        (ASCEND, "base_addr_aligned_kb:17", "0 to 16"),
        (ASCEND, "pin_memory_expandable_segments:True", "simulated only as False"),
        (CUDA, "max_split_size:64", "did you mean max_split_size_mb"),
        (CUDA, "page_size:1g", "CUDA allocator has no option page_size"),
        (CUDA, "backend:cudaMallocAsync", "simulated only as native"),
        (CUDA, "per_process_memory_fraction:nan", "from 0 to 1"),
        (CUDA, "garbage_collection_threshold:0,6", "above 0"),
        (CUDA, "x" * 5000, "limited to 4096"),
        (CUDA, 64, "must be text"),
    ],
    ids=lambda each: str(getattr(each, "device_word", each))[:40],
)
def test_platform_refusals(rules, text, message):
    with pytest.raises(ConfigError, match=message):
        load_config(rules, text)


def test_settings_come_from_the_platforms_variables(monkeypatch):
    monkeypatch.setattr("os.environ", {"PYTORCH_ALLOC_CONF": "max_split_size_mb:30"})
    assert load_config(ASCEND, None).max_split_size == 30 * MIB
    assert load_config(ASCEND, "").max_split_size == UNLIMITED
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:40")
    assert [load_config(rules, None).max_split_size for rules in (ASCEND, CUDA)] == [30 * MIB, 40 * MIB]
    monkeypatch.setenv("PYTORCH_NPU_ALLOC_CONF", "nonsense")
    with pytest.raises(ConfigError, match="both set"):
        load_config(ASCEND, None)
    monkeypatch.delenv("PYTORCH_ALLOC_CONF")
    with pytest.raises(ConfigError, match=r"^PYTORCH_NPU_ALLOC_CONF: "):
        load_config(ASCEND, None)


def test_an_update_resets_some_options_and_keeps_the_rest():
    before = load_config(CUDA, "max_split_size_mb:64,roundup_power2_divisions:4,expandable_segments:True")
    assert replace(update_config(CUDA, before, ""), text="") == AllocatorConfig(expandable=True)


def test_mangled_settings_are_refused_in_one_line_or_work():
    chance = random.Random(0)
    pieces = [*"[]:,>.-+e 0129\0é٣", "True", "9" * 30, "1g", "per_process_memory_fraction:0", "page_size:"]
    worked = 0
    for _ in range(4000):
        text = list(",".join(chance.sample([*ACCEPTED, *REFUSED], chance.randint(1, 2))))
        for _ in range(chance.randint(0, 3)):
            start = chance.randint(0, len(text))
            text[start : start + chance.randint(0, 2)] = chance.choice(pieces)
        try:
            allocator = make(chance.choice([CUDA, ASCEND]), "".join(text))
            size = chance.randint(1, 99 * MIB)
            assert allocator.allocate(size, 0, None).size >= size
            worked += 1
        except ConfigError as error:
            assert "\n" not in str(error)
        except OutOfMemoryError:
            pass
    assert worked > 100
