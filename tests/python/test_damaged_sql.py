"""Mixes up the words of the manual's statements at random. None may give an internal error or a panic."""

import os
import random
import re

from adbc_driver_manager import Error

from test_docs import MANUAL, examples, read

SEED = int(os.environ.get("ASOFDB_TEST_SEED", "1"))
ATTEMPTS = 400 * int(os.environ.get("ASOFDB_TEST_FUZZ", "1"))
WORD = re.compile(r"'(?:[^']|'')*'|\w+|=>|::|\S")
ODD = [
    "NULL",
    "''",
    "'é'",
    '"é"',
    '""',
    "-1",
    "0",
    "99999999999999999999",
    "1e400",
    "?",
    "$0",
    "(",
    ")",
    "[]",
    "*",
    ".",
    "'",
]


def mixed(statement: list[str], others: list[list[str]], chance: random.Random) -> list[str]:
    at, other = chance.randrange(len(statement)), chance.choice(others)
    start = chance.randrange(len(other))
    piece = chance.choice(
        [[], [chance.choice(ODD)], other[start : start + chance.randint(1, 6)], statement[at:][:3] * 2]
    )
    if statement[at].startswith("'") and len(statement[at]) > 1 and chance.random() < 0.5:
        inside = chance.randrange(1, len(statement[at]))
        piece = [statement[at][:inside] + chance.choice(["é", "-", " ", ".", "9" * 20]) + statement[at][inside:]]
    return statement[:at] + piece + statement[at + chance.choice([0, 1, 1, 1, 2, len(statement)]) :] or statement


def test_no_mix_of_words_is_an_internal_error(server):
    pages = [page for page in MANUAL if examples(read(page))]
    texts = {page: [re.sub(r"--.*", "", example.sql) for example in examples(read(page))] for page in pages}
    statements = {
        page: [WORD.findall(sql) for text in texts[page] for sql in text.split(";") if sql.strip()] for page in pages
    }
    everything = [statement for own in statements.values() for statement in own]
    chance, answered, faults = random.Random(SEED), 0, []

    def attempt(client, words: list[str]) -> bool:
        sql = " ".join(words).replace(" . ", ".")
        try:
            with client.adbc.cursor() as cursor:
                (cursor.adbc_prepare if "SUBSCRIBE" in sql.upper() else cursor.execute)(sql)
        except Error as error:
            if re.search(r"\((Internal|Unavailable|Unknown);", str(error)):
                faults.append(f"{sql}\n{error}")
            return False
        return True

    for page in pages:
        # Each page has its own tables, and its statements build on each other.
        server.kill()
        server.data = server.data.with_name(page.rpartition("/")[2])
        client = server.start().connect()
        for statement in statements[page]:
            for _ in range(ATTEMPTS // len(everything) + 1):
                words = mixed(statement, everything, chance)
                answered += attempt(client, mixed(words, everything, chance) if chance.random() < 0.3 else words)
            attempt(client, statement)
    assert not faults, "\n\n".join(faults[:20])
    assert answered > ATTEMPTS / 50
