//! Hashes rows by field id and value, so that a hash outlasts adding, renaming and widening columns.

use arrow::array::{Array, ArrayRef};

use super::{Entry, Probe};
use crate::model::error::{Error, Result};
use crate::model::table::{EventId, Table};
use crate::model::value_bytes::encode_field;

/// `columns` are the user's, in their own types. `defaulted` are the places of those that a contract's defaults filled.
pub(crate) fn hash_rows(table: &Table, id: &EventId, columns: &[ArrayRef], defaulted: &[usize]) -> Result<Vec<Probe>> {
    let (id_places, key, mut bytes) = (id.places(table), *blake3::hash(id.secret.as_bytes()).as_bytes(), Vec::new());
    if let Some(place) = id_places.iter().find(|place| columns[**place].null_count() > 0) {
        return Err(Error::invalid(format!(
            "{} is an event id of {}, and cannot be NULL.",
            table.columns[*place].name, table.name
        )));
    }
    let mut all: Vec<usize> = (0..columns.len()).collect();
    all.sort_by_key(|place| table.columns[*place].id);
    let sent: Vec<usize> = all.iter().copied().filter(|place| !defaulted.contains(place)).collect();
    let mut hash = |places: &[usize], row: usize| {
        bytes.clear();
        places.iter().for_each(|place| {
            encode_field(&table.columns[*place], &columns[*place], row, &id.added_defaults, &mut bytes)
        });
        u128::from_le_bytes(blake3::keyed_hash(&key, &bytes).as_bytes().first_chunk().copied().unwrap_or_default())
    };
    let probe = |row| {
        let entry = Entry { id: hash(&id_places, row), values: hash(&all, row) as u64 };
        Probe { entry, as_sent: if defaulted.is_empty() { entry.values } else { hash(&sent, row) as u64 } }
    };
    Ok((0..columns.first().map_or(0, Array::len)).map(probe).collect())
}
