//! Finds the other tables that hold an erased text, which each need a call of their own.

use std::collections::BTreeSet;
use std::sync::Arc;

use asofdb_catalog::definitions::Head;
use asofdb_catalog::model::column::Column;
use asofdb_catalog::model::error::{ErrorKind, Result};
use asofdb_catalog::model::ids::{CommitId, TableId};
use asofdb_catalog::model::table::{Table, TableKind};
use asofdb_catalog::model::text_types::{JSON, UUID};

use super::Erasing;
use super::blank::rows_showing;
use super::needles::Matcher;
use super::search::column_queries;
use crate::context::Context;
use crate::decision_trail::tables::each_batch;

fn has_text(column: &Column) -> bool {
    column.kind.is_stored_as_text() || column.kind.is_nested()
}

impl Erasing {
    /// It searches every register, dropped ones too, and the bases of the state tables that are derived from those.
    pub(super) async fn search_elsewhere(&mut self, context: &Arc<Context>, matcher: &Matcher) -> Result<()> {
        let Head { commit, definitions, .. } = context.store().head();
        let reached: BTreeSet<TableId> = self.named.iter().flat_map(|table| definitions.with_derived(*table)).collect();
        let is_other =
            |table: &&Arc<Table>| !self.needles.is_empty() && !table.id.is_trail() && !reached.contains(&table.id);
        for table in definitions.every_table().filter(is_other).collect::<Vec<_>>() {
            let (end, horizon) =
                (definitions.dropped(table.id).map_or(commit, CommitId::previous), definitions.horizon(table));
            let queries = match table.kind {
                TableKind::Register { .. } => column_queries(&definitions, table.id, commit, has_text),
                TableKind::State { .. } if definitions.has_base(table) && horizon <= end => {
                    vec![format!(
                        "SELECT 0 AS \"#1\", 0 AS \"#2\", * FROM {} VERSION AS OF {horizon}",
                        table.name.qualified()
                    )]
                }
                _ => Vec::new(),
            };
            let mut is_held = false;
            for sql in queries {
                let search = each_batch(context, &sql, commit, |batch| {
                    let texts = (2..batch.num_columns()).filter(|place| {
                        let kind = batch.column(*place).data_type();
                        !is_held && (kind.is_string() || kind.is_nested() || [JSON, UUID].contains(kind))
                    });
                    let texts = batch.project(&texts.collect::<Vec<_>>())?;
                    is_held |= rows_showing(&texts, |text| matcher.is_found_in(text))?.true_count() > 0;
                    Ok(())
                });
                match search.await {
                    // What cannot be searched may hold it.
                    Err(error)
                        if error.is_about_the_request() || error.is_damage() || error.kind() == ErrorKind::Stalled =>
                    {
                        is_held = true
                    }
                    outcome => outcome?,
                }
            }
            self.also_in.extend(is_held.then_some(table.id));
        }
        Ok(())
    }
}
