"""Random expressions of a given type, over the columns that are in scope."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import count
from random import Random

from differential import forms
from differential.data import COLUMNS
from differential.tree import Node, node, optional
from differential.value_types import COLUMN_TYPES, NARROWER, ONLY_SHOWN, Type, fits
from differential.values import WORDS, random_literal

NAMES = {column.name for column in COLUMNS}


@dataclass
class Scope:
    columns: list[Node]
    # Of the queries around this one.
    outer: list[Node] = field(default_factory=list)
    # Sort keys that tell every row from every other, if any are known.
    identity: list[Node] | None = None
    # What aggregates read, if rows are grouped.
    ungrouped: "Scope | None" = None

    def for_subquery(self) -> list[Node]:
        """A subquery cannot see a grouped expression, and would take a bare name of USING for its own."""
        return [column for column in self.columns if not column.children() and column.sql() not in NAMES] + self.outer

    def alone(self) -> "Scope":
        return replace(self, outer=[])


def use_of(column: Node) -> Node:
    """A copy of a column, so that one use of it can be simplified alone. A grouped expression stays shared."""
    return column if column.children() else Node(column.parts, column.type)


@cache
def tokens(template: str) -> list[str]:
    """Text, and at odd places what is to be filled in."""
    return re.split(r"([$@#][A-Z_]+\d?|(?<=\))~)", template)


class Expressions:
    def __init__(self, random: Random, with_time_as_text: bool):
        self.random, self.pick = random, random.choice
        self.with_time_as_text = with_time_as_text
        self.numbers = count(1)
        # A query keeps to a few types, so that its columns meet.
        self.types = [Type.INT, Type.INT, Type.BIGINT, *random.sample(COLUMN_TYPES, 2)]
        # How many more joins, subqueries and the like it may have.
        self.budget = 0
        self.function_share = 0.15

    def chance(self, share: float) -> bool:
        return self.random.random() < share

    def affords(self, share: float) -> bool:
        if self.budget > 0 and self.chance(share):
            self.budget -= 1
            return True
        return False

    def name(self, prefix: str) -> str:
        return f"{prefix}{next(self.numbers)}"

    def some_type(self, scope: Scope | None = None) -> Type:
        """Mostly one that a column in scope has."""
        kind = self.pick(self.types)
        if scope and scope.columns and not any(fits(column.type, kind) for column in scope.columns):
            return self.pick(scope.columns).type
        return kind

    def literal(self, kind: Type) -> Node:
        return node(random_literal(self.random, kind), type=kind)

    def column(self, kind: Type, columns: list[Node]) -> Node | None:
        fitting = [column for column in columns if fits(column.type, kind)]
        fitting += [column for column in fitting if column.type is kind] * 2
        return use_of(self.pick(fitting)) if fitting else None

    def leaf(self, kind: Type, scope: Scope, literal_share=0.08) -> Node:
        if self.chance(literal_share):
            return self.literal(kind)
        found = self.column(kind, scope.outer) if scope.outer and self.chance(0.15) else None
        if not found and scope.ungrouped and kind is not Type.SPAN and self.chance(0.6):
            found = self.aggregate(kind, scope.ungrouped)
        found = found or self.column(kind, scope.columns)
        if not found and scope.ungrouped and kind is not Type.SPAN:
            return self.aggregate(kind, scope.ungrouped)
        return found or self.literal(kind)

    def expression(self, kind: Type, scope: Scope, depth: int) -> Node:
        if kind in ONLY_SHOWN:
            if scope.ungrouped and kind in forms.AGGREGATES:
                return self.aggregate(kind, scope.ungrouped)
            kind = kind if kind in forms.SCALARS else Type.ROUNDED
            return self.fill(self.pick(forms.SCALARS[kind]), kind, scope, depth)
        if kind is Type.BOOL and depth > 0:
            return self.condition(scope, depth)
        if kind is not Type.SPAN and self.affords(0.04):
            return self.scalar_subquery(kind, scope)
        # No table has intervals.
        if kind in (Type.SPAN, Type.INTERVAL) and depth == 0 and self.chance(0.4):
            depth = 1
        if depth <= 0:
            return self.leaf(kind, scope)
        if kind is not Type.SPAN and self.chance(0.2):
            return self.fill(self.pick(forms.OF_ANY_TYPE), kind, scope, depth)
        extra = forms.TIME_AS_TEXT if kind is Type.TEXT and self.with_time_as_text else []
        return self.fill(self.pick(forms.SCALARS[kind] + extra), kind, scope, depth)

    def plain(self, kind: Type, scope: Scope) -> Node:
        """Mostly a column."""
        return self.expression(kind, scope, int(self.chance(self.function_share)))

    def condition(self, scope: Scope, depth=1) -> Node:
        if self.affords(0.25):
            return self.subquery_condition(scope)
        if self.chance(0.04):
            return self.fill(self.pick(forms.OF_ANY_TYPE), Type.BOOL, scope, depth)
        templates = forms.SCALARS[Type.BOOL] if self.chance(self.function_share) else forms.LOGIC
        return self.fill(self.pick(templates), Type.BOOL, scope, depth)

    def fill(self, template: str, kind: Type, scope: Scope, depth: int, suffix: Callable | None = None) -> Node:
        named = {"T": kind, "ANY": self.some_type(scope)}
        shared, parts = {}, []
        for place, token in enumerate(tokens(template)):
            name = token[1:].rstrip("0123456789")
            if place % 2 == 0:
                part = token
            elif token == "~":
                part = suffix()
            elif name in WORDS:
                part = self.pick(WORDS[name])
                if not part:
                    parts[-1] = parts[-1].removesuffix(" ")
            elif token in shared:
                part = shared[token]
            else:
                part = self.operand(token[0], named.get(name) or Type[name], scope, depth)
                if token[-1].isdigit():
                    shared[token] = part
            parts.append(part)
        return node(*parts, type=kind)

    def operand(self, sigil: str, kind: Type, scope: Scope, depth: int) -> Node:
        if sigil == "#":
            return self.literal(kind)
        if sigil == "@":
            return self.leaf(kind, scope, literal_share=0.2)
        if kind is Type.BOOL and depth >= 0 and self.chance(0.75):
            return self.condition(scope, depth - 1)
        return self.expression(kind, scope, depth - 1 if self.chance(0.7) else min(depth - 1, 0))

    def aggregate_template(self, kind: Type, is_window=False) -> str:
        templates = list(forms.AGGREGATES.get(kind, []))
        if kind is not Type.BOOL and kind not in ONLY_SHOWN and (not templates or self.chance(0.5)):
            templates += forms.EXTREMES
        if is_window:
            return self.pick(templates).replace("$DISTINCT", "")
        if kind not in ONLY_SHOWN and self.chance(0.06):
            return self.pick(forms.ORDERED_OF_ANY_TYPE)
        return self.pick(templates + forms.ORDERED_AGGREGATES.get(kind, []))

    def aggregate(self, kind: Type, rows: Scope) -> Node:
        # An aggregate of outer columns alone would belong to the outer query.
        rows = rows.alone()
        if kind in NARROWER and kind is not Type.INTERVAL and self.chance(0.2):
            kind = NARROWER[kind][0]
        depth = 1 + self.chance(self.function_share)
        return self.fill(self.aggregate_template(kind), kind, rows, depth, lambda: self.filter(rows))

    def filter(self, rows: Scope) -> Node | str:
        return optional(" FILTER (WHERE ", self.condition(rows), ")") if self.chance(0.15) else ""

    def key(self, scope: Scope, kind: Type | None = None) -> Node:
        """Something to sort or group by. A literal would be taken for a position."""
        kind = kind or self.some_type(scope)
        key = self.plain(kind, scope)
        if key.children():
            return key
        return self.column(kind, scope.columns) or node("coalesce(", key, ")", type=kind)

    def direction(self) -> str:
        return f" {self.pick(WORDS['DIRECTION'])}".rstrip()

    def scalar_subquery(self, kind: Type, scope: Scope) -> Node:
        raise NotImplementedError

    def subquery_condition(self, scope: Scope) -> Node:
        raise NotImplementedError
