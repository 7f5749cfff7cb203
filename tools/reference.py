#!/usr/bin/env python3
"""Writes docs/reference/, one page for each folder of the library, from the public headers.

A page has every declaration with its defaults and comments. It leaves out what a user cannot call: includes, the
namespace `detail`, private members and the bodies of functions. The headers must be formatted, since this goes by
their indentation.
"""

import argparse
import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PAGES = ROOT / "docs/reference"
NOT_LIBRARY = {"benchmarks", "examples", "tests", "tools"}

HIDDEN = [
    r"^#(?!define LACUNA_VERSION).*\n",
    r"^namespace (?:lacuna::)?detail \{\n(?:.*\n\}\n|(?s:.*?)^\}  // namespace (?:lacuna::)?detail\n)",
    r"^( *) private:\n(?s:.*?)(?=^\1\};|^\1 (?:public|protected):)",
    r"^namespace lacuna \{\n|^\}  // namespace lacuna\n",
    r"^ *// NOLINT.*\n|  // NOLINT.*",
]
# A comment, a string, or any one character.
TOKEN = re.compile(r'//.*|"(?:\\.|[^"\\])*"|(?s:.)')
# What stands before a function's body: its parameters, any qualifiers, and any initialisers of members.
HEAD = re.compile(r"(\)(?:\s*(?:const|noexcept|override|&&?))*)(?:\s+:\s[^;]*[)}])?\s$")


def without_bodies(code: str) -> str:
    kept, depth = "", 0
    for token in TOKEN.findall(code):
        if depth > 0:
            depth += (token == "{") - (token == "}")
        elif token == "{" and (head := function_head(kept)):
            kept, depth = kept[: head.end(1)] + ";", 1
        else:
            kept += token
    return kept


def function_head(text: str) -> re.Match[str] | None:
    """The end of the text, if a function's body would follow it: not in a comment, nor after a requires-expression."""
    head = HEAD.search(text, text.rfind(";") + 1)
    if head is None or re.search(r"//|\brequires\(", text[text.rfind("\n", 0, head.start()) + 1 : head.start()]):
        return None
    return head


def declarations(header: Path) -> str:
    code = header.read_text()
    for pattern in HIDDEN:
        code = re.sub(pattern, "", code, flags=re.M)
    code = re.sub(r"^inline ", "", without_bodies(code), flags=re.M)
    return re.sub(r"\n\n+(?=\n| *\};)", "\n", code).strip()


def page(folder: Path) -> str:
    parts = [
        f"# `{folder.name}/`",
        "These are the declarations of the public headers, in the namespace `lacuna`, as `tools/reference.py` copies "
        "them.\nThe [overview](../reference.md) lists the names by subject.",
    ]
    for header in sorted(folder.glob("*.h")):
        parts += [f"## `{header.name}`", f"```hpp\n{declarations(header)}\n```"]
    return "\n\n".join(parts) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a page is out of date")
    only_checks = parser.parse_args().check
    folders = {header.parent for header in ROOT.glob("*/*.h") if not header.parent.is_symlink()}
    for folder in sorted(folder for folder in folders if folder.name not in NOT_LIBRARY):
        path, text = PAGES / f"{folder.name}.md", page(folder)
        if not only_checks:
            PAGES.mkdir(exist_ok=True)
            path.write_text(text)
        elif not path.exists() or path.read_text() != text:
            sys.exit(f"{path.relative_to(ROOT)} differs from the headers; run tools/reference.py")


if __name__ == "__main__":
    main()
