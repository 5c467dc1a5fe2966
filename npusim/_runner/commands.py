"""What can be told about a child from its command."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from itertools import groupby

_PYTHON = re.compile(r"python[0-9.]*t?")
_SHELLS = ("sh", "bash", "dash", "ksh", "zsh")
_OPERATOR_CHARACTERS = "();&|\n"
# Python's options that hide the run from it. A word's letters are options only up to the first that takes a value.
_HIDING_OPTION = re.compile(r"-[^-cmWX]*?([ISE])")
_LAST_OPTION = re.compile(r"-[^-WX]*[cm]|[^-]|-$")
_LONGEST_SHOWN = 70


def doubts(words: Sequence[str]) -> Iterator[tuple[str, Sequence[str]]]:
    """For each Python in a command that may not find the run: the reason, and its own part of the command."""
    reason = ""
    for place, word in enumerate(words):
        name = os.path.basename(word)
        if _PYTHON.fullmatch(name):
            if reason := _hiding_option(words[place + 1 :]) or reason:
                yield reason, words[place:]
            return
        if name in _SHELLS and (script := _shell_script(words[place + 1 :])) is not None:
            for is_operator, command in groupby(_split(script), _is_operator):
                if not is_operator:
                    yield from doubts(list(command))
            return
        if name == "env" and {"-", "-i", "--ignore-environment"} & set(words[place + 1 : place + 2]):
            reason = "which was given an empty environment"
        elif word.startswith("PYTHONPATH=") and not re.search(r"\$\{?PYTHONPATH", word):
            reason = "which was given another PYTHONPATH"


def starts_in_background(words: Sequence[str]) -> bool:
    """Whether it is a shell that may end before the commands that it starts."""
    is_shell = bool(words) and os.path.basename(words[0]) in _SHELLS
    script = _shell_script(words[1:]) if is_shell else None
    return script is not None and any(word.strip("();\n") == "&" for word in _split(script))


def shown(words: Sequence[str]) -> str:
    """A command on one short line."""
    text = " ".join(
        " ".join(os.path.basename(word) if os.path.isabs(word) else word for word in words).split()
    )
    return text if len(text) <= _LONGEST_SHOWN else f"{text[: _LONGEST_SHOWN - 3]}..."


def _hiding_option(arguments: Sequence[str]) -> str:
    remaining = iter(arguments)
    for word in remaining:
        if match := _HIDING_OPTION.match(word):
            return f"which was started with -{match[1]}"
        if word in ("-W", "-X"):
            next(remaining, None)
        elif _LAST_OPTION.match(word):
            break
    return ""


def _shell_script(arguments: Sequence[str]) -> str | None:
    for option, script in zip(arguments, arguments[1:], strict=False):  # noqa: RUF007
        if re.fullmatch(r"-[a-z]*c", option):
            return script
    return None


def _split(script: str) -> list[str]:
    lexer = shlex.shlex(script, posix=True, punctuation_chars=_OPERATOR_CHARACTERS)
    lexer.whitespace = " \t"
    lexer.whitespace_split = True
    try:
        return list(lexer)
    except ValueError:  # The shell knows more ways to quote.
        return script.split()


def _is_operator(word: str) -> bool:
    return bool(word) and not word.strip(_OPERATOR_CHARACTERS)
