//! The commits and records that share one transaction of the catalog database.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::definitions::{DefinitionChange, Definitions};
use crate::disk::inventory::Listed;
use crate::log::chain::Chunk;
use crate::log::chain::statements::{destroy_salts, write_chunk};
use crate::log::migrations::write_upgraded;
use crate::log::progress::{Progress, write_progress};
use crate::log::records::write_record;
use crate::log::script::Script;
use crate::log::space::write_inventory;
use crate::log::sql::Connection;
use crate::log::{CommitEntry, Record, database};
use crate::model::clock::Timestamp;
use crate::model::error::Result;
use crate::model::ids::TableId;
use crate::model::table::TableName;
use crate::register::publish::Publication;
use crate::register::rows::Rows;
use crate::register::statements::{write_listing, write_names, write_publication, write_rows};
use crate::state::history::History;

/// A checked commit with its number and time.
pub(crate) struct Stamped {
    pub entry: CommitEntry,
    pub tables: BTreeSet<TableId>,
    /// The changes of definitions. `definition_texts` has each as JSON, which is what the commit's hash covers.
    pub definitions: Vec<DefinitionChange>,
    pub definition_texts: Vec<String>,
    pub histories: Vec<Arc<History>>,
    pub appends: Vec<Rows>,
    pub publications: Vec<Publication>,
    pub chunks: Vec<Chunk>,
}

/// What one transaction of the catalog database writes.
pub(crate) struct Group {
    /// Counts transactions, to tell afterwards whether one with an unknown outcome happened, and to shut out a former writer.
    pub serial: i64,
    /// No commit after this group is stamped at or before this time, even after a restart.
    pub reserved: Timestamp,
    pub commits: Vec<Stamped>,
    pub records: Vec<Record>,
    /// The publications that are part of no commit.
    pub published: Vec<Publication>,
    /// Where sources stand afterwards. One that was dropped has `None`.
    pub progress: BTreeMap<String, Option<Progress>>,
    /// The definitions after the last of the commits.
    pub definitions: Arc<Definitions>,
}

impl Group {
    pub(crate) fn publications(&self) -> impl Iterator<Item = &Publication> {
        self.commits.iter().flat_map(|commit| &commit.publications).chain(&self.published)
    }

    /// What each table that it renames or drops was called before it, and what after.
    fn moved_names(&self) -> Vec<(&TableName, Option<&TableName>)> {
        let changed = self.commits.iter().flat_map(|commit| &commit.definitions).filter_map(|change| match change {
            DefinitionChange::Drop(id) => Some(*id),
            DefinitionChange::Replace(table) => Some(table.id),
            _ => None,
        });
        let moved = |id: TableId| {
            let first = self.commits.first()?.entry.commit;
            let (_, old) = self.definitions.versions(id).take_while(|(since, _)| *since < first).last()?;
            let new = self.definitions.live(id).ok().map(|table| &table.name);
            (!old.is_view() && new != Some(&old.name)).then_some((&old.name, new))
        };
        BTreeSet::from_iter(changed).into_iter().filter_map(moved).collect()
    }

    /// Returns once the group is durable, with the inventory's changes in `files`.
    pub(crate) async fn write(&self, connection: &mut Connection, files: &[(String, Option<Listed>)]) -> Result<()> {
        let mut script = Script::default();
        write_inventory(&mut script, files);
        // Publications are listed under the names that the whole group leaves.
        write_names(&mut script, &self.moved_names());
        self.commits.iter().try_for_each(|commit| commit.write(&mut script, &self.definitions))?;
        self.published
            .iter()
            .try_for_each(|publication| write_publication(&mut script, publication, &self.definitions))?;
        for record in &self.records {
            write_record(&mut script, record);
            if let Record::Exposed(_, table, url) = record {
                write_listing(&mut script, *table, url.as_deref(), &self.definitions);
            }
        }
        self.progress.iter().for_each(|(source, progress)| write_progress(&mut script, source, progress.as_ref()));
        database::write(connection, (self.serial, self.reserved, self.commits.len()), script).await
    }
}

impl Stamped {
    fn write(&self, script: &mut Script, definitions: &Definitions) -> Result<()> {
        let commit = self.entry.commit;
        database::write_entry(script, &self.entry, &self.tables)?;
        self.chunks.iter().for_each(|chunk| write_chunk(script, commit, chunk));
        self.publications.iter().try_for_each(|publication| write_publication(script, publication, definitions))?;
        database::write_definitions(script, commit, &self.definition_texts);
        for change in &self.definitions {
            match change {
                DefinitionChange::Retire(retirement) => destroy_salts(script, retirement.table, retirement.horizon),
                DefinitionChange::Upgrade(_) => write_upgraded(script),
                _ => {}
            }
        }
        self.appends.iter().try_for_each(|rows| write_rows(script, rows, commit))
    }
}
