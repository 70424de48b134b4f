-- Paths are relative to the warehouse. Times are microseconds since 1970 in UTC.

-- One row.
CREATE TABLE head (
  format_version BIGINT NOT NULL,
  serial BIGINT NOT NULL,
  reserved_until BIGINT NOT NULL,
  -- A hash. Later tokens, and all rights, are in `definitions`.
  first_admin_token TEXT NOT NULL,
    read_ids_end BIGINT NOT NULL,
    last_commit BIGINT NOT NULL,
    -- No file holds what the erasures up to this commit erased.
    erased_through BIGINT NOT NULL
);

CREATE TABLE commits (
  commit_id INTEGER PRIMARY KEY,
  committed_at BIGINT NOT NULL,
  actor TEXT NOT NULL,
  kind TEXT NOT NULL,
  table_names TEXT NOT NULL,
  row_count BIGINT NOT NULL,
    -- When a backdated commit was really written.
    imported_at BIGINT,
    hash BLOB NOT NULL
);

-- One for each chunk of rows, and one more each time that an erasure changes it.
CREATE TABLE digests (
    commit_id BIGINT NOT NULL,
    first_seq BIGINT NOT NULL,
    -- The erasure's commit, or 0.
    replaced_in BIGINT NOT NULL,
    table_id BIGINT NOT NULL,
    span BIGINT NOT NULL,
    -- NULL once the rows have been changed or retired.
    salt BLOB,
    digest BLOB NOT NULL,
    PRIMARY KEY (commit_id, first_seq, replaced_in)
) WITHOUT ROWID;

CREATE INDEX digests_of_erasures ON digests (replaced_in) WHERE replaced_in > 0;

-- Every file that the server has written under the warehouse, and not removed.
CREATE TABLE files (
    path TEXT PRIMARY KEY,
    checksum BLOB,
    unused_since BIGINT
) WITHOUT ROWID;

CREATE TABLE table_commits (
  table_id BIGINT NOT NULL,
  commit_id BIGINT NOT NULL,
  PRIMARY KEY (table_id, commit_id)
) WITHOUT ROWID;

CREATE TABLE definitions (
  commit_id BIGINT NOT NULL,
  ordinal BIGINT NOT NULL,
  change TEXT NOT NULL,
  PRIMARY KEY (commit_id, ordinal)
);

-- Small appends that are not published yet, as Arrow IPC.
CREATE TABLE tail (
  table_id BIGINT NOT NULL,
  commit_id BIGINT NOT NULL,
  first_seq BIGINT NOT NULL,
  -- The definition that the rows were written under.
    revision BIGINT NOT NULL,
    arrow BLOB NOT NULL,
    event_ids BLOB NOT NULL,
  PRIMARY KEY (table_id, commit_id, first_seq)
);

-- Published and staged files of registers.
CREATE TABLE register_files (
  path TEXT PRIMARY KEY,
  table_id BIGINT NOT NULL,
  summary TEXT NOT NULL
);

-- The files with a register's event ids, and the last commit that each has ids of.
CREATE TABLE event_id_runs (
    path TEXT PRIMARY KEY,
    table_id BIGINT NOT NULL,
    commit_id BIGINT NOT NULL,
    id_count BIGINT NOT NULL
);

CREATE TABLE publications (
  table_id INTEGER PRIMARY KEY,
  commit_id BIGINT NOT NULL,
  metadata_path TEXT NOT NULL,
  tags TEXT NOT NULL
);

-- The newest snapshot and the tags in a Paimon table's folder.
CREATE TABLE paimon_tables (
  folder TEXT PRIMARY KEY,
  ledger TEXT NOT NULL
);

-- Its earlier snapshots, each with the files that go when it expires.
CREATE TABLE paimon_snapshots (
  folder TEXT NOT NULL,
  snapshot_id BIGINT NOT NULL,
  replaced_at BIGINT NOT NULL,
  files TEXT NOT NULL,
  PRIMARY KEY (folder, snapshot_id)
);

-- The files of a state table's history, and how far into its registers they reach.
CREATE TABLE checkpoints (
  history_id INTEGER PRIMARY KEY,
  checkpoint TEXT NOT NULL
);

CREATE TABLE skipped (
  history_id BIGINT NOT NULL,
  commit_id BIGINT NOT NULL,
  seq BIGINT NOT NULL,
  source_id BIGINT NOT NULL,
  error TEXT NOT NULL,
  PRIMARY KEY (history_id, commit_id, seq)
);

-- For outside readers, as pyiceberg's SqlCatalog and Java's JdbcCatalog expect them.
CREATE TABLE iceberg_tables (
  catalog_name VARCHAR(255) NOT NULL,
  table_namespace VARCHAR(255) NOT NULL,
  table_name VARCHAR(255) NOT NULL,
  metadata_location VARCHAR(1000),
  previous_metadata_location VARCHAR(1000),
  iceberg_type VARCHAR(5),
  PRIMARY KEY (catalog_name, table_namespace, table_name)
);

CREATE TABLE iceberg_namespace_properties (
  catalog_name VARCHAR(255) NOT NULL,
  namespace VARCHAR(255) NOT NULL,
  property_key VARCHAR(255) NOT NULL,
  property_value VARCHAR(1000),
  PRIMARY KEY (catalog_name, namespace, property_key)
);
