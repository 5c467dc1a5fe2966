"""Known findings that a project lists in its `pyproject.toml`."""

from __future__ import annotations

import tomllib
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from npurt.reporting.findings import ADVICE_KINDS, ERROR_KINDS, Finding, Mention
from npurt.support.errors import ConfigError

_EXAMPLE = '{ kind = "stream-race", place = "loader.py:12" }'


class Suppression(NamedTuple):
    """`place` is the end of a file's path, which may hold wildcards, and then perhaps `:line` or `:function`."""

    kind: str
    place: str

    def matches(self, finding: Finding) -> bool:
        accesses = (site for site in finding.sites if not site.is_allocation)
        return self.kind == finding.kind and any(map(self._names, accesses))

    def _names(self, site: Mention) -> bool:
        file, wanted = Path(site.file).resolve().as_posix(), self.place.replace("\\", "/").removeprefix("./")
        spellings = file, f"{file}:{site.line}", f"{file}:{site.function}"
        return any(fnmatchcase(text, wanted) or fnmatchcase(text, f"*/{wanted}") for text in spellings)


def load_suppressions(folder: Path) -> Sequence[Suppression]:
    """Those of the nearest `pyproject.toml` in or above a folder."""
    candidates = (parent / "pyproject.toml" for parent in (folder.resolve(), *folder.resolve().parents))
    path = next(filter(Path.is_file, candidates), None)
    if path is None:
        return ()
    try:
        tools = tomllib.loads(path.read_text(encoding="utf-8-sig")).get("tool")
        return _read(tools.get("npusim", {})) if isinstance(tools, dict) else ()
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"{path}: {error}") from None


def _read(table: object) -> list[Suppression]:
    if not isinstance(table, dict) or set(table) - {"suppress"}:
        raise ValueError("[tool.npusim] must be a table whose only key is 'suppress'")
    entries = table.get("suppress", [])
    if not isinstance(entries, list):
        raise ValueError(f"tool.npusim.suppress must be a list of entries such as {_EXAMPLE}")
    for entry in entries:
        well_formed = isinstance(entry, dict) and set(entry) - {"reason"} == {"kind", "place"}
        if not well_formed or not isinstance(entry["place"], str):
            raise ValueError(f"a suppression must look like {_EXAMPLE}, not {entry!r}")
        if entry["kind"] not in ERROR_KINDS + ADVICE_KINDS:
            raise ValueError(
                f"{entry['kind']!r} is no kind of finding: {', '.join(ERROR_KINDS + ADVICE_KINDS)}"
            )
    return [Suppression(entry["kind"], entry["place"]) for entry in entries]
