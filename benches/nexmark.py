"""Made-up auctions and bids, and three queries in the shape of Nexmark's, which all three engines take as written.

As in Nexmark, there are 3 auctions to 46 bids, half of the bids go to a hot auction, and the rest to one of the
latest hundred. Unlike it, there is no padding, and a time is the event's number, so that no two bids tie.
"""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from peers import Duck, ask

COLUMNS = {
    "auction": "id BIGINT, item STRING, seller BIGINT, category BIGINT, reserve BIGINT, opened BIGINT, expires BIGINT",
    "bid": "auction BIGINT, bidder BIGINT, price BIGINT, channel STRING, placed BIGINT",
}
IN_TIME = "FROM auction a JOIN bid b ON a.id = b.auction AND b.placed BETWEEN a.opened AND a.expires"
QUERIES = {
    "q4, the average winning bid of each category": f"""
        SELECT category, avg(CAST(winning AS DOUBLE)) AS average
        FROM (SELECT a.id, a.category, max(b.price) AS winning {IN_TIME} GROUP BY a.id, a.category) AS won
        GROUP BY category""",
    "q9, the winning bid of each auction": f"""
        SELECT id, item, seller, category, reserve, opened, expires, bidder, price, placed
        FROM (SELECT a.*, b.bidder, b.price, b.placed,
                     row_number() OVER (PARTITION BY a.id ORDER BY b.price DESC, b.placed) AS place
              {IN_TIME}) AS ranked
        WHERE place <= 1""",
    "q20, the bids of one category with their auctions": """
        SELECT b.auction, b.bidder, b.price, b.channel, b.placed, a.item, a.seller, a.reserve, a.opened, a.expires
        FROM bid b JOIN auction a ON b.auction = a.id WHERE a.category = 10""",
}


def drawn(salt: int, count: int) -> str:
    """A number below the count, which follows from the event's."""
    return f"(hash(n * 16 + {salt}) % {count})::BIGINT"


def make(duck: Duck, events: int) -> None:
    """Makes the tables `auction_events` and `bid_events`, where `n` is the event's number."""
    numbers = f"FROM range({events}) AS numbers(n)"
    duck.execute(
        f"""CREATE TABLE auction_events AS
            SELECT n, n // 49 * 3 + n % 49 AS id, 'item ' || {drawn(0, 1_000_000)} AS item,
                   {drawn(1, 100_000)} AS seller, 10 + {drawn(2, 5)} AS category, {drawn(3, 1_000_000)} AS reserve,
                   n AS opened, n + 1 + {drawn(4, 3_200)} AS expires
            {numbers} WHERE n % 49 < 3"""
    )
    duck.execute(
        f"""CREATE TABLE bid_events AS
            SELECT n, if({drawn(0, 2)} = 0, latest // 100 * 100, greatest(0, latest - {drawn(1, 100)})) AS auction,
                   {drawn(2, 100_000)} AS bidder, 1 + {drawn(3, 1_000_000)} AS price,
                   'channel ' || {drawn(4, 100)} AS channel, n AS placed
            FROM (SELECT n, n // 49 * 3 + 2 AS latest {numbers} WHERE n % 49 >= 3)"""
    )


def write(duck: Duck, folder: Path, events: int, slices: int) -> list[tuple[str, Path]]:
    """Writes each slice of the stream as a Parquet file for each table. Returns them in order, with their tables."""
    files = []
    for number in range(slices):
        within = f"n >= {events * number // slices} AND n < {events * (number + 1) // slices}"
        for table in COLUMNS:
            file = folder / table / f"{number:04}.parquet"
            file.parent.mkdir(parents=True, exist_ok=True)
            pq.write_table(ask(duck, f"SELECT * EXCLUDE (n) FROM {table}_events WHERE {within} ORDER BY n"), file)
            files.append((table, file))
    return files


def answer(duck: Duck, sql: str, events: int) -> pa.Table:
    """DuckDB's answer over the first events."""
    tables = (f"{table} AS (SELECT * EXCLUDE (n) FROM {table}_events WHERE n < {events})" for table in COLUMNS)
    return ask(duck, f"WITH {', '.join(tables)} {sql}")
