-- STOCK: what was on the shelf when each order was placed?
--
-- Three modules each report what they know, and none knows of the others.
CREATE REGISTER TABLE stock_counted  (sku VARCHAR NOT NULL, qty INT);
CREATE REGISTER TABLE stock_reserved (sku VARCHAR NOT NULL, qty INT);
CREATE REGISTER TABLE stock_inbound  (sku VARCHAR NOT NULL, qty INT);
CREATE REGISTER TABLE orders (order_id BIGINT NOT NULL, sku VARCHAR NOT NULL, qty INT);

-- Each fills its own column of one row.
CREATE STATE TABLE stock PRIMARY KEY (sku) WITH ('merge-engine' = 'partial-update') AS
                  SELECT sku, qty AS on_hand  FROM stock_counted
UNION ALL BY NAME SELECT sku, qty AS reserved FROM stock_reserved
UNION ALL BY NAME SELECT sku, qty AS inbound  FROM stock_inbound;

INSERT INTO stock_counted VALUES ('bolt', 100), ('hinge', 12);
INSERT INTO orders VALUES (1, 'bolt', 60);
INSERT INTO stock_reserved VALUES ('bolt', 60);
INSERT INTO orders VALUES (2, 'bolt', 50), (3, 'hinge', 4);
INSERT INTO stock_inbound VALUES ('bolt', 200);
INSERT INTO stock_counted VALUES ('bolt', 95);

SELECT * FROM stock ORDER BY sku;

-- A lookup join: each order meets the stock as it was at that order's own moment.
SELECT o.order_id, o.sku, o.qty, s.on_hand, s.reserved,
       o.qty <= s.on_hand - coalesce(s.reserved, 0) AS could_fill
FROM orders o
LEFT JOIN stock FOR SYSTEM_TIME AS OF o._recorded_at AS s ON s.sku = o.sku
ORDER BY o.order_id;
