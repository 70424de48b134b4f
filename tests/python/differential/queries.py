"""Random queries, each of which has one right answer."""

from random import Random
from typing import NamedTuple

from differential import forms
from differential.data import STAGES
from differential.expressions import Scope
from differential.sources import Output, Sources, references
from differential.tree import Clause, Node, Table, listed, node, optional, sorted_columns
from differential.value_types import COLUMN_TYPES, ONLY_SHOWN, SQL_NAMES, Type
from differential.values import WORDS, ZONES
from differential.windows import Windows

SET_OPERATIONS = ["UNION", "UNION ALL", "UNION ALL", "INTERSECT", "INTERSECT ALL", "EXCEPT", "EXCEPT ALL"]
ADDABLE = [Type.INT, Type.BIGINT, Type.DECIMAL, Type.DOUBLE, Type.DATE]


class Query(NamedTuple):
    tree: Node
    zone: str
    # Of the columns of the answer, by name.
    types: dict[str, Type]
    # If PostgreSQL fails on a value, then so must every order of evaluation.
    is_strict: bool


def generate(seed: int, number: int, with_time_as_text=False) -> Query:
    return Queries(Random(f"query {seed} {number}"), with_time_as_text).whole()


class Queries(Sources):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.shown_types: dict[str, Type] = {}

    def whole(self) -> Query:
        self.budget = self.pick([0, 0, 1, 1, 1, 2, 2, 3, 4])
        themes = {
            self.of_functions: 29,
            lambda: self.select(self.shown(), [], joins=self.pick([1, 1, 1, 2])): 12,
            lambda: self.select(self.shown(), [], has_subquery=True): 20,
            lambda: self.select(self.shown(0.3), [], is_grouped=True): 12,
            lambda: self.select(self.shown(0.2), [], has_windows=True): 11,
            lambda: self.set_operation(self.shown(0), []): 5,
            lambda: self.with_clause(self.shown(), []): 4,
            self.of_derived_table: 3,
            self.of_twins: 3,
            self.of_fallible: 1,
        }
        [theme] = self.random.choices(list(themes), list(themes.values()))
        return Query(theme(), self.pick(ZONES), self.shown_types, theme == self.of_fallible)

    def shown(self, inexact_share=0.03) -> list[Output]:
        kinds = [self.some_type() for _ in range(self.pick([1, 2, 2, 3]))]
        if self.chance(inexact_share):
            kinds[-1] = self.pick([*ONLY_SHOWN, Type.QUOTIENT, Type.ACCUMULATED])
        return self.outputs(kinds)

    def item(self, value: Node, name: str) -> Node:
        self.shown_types[name] = value.type
        return optional(value, f" AS {name}", defines=name)

    def of_functions(self) -> Node:
        """One expression of one table, or of constants, which a planner works out by other code."""
        self.budget, self.function_share = 0, 0.6
        kinds = list(forms.SCALARS)
        [kind] = self.random.choices(kinds, [len(forms.SCALARS[kind]) + 3 for kind in kinds])
        self.types = self.random.sample(COLUMN_TYPES, 3)
        depth = self.pick([1, 1, 1, 2, 2, 3])
        if self.chance(0.15):
            return node("SELECT ", self.item(self.expression(kind, Scope([]), depth), "c0"), type=Clause.QUERY)
        source, scope = self.stored(["a", "c"])
        value = self.expression(kind, scope, depth)
        items = [self.item(scope.columns[0], "id")]
        if kind is Type.BOOL and self.chance(0.35):
            return node("SELECT ", listed(items), " FROM ", source, " WHERE ", value, type=Clause.QUERY)
        return node("SELECT ", listed([*items, self.item(value, "c0")]), " FROM ", source, type=Clause.QUERY)

    def of_fallible(self) -> Node:
        self.budget = 0
        source, scope = self.stored(["a", "b", "few"])
        if self.chance(0.25):
            other, inner = self.stored()
            link = self.link(inner.columns, scope.columns, "=")
            subquery = node("(SELECT ", self.column(Type.INT, inner.columns), " FROM ", other, " WHERE ", link, ")")
            return node("SELECT ", subquery, " AS c0 FROM ", source, is_fixed=True)
        value = self.fill(self.pick(forms.FALLIBLE), Type.SHOWN, scope, 1)
        where = f" WHERE id = {self.pick([1, 2, 3])}"
        # Only columns: PostgreSQL fails on constants even if there are no rows.
        value = value.rewritten(lambda part: part if part is value else self.column(part.type, scope.columns))
        return node("SELECT ", value, " AS c0 FROM ", source, where, is_fixed=True)

    def of_derived_table(self) -> Node:
        outputs, alias = self.some_outputs(), self.name("t")
        self.budget += 1
        inner = self.query(outputs, [])
        scope = Scope([node(name, type=kind) for name, kind in outputs])
        where = optional(" WHERE ", self.condition(scope))
        return node("SELECT * FROM (", inner, f") {alias}", where, self.order(outputs), type=Clause.QUERY)

    def of_twins(self) -> Node:
        """Two subqueries that differ only in their points, or in a table function's arguments."""

        def at_other_point(part):
            if not isinstance(part, Table):
                return self.series() if part.parts[:1] == ("generate_series(",) else part
            return part._replace(stage=self.pick([stage for stage in STAGES if stage != part.stage]))

        if self.chance(0.3):
            first = self.query(self.shown(0), [])
            second = first.rewritten(at_other_point)
            return node("(", first, f") {self.pick(SET_OPERATIONS)} (", second, ")", type=Clause.QUERY)
        source, scope = self.stored()
        seen = scope if self.chance(0.4) else Scope([])
        first = self.subquery_condition(seen) if self.chance(0.3) else self.scalar_subquery(self.some_type(), seen)
        second = first.rewritten(at_other_point)
        items, where = [self.item(scope.columns[0], "id")], None
        if self.chance(0.6):
            items += [self.item(first, self.name("c")), self.item(second, self.name("c"))]
        else:
            operator = self.pick([" AND NOT ", " OR "]) if first.type is Type.BOOL else " IS NOT DISTINCT FROM "
            where = node(" WHERE ", first, operator, second)
        return node("SELECT ", listed(items), " FROM ", source, where, type=Clause.QUERY)

    def query(self, outputs: list[Output], outer: list[Node], is_correlated=False) -> Node:
        if self.affords(0.15):
            return self.set_operation(outputs, outer, is_correlated)
        if self.affords(0.04):
            return self.with_clause(outputs, outer)
        return self.select(outputs, outer, is_correlated=is_correlated, is_grouped=self.chance(0.25))

    def set_operation(self, outputs: list[Output], outer: list[Node], is_correlated=False, is_single=False) -> Node:
        def branch() -> Node:
            query = self.query(outputs, outer, is_correlated and self.chance(0.7))
            is_bare = query.parts[0] == "SELECT " and query.children()[-1].type is not Clause.ORDER
            return node(query) if is_bare else node("(", query, ")")

        rest = [optional(f" {self.pick(SET_OPERATIONS)} ", branch()) for _ in range(self.pick([1, 1, 1, 2]))]
        return node(branch(), *rest, self.order(outputs, is_single=is_single), type=Clause.QUERY)

    def with_clause(self, outputs: list[Output], outer: list[Node]) -> Node:
        name, columns, is_recursive = self.name("cte"), self.some_outputs(), self.chance(0.35)
        definition = self.recursion(name, columns) if is_recursive else self.query(columns, outer)
        self.common_tables[name] = columns
        body = self.select(outputs, outer, joins=int(self.chance(0.4)))
        del self.common_tables[name]
        return node("WITH ", "RECURSIVE " * is_recursive, f"{name} AS (", definition, ") ", body, type=Clause.QUERY)

    def recursion(self, name: str, columns: list[Output]) -> Node:
        """The first column counts the steps."""
        counter, carried = columns[0].name, columns[1:]
        budget, self.budget = self.budget, 0
        source, scope = self.stored()

        def typed(value: Node, output: Output) -> Node:
            # PostgreSQL wants the same type from both terms, to the precision.
            sql_type = "NUMERIC" if output.type is Type.DECIMAL else SQL_NAMES[output.type]
            return optional("CAST(", value, f" AS {sql_type}) AS {output.name}", defines=output.name)

        starts = [typed(self.plain(output.type, scope), output) for output in carried]
        first = node("SELECT ", listed([f"{scope.columns[0].sql()} AS {counter}", *starts]), " FROM ", source)
        scope, join = Scope(references(name, columns)), None
        if self.chance(0.4):
            source, joined = self.stored()
            join = optional(" JOIN ", source, f" ON {joined.columns[0].sql()} = {name}.{counter}")
            scope.columns += joined.columns
        # Only sums and copies, since a product would outgrow any scale.
        steps = [
            typed(self.fill("(@T + @INT)" if output.type in ADDABLE else "@T", output.type, scope, 1), output)
            for output in carried
        ]
        step = node("SELECT ", listed([f"{name}.{counter} + 1", *steps]), f" FROM {name}", join)
        self.budget = budget
        return node(first, self.pick([" UNION ALL ", " UNION "]), step, f" WHERE {name}.{counter} < 4")

    def select(
        self,
        outputs: list[Output],
        outer: list[Node],
        *,
        joins=0,
        is_correlated=False,
        is_grouped=False,
        is_single=False,
        has_windows=False,
        has_subquery=False,
    ) -> Node:
        source, scope = self.from_clause(outer, joins)
        subquery_place = has_subquery and self.pick(["where", "where", "item"])
        conditions = []
        if is_correlated and scope.outer:
            conditions.append(self.link(scope.columns, scope.outer, "=" if self.chance(0.5) else None))
        if subquery_place == "where":
            conditions.append(self.nested_subquery_condition(scope))
        if self.chance(0.2 if conditions else 0.35):
            conditions.append(self.condition(scope, self.pick([1, 1, 2])))
        where = conditions and optional(" WHERE ", listed(map(optional, conditions), " AND "))

        grouping, group_values = None, []
        is_grouped = is_grouped or self.affords(0.08)
        is_one_group = is_grouped and self.chance(0.85 if is_single else 0.25)
        if is_grouped:
            grouping, scope, group_values = self.group(scope, is_one_group)
        windows = Windows(self, scope.alone())
        has_windows = has_windows or self.affords(0.08)

        values = []
        for place, (_, kind) in enumerate(outputs):
            is_last = place == len(outputs) - 1
            if has_windows and (is_last or self.chance(0.3)):
                value = windows.call(kind)
            elif subquery_place == "item" and is_last:
                is_scalar = kind not in ONLY_SHOWN and self.chance(0.6)
                value = self.scalar_subquery(kind, scope) if is_scalar else self.subquery_value(kind, scope)
            elif is_grouped and is_last and (is_one_group or self.chance(0.7)):
                value = self.aggregate(kind if kind is not Type.ROUNDED else Type.QUOTIENT, scope.ungrouped)
            else:
                value = is_grouped and self.chance(0.7) and self.column(kind, group_values)
                value = value or self.plain(kind, scope)
            values.append(value)
        items = listed(self.item(value, name) for value, (name, _) in zip(values, outputs, strict=True))

        is_exact = not any(kind in ONLY_SHOWN for _, kind in outputs)
        is_single = is_single and not is_one_group
        if is_exact and self.chance(0.04):
            key = self.key(scope.alone())
            distinct = optional("DISTINCT ON (", key, ") ")
            order = self.order(outputs, leading=node(key, self.direction()), is_single=is_single)
        elif is_exact and self.chance(0.12):
            distinct, order = optional("DISTINCT "), self.order(outputs, is_single=is_single)
        else:
            distinct, order = None, self.order(outputs, scope.alone(), is_single=is_single)
        clauses = [where, grouping, windows.clause(), order]
        return node("SELECT ", distinct, items, " FROM ", source, *clauses, type=Clause.QUERY)

    def group(self, rows: Scope, is_one_group: bool) -> tuple[Node, Scope, list[Node]]:
        """GROUP BY and HAVING, the scope after them, and values that tell groups apart."""
        budget, self.budget = self.budget, 0
        keys = [] if is_one_group else [self.key(rows.alone()) for _ in range(self.pick([1, 1, 2, 2, 3]))]
        self.budget = budget
        scope = Scope(keys, rows.outer, ungrouped=rows)
        group_by, values = None, list(keys)
        if keys and self.chance(0.25):
            # PostgreSQL's versions differ on a constant here, and on a key inside another key.
            columns = {key.sql(): key for key in keys if not key.children()}
            keys = scope.columns = list(columns.values()) or [self.column(Type.INT, rows.columns)]
            group_by = node(" GROUP BY ", self.grouping_sets(keys))
            flags = listed(map(optional, self.random.sample(keys, self.random.randint(1, len(keys)))))
            values = [*keys, node("grouping(", flags, ")", type=Type.INT)]
        elif keys:
            named = {self.name("g"): key for key in keys}
            group_by = optional(" GROUP BY ", listed(optional(key, defines=name) for name, key in named.items()))
            scope.identity = [node(key, follows=name) for name, key in named.items()]
        having = self.chance(0.3) and optional(" HAVING ", self.condition(scope))
        return node(group_by, having), scope, values

    def grouping_sets(self, keys: list[Node]) -> Node:
        if self.chance(0.3):
            subsets = [self.random.sample(keys, self.random.randint(0, len(keys))) for _ in range(self.pick([1, 2]))]
            return node("GROUPING SETS (", listed(optional("(", listed(some), ")") for some in [keys, *subsets]), ")")
        cut = self.pick([0, 0, len(keys) - 1])
        rolled = node(self.pick(["ROLLUP (", "ROLLUP (", "CUBE ("]), listed(map(optional, keys[cut:])), ")")
        return listed([*map(optional, keys[:cut]), rolled])

    def order(
        self, outputs: list[Output], scope: Scope | None = None, leading: Node | None = None, is_single=False
    ) -> Node | None:
        """With a limit, or a key that is not shown, every column is a key: tied rows are then the same."""
        exact = [(place, name) for place, (name, kind) in enumerate(outputs, 1) if kind not in ONLY_SHOWN]
        if not exact or not (leading or is_single or self.chance(0.35)):
            return None
        is_required = leading is not None
        is_total = len(exact) == len(outputs) and (is_required or is_single or self.chance(0.7))
        chosen = self.random.sample(exact, len(exact) if is_total else self.random.randint(1, len(exact)))
        by_position = self.chance(0.15)
        keys = [node(str(place) if by_position else name, self.direction(), follows=name) for place, name in chosen]
        if is_total and scope and self.chance(0.35):
            leading = optional(self.key(scope), self.direction())
        limit = None
        if is_single or (is_total and self.chance(0.55)):
            offset = self.chance(0.25) and optional(f" OFFSET {self.pick([0, 1, 1, 2, 4])}")
            count = 1 if is_single else self.pick([0, *[1, 1, 1, 2, 2, 3, 3, 5, 5, 10, 50] * 2])
            limit = node(optional(f" LIMIT {count}"), offset)
        keys = listed([leading, *keys] if leading else keys)
        return node(" ORDER BY ", keys, limit, type=Clause.ORDER, is_optional=not is_required)

    def scalar_subquery(self, kind: Type, scope: Scope) -> Node:
        outputs, outer = self.outputs([kind]), scope.for_subquery()
        if self.chance(0.15):
            source, inner = self.stored()
            # Not to be simplified, since it lets only one row through.
            where = node(f" WHERE {inner.columns[0].sql()} = ", self.leaf(Type.INT, Scope(outer)), is_fixed=True)
            return node("(SELECT ", self.plain(kind, inner), " FROM ", source, where, ")", type=kind)
        if self.affords(0.1):
            query = self.set_operation(outputs, outer, is_correlated=True, is_single=True)
        else:
            is_correlated, is_grouped = self.chance(0.7), self.chance(0.6)
            query = self.select(outputs, outer, is_correlated=is_correlated, is_grouped=is_grouped, is_single=True)
        return node("(", self.maybe_unnamed(query), ")", type=kind)

    def maybe_unnamed(self, query: Node) -> Node:
        """A plain SELECT in an expression needs no aliases, unless it sorts by them."""
        if query.parts[0] != "SELECT " or sorted_columns(query) or self.chance(0.4):
            return query
        place = query.parts.index(" FROM ") - 1
        items = listed(item.parts[0] for item in query.parts[place].parts)
        return node(*query.parts[:place], items, *query.parts[place + 1 :])

    def subquery_condition(self, scope: Scope) -> Node:
        outer, negation = scope.for_subquery(), self.pick(["", "NOT "])
        form = self.pick(["exists"] * 3 + ["in"] * 3 + ["quantified"] * 2 + ["scalar"] * 2 + ["pair"])
        kinds = [self.some_type(scope) for _ in range(2 if form == "pair" else 1)]
        if form == "exists":
            query = self.query(self.outputs(kinds), outer, is_correlated=self.chance(0.9))
            return node(f"({negation}EXISTS (", query, "))", type=Type.BOOL)
        tested, comparison = [self.plain(kind, scope) for kind in kinds], self.pick(WORDS["COMPARED"])
        if form == "scalar":
            return node("(", tested[0], f" {comparison} ", self.scalar_subquery(kinds[0], scope), ")", type=Type.BOOL)
        operator = f"{comparison} {self.pick(['ANY', 'ALL'])}" if form == "quantified" else f"{negation}IN"
        query = self.maybe_unnamed(self.query(self.outputs(kinds), outer, is_correlated=self.chance(0.45)))
        left = node("(", listed(tested), ")") if form == "pair" else tested[0]
        return node("(", left, f" {operator} (", query, "))", type=Type.BOOL)

    def nested_subquery_condition(self, scope: Scope) -> Node:
        test = self.subquery_condition(scope)
        if self.chance(0.6):
            return test
        if self.chance(0.5):
            return node("(", test, " OR ", self.condition(scope), ")", type=Type.BOOL)
        before, after = self.pick([("(NOT ", ")"), ("(NOT ", ")"), ("(", " IS NOT TRUE)"), ("(", " IS NULL)")])
        return node(before, test, after, type=Type.BOOL)

    def subquery_value(self, kind: Type, scope: Scope) -> Node:
        test = self.subquery_condition(scope)
        if kind is Type.BOOL:
            return test
        value = self.plain(kind, scope)
        return node("CASE WHEN ", self.pick(["", "NOT "]), test, " THEN ", value, " END", type=value.type)
