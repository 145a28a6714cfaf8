"""Reads a line of Vowpal Wabbit: `label importance base 'tag |namespace:scale name:value name:text ...`."""

import re

from slotgraph.executor.data.formats.lines import BadLine, Entry
from slotgraph.executor.data.tokens import quoted, read_real

_TAKEN = ("label", "weight", "tag", "features")
# What starts like a number has to be one, so that 1,5 or NaN is reported.
_MEANT_AS_NUMBER = re.compile(rb"(?is)[-+.\d].*|nan|inf|infinity|true|false")


def column_name(tag: bytes) -> str:
    """Returns a tag's column name. A namespace loses its leading bar, unless its name could then collide."""
    name = tag.decode()
    if not name.startswith("|") or name[1:] in _TAKEN or name.endswith("_value"):
        return name
    return name[1:] or "features"


def _number(token: bytes, part: bytes) -> float:
    try:
        return read_real(part)
    except ValueError as why:
        raise BadLine(f"{quoted(token)}: {quoted(part)} {why}") from None


def read_entries(tokens: list[bytes]) -> list[Entry]:
    header, bar, body = b" ".join(tokens).partition(b"|")
    if not bar:
        raise BadLine("the line has no '|', which comes before the features")
    fields = list(filter(None, header.split(b" ")))
    tagged = fields and (fields[-1].startswith(b"'") or not header.endswith(b" "))
    entries = [Entry(b"tag", fields.pop().removeprefix(b"'"))] if tagged else []
    if len(fields) > 3:
        raise BadLine(
            f"{quoted(fields[3])} follows the label, importance and base score; a tag starts with '"
        )
    label, importance, base = (*fields, b"", b"", b"")[:3]
    if label:
        entries.append(Entry(b"label", label))
    entries.append(Entry(b"weight", importance or b"1"))
    if base:
        _number(b" ".join(fields), base)
        entries.append(Entry(b"base score", base))  # no namespace's name has a space
    for section in body.split(b"|"):
        heading, *features = section.split(b" ")
        name, scaled, scale = heading.partition(b":")
        factor = _number(heading, scale) if scaled else 1
        unnamed = 0
        for token in filter(None, features):
            feature, valued, value = token.partition(b":")
            if valued and not value:
                raise BadLine(f"{quoted(token)} is not of the form feature:value")
            if valued and not _MEANT_AS_NUMBER.fullmatch(value):
                entries.append(Entry(b"|" + name, token, b"1"))  # as in Vowpal Wabbit, it is not scaled
                continue
            if not feature:
                feature = b"%d" % unnamed
                unnamed += 1
            number = _number(token, value) if valued else 1
            entries.append(
                Entry(b"|" + name, feature, b"%.17g" % (factor * number) if scaled else value or b"1")
            )
    return entries
