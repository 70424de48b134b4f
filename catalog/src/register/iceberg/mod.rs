//! Iceberg v2 metadata, for outside readers. It all blocks.
//!
//! | Module | Job |
//! |---|---|
//! | `document`, `files`, `schema` | A metadata file, what it leads to, and columns and files in Iceberg's terms |
//! | `draft` | Writing the next version, for a register or for exposed state |
//! | `metadata`, `lineage` | A register's next snapshot, and those that lead from its first row to its tags and to the present |

pub(crate) mod document;
pub(crate) mod draft;
pub(crate) mod files;
mod lineage;
pub(super) mod metadata;
pub(crate) mod schema;
