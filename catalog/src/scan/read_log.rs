//! What a write has read at the present, noted as its queries run. Its commit needs all that to be unchanged.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::ArrayRef;
use parking_lot::Mutex;

use crate::model::ids::TableId;
use crate::model::table::Table;

/// Beyond this many keys, a read counts as one of the whole table.
const KEYS_MAX: usize = 100_000;

/// Some keys of a state table, as a column for each of the key's.
pub type KeysRead = (Arc<Table>, Vec<ArrayRef>);

#[derive(Debug, Default)]
pub struct ReadLog(Mutex<Noted>);

#[derive(Debug, Default)]
struct Noted {
    whole: BTreeSet<TableId>,
    keys: Vec<KeysRead>,
    key_count: usize,
}

impl ReadLog {
    /// Notes a read of some keys, whether or not they have rows, or else of the whole table.
    pub fn note(&self, table: &Arc<Table>, keys: Option<&[ArrayRef]>) {
        let mut noted = self.0.lock();
        noted.key_count += keys.and_then(|keys| keys.first()).map_or(0, |values| values.len());
        match keys.filter(|_| noted.key_count <= KEYS_MAX) {
            Some(keys) => noted.keys.push((table.clone(), keys.to_vec())),
            None => drop(noted.whole.insert(table.id)),
        }
    }

    /// The tables that were read whole, and the keys that were read of others.
    pub fn take(&self) -> (BTreeSet<TableId>, Vec<KeysRead>) {
        let Noted { whole, mut keys, .. } = std::mem::take(&mut *self.0.lock());
        keys.retain(|(table, _)| !whole.contains(&table.id));
        (whole, keys)
    }
}
