"""Makes a failing query as small as it can be while it fails in the same way."""

import re
from collections.abc import Iterator
from dataclasses import replace

from differential.data import Way
from differential.engines import Answer
from differential.tree import Clause, Node, node
from differential.trial import Outcome, Trial
from differential.value_types import ONLY_SHOWN, Type, fits
from differential.values import VALUES, literal

SERVER_QUERIES_MAX = 150


def shrink(trial: Trial, failure: Outcome) -> Outcome:
    best, tried, asked = failure, set(), 0
    # An answer that was not PostgreSQL's stays so, or any invalid query might pass for the fault.
    needs_answer = isinstance(failure.expected, Answer)
    is_shrinking = True
    while is_shrinking and asked < SERVER_QUERIES_MAX:
        is_shrinking, size = False, weight(best.query.tree)
        candidates = [(weight(tree), tree) for tree in simpler_trees(best.query.tree)]
        for lighter, tree in sorted(candidates, key=lambda pair: pair[0]):
            if lighter >= size or asked >= SERVER_QUERIES_MAX:
                break
            sql = tree.sql(str)
            # Of empty lists, PostgreSQL alone allows that of SELECT.
            if sql in tried or any(part.separator == ", " and not part.parts for part in tree.walk()):
                continue
            tried.add(sql)
            query = best.query._replace(tree=tree)
            _, expected = trial.expected(query, best.way)
            if not (isinstance(expected, Answer) if needs_answer else expected == failure.expected):
                continue
            asked += 1
            if (outcome := trial.run(query, best.way)).symptom() == failure.symptom():
                best, is_shrinking = outcome, True
                break
    if (outcome := trial.run(best.query._replace(zone="UTC"), best.way)).symptom() == failure.symptom():
        best = outcome
    if (outcome := trial.run(best.query, Way.REGISTERS)).symptom() == failure.symptom():
        best = outcome
    return best


def weight(tree: Node) -> tuple[int, int]:
    """A column weighs more than a literal, since it holds its table in the query."""
    sql = tree.sql()
    return sum(1 for _ in tree.walk()) + len(re.findall(r"\b[a-z]\w*\.[a-z]", sql)), len(sql)


def simpler_trees(tree: Node) -> Iterator[Node]:
    """Many are not valid, which PostgreSQL is quick to say."""
    for old in dict.fromkeys(tree.walk(into_fixed=False)):
        if old is not tree and old.type is Clause.QUERY:
            yield old
        if old.is_optional:
            yield without(tree, old)
        for new in replacements(old):
            yield without_orphans(tree.rewritten(lambda part, old=old, new=new: new if part is old else part), tree)
    # A clause that only a constant needs.
    if tree.type is Clause.QUERY and " FROM " in tree.parts:
        yield node(*tree.parts[: tree.parts.index(" FROM ")], type=Clause.QUERY)


def replacements(old: Node) -> Iterator[Node]:
    inner = list(old.walk(into_fixed=False))[1:]
    if old.type in (Clause.QUERY, Clause.FROM):
        yield from (new for new in inner if new.type is old.type)
    elif isinstance(old.type, Type):
        yield from (new for new in inner if fits(new.type, old.type))
        if old.type not in ONLY_SHOWN:
            plainest = VALUES[old.type][: 2 if old.type is Type.BOOL else 1]
            yield from (node(literal(old.type, value), type=old.type) for value in plainest)
    if old.defines and old.is_optional:
        # A column may change its type, if nothing else depends on that.
        values = [new for new in inner[1:] if isinstance(new.type, Type) and new.type not in ONLY_SHOWN]
        yield from (replace(old, parts=(new, *old.parts[1:])) for new in values if old.parts[0] is inner[0])


def without(tree: Node, old: Node) -> Node:
    def is_dropped(part) -> bool:
        return part is old or (old.defines and isinstance(part, Node) and part.defines == old.defines)

    return without_orphans(tree.rewritten(lambda part: None if is_dropped(part) else part), tree)


def without_orphans(tree: Node, original: Node) -> Node:
    """Drops the nodes that follow a name which is no longer defined."""
    gone = {part.defines for part in original.walk()} - {part.defines for part in tree.walk()} - {None}
    if not gone:
        return tree
    return tree.rewritten(lambda part: None if isinstance(part, Node) and part.follows in gone else part)
