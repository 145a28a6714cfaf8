"""Writes the tables of unicode.cc, at build time, from the `unicodedata` that the Python reference uses."""

import sys
import unicodedata
from pathlib import Path

BLOCK = 128


def composed_from(character: str) -> str:
    """Returns the two characters that compose to this one, or "" if none do."""
    parts = unicodedata.normalize("NFD", character)
    if parts == character or not unicodedata.is_normalized("NFC", character):
        return ""
    stated = [chr(int(each, 16)) for each in unicodedata.decomposition(character).split()]
    return "".join(stated) if len(stated) == 2 else unicodedata.normalize("NFC", parts[:-1]) + parts[-1]


def tables() -> str:
    characters = list(map(chr, range(sys.maxunicode + 1)))
    pairs = sorted((*map(ord, pair), ord(each)) for each in characters if (pair := composed_from(each)))
    seconds = {second for _, second, _ in pairs}
    texts: list[int] = []
    records: dict[tuple[int, ...], int] = {}

    def stored(character: str, text: str) -> int:
        if text == character:
            return 0
        texts.extend([len(text), *map(ord, text)])
        return len(texts) - len(text)

    def record(character: str) -> int:
        category, rank = unicodedata.category(character)[0], unicodedata.combining(character)
        is_stable = not rank and ord(character) not in seconds and unicodedata.is_normalized("NFC", character)
        forms = [unicodedata.normalize(form, character) for form in ("NFD", "NFKD")]
        forms += [character.lower(), character.casefold()]
        fields = (
            rank,
            is_stable,
            category in "LNM",
            category == "M",
            *(stored(character, each) for each in forms),
        )
        return records.setdefault(tuple(map(int, fields)), len(records))

    numbers = list(map(record, characters))
    blocks: dict[tuple[int, ...], int] = {}
    starts = [
        blocks.setdefault(tuple(numbers[at : at + BLOCK]), len(blocks))
        for at in range(0, len(numbers), BLOCK)
    ]
    arrays = {
        "uint16_t kBlocks[]": starts,
        f"uint16_t kRecordNumbers[][{BLOCK}]": list(blocks),
        "Character kCharacters[]": list(records),
        "char32_t kTexts[]": texts,
        "Composition kCompositions[]": pairs,
    }
    braces = str.maketrans("[]()", "{}{}")
    return "".join(
        f"constexpr {name} = {str(values).translate(braces)};\n" for name, values in arrays.items()
    )


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(tables())
