"""Decides whether a shell pipeline succeeded, from each stage's exit status and program."""

import os
import shlex
import signal
from collections.abc import Sequence

_SIGPIPE = (128 + signal.SIGPIPE, -signal.SIGPIPE)
_SEARCHES = {"grep", "egrep", "fgrep", "zgrep", "rg"}  # their status is 1 if no line matches
# These read all of their input, so a stage before them cannot have lost its reader.
_DRAINING = {"cat", "cut", "gzip", "paste", "rev", "shuf", "sort", "tac", "tail", "tee", "tr", "uniq", "zcat"}


def _programs(command: str) -> list[str]:
    """Returns the program of each stage of the command's last pipeline, as far as lexing can tell."""
    lexer = shlex.shlex(command, posix=True, punctuation_chars="|;&")
    lexer.whitespace_split, programs = True, [""]
    try:
        for word in lexer:
            if word in ("|", ";", "&&", "||"):
                programs = [*programs, ""] if word == "|" else [""]
            elif not programs[-1] and "=" not in word:
                programs[-1] = os.path.basename(word)
    except ValueError:
        return []
    return programs


def verdict(command: str, status: int, stages: Sequence[int]) -> tuple[bool, str | None]:
    """Returns whether the command succeeded, and a remark about any stage that SIGPIPE ended.

    That signal is how `head` ends the stages before it, but also how one dies when its connection breaks.
    """
    if status == 0 or status not in stages:  # the command called `exit`, or the shell reports no stages
        stages = [status]
    programs = _programs(command)
    programs = programs if len(programs) == len(stages) else [""] * len(stages)
    succeeded, remark = True, None
    for at, (code, program) in enumerate(zip(stages, programs, strict=True)):
        if code not in _SIGPIPE:
            succeeded &= code == 0 or (code == 1 and program in _SEARCHES)
        elif at + 1 == len(stages) or (stages[at + 1] not in _SIGPIPE and programs[at + 1] in _DRAINING):
            return False, f"stage {at + 1} died of SIGPIPE, though nothing after it stopped reading"
        elif stages[at + 1] not in _SIGPIPE and programs[at + 1] != "head":
            remark = (
                f"stage {at + 1} died of SIGPIPE; unless the next stops early on purpose, data is missing"
            )
    return succeeded, remark
