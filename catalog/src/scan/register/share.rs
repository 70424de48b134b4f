//! A worker's share of a scan. It names the files, and carries the definitions and its part of the tail, so a worker needs
//! the warehouse and no catalog.

use std::collections::HashMap;
use std::io::Cursor;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::datatypes::SchemaRef;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::physical_expr::PhysicalExpr;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::RegisterScan;
use super::bounds::FileBounds;
use super::condition::{Condition, Sieve};
use super::exec::RegisterScanExec;
use super::file::Footers;
use super::partition::BATCH_ROWS;
use crate::disk::Folder;
use crate::disk::file::StoredFile;
use crate::model::error::{Error, Result};
use crate::model::ids::CommitId;
use crate::model::limits::Limits;
use crate::model::table::Table;
use crate::register::data_file::{DataFile, Summary};
use crate::register::{Piece, Register};
use crate::scan::memory::query_runtime;

/// With so many files for each worker, they are dealt out whole, so that each is fetched by one only.
const WHOLE_FILES_MIN: usize = 4;

/// A share as it is sent to a worker, in JSON. The rows of the tail follow it, as Arrow IPC.
#[derive(Serialize, Deserialize)]
struct Packed {
    table: Arc<Table>,
    definitions: Vec<Arc<Table>>,
    at: CommitId,
    pieces: Vec<PackedPiece>,
    places: Vec<usize>,
    limit: Option<usize>,
    is_newest_first: bool,
    stride: (usize, usize),
    partitions: usize,
}

#[derive(Serialize, Deserialize)]
enum PackedPiece {
    Memory { revision: u32, bytes: usize },
    File { path: String, checksum: Option<String>, summary: Summary },
}

impl RegisterScanExec {
    /// How many rows it may have to decode, going by the bounds of its files.
    pub fn rows_to_read(&self) -> usize {
        let sieve = Sieve::new(self.scan.schema.clone(), &self.conditions);
        let may_match = |piece: &&Piece| match piece {
            Piece::File(data) if let Ok(written) = self.scan.register.definition_of(data) => {
                sieve.may_match(&FileBounds { data, written: &written, table: &self.scan.table })[0]
            }
            _ => true,
        };
        let rows = self.pieces.iter().filter(may_match).map(Piece::rows).sum::<usize>();
        rows.min(self.limit.filter(|_| self.conditions.is_empty()).unwrap_or(usize::MAX))
    }

    pub fn share(&self, task: usize, tasks: usize) -> Self {
        let is_large = |piece: &Piece| matches!(piece, Piece::File(_)) && piece.rows() > BATCH_ROWS;
        let splits_files = self.pieces.iter().filter(|piece| is_large(piece)).count() < tasks * WHOLE_FILES_MIN;
        let own = self
            .pieces
            .iter()
            .enumerate()
            .filter(|(index, piece)| index % tasks == task || (splits_files && is_large(piece)));
        let mut share = self.clone();
        (share.pieces, share.stride) =
            (own.map(|(_, piece)| piece.clone()).collect(), if splits_files { (tasks, task) } else { (1, 0) });
        share
    }

    /// The scan's conditions, which `pack` leaves out, and the table's schema, to which their columns refer.
    pub fn conditions(&self) -> (impl Iterator<Item = &Arc<dyn PhysicalExpr>>, &SchemaRef) {
        (self.conditions.iter().map(|condition| &condition.expr), &self.scan.schema)
    }

    pub fn pack(&self, output: &mut Vec<u8>) -> Result<()> {
        let (mut pieces, mut rows) = (Vec::new(), Vec::new());
        for piece in self.pieces.iter() {
            pieces.push(match piece {
                Piece::File(data) => PackedPiece::File {
                    path: data.file.relative.clone(),
                    checksum: data.file.checksum().map(|checksum| checksum.to_string()),
                    summary: data.summary.clone(),
                },
                Piece::Memory(batch, written) => {
                    let before = rows.len();
                    let mut writer = StreamWriter::try_new(&mut rows, batch.schema_ref())?;
                    writer.write(batch).and_then(|()| writer.finish())?;
                    PackedPiece::Memory { revision: written.revision(), bytes: rows.len() - before }
                }
            });
        }
        let packed = Packed {
            table: self.scan.table.clone(),
            definitions: self.scan.register.contents.lock().definitions.clone(),
            at: self.scan.at,
            pieces,
            places: self.places.clone(),
            limit: self.limit,
            is_newest_first: self.is_newest_first,
            stride: self.stride,
            partitions: self.partitions(),
        };
        serde_json::to_writer(&mut *output, &packed)?;
        output.extend(rows);
        Ok(())
    }
}

/// A worker's way to the warehouse.
pub struct WorkerFiles {
    folder: Folder,
    footers: Arc<Footers>,
    /// The files in use, each with when it was last asked for. A file's local copy stays for as long as it is held here.
    held: Mutex<HashMap<String, (Arc<StoredFile>, Instant)>>,
    pub runtime: Arc<RuntimeEnv>,
}

impl WorkerFiles {
    pub fn open(folder: &Path, warehouse: String, limits: &Limits) -> Result<Self> {
        let folder = Folder::open(folder, None, Some((&warehouse, limits.cache_bytes as u64)), true)?;
        folder.load_cache()?;
        let (runtime, footers) = (query_runtime(&folder, limits)?, Arc::new(Footers::new(limits.footer_cache_bytes)));
        Ok(Self { folder, footers, held: Mutex::default(), runtime })
    }

    /// Lets go of the files that were not asked for within `time`. A worker hears of no erasure, so this is also how
    /// its copies of erased files go.
    pub fn drop_copies_unused_for(&self, time: Duration) {
        self.held.lock().retain(|_, (_, asked)| asked.elapsed() < time);
    }

    /// `conditions` gives those of the scan, given the columns of its table.
    pub fn unpack(
        &self,
        bytes: &[u8],
        conditions: impl FnOnce(&SchemaRef) -> Result<Vec<Arc<dyn PhysicalExpr>>>,
    ) -> Result<RegisterScanExec> {
        let (garbled, mut values) = (
            || Error::internal("A worker's share is garbled."),
            serde_json::Deserializer::from_slice(bytes).into_iter(),
        );
        let packed: Packed = values.next().ok_or_else(garbled)??;
        let (mut rest, mut pieces) = (&bytes[values.byte_offset()..], Vec::new());
        let register = Register::new(packed.table.clone(), packed.at);
        register.contents.lock().definitions = packed.definitions;
        for piece in packed.pieces {
            pieces.push(match piece {
                PackedPiece::Memory { revision, bytes } => {
                    let ipc = rest.split_off(..bytes).ok_or_else(garbled)?;
                    let batch = StreamReader::try_new(Cursor::new(ipc), None)?.next().ok_or_else(garbled)??;
                    Piece::Memory(batch, register.definition(revision)?)
                }
                PackedPiece::File { path, checksum, summary } => {
                    self.folder.check_path(&path)?;
                    let mut held = self.held.lock();
                    let file = self.folder.file(path.clone());
                    if let Some(checksum) = checksum {
                        self.folder.inventory.set_checksum(&path, checksum.parse().map_err(|_| garbled())?);
                    }
                    held.insert(path, (file.clone(), Instant::now()));
                    Piece::File(Arc::new(DataFile { file, summary }))
                }
            });
        }
        let scan = RegisterScan::new(Arc::new(register), packed.table, packed.at, self.footers.clone());
        let conditions = conditions(&scan.schema)?.into_iter().map(Condition::required).collect();
        let mut node = RegisterScanExec::new((scan, pieces), packed.places, conditions, packed.limit, 1)?;
        (node.is_newest_first, node.stride) = (packed.is_newest_first, packed.stride);
        Ok(node.with_partitions(packed.partitions))
    }
}
