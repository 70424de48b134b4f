-- The tables that `wanted` picks, and the types that stand for others, as JSON. It takes no lock on any of them.
WITH RECURSIVE roots AS (
  SELECT c.*, n.nspname FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
  WHERE c.relkind IN ('r', 'p') AND NOT c.relispartition AND c.relpersistence <> 't'
    AND n.nspname NOT IN ('pg_catalog', 'information_schema') AND ({wanted})
), tree AS (
  SELECT oid AS root, oid, relkind, '' AS attached_by FROM roots
  UNION ALL
  SELECT root, c.oid, c.relkind, attached_by || ' ' || pg_inherits.xmin::text
  FROM tree JOIN pg_inherits ON inhparent = tree.oid JOIN pg_class c ON c.oid = inhrelid
  WHERE tree.relkind = 'p'
), leaves AS (
  SELECT root, sum(greatest(reltuples, 0))::int8 AS row_count,
         json_agg(json_build_object(
           'oid', c.oid::int8, 'file', relfilenode::int8, 'attached_by', attached_by, 'identity', relreplident,
           'is_logged', c.relkind = 'r' AND relpersistence = 'p',
           'defaulted', ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = c.oid AND atthasmissing)
         ) ORDER BY c.oid) AS parts
  FROM tree JOIN pg_class c USING (oid) WHERE c.relkind <> 'p' GROUP BY root
), tables AS (
  SELECT c.oid::int8, json_build_object('schema', nspname, 'table', relname) AS name, relnatts AS column_count,
         relkind = 'p' AS is_partitioned, relreplident AS identity, pg_get_userbyid(relowner) AS owner,
         pg_has_role(relowner, 'USAGE') AS is_owned,
         has_table_privilege(c.oid, 'SELECT') AND has_schema_privilege(relnamespace, 'USAGE') AS is_readable,
         row_security_active(c.oid) AS has_policies,
         EXISTS (SELECT FROM pg_class WHERE relname = 'paimon_snapshots' AND relnamespace = c.relnamespace) AS is_our_catalog,
         coalesce(row_count, 0) AS row_count, coalesce(parts, '[]') AS parts,
         (SELECT json_build_object('columns', (indkey::int2[])[0:indnkeyatts - 1], 'is_immediate', indimmediate) FROM pg_index
          WHERE indrelid = c.oid AND indisvalid AND CASE relreplident WHEN 'i' THEN indisreplident ELSE indisprimary END) AS key,
         (SELECT coalesce(json_agg(json_build_object(
                   'number', attnum, 'name', attname, 'type_oid', atttypid::int8, 'modifier', atttypmod,
                   'version', xmin::text, 'generated', attgenerated::text) ORDER BY attnum), '[]')
          FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped) AS columns
  FROM roots c LEFT JOIN leaves ON root = c.oid
), members AS (
  SELECT pubname AS publication, prrelid::int8 AS oid, prrelid::regclass::text AS name,
         concat(r.oid, ' ', p.xmin) AS mark, prqual IS NULL AND prattrs IS NULL AS is_whole
  FROM pg_publication p JOIN pg_publication_rel r ON prpubid = p.oid WHERE pubname IN ({publications})
), types AS (
  SELECT t.oid::int8 AS oid, json_build_object(
           'base', nullif(t.typbasetype, 0)::int8, 'modifier', t.typtypmod, 'element', e.oid::int8,
           'labels', ARRAY(SELECT concat(oid, ' ', enumlabel) FROM pg_enum WHERE enumtypid = t.oid ORDER BY oid)
                     || ARRAY(SELECT t.oid || ' ' || string_agg(attnum::text, ' ' ORDER BY attnum) FROM pg_attribute
                              WHERE attrelid = t.typrelid AND attnum > 0 AND NOT attisdropped HAVING count(*) > 0),
           'inner', ARRAY(SELECT atttypid::int8 FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0 AND NOT attisdropped
                          UNION SELECT rngsubtype::int8 FROM pg_range WHERE t.oid IN (rngtypid, rngmultitypid) ORDER BY 1)
         ) AS about
  FROM pg_type t LEFT JOIN pg_type e ON e.oid = t.typelem AND e.typarray = t.oid AND e.typdelim = ','
  WHERE (t.typtype IN ('d', 'e', 'c', 'r', 'm') OR e.oid IS NOT NULL)
    AND NOT EXISTS (SELECT FROM pg_class WHERE oid = coalesce(nullif(e.typrelid, 0), t.typrelid) AND relkind <> 'c')
)
SELECT json_build_object(
  'tables', (SELECT coalesce(json_agg(tables ORDER BY oid), '[]') FROM tables),
  'members', (SELECT coalesce(json_agg(members), '[]') FROM members),
  'types', (SELECT json_object_agg(oid, about) FROM types))
