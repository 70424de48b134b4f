"""Random queries of several tables. All have the same column names, so a column is easily taken for another."""

from itertools import count
from random import Random

import pyarrow as pa

from random_scans import COMPARISONS, ORDERS

COLUMNS = ["id", "k", "j", "s", "v"]
ALL = ", ".join(COLUMNS)
TABLES = ["a", "a", "b", "b", "c", "c", "d", "by_k", "by_k_s", "chosen", "paired"]
JOINS = ["JOIN"] * 5 + ["LEFT JOIN", "LEFT JOIN", "RIGHT JOIN", "FULL JOIN"]
VALUES = "VALUES (1, 1, 1, 's1', 0), (2, 3, NULL, 's3', 1), (3, NULL, 4, NULL, 2), (4, 20, 20, 's20', NULL)"


def keyed_rows(random: Random, ids: range, key_type: pa.DataType) -> pa.Table:
    """Keys grow with `id`, so files can be pruned. Each is in about two rows, so joins stay small."""

    def column(value, kind) -> pa.Array:
        return pa.array([None if random.random() < 0.1 else value(n) for n in ids]).cast(kind)

    def near(n: int) -> int:
        return n // 2 + random.choice([0, 0, 0, 1, -2])

    return pa.table(
        {
            "id": pa.array(ids),
            "k": column(near, pa.int32()).cast(key_type),
            "j": column(near, pa.int32()),
            "s": column(lambda n: f"s{near(n)}", pa.string()),
            "v": column(lambda _: random.randrange(4), pa.int32()),
        }
    )


class Joins:
    def __init__(self, random: Random):
        self.random, self.pick = random, random.choice
        self.aliases = (f"t{number}" for number in count())

    def chance(self, share: float) -> bool:
        return self.random.random() < share

    def column(self, aliases: list[str], names=("k", "k", "j", "id")) -> str:
        return f"{self.pick(aliases)}.{self.pick(names)}"

    def ordered(self, columns: list[str]) -> str:
        keys = ", ".join(f"{key} {self.pick(ORDERS)}" for key in self.random.sample(columns, len(columns)))
        return f"ORDER BY {keys} LIMIT {self.pick([1, 3, 10, 40])}"

    def source(self, depth: int) -> str:
        """Whatever it is, it has COLUMNS."""
        if depth == 0 or self.chance(0.6):
            return self.pick(TABLES)
        alias = next(self.aliases)
        inner = f"{self.source(depth - 1)} {alias}"
        operation = self.pick(["INTERSECT", "EXCEPT", "UNION"])
        forms = [
            lambda: f"SELECT {ALL} FROM {inner} WHERE {self.condition([alias], depth - 1)}",
            lambda: f"SELECT id, j AS k, k AS j, s, v FROM {inner}",
            lambda: f"SELECT v, s, coalesce(j, 2) AS j, k + 1 AS k, id FROM {inner}",
            lambda: f"SELECT {ALL} FROM {inner} {self.ordered(COLUMNS)}",
            lambda: f"SELECT {ALL} FROM {inner} UNION ALL SELECT id, j, k, s, v FROM {self.pick(TABLES)}",
            lambda: (
                f"SELECT k AS id, k, j, 's1' AS s, 1 AS v FROM "
                f"(SELECT k, j FROM {inner} {operation} SELECT k, j FROM {self.pick(TABLES)}) {next(self.aliases)}"
            ),
            lambda: f"SELECT min(id) AS id, k, max(j) AS j, min(s) AS s, count(*) AS v FROM {inner} GROUP BY k",
            lambda: f"SELECT min(id) AS id, k, j, min(s) AS s, count(*) AS v FROM {inner} GROUP BY ROLLUP (k, j)",
            lambda: f"SELECT id, k, j, s, count(*) OVER (PARTITION BY {self.pick('kjv')}) AS v FROM {inner}",
            lambda: f"SELECT DISTINCT k AS id, k, j, s, v FROM {inner}",
            lambda: f"SELECT * FROM ({VALUES}) {alias} ({ALL})",
            lambda: self.joined_source(depth - 1),
            lambda: self.joined_source(depth - 1),
        ]
        return f"({self.pick(forms)()})"

    def joined_source(self, depth: int) -> str:
        tables, aliases = self.joined(2, depth)
        return f"SELECT {', '.join(f'{self.pick(aliases)}.{name}' for name in COLUMNS)} FROM {tables}"

    def equality(self, left: list[str], right: list[str]) -> str:
        if self.chance(0.15):
            return f"{self.column(left, 's')} = {self.column(right, 's')}"
        a, b = self.column(left), self.column(right)
        return self.pick([f"{a} = {b}"] * 4 + [f"{b} = {a}"] * 3 + [f"{a} + 1 = {b}"])

    def joined(self, tables: int, depth: int) -> tuple[str, list[str]]:
        aliases = [next(self.aliases)]
        sql = f"{self.source(depth)} {aliases[0]}"
        for _ in range(tables - 1):
            alias = next(self.aliases)
            if self.chance(0.06):
                sql += f" CROSS JOIN (SELECT {ALL} FROM a WHERE id < 3) {alias}"
            elif self.chance(0.08):
                keys = f"{self.column(aliases)} IS NOT DISTINCT FROM {self.column([alias])}"
                sql += f" {self.pick(JOINS)} {self.pick('ab')} {alias} ON ({keys})"
            else:
                on = [self.equality(aliases, [alias]) for _ in range(self.pick([1, 1, 1, 2, 2, 3]))]
                on += [self.comparison([*aliases, alias])] * self.chance(0.25)
                sql += f" {self.pick(JOINS)} {self.source(depth)} {alias} ON {' AND '.join(on)}"
            aliases.append(alias)
        return sql, aliases

    def comparison(self, aliases: list[str]) -> str:
        column, operator = self.column(aliases), self.pick(COMPARISONS)
        return self.pick(
            [
                f"{column} {operator} {self.pick([1, 4, 9, 25])}",
                f"{column} {operator} {self.column(aliases)}",
                f"{self.column(aliases, 'v')} {operator} {self.column(aliases, 'v')} + 1",
                f"{column} IS {self.pick(['', 'NOT '])}NULL",
                f"{column} IN (1, 2, 3, 5, 8, 21)",
                f"{self.column(aliases, 's')} LIKE 's1%'",
                f"coalesce({column}, 0) < 12",
            ]
        )

    def condition(self, aliases: list[str], depth: int) -> str:
        if self.chance(0.45):
            return self.pick([self.comparison(aliases), f"({self.comparison(aliases)} OR {self.comparison(aliases)})"])
        alias, negation = next(self.aliases), self.pick(["", "NOT "])
        inner, own = f"FROM {self.source(depth)} {alias} WHERE", self.comparison([alias])
        outer, total = [self.pick(aliases)], f"{self.column(aliases)} + {self.column(aliases)}"
        subquery = self.pick(
            [
                f"{self.column(outer)} {negation}IN (SELECT {self.column([alias])} {inner} {own})",
                f"{negation}EXISTS (SELECT 1 {inner} {self.equality(outer, [alias])} AND {own})",
                f"{negation}EXISTS (SELECT 1 {inner} {self.equality(outer, [alias])} AND {alias}.v <> {outer[0]}.v)",
                f"{total} <= (SELECT max({self.column([alias])}) {inner} {own})",
                f"{outer[0]}.v < (SELECT max({alias}.v) {inner} {self.column([alias])} = {self.column(outer)})",
            ]
        )
        return f"({subquery} OR {self.comparison(aliases)})" if self.chance(0.25) else subquery

    def query(self) -> str:
        tables, aliases = self.joined(self.pick([2, 2, 3, 3, 4, 5]), self.pick([0, 1, 1, 2]))
        conditions = [self.condition(aliases, self.pick([0, 0, 1])) for _ in range(self.pick([0, 0, 1, 1, 2]))]
        rest = f"FROM {tables}" + (f" WHERE {' AND '.join(conditions)}" if conditions else "")
        columns = sorted({self.column(aliases, COLUMNS) for _ in range(self.pick([1, 1, 2, 4]))})
        names = [f"c{place}" for place in range(len(columns))]
        shown = ", ".join(f"{column} AS {name}" for column, name in zip(columns, names, strict=True))
        sums = ", ".join(f"sum({alias}.id) AS sum_{alias}" for alias in aliases)
        return self.pick(
            [
                f"SELECT {shown} {rest}",
                f"SELECT count(*), {sums} {rest}",
                f"SELECT {shown} {rest} {self.ordered(names)}",
                f"SELECT {shown}, count(*), {sums} {rest} GROUP BY {', '.join(columns)} {self.ordered(names)}",
            ]
        )
