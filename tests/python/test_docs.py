"""Runs the SQL in the README and the manual.

Each page gets a fresh server, and each `sql` block one run of `asofdb sql`. A `csv` block directly after
an `sql` block is that block's last result. SQL that is not meant to run is fenced as `text`.
"""

import re
import textwrap
from typing import NamedTuple

import pytest

from harness import ROOT, asofdb

FENCE = re.compile(r"^ *```(\w*)[^\n]*\n(.*?)^ *``` *$", re.MULTILINE | re.DOTALL)


class Example(NamedTuple):
    line: int
    sql: str
    answer: str | None


def examples(text: str) -> list[Example]:
    blocks, found = list(FENCE.finditer(text)), []
    for block, after in zip(blocks, [*blocks[1:], None], strict=False):
        if block[1] == "sql":
            is_answered = after and after[1] == "csv" and text[block.end() : after.start()].isspace()
            answer = textwrap.dedent(after[2]) if is_answered else None
            found.append(Example(text.count("\n", 0, block.start()) + 1, block[2], answer))
    return found


def read(page: str) -> str:
    return (ROOT / page).read_text(encoding="utf-8")


MANUAL = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md"))


@pytest.mark.parametrize("page", ["README.md", *(page for page in MANUAL if examples(read(page)))])
def test_the_sql_runs_and_gives_the_answers_shown(server, page):
    found = examples(read(page))
    assert found, f"{page} has no sql block"
    for line, sql, answer in found:
        print(f"Running {page}:{line}")
        printed = asofdb("sql", "--data", server.data, "--format", "csv", stdin=sql).stdout.splitlines()
        if answer is not None:
            # Each result starts with its header, so a longer one would not end in these lines.
            shown = answer.splitlines()
            assert printed[-len(shown) :] == shown, f"{page}:{line}"


def test_examples_are_found_with_their_answers():
    page = "```sql\nA\n```\n\n```csv\na\n```\n```text\nB\n```\n  ```sql\nC\n  ```\nProse.\n```csv\nc\n```\n"
    assert examples(page) == [Example(1, "A\n", "a\n"), Example(11, "C\n", None)]
