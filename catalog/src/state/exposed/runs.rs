//! Brings the runs of exposed state up to a commit. It blocks.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::AsArray;
use arrow::datatypes::Int8Type;

use super::ledger::{Ledger, RowFile, Run, SizedFile};
use super::rows::{KeyIndex, Places, RunWriter};
use super::{ExposedTable, position_deletes, vectors};
use crate::disk::file::StoredFile;
use crate::model::column::Column;
use crate::model::compaction::worth_joining;
use crate::model::error::{Error, Result};
use crate::model::formats::Format;
use crate::model::ids::{CommitId, HistoryId};
use crate::register::data_file::DataFile;
use crate::state::history::History;
use crate::state::history::changes::{DELETE, INSERT, Stretch, UPDATE_AFTER, UPDATE_BEFORE, all_rows};
use crate::state::history::table::StateTable;
use crate::state::history::versions::Window;
use crate::state::runs::sorted::keep;

/// Once one stored row in so many is deleted, all are written again. Readers pay for each deleted row.
const DELETED_ONE_IN: u64 = 3;

pub(super) struct Runs<'a> {
    pub table: &'a ExposedTable,
    pub state: &'a StateTable,
    /// Of each definition, with the field ids of the exposed table.
    pub columns: &'a HashMap<HistoryId, Vec<Column>>,
    pub index: &'a mut KeyIndex,
    /// The files that the catalog does not know yet: those of rows by their paths, and the others.
    pub new_rows: HashMap<String, DataFile>,
    pub new_others: Vec<Arc<StoredFile>>,
}

impl<'a> Runs<'a> {
    pub(super) fn columns_of(&self, history: &History) -> Result<&'a [Column]> {
        Ok(self.columns.get(&history.id()).ok_or_else(|| Error::internal("A definition has no exposed columns."))?)
    }

    fn writer(&self, history: &History) -> Result<RunWriter<'a>> {
        let ExposedTable { context, location, .. } = self.table;
        Ok(RunWriter::new(&context.folder, &context.limits, location, self.columns_of(history)?))
    }

    fn adopt(&mut self, after: CommitId, writer: RunWriter) -> Result<Run> {
        let mut files = Vec::new();
        for data in writer.finish()? {
            let file =
                SizedFile { path: data.file.relative.clone(), rows: data.summary.rows, bytes: data.summary.bytes };
            self.new_rows.insert(file.path.clone(), data);
            files.push(RowFile { file, deleted: 0, vector: None });
        }
        Ok(Run { after, files, deletes: Vec::new() })
    }

    pub(super) fn write_all(&mut self, commit: CommitId) -> Result<Run> {
        let history = self.state.history_at(commit)?;
        let mut writer = self.writer(&history)?;
        for rows in all_rows(history.clone(), commit, INSERT, commit, history.table().columns.clone())? {
            writer.write(&rows?)?;
        }
        self.adopt(CommitId(0), writer)
    }

    /// The run of a stretch, and the places in `earlier` of the rows that it replaces or removes.
    fn write_changes(&mut self, stretch: &Stretch, earlier: Option<&[Run]>) -> Result<(Run, Places)> {
        let (history, mut writer) = (&*stretch.history, self.writer(&stretch.history)?);
        let mut finder = self.index.finder(&self.table.context.folder, history, earlier.unwrap_or_default())?;
        let (key, mut last_key) = (&history.shape.key, None::<Vec<u8>>);
        let mut changes = stretch.changes(&history.table().columns, None)?.peekable();
        while let Some(batch) = changes.next().transpose()? {
            let keys = key.encode(&key.columns(batch.columns()))?;
            let next = changes.peek().cloned().transpose()?;
            let next = next.map(|next| key.encode(&key.columns(next.slice(0, 1).columns()))).transpose()?;
            let (rows, kinds) = (batch.num_rows(), batch.column(batch.num_columns() - 2).as_primitive::<Int8Type>());
            for row in (0..rows).filter(|row| earlier.is_some() && matches!(kinds.value(*row), UPDATE_BEFORE | DELETE))
            {
                let before = row.checked_sub(1).map(|above| keys.value(above)).or(last_key.as_deref());
                if before != Some(keys.value(row)) {
                    finder.note(keys.value(row))?;
                }
            }
            writer.write(&keep(&batch, |row| {
                let after =
                    if row + 1 < rows { Some(keys.value(row + 1)) } else { next.as_ref().map(|own| own.value(0)) };
                matches!(kinds.value(row), INSERT | UPDATE_AFTER) && after != Some(keys.value(row))
            })?)?;
            last_key = Some(keys.value(rows - 1).to_vec());
        }
        let places = finder.found;
        Ok((self.adopt(stretch.window.after, writer)?, places))
    }

    fn delete(&mut self, ledger: &mut Ledger, places: &Places) -> Result<()> {
        let ExposedTable { context, location, .. } = self.table;
        for run in &mut ledger.runs {
            let mut own = Places::new();
            for RowFile { file, deleted, .. } in &mut run.files {
                own.extend(
                    places
                        .get(&file.path)
                        .inspect(|rows| *deleted += rows.len())
                        .map(|rows| (file.path.clone(), rows.clone())),
                );
            }
            if !own.is_empty() && ledger.formats.contains(&Format::Iceberg) {
                self.new_others.push(position_deletes::add(run, own, (&context.folder, &context.limits, location))?);
            }
        }
        if !places.is_empty() && ledger.formats.contains(&Format::Delta) {
            let files = ledger.runs.iter_mut().flat_map(|run| &mut run.files);
            self.new_others.push(vectors::add(files, places, &context.folder, location)?);
        }
        Ok(())
    }

    /// Adds a run for each stretch, and joins the newest if that is due. Gives false if all rows had better be written again.
    fn follow(&mut self, ledger: &mut Ledger, through: CommitId) -> Result<bool> {
        let mut after = ledger.through;
        while after < through {
            let stretch = self.state.stretch(Window { after, through })?;
            let (run, places) = self.write_changes(&stretch, Some(&ledger.runs))?;
            let (stored, deleted) = (
                ledger.runs.iter().map(Run::rows).sum::<u64>(),
                ledger.row_files().map(|own| own.deleted).sum::<u64>(),
            );
            let deleted = deleted + places.values().map(|rows| rows.len()).sum::<u64>();
            if deleted * DELETED_ONE_IN > stored + run.rows() {
                return Ok(false);
            }
            self.delete(ledger, &places)?;
            ledger.runs.extend((!run.files.is_empty()).then_some(run));
            after = stretch.window.through;
        }
        let Some(first) = worth_joining(&ledger.runs, |run| run.rows() as usize).map(|joined| joined.start) else {
            return Ok(true);
        };
        let window = Window { after: ledger.runs[first].after, through };
        // Changes that span several stretches are so many that all rows cost little more.
        let stretch = (window.after.0 > 0).then(|| self.state.stretch(window)).transpose()?;
        let Some(stretch) = stretch.filter(|stretch| stretch.window.through == through) else { return Ok(false) };
        let (run, _) = self.write_changes(&stretch, None)?;
        ledger.runs.splice(first.., (!run.files.is_empty()).then_some(run));
        Ok(true)
    }

    /// With `is_asked`, it leaves one run with no deleted rows.
    pub(super) fn advance(&mut self, ledger: &mut Ledger, through: CommitId, is_asked: bool) -> Result<()> {
        let (history, horizon) = (Some(self.state.history_at(through)?.id()), self.state.horizon());
        let is_split = ledger.runs.len() > 1 || ledger.row_files().any(|own| own.deleted > 0);
        // Deleted rows may be retired ones.
        let can_follow = (ledger.history, ledger.horizon) == (history, horizon)
            && !(is_asked && (is_split || through > ledger.through));
        let has_followed = can_follow
            && self.follow(ledger, through).or_else(|error| {
                error
                    .is_damage()
                    .then(|| tracing::error!("writing exposed state again: {error}"))
                    .map(|()| false)
                    .ok_or(error)
            })?;
        if !has_followed {
            ledger.runs = Vec::from_iter(Some(self.write_all(through)?).filter(|run| !run.files.is_empty()));
        }
        (ledger.history, ledger.horizon, ledger.through) = (history, horizon, through);
        Ok(())
    }
}
