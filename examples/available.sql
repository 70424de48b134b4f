-- AVAILABLE: how much of each item can each warehouse still promise?
CREATE REGISTER TABLE shelf_counts (item VARCHAR NOT NULL, warehouse VARCHAR NOT NULL, qty INT);
CREATE REGISTER TABLE line_events (line INT NOT NULL, item VARCHAR, warehouse VARCHAR, qty INT, status VARCHAR);

-- An amendment names only what it changes.
CREATE STATE TABLE order_lines PRIMARY KEY (line) WITH ('merge-engine' = 'partial-update') AS
SELECT * FROM line_events;

CREATE STATE TABLE shelf PRIMARY KEY (item, warehouse) AS SELECT * FROM shelf_counts;

-- Each change takes the old row out of the sum and puts the new one in.
CREATE STATE TABLE available PRIMARY KEY (item, warehouse)
WITH ('merge-engine' = 'aggregation', 'fields.qty.aggregate-function' = 'sum') AS
          SELECT item, warehouse,  qty FROM changes('shelf')
UNION ALL SELECT item, warehouse, -qty FROM changes('order_lines') WHERE status = 'open';

INSERT INTO shelf_counts VALUES ('bolt', 'north', 100), ('bolt', 'south', 40);
INSERT INTO line_events VALUES (1, 'bolt', 'north', 30, 'open'), (2, 'bolt', 'north', 20, 'open'), (3, 'bolt', 'north', 5, 'open');
-- Line 1 grows, line 2 moves to the other warehouse, and line 3 is cancelled.
INSERT INTO line_events (line, qty) VALUES (1, 35);
INSERT INTO line_events (line, warehouse) VALUES (2, 'south');
INSERT INTO line_events (line, status) VALUES (3, 'cancelled');
INSERT INTO shelf_counts VALUES ('bolt', 'north', 98);

SELECT * FROM available ORDER BY item, warehouse;
