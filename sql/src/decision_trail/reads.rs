//! Numbers the reads, and writes their receipts in batches, so that no read waits for a sync.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::ids::{CommitId, TableId};
use asofdb_catalog::model::rights::{Identity, Principal};
use asofdb_catalog::model::token::TokenHash;
use parking_lot::{Mutex, RwLock};
use serde::Deserialize;

use super::receipt::Receipt;
use super::spool::Spool;
use super::tables::{Entry, select};
use crate::context::Context;
use crate::context::journal::{Journal, Noted};

/// Ids are reserved on disk this many at a time, so that none is used twice after a crash.
const ID_BLOCK: i64 = 20_000;

/// Whose spool a read goes to. A replay adds its token, so that its reads stay apart from the agent's own.
type Owner = (Identity, Option<TokenHash>);

/// The receipts that are not written yet, and the rows that can still be cited.
pub(crate) struct Reads {
    pub(super) context: Arc<Context>,
    ids: Mutex<Range<i64>>,
    /// The receipts that are not committed yet, and roughly their size in bytes.
    unwritten: Mutex<(Vec<Receipt>, usize)>,
    /// Each receipt is in it before its rows leave. A read that is still being sent has one for the rows so far.
    journal: Mutex<Journal<Receipt>>,
    /// What the journal had at the start. Some of these may have been committed.
    recovered: Mutex<Vec<Receipt>>,
    spools: Mutex<HashMap<Owner, Arc<Mutex<Spool>>>>,
    /// How often an erasure has emptied the spools. `record` holds the lock, so that they are not emptied in the middle of
    /// it.
    emptied: RwLock<u64>,
    reserving: tokio::sync::Mutex<()>,
    writing: tokio::sync::Mutex<()>,
}

impl Noted for Receipt {
    fn key(&self) -> i64 {
        self.read_id
    }
}

fn owner(principal: &Principal) -> Owner {
    (principal.identity.clone(), principal.horizon.map(|_| principal.token))
}

fn size(receipt: &Receipt) -> usize {
    size_of::<Receipt>() + receipt.sql.len() + 2 * receipt.bound.as_ref().map_or(0, String::len)
}

fn spool_failed(cause: std::io::Error) -> Error {
    Error::new(ErrorKind::Unavailable, format!("The server cannot record a read: {}.", cause.kind()))
}

impl Reads {
    pub(super) fn new(context: Arc<Context>) -> Result<Self> {
        let journal =
            Journal::<Receipt>::open(context.store().folder().join("receipts.jsonl")).map_err(spool_failed)?;
        let (recovered, journal) = (Mutex::new(journal.rows().cloned().collect()), Mutex::new(journal));
        let (ids, unwritten, spools, emptied, reserving, writing) = Default::default();
        Ok(Self { context, ids, unwritten, journal, recovered, spools, emptied, reserving, writing })
    }

    /// Waits only if receipts cannot be written as fast as they come. A read that cannot be recorded is refused.
    pub(super) async fn next_id(self: &Arc<Self>) -> Result<i64> {
        if self.unwritten.lock().1 > self.context.store().limits().unwritten_receipt_bytes_max {
            self.write().await?;
        }
        loop {
            if let Some(id) = self.ids.lock().next() {
                return Ok(id);
            }
            self.reserve().await?;
        }
    }

    async fn reserve(&self) -> Result<()> {
        let _reserving = self.reserving.lock().await;
        let left = self.ids.lock().clone();
        if left.end - left.start < ID_BLOCK / 2 {
            let block = self.context.store().commits().reserve_read_ids(ID_BLOCK).await?;
            let mut ids = self.ids.lock();
            *ids = if ids.end == block.start { ids.start..block.end } else { block };
        }
        Ok(())
    }

    /// `erasure` is the last erasure before the read began. If a later one touched what it read, the receipt is blanked.
    fn after_erasures(&self, (receipt, erasure): (Receipt, CommitId)) -> Receipt {
        let definitions = self.context.store().head().definitions;
        let later = definitions.erasures().iter().rev().take_while(|(commit, _)| *commit > erasure);
        let mut tables = later.flat_map(|(_, own)| definitions.with_derived(own.table));
        if tables.any(|table| receipt.is_private || receipt.table_ids.contains(&table)) {
            receipt.blanked()
        } else {
            receipt
        }
    }

    fn queue(&self, receipt: Receipt) {
        let mut unwritten = self.unwritten.lock();
        unwritten.1 += size(&receipt);
        unwritten.0.push(receipt);
    }

    /// Notes the rows so far of a read that goes on, in case the server is killed.
    pub(super) fn record_so_far(&self, reader: &Principal, read: (Receipt, CommitId)) -> Result<()> {
        let _emptied = self.emptied.read();
        match reader.horizon {
            None => self.journal.lock().add(&self.after_erasures(read)).map_err(spool_failed),
            Some(_) => Ok(()),
        }
    }

    /// Queues a receipt, and spools its rows so that it can be cited. Without `rows` it cannot be.
    pub(super) fn record(&self, reader: &Principal, read: (Receipt, CommitId), rows: Option<Vec<u8>>) -> Result<()> {
        let (_emptied, receipt) = (self.emptied.read(), self.after_erasures(read));
        let (store, read_id, json) = (self.context.store(), receipt.read_id, serde_json::to_vec(&receipt)?);
        let rows = rows.filter(|_| !receipt.is_erased());
        if reader.horizon.is_none() {
            let noted = self.journal.lock().add(&receipt);
            self.queue(receipt);
            noted.map_err(spool_failed)?;
        }
        let Some(rows) = rows else { return Ok(()) };
        let (spool, limits) = (self.spools.lock().entry(owner(reader)).or_default().clone(), store.limits());
        let added = spool.lock().add(
            &store.spill_folder(),
            (limits.citable_time, limits.citable_bytes),
            read_id,
            [&json, &rows],
        );
        added.map_err(spool_failed)
    }

    /// Queues the receipts that an earlier run noted and did not commit.
    async fn recover(&self) -> Result<()> {
        #[derive(Deserialize)]
        struct Committed {
            read_id: i64,
        }

        let Some(first) = self.recovered.lock().first().map(|receipt| receipt.read_id) else { return Ok(()) };
        let sql = format!("SELECT read_id FROM system.reads WHERE read_id >= {first}");
        let committed: Vec<Committed> = select(&self.context, &sql, self.context.store().head().commit).await?;
        let committed: HashSet<i64> = committed.into_iter().map(|row| row.read_id).collect();
        let recovered = std::mem::take(&mut *self.recovered.lock()).into_iter();
        let (known, missing): (Vec<_>, Vec<_>) = recovered.partition(|receipt| committed.contains(&receipt.read_id));
        self.journal.lock().remove(&known);
        for receipt in missing {
            let head = receipt.head;
            self.queue(self.after_erasures((receipt, head)));
        }
        Ok(())
    }

    /// The receipt, as JSON, and the rows of a principal's own read, while it can be cited.
    pub(super) fn citable(&self, reader: &Principal, read_id: i64) -> Result<Option<[Vec<u8>; 2]>> {
        let Some(spool) = self.spools.lock().get(&owner(reader)).cloned() else { return Ok(None) };
        spool.lock().find(read_id, self.context.store().limits().citable_time).map_err(spool_failed)
    }

    /// Empties all spools for an erasure, so that no read made so far can be cited.
    pub(crate) fn forget_all(&self) -> Result<()> {
        let mut emptied = self.emptied.write();
        *emptied += 1;
        self.spools.lock().clear();
        let mut journal = self.journal.lock();
        // Any of them may name the person.
        journal.change(.., |receipt| *receipt = receipt.clone().blanked());
        journal.save().map_err(spool_failed)?;
        self.context.store().removal().remove_spilled_reads()
    }

    pub(super) fn times_emptied(&self) -> u64 {
        *self.emptied.read()
    }

    pub(super) fn forget(&self, reader: &Principal) {
        self.spools.lock().remove(&owner(reader));
    }

    /// Returns once every receipt so far is in `system.reads`.
    pub(crate) async fn write(self: &Arc<Self>) -> Result<()> {
        let reads = self.clone();
        // A task of its own, so that a client that leaves loses no receipt and doubles none.
        let task = tokio::spawn(async move {
            let _writing = reads.writing.lock().await;
            reads.recover().await?;
            let receipts = reads.unwritten.lock().0.clone();
            if !receipts.is_empty() {
                let mut entry = Entry::new(&reads.context);
                entry.add(TableId::READS, &receipts.iter().map(Receipt::row).collect::<Vec<_>>()).await?;
                entry.commit(None, "read", Vec::new()).await?;
                reads.journal.lock().remove(&receipts);
                let mut unwritten = reads.unwritten.lock();
                unwritten.0 = unwritten.0.split_off(receipts.len());
                unwritten.1 -= receipts.iter().map(size).sum::<usize>();
            }
            reads.journal.lock().save().map_err(spool_failed)
        });
        task.await?
    }

    pub(super) async fn keep_up(self: &Arc<Self>) -> Result<()> {
        let age_max = self.context.store().limits().citable_time;
        self.spools.lock().retain(|_, spool| Arc::strong_count(spool) > 1 || spool.lock().sweep(age_max));
        if self.context.store().head().definitions.access().all().any(|principal| principal.is_agent()) {
            self.reserve().await?;
        }
        self.write().await
    }
}
