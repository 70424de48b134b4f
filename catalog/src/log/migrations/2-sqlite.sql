-- With a rowid, new rows only ever go on the last page. So SQLite moves no row, and leaves no copy of a salt behind.
ALTER TABLE digests RENAME TO digests_by_key;
CREATE TABLE digests (
  commit_id BIGINT NOT NULL,
  first_seq BIGINT NOT NULL,
  replaced_in BIGINT NOT NULL,
  table_id BIGINT NOT NULL,
  span BIGINT NOT NULL,
  salt BLOB,
  digest BLOB NOT NULL,
  PRIMARY KEY (commit_id, first_seq, replaced_in)
);
INSERT INTO digests SELECT * FROM digests_by_key;
DROP TABLE digests_by_key;
CREATE INDEX digests_of_erasures ON digests (replaced_in) WHERE replaced_in > 0;
