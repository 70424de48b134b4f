-- What PostgreSQL has besides, so that several servers can share it. A backup leaves these out.

-- One row. Only its holder may commit, or remove a file.
CREATE TABLE lease (
  holder TEXT NOT NULL,
  -- The lock of the holder's data folder.
  seat TEXT,
  -- Where clients reach it.
  address TEXT,
  ends_at TIMESTAMPTZ NOT NULL
);
INSERT INTO lease VALUES ('', NULL, NULL, '-infinity');

-- One row. Every commit that will ever be stamped at or before this time is in `commits`.
CREATE TABLE closed_time (closed_until BIGINT NOT NULL);
INSERT INTO closed_time VALUES (0);

-- A replica may read the files that the catalog has named since `serial`, and those in `paths`.
CREATE TABLE replicas (
  id TEXT PRIMARY KEY,
  serial BIGINT NOT NULL,
  paths TEXT NOT NULL,
  -- It has dropped what the erasures up to this commit erased.
  erased_through BIGINT NOT NULL,
  ends_at TIMESTAMPTZ NOT NULL
);

-- PostgreSQL's own statistics would keep samples of these, out of an erasure's reach.
ALTER TABLE tail ALTER arrow SET STATISTICS 0, ALTER event_ids SET STATISTICS 0;
ALTER TABLE register_files ALTER summary SET STATISTICS 0;
ALTER TABLE paimon_tables ALTER ledger SET STATISTICS 0;
ALTER TABLE skipped ALTER error SET STATISTICS 0;
ALTER TABLE digests ALTER salt SET STATISTICS 0;
