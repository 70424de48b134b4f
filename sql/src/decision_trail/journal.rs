//! The receipts that are not committed yet, in a file of the data folder.
//!
//! Each is written before its rows leave. The file is never synced, so a read waits for no disk. It outlives a killed server,
//! though not a loss of power.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::receipt::Receipt;

const FILE: &str = "receipts.jsonl";

pub(super) struct Journal {
    path: PathBuf,
    /// The latest receipt of each read, by its id. One that is still being sent has a receipt for the rows so far.
    receipts: BTreeMap<i64, Receipt>,
    /// Whether the file has lines that are no longer wanted.
    is_outdated: bool,
}

/// The line break comes first, so that a write that was cut short spoils no later line.
fn line(receipt: &Receipt) -> io::Result<Vec<u8>> {
    Ok([&b"\n"[..], &serde_json::to_vec(receipt)?].concat())
}

impl Journal {
    /// With what an earlier run left.
    pub(super) fn open(folder: &Path) -> io::Result<Self> {
        let path = folder.join(FILE);
        let is_outdated = path.exists();
        let bytes = if is_outdated { fs::read(&path)? } else { Vec::new() };
        let receipts = bytes.split(|byte| *byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok());
        Ok(Self { path, receipts: receipts.map(|receipt: Receipt| (receipt.read_id, receipt)).collect(), is_outdated })
    }

    pub(super) fn receipts(&self) -> Vec<Receipt> {
        self.receipts.values().cloned().collect()
    }

    pub(super) fn add(&mut self, receipt: &Receipt) -> io::Result<()> {
        self.receipts.insert(receipt.read_id, receipt.clone());
        File::options().create(true).append(true).open(&self.path)?.write_all(&line(receipt)?)
    }

    pub(super) fn remove(&mut self, committed: &[Receipt]) {
        for receipt in committed {
            self.is_outdated |= self.receipts.remove(&receipt.read_id).is_some();
        }
    }

    /// For an erasure, since any of them may name the person.
    pub(super) fn blank_all(&mut self) {
        self.is_outdated |= !self.receipts.is_empty();
        self.receipts.values_mut().for_each(|receipt| *receipt = receipt.clone().blanked());
    }

    /// Brings the file up to date with `remove` and `blank_all`.
    pub(super) fn save(&mut self) -> io::Result<()> {
        if self.is_outdated {
            let draft = self.path.with_extension("new");
            fs::write(&draft, self.receipts.values().map(line).collect::<io::Result<Vec<_>>>()?.concat())?;
            fs::rename(&draft, &self.path)?;
            if self.receipts.is_empty() {
                fs::remove_file(&self.path)?;
            }
            self.is_outdated = false;
        }
        Ok(())
    }
}
