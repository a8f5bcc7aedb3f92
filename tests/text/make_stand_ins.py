"""Prints coordinator/text/stand_ins.def.

Run it with Python 3.11, whose Unicode tables are those of PCRE2 10.42, and with the release of
`tokenizers` to be matched.
"""

import unicodedata

from tokenizers import Regex, pre_tokenizers

HEADER = """\
// {first, last, stand-in}: characters whose general category is not that of Unicode 14, each with
// an old character of the right category and size. Made by tests/text/make_stand_ins.py."""


def library_categories(characters: list[str]) -> dict[str, str]:
    text = "".join(characters)
    found = {}
    for category in {unicodedata.category(c) for c in characters} - {"Cn", "Co"}:
        keep = pre_tokenizers.Split(Regex(rf"\p{{{category}}}+"), "removed", invert=True)
        for piece, _ in keep.pre_tokenize_str(text):
            found.update(dict.fromkeys(piece, category))
    return found


def main() -> None:
    if unicodedata.unidata_version != "14.0.0":
        raise SystemExit("this Python does not have Unicode 14")
    characters = [chr(c) for c in range(0x110000) if not 0xD800 <= c < 0xE000]
    categories = library_categories(characters)
    stand_ins: dict[tuple[str, int], str] = {}
    changed = []
    for character, category in sorted(categories.items()):
        if category == unicodedata.category(character):
            stand_ins.setdefault((category, len(character.encode())), character)
        else:
            changed.append(character)
    rows: list[list[int]] = []
    for character in changed:
        stand_in = ord(stand_ins[categories[character], len(character.encode())])
        if rows and rows[-1][1:] == [ord(character) - 1, stand_in]:
            rows[-1][1] += 1
        else:
            rows.append([ord(character), ord(character), stand_in])
    print(HEADER)
    cells = ["{" + ", ".join(f"0x{point:05x}" for point in row) + "}," for row in rows]
    for start in range(0, len(cells), 3):
        print(" ".join(cells[start : start + 3]))


if __name__ == "__main__":
    main()
