"""A query as a tree, which knows what can be taken out of it without leaving its answer to chance."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple


class Clause(Enum):
    QUERY = "query"
    FROM = "from"
    ORDER = "order"


class Table(NamedTuple):
    """A table, with the source and the stage that it has when points are mixed."""

    name: str
    is_state: bool
    stage: int
    by_tag: bool


@dataclass(eq=False, slots=True)
class Node:
    """One object may stand in several places, such as a value and its guard. It is then replaced in all of them."""

    parts: tuple["Node | Table | str", ...]
    # It can be replaced by another node of this `Type` or `Clause`.
    type: object = None
    separator: str = ""
    is_optional: bool = False
    # Optional nodes that define one name go together, and those that follow that name go with them.
    defines: str | None = None
    follows: str | None = None
    # Nothing inside may be simplified, since it makes an order total.
    is_fixed: bool = False

    def children(self) -> list["Node"]:
        return [part for part in self.parts if isinstance(part, Node)]

    def walk(self, into_fixed=True) -> Iterator["Node"]:
        """Outermost first."""
        queue = [self]
        for node in queue:
            yield node
            if into_fixed or not node.is_fixed:
                queue.extend(node.children())

    def tables(self) -> list[Table]:
        return [part for node in self.walk() for part in node.parts if isinstance(part, Table)]

    def sql(self, spell: Callable[[Table], str] = lambda table: table.name) -> str:
        return self.separator.join(
            [
                part if isinstance(part, str) else part.sql(spell) if isinstance(part, Node) else spell(part)
                for part in self.parts
            ]
        )

    def rewritten(self, change: Callable) -> "Node":
        """`change` gives each node or table itself, a replacement or None. What was shared stays shared."""
        done = {}

        def visit(part):
            if isinstance(part, str):
                return part
            if id(part) not in done:
                new = change(part)
                if new is part and isinstance(part, Node):
                    parts = tuple(child for child in map(visit, part.parts) if child is not None)
                    new = replace(part, parts=parts)
                done[id(part)] = new
            return done[id(part)]

        return visit(self)


def node(*parts, **traits) -> Node:
    return Node(tuple(part for part in parts if part), **traits)


def optional(*parts, **traits) -> Node:
    return node(*parts, is_optional=True, **traits)


def listed(parts: Iterable, separator=", ") -> Node:
    return Node(tuple(parts), separator=separator)


def sorted_columns(query: Node) -> list[str]:
    """The columns of the answer that its ORDER BY names."""
    last = query.parts[-1]
    if isinstance(last, Node) and last.type is Clause.QUERY:
        return sorted_columns(last)
    if isinstance(last, Node) and last.type is Clause.ORDER:
        return [key.follows for key in last.children()[0].children() if key.follows]
    return []
