"""The data files in `measured/`. Each is JSON with one entry on a line, and says what it was measured on."""

import json
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

FOLDER = Path(__file__).with_name("measured")


def write(name: str, results: Mapping[str, object]) -> None:
    entries = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in results.items())
    lines = ",\n".join(entries)
    path = FOLDER / f"{name}.json"
    path.write_text(f'{{"machine": {json.dumps(machine())},\n"results": {{\n{lines}\n}}}}\n')


def read(name: str) -> Any:
    return json.loads((FOLDER / f"{name}.json").read_text())


def machine() -> dict[str, str]:
    query = ["nvidia-smi", "--id=0", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    card, driver = subprocess.check_output(query, text=True).strip().split(", ")
    return {"card": card, "driver": driver, "torch": str(torch.__version__)}


def describe(error: BaseException) -> str:
    """An exception's type and first line."""
    return f"{type(error).__name__}: {error}".strip().splitlines()[0][:200]
