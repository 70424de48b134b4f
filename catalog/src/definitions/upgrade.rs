//! What the commit that ends a change of format does to stored queries and state.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::merge_options::{KIND_COLUMN, ROW_KIND_OPTION};
use super::{Definitions, Versions};
use crate::model::ids::{CommitId, HistoryId, TableId};
use crate::model::table::TableKind;

/// Mends what an earlier format version stored. The commits before it keep their texts and their hashes.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Upgrade {
    pub from: i64,
    pub to: i64,
    pub queries: Vec<RespelledQuery>,
    /// The histories that are derived again, as their queries or their sources now give other rows.
    pub changed: Vec<(TableId, HistoryId)>,
}

/// A stored query in the words that keep its meaning.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RespelledQuery {
    pub table: TableId,
    /// Which of the table's definitions it is, counted from 0.
    pub version: usize,
    pub sql: String,
    /// It reads changes, and took the old row of an update for a new one. Its history has other columns from now on.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub gains_row_kinds: bool,
}

impl Definitions {
    /// Gives each definition its new text, for all points.
    pub fn respell(&mut self, queries: &[RespelledQuery]) {
        self.present_format_since = CommitId::LATEST;
        for RespelledQuery { table, version, sql, gains_row_kinds } in queries {
            let versions = self.tables.get_mut(table).into_iter().flat_map(|Versions(all)| all);
            let Some(table) = versions.filter_map(|(_, table)| table.as_mut()).nth(*version) else { continue };
            match &mut Arc::make_mut(table).kind {
                TableKind::State { query, options, .. } => {
                    query.sql.clone_from(sql);
                    options.extend(gains_row_kinds.then(|| (ROW_KIND_OPTION.to_owned(), KIND_COLUMN.to_owned())));
                }
                TableKind::View { query, .. } => query.sql.clone_from(sql),
                TableKind::Register { .. } => {}
            }
        }
    }

    /// The histories whose stored files no longer fit their definitions, and so must be derived from nothing.
    pub fn reshaped(&self, queries: &[RespelledQuery]) -> Vec<HistoryId> {
        let reshaped = queries.iter().filter(|query| query.gains_row_kinds);
        reshaped.filter_map(|query| self.versions(query.table).nth(query.version)?.1.history()).collect()
    }

    /// SQL that was sent before this commit had other meanings. It is 0 in a database that was never upgraded.
    pub fn last_upgrade(&self) -> CommitId {
        self.upgrades.last().map_or(CommitId(0), |(commit, _)| *commit)
    }

    /// The last upgrade that had a history derived again, or 0.
    pub(crate) fn last_upgrade_of(&self, is_wanted: impl Fn(&(TableId, HistoryId)) -> bool) -> CommitId {
        let last = self.upgrades.iter().rfind(|(_, upgrade)| upgrade.changed.iter().any(&is_wanted));
        last.map_or(CommitId(0), |(commit, _)| *commit)
    }
}
