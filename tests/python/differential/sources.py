"""Random FROM clauses."""

from dataclasses import replace
from typing import NamedTuple

from differential.data import COLUMNS, STAGES
from differential.expressions import Expressions, Scope
from differential.tree import Clause, Node, Table, listed, node, optional
from differential.value_types import ONLY_SHOWN, Type
from differential.values import WORDS, random_literal

TABLES = ["a"] * 9 + ["b"] * 7 + ["c"] * 3 + ["few"] * 3 + ["empty"]
JOINS = ["JOIN"] * 3 + ["LEFT JOIN"] * 3 + ["RIGHT JOIN", "FULL JOIN", "FULL JOIN", "CROSS JOIN"]
# Other dialects reserve these, and PostgreSQL does not.
UNRESERVED = ["top", "view", "sort", "cluster", "exclude", "minus", "key", "value", "format", "settings"]


class Output(NamedTuple):
    name: str
    type: Type


def references(alias: str, columns) -> list[Node]:
    return [node(f"{alias}.{column.name}", type=column.type) for column in columns]


class Sources(Expressions):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.common_tables: dict[str, list[Output]] = {}
        # Whether tables and columns take names that are in use, as they do when people write queries.
        self.reuses_names = self.chance(0.35)

    def query(self, outputs: list[Output], outer: list[Node], **options) -> Node:
        raise NotImplementedError

    def outputs(self, kinds: list[Type]) -> list[Output]:
        names = self.random.sample(UNRESERVED if self.chance(0.05) else ["id", "k", "i", "j"], len(kinds))
        return [
            Output(name if self.reuses_names and kind not in ONLY_SHOWN and self.chance(0.5) else self.name("c"), kind)
            for name, kind in zip(names, kinds, strict=True)
        ]

    def some_outputs(self) -> list[Output]:
        return self.outputs([Type.INT, *(self.some_type() for _ in range(self.pick([1, 1, 2])))])

    def table(self, name: str) -> Table:
        return Table(name, self.chance(0.5), self.pick(STAGES), self.chance(0.5))

    def stored(self, names=TABLES) -> tuple[Node, Scope]:
        alias = self.name("t")
        source = node(self.table(self.pick(names)), f" {alias}", type=Clause.FROM, defines=alias)
        return source, Scope(references(alias, COLUMNS), identity=[node(f"{alias}.id", follows=alias)])

    def stored_by_own_name(self, outer: list[Node]) -> tuple[Node, Scope]:
        """It hides any table of that name around it."""
        name = self.pick(TABLES)
        columns = references(name, COLUMNS)
        if self.chance(0.5):
            columns = [node(column.name, type=column.type) for column in COLUMNS]
        visible = [column for column in outer if not column.sql().startswith(f"{name}.")]
        return node(self.table(name), f" {name}", type=Clause.FROM), Scope(columns, visible, [node(f"{name}.id")])

    def source(self, outer: list[Node], is_lateral=False) -> tuple[Node, Scope]:
        if not is_lateral and self.common_tables and self.chance(0.7):
            body, outputs = self.pick(list(self.common_tables.items()))
        elif is_lateral or self.affords(0.25):
            outputs = self.some_outputs()
            body = node("LATERAL " * is_lateral, "(", self.query(outputs, outer, is_correlated=is_lateral), ")")
        elif self.chance(0.06):
            return self.values()
        else:
            return self.stored()
        alias = self.name("t")
        return node(body, f" {alias}", type=Clause.FROM), Scope(references(alias, outputs))

    def series(self) -> Node:
        return node("generate_series(", f"{self.pick([0, 1])}, {self.pick([0, 3, 4, 5])})")

    def values(self) -> tuple[Node, Scope]:
        alias, outputs = self.name("t"), self.some_outputs()
        if self.chance(0.2):
            series = node(self.series(), f" {alias} ({outputs[0].name})", type=Clause.FROM)
            return series, Scope(references(alias, outputs[:1]))

        def row() -> Node:
            cells = [node(random_literal(self.random, kind, 0.2), follows=name) for name, kind in outputs]
            return optional("(", listed(cells), ")")

        rows = listed(row() for _ in range(self.pick([1, 2, 3, 5])))
        names = listed(optional(name, defines=name) for name, _ in outputs)
        return node("(VALUES ", rows, f") {alias} (", names, ")", type=Clause.FROM), Scope(references(alias, outputs))

    def from_clause(self, outer: list[Node], joins=0) -> tuple[Node, Scope]:
        joins += self.affords(0.25)
        if joins == 0 and self.reuses_names and not self.common_tables and self.chance(0.7):
            return self.stored_by_own_name(outer)
        if joins == 1 and self.chance(0.15):
            source, scope = self.join_using()
        else:
            source, scope = self.source(outer)
            for _ in range(joins):
                source, scope = self.join(source, scope, outer)
        return source, replace(scope, outer=outer)

    def join(self, left: Node, left_scope: Scope, outer: list[Node]) -> tuple[Node, Scope]:
        is_lateral = self.chance(0.12)
        if is_lateral:
            kind = self.pick(["JOIN", "LEFT JOIN", "LEFT JOIN", "CROSS JOIN"])
            right, right_scope = self.source(left_scope.columns + outer, is_lateral)
        else:
            kind = self.pick(JOINS)
            right, right_scope = self.source(outer)
            if self.affords(0.08):
                right, right_scope = self.join(right, right_scope, outer)
                right = node("(", right, ")", type=Clause.FROM)
        identity = left_scope.identity and right_scope.identity and left_scope.identity + right_scope.identity
        scope = Scope(left_scope.columns + right_scope.columns, outer, identity)
        if kind == "CROSS JOIN":
            return node(left, " CROSS JOIN ", right, type=Clause.FROM), scope
        if is_lateral and self.chance(0.7):
            conditions = ["true"]
        # PostgreSQL cannot do a full join without an equality.
        elif kind == "FULL JOIN" or self.chance(0.7):
            conditions = [optional(self.link(left_scope.columns, right_scope.columns, "="))]
        else:
            conditions = [optional(self.link(left_scope.columns, right_scope.columns))] * self.chance(0.7)
        if not conditions or self.chance(0.35):
            conditions.append(optional(self.condition(scope)))
        return node(left, f" {kind} ", right, " ON ", listed(conditions, " AND "), type=Clause.FROM), scope

    def join_using(self) -> tuple[Node, Scope]:
        (left, left_scope), (right, right_scope) = self.stored(), self.stored()
        usable = [column for column in COLUMNS if column.type in self.types]
        shared = self.random.sample(usable, self.pick([1, 1, 1, 2]))
        names = listed(optional(column.name) for column in shared)
        source = node(left, f" {self.pick(JOINS[:-1])} ", right, " USING (", names, ")", type=Clause.FROM)
        merged = [node(column.name, type=column.type) for column in shared]
        columns = left_scope.columns + right_scope.columns + merged * 4
        return source, Scope(columns, identity=left_scope.identity + right_scope.identity)

    def link(self, ours: list[Node], theirs: list[Node], operator: str | None = None) -> Node:
        """A comparison between two sets of columns."""
        kind = self.some_type()
        if not (self.column(kind, ours) and self.column(kind, theirs)):
            kind = Type.BIGINT
        sides = [self.column(kind, columns) or self.literal(kind) for columns in (ours, theirs)]
        if kind is Type.INT and self.chance(0.2):
            operation, result = self.pick([(" + 1", Type.INT), (" % 3", Type.INT), (" * 1.0", Type.DECIMAL)])
            sides[0] = node("(", sides[0], operation, ")", type=result)
        self.random.shuffle(sides)
        comparison = operator or self.pick([*WORDS["COMPARED"], "=", "IS NOT DISTINCT FROM", "IS DISTINCT FROM"])
        link = node("(", sides[0], f" {comparison} ", sides[1], ")", type=Type.BOOL)
        if not operator and self.chance(0.15):
            return node("(", link, " OR ", self.link(ours, theirs), ")", type=Type.BOOL)
        return link
