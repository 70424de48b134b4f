"""Random window functions. Those that tell tied rows apart get a total order."""

from differential import forms
from differential.expressions import Expressions, Scope
from differential.tree import Node, listed, node, optional
from differential.value_types import ONLY_SHOWN, Type

DAYS = ["INTERVAL '1 day'", "INTERVAL '1 month'", "INTERVAL '36 hours'"]
RANGE_OFFSETS = {
    Type.INT: ["0", "1", "2"],
    Type.BIGINT: ["0", "1", "3"],
    Type.DECIMAL: ["0.5", "1", "1.45"],
    Type.DOUBLE: ["0.5", "1"],
    Type.DATE: DAYS,
    Type.TIMESTAMP: DAYS,
    Type.TIMESTAMPTZ: DAYS,
}
ROW_OFFSETS = ["0", "1", "1", "2", "3"]
BOUNDS = ["UNBOUNDED PRECEDING", "{} PRECEDING", "CURRENT ROW", "{} FOLLOWING", "UNBOUNDED FOLLOWING"]


class Windows:
    """The window functions of one SELECT."""

    def __init__(self, maker: Expressions, scope: Scope):
        self.maker, self.pick, self.chance = maker, maker.pick, maker.chance
        self.scope = scope
        self.definitions: list[Node] = []

    def clause(self) -> Node | None:
        return optional(" WINDOW ", listed(self.definitions)) if self.definitions else None

    def call(self, kind: Type) -> Node:
        has_identity = self.scope.identity is not None
        positions = forms.POSITIONS.get(kind, []) * 2 + forms.POSITIONS_OF_ANY_TYPE * (kind not in ONLY_SHOWN)
        if kind in forms.RANKS and (kind not in forms.AGGREGATES or self.chance(0.25)):
            template, is_total, has_filter = self.pick(forms.RANKS[kind]), False, False
        elif has_identity and positions and self.chance(0.45):
            template, is_total, has_filter = self.pick(positions), True, False
        else:
            template = self.maker.aggregate_template(kind, is_window=True)
            is_total, has_filter = has_identity and self.chance(0.5), True

        def suffix() -> Node:
            return node(has_filter and self.maker.filter(Scope(self.scope.columns)), " OVER ", self.window(is_total))

        return self.maker.fill(template, kind, self.scope, 1, suffix)

    def window(self, is_total: bool) -> Node:
        partition = order = frame = None
        if self.chance(0.55):
            keys = [optional(self.maker.key(self.scope)) for _ in range(self.pick([1, 1, 1, 2]))]
            partition = optional("PARTITION BY ", listed(keys))
        keys = [self.maker.key(self.scope) for _ in range(self.pick([0, 1, 1, 1, 2]))]
        sort_keys = [optional(key, self.maker.direction()) for key in keys]
        if is_total:
            for key in self.scope.identity:
                sort_keys.append(node(key, self.maker.direction(), follows=key.follows, is_fixed=True))
        if sort_keys:
            order = node("ORDER BY ", listed(sort_keys), is_optional=not is_total)
        if self.chance(0.55):
            if is_total and self.chance(0.85):
                frame = self.frame("ROWS", ROW_OFFSETS)
            elif len(sort_keys) == len(keys) == 1 and keys[0].type in RANGE_OFFSETS and self.chance(0.7):
                frame = self.frame("RANGE", RANGE_OFFSETS[keys[0].type])
            elif sort_keys:
                frame = self.frame("GROUPS", ROW_OFFSETS) if self.chance(0.6) else self.frame("RANGE", [])
        pieces = [piece for piece in (partition, order, frame) if piece]
        if not self.chance(0.2):
            return node("(", listed(pieces, " "), ")")
        # Only the named window may have the partition.
        name, cut = self.maker.name("w"), self.maker.random.randint(bool(partition), len(pieces))
        self.definitions.append(optional(name, " AS (", listed(pieces[:cut], " "), ")"))
        return node("(", listed([name, *pieces[cut:]], " "), ")") if pieces[cut:] else node(name)

    def frame(self, unit: str, offsets: list[str]) -> Node:
        bounds = [bound for bound in BOUNDS if offsets or "{}" not in bound]
        first = self.maker.random.randrange(len(bounds) - 1)
        start, end = (
            bound.format(self.pick(offsets or [""])) for bound in (bounds[first], self.pick(bounds[max(first, 1) :]))
        )
        is_short = end == "CURRENT ROW" and self.chance(0.5)
        return optional(f"{unit} {start}" if is_short else f"{unit} BETWEEN {start} AND {end}")
