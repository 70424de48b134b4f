"""A module that releases an order once a person has approved it.

Run credit.sql and releasing.sql, then start it with order_desk's token:

    ASOFDB_URL=grpc://HOST:PORT ASOFDB_TOKEN=... python examples/order_desk.py

It keeps no state. The server lets a proposal be carried out only once, so it can be restarted, or run twice.
"""

import json
import os
from collections.abc import Iterator
from typing import Any

from adbc_driver_flightsql import dbapi

COLUMNS = "proposal_id, subject, payload"
DUE = "kind = 'release_order' AND status = 'approved' AND carried_out_commit IS NULL AND is_erased IS NULL"
# One commit: the order is released if, and only if, the proposal is carried out.
RELEASE = """BEGIN;
             CALL system.carry_out(proposal_id => ?);
             INSERT INTO order_events (order_id, status) VALUES (?, 'released');
             COMMIT"""


def approvals(db: dbapi.Connection) -> Iterator[dict[str, Any]]:
    """Those that wait already, then each new one."""
    with db.cursor() as cursor:
        cursor.execute("SELECT current_commit()")
        [(head,)] = cursor.fetchall()
        cursor.execute(f"SELECT {COLUMNS} FROM system.inbox VERSION AS OF ? WHERE {DUE} ORDER BY 1", (head,))
        yield from cursor.fetch_arrow_table().to_pylist()
        changes = f"SELECT {COLUMNS} FROM changes('system.inbox', ?) WHERE _kind IN ('+I', '+U') AND {DUE}"
        cursor.execute(f"SUBSCRIBE {changes}", (head,))
        for batch in cursor.fetch_record_batch():
            yield from batch.to_pylist()


def order_of(proposal: dict[str, Any]) -> int:
    """An agent wrote the payload, so it must name the very order that the person saw in the subject."""
    match json.loads(proposal["payload"]):
        case {"order_id": int(order)} if proposal["subject"] == f"order {order:d}":
            return order
    raise ValueError("Its payload does not name the order in its subject.")


def main() -> None:
    login = {"adbc.flight.sql.authorization_header": f"Bearer {os.environ['ASOFDB_TOKEN']}"}
    with dbapi.connect(os.environ["ASOFDB_URL"], db_kwargs=login, autocommit=True) as db:
        for proposal in approvals(db):
            try:
                order = order_of(proposal)
                with db.cursor() as cursor:
                    cursor.execute(RELEASE, (proposal["proposal_id"], order))
                outcome = f"released order {order}."
            except (ValueError, OverflowError, dbapi.Error) as refusal:
                # Another desk was first, say, or the facts have changed and the proposal is open again.
                outcome = f"not carried out. {refusal}"
            print(f"Proposal {proposal['proposal_id']}: {outcome}", flush=True)


if __name__ == "__main__":
    main()
