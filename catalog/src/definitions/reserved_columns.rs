//! The columns that a state table's files have beside the table's own, whose names no user's column can have.

use crate::model::error::{Error, Result};

/// - The commit that made the version.
/// - The commit of the key's next version in the same run, or else the run's last commit plus one.
/// - A number that the key keeps for good. A bitmap of these tells a scan which keys a newer
///   run has replaced, so that it never has to compare keys.
pub(crate) const HIDDEN_COLUMNS: [&str; 3] = ["_version_since", "_version_until", "_key_slot"];

/// Begins the names of the columns that removal needs.
pub(crate) const HIDDEN_PREFIX: &str = "_version_";

/// Paimon repeats each key column under this prefix.
pub(crate) const KEY_PREFIX: &str = "_KEY_";
/// Paimon's own two columns, each with its field id.
pub(crate) const SEQUENCE: (&str, i32) = ("_SEQUENCE_NUMBER", i32::MAX - 1);
pub(crate) const KIND: (&str, i32) = ("_VALUE_KIND", i32::MAX - 2);

pub(crate) fn check_column_name(name: &str) -> Result<()> {
    if name.starts_with(KEY_PREFIX) || [SEQUENCE.0, KIND.0].iter().any(|own| own.eq_ignore_ascii_case(name)) {
        return Err(Error::invalid(format!("The column name {name} belongs to Paimon. Give the column another name.")));
    }
    Ok(())
}
