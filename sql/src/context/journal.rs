//! Rows of the trail that are not committed yet, in a file of the data folder.
//!
//! The file is never synced, so nobody waits for a disk. It outlives a killed server, though not a loss of power.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) trait Noted: Clone + Serialize + DeserializeOwned {
    /// A later row with the same key takes its place.
    fn key(&self) -> i64;
}

pub(crate) struct Journal<T> {
    path: PathBuf,
    rows: BTreeMap<i64, T>,
    /// Whether the file differs from `rows`.
    is_outdated: bool,
}

/// The line break comes first, so that a write that was cut short spoils no later line.
fn line(row: &impl Serialize) -> io::Result<Vec<u8>> {
    Ok([&b"\n"[..], &serde_json::to_vec(row)?].concat())
}

impl<T: Noted> Journal<T> {
    /// With what an earlier run left.
    pub(crate) fn open(path: PathBuf) -> io::Result<Self> {
        let is_outdated = path.exists();
        let bytes = if is_outdated { fs::read(&path)? } else { Vec::new() };
        let rows = bytes.split(|byte| *byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok());
        Ok(Self { path, rows: rows.map(|row: T| (row.key(), row)).collect(), is_outdated })
    }

    pub(crate) fn rows(&self) -> impl ExactSizeIterator<Item = &T> {
        self.rows.values()
    }

    pub(crate) fn add(&mut self, row: &T) -> io::Result<()> {
        self.rows.insert(row.key(), row.clone());
        File::options().create(true).append(true).open(&self.path)?.write_all(&line(row)?)
    }

    pub(crate) fn remove(&mut self, committed: &[T]) {
        for row in committed {
            self.is_outdated |= self.rows.remove(&row.key()).is_some();
        }
    }

    pub(crate) fn change(&mut self, keys: impl std::ops::RangeBounds<i64>, change: impl Fn(&mut T)) {
        for (_, row) in self.rows.range_mut(keys) {
            self.is_outdated = true;
            change(row);
        }
    }

    /// Brings the file up to date with `remove` and `change`.
    pub(crate) fn save(&mut self) -> io::Result<()> {
        if self.is_outdated {
            let draft = self.path.with_extension("new");
            fs::write(&draft, self.rows.values().map(line).collect::<io::Result<Vec<_>>>()?.concat())?;
            fs::rename(&draft, &self.path)?;
            if self.rows.is_empty() {
                fs::remove_file(&self.path)?;
            }
            self.is_outdated = false;
        }
        Ok(())
    }
}
