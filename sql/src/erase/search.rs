//! Finds the rows that a call names.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::filter_record_batch;
use arrow::datatypes::Int64Type;
use asofdb_catalog::definitions::Definitions;
use asofdb_catalog::model::column::Column;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::ids::{CommitId, TableId};
use asofdb_catalog::model::table::{Table, TableName, quoted_name};
use asofdb_catalog::register::erase::RowErasure;
use futures::TryStreamExt;

use super::needles::Needles;
use super::{Erasing, Reach, Request};
use crate::bind::Binder;
use crate::bind::references::stored_events;
use crate::context::Context;
use crate::decision_trail::Trail;
use crate::parse::{condition_literals, stored_query, table_name};
use crate::session::jobs::Job;
use crate::session::point::{Origin, Point, no_such_table};
use crate::translate::scope::{Purpose, Scope};

const REASON_BYTES_MAX: usize = 1 << 10;

/// The `_commit` and `_seq` that begin each row.
pub(crate) fn places(batch: &RecordBatch) -> impl Iterator<Item = (i64, i64)> {
    let [commits, seqs] = [0, 1].map(|place| batch.column(place).as_primitive::<Int64Type>().values());
    commits.iter().copied().zip(seqs.iter().copied())
}

pub(super) struct Search<'a> {
    pub context: &'a Arc<Context>,
    job: &'a Arc<Job>,
    /// Its point is the commit at which the request's table and column names are resolved.
    pub scope: Scope,
    pub definitions: Arc<Definitions>,
    pub table: Arc<Table>,
    /// The commit that ended this definition, if that wrote rows too. No name reads those in it.
    ending: Option<CommitId>,
    pub request: &'a Request,
}

impl Erasing {
    pub(crate) async fn add(
        &mut self,
        trail: &Trail,
        scope: &Scope,
        job: &Arc<Job>,
        request: &Request,
    ) -> Result<Reach> {
        let context = &trail.context;
        if request.reason.trim().is_empty() || request.reason.len() > REASON_BYTES_MAX {
            return Err(Error::invalid(format!(
                "An erasure needs a reason of up to {REASON_BYTES_MAX} bytes. It is kept for good, so it should name nobody."
            )));
        }
        let literals = condition_literals(&request.predicate).map_err(|error| error.context("predicate"))?;
        if !request.is_dry_run {
            self.hold_the_past(context).await?;
        }
        let (search, mut needles) = (Search::new(context, scope, job, request).await?, Needles::default());
        let (table, own) = (search.table.id, (request.reason.as_str(), scope.point.commit));
        let (mut reach, horizon) = (Reach::default(), search.definitions.horizon(&search.table));
        let literals = if request.columns.is_empty() { literals } else { Vec::new() };
        if request.state.is_some() {
            literals.iter().for_each(|text| needles.add(text));
            reach = self.erase_from_base(&search, own).await?;
        } else if table == TableId::READS {
            let rows = search.rows().await?;
            reach.rows = rows.len();
            self.picked_reads.extend(rows);
        } else {
            let rows = RowErasure { table, replacements: search.replacements()?, rows: search.rows().await? };
            Box::pin(search.check_is_not_current(&rows)).await?;
            // Of retired events, only the predicate tells. A text of it that begins with a digit is mostly a date.
            let is_value = |text: &str| horizon.0 > 0 && !text.starts_with(|c: char| c.is_ascii_digit());
            literals.iter().for_each(|text| if is_value(text) { needles.add_value(text) } else { needles.add(text) });
            (reach.rows, reach.files) = (rows.rows.len(), context.store().removal().count_files_with(&rows)?);
            // The erasure is made even if no row matched, since retired rows may still be in files that wait to be deleted.
            if reach.rows > 0 || horizon.0 > 0 {
                let (of_bases, open) = search.reach_bases(&rows, own, &mut needles).await?;
                search.gather(&rows, &self.rows, &mut needles).await?;
                reach.bases = open.iter().map(|base| base.name.to_string()).collect();
                self.push(rows, request.columns.clone(), own);
                self.records
                    .last_mut()
                    .into_iter()
                    .for_each(|record| record.open_bases.extend(open.iter().map(|base| base.id)));
                self.affected.extend(of_bases.iter().flat_map(|record| search.definitions.with_derived(record.table)));
                self.records.extend(of_bases);
            }
        }
        if reach.rows > 0 && table != TableId::READS {
            let affected = search.definitions.with_derived(table);
            let derived = affected.iter().filter_map(|id| search.definitions.version(*id, CommitId::LATEST));
            reach.state_tables =
                derived.filter(|(_, table)| !table.is_register()).map(|(_, table)| table.name.to_string()).collect();
            self.affected.extend(affected);
        }
        self.named.insert(table);
        self.needles.absorb(needles);
        self.unsearched = Some((request.reason.clone(), own.1));
        Ok(reach)
    }
}

impl<'a> Search<'a> {
    async fn new(context: &'a Arc<Context>, scope: &Scope, job: &'a Arc<Job>, request: &'a Request) -> Result<Self> {
        let ((Some(name), None) | (None, Some(name))) = (&request.register, &request.state) else {
            return Err(Error::invalid("system.erase needs either register or state."));
        };
        let ((schema, table), definitions) = (table_name(name)?, context.store().head().definitions);
        let name = TableName { schema: schema.unwrap_or_else(|| scope.schema.clone()), table };
        // The trail is read at the head, as its last receipts were only just committed. A dropped table is read at its last
        // commit, as it still has its rows.
        let present = if name.schema == asofdb_catalog::model::table::SYSTEM_SCHEMA {
            context.store().head().commit
        } else {
            scope.point.commit
        };
        let last = definitions.last_readable(&name).unwrap_or(present);
        let (commit, mut scope) = (request.at_commit.unwrap_or(last), scope.clone());
        if commit > present {
            return Err(Error::invalid(format!("Commit {commit} is in the future.")));
        }
        // The last bearer of the name may have come and gone in one commit.
        let ended = request.at_commit.or_else(|| definitions.last_readable(&name).map(CommitId::next));
        let is_brief = |table: &&Arc<Table>| {
            let created = definitions.versions(table.id).next().map(|(since, _)| since);
            table.is_register() && table.name == name && created == ended && definitions.dropped(table.id) == ended
        };
        let table = definitions.every_table().filter(is_brief).last().or_else(|| definitions.resolve(&name, commit));
        let table = table.ok_or_else(|| no_such_table(&definitions, &job.principal, &name))?.clone();
        if let Some(now) = definitions.live(table.id).ok().filter(|now| request.at_commit.is_none() && now.name != name)
        {
            return Err(Error::invalid(format!(
                "{name} is named {} now. Erase from that, which has all its rows.",
                now.name
            )));
        }
        let is_wanted = if request.state.is_some() { table.history().is_some() } else { table.is_register() };
        if !is_wanted {
            let how = if table.is_register() {
                "Give it as register"
            } else {
                "Erase from the register that it is derived from"
            };
            return Err(Error::invalid(format!("{name} is a {}. {how}.", table.noun())));
        }
        scope.point = Point { commit, origin: Origin::Version, ..scope.point };
        let has_less = |later: &Table| later.revision() > table.revision() && !later.has_all_of(&table);
        let ending = definitions.versions(table.id).find(|(_, own)| has_less(own)).map(|(since, _)| since);
        let ending =
            ending.or(definitions.dropped(table.id)).filter(|last| table.is_register() && *last <= commit.next());
        let ending = match ending {
            Some(last) if context.store().tables().count_events_of(&table, last).await? > 0 => Some(last),
            _ => None,
        };
        Ok(Self { context, job, scope, definitions, table, ending, request })
    }

    /// Pasting the predicate in is safe, as it was checked to be one expression. It gets its own line, as it may end in a
    /// comment.
    pub(super) fn sql(&self) -> String {
        let rows = match self.ending {
            Some(last) => format!("{} AS {}", stored_events(&self.table, last), quoted_name(&self.table.name.table)),
            None => self.table.name.qualified(),
        };
        format!("SELECT _commit, _seq FROM {rows} WHERE (\n{}\n)", self.request.predicate)
    }

    pub(super) async fn run(&self, sql: &str, mut each: impl FnMut(&RecordBatch) -> Result<()>) -> Result<()> {
        let mut binder = Binder::new(self.context, self.job.principal.clone());
        binder.takes_what_is_there = true;
        let plan = binder
            .query(*stored_query(sql)?, &self.scope, Purpose::Read)
            .await
            .map_err(|error| error.context("predicate"))?;
        let mut batches = self.scope.planner.run(&self.scope.planner.state.optimize(&plan)?, self.job).await?;
        while let Some(batch) = batches.try_next().await? {
            each(&batch)?;
        }
        Ok(())
    }

    async fn rows(&self) -> Result<Vec<(i64, i64)>> {
        let mut rows = Vec::new();
        self.run(&self.sql(), |batch| {
            rows.extend(places(batch));
            self.context.hold(&self.job.principal, size_of_val(&rows[..])).map(drop)
        })
        .await?;
        rows.sort_unstable();
        Ok(rows)
    }

    /// Adds to `needles` the texts in the erased columns that no remaining row has. Rows that `earlier` calls in this commit
    /// erase do not count as remaining.
    async fn gather(&self, erasure: &RowErasure, earlier: &[RowErasure], needles: &mut Needles) -> Result<()> {
        let goes = |column: &Column| {
            erasure.replacements.is_empty() || erasure.replacements.iter().any(|(id, _)| *id == column.id)
        };
        let is_wanted = |column: &Column| column.kind.is_stored_as_text() && goes(column);
        let end = self.ending.unwrap_or(self.scope.point.commit);
        let queries = column_queries(&self.definitions, self.table.id, end, is_wanted);
        let is_in =
            |own: &RowErasure, place: &(i64, i64)| own.table == erasure.table && own.rows.binary_search(place).is_ok();
        let picked = |batch: &RecordBatch, is_wanted: &dyn Fn(&(i64, i64)) -> bool| {
            filter_record_batch(batch, &places(batch).map(|place| Some(is_wanted(&place))).collect())
        };
        let mut commits = erasure.rows.iter().map(|(commit, _)| *commit);
        if let Some(first) = commits.next() {
            for sql in &queries {
                let sql =
                    format!("{sql} WHERE _commit BETWEEN {first} AND {}", commits.clone().next_back().unwrap_or(first));
                self.run(&sql, |batch| needles.add_all(picked(batch, &|place| is_in(erasure, place))?.columns()))
                    .await?;
            }
        }
        for sql in &queries {
            if needles.is_empty() {
                break;
            }
            let stays = |place: &(i64, i64)| !earlier.iter().chain([erasure]).any(|own| is_in(own, place));
            self.run(sql, |batch| needles.cross_off(picked(batch, &stays)?.columns())).await?;
        }
        Ok(())
    }
}

/// Queries that give `_commit`, `_seq` and the wanted columns of a register, each through the last commit up to `end` that could write it.
pub(super) fn column_queries(
    definitions: &Definitions,
    register: TableId,
    mut end: CommitId,
    is_wanted: impl Fn(&Column) -> bool,
) -> Vec<String> {
    let (mut seen, mut queries) = (BTreeSet::new(), Vec::new());
    let versions: Vec<_> = definitions.versions(register).filter(|(since, _)| *since <= end).collect();
    for (since, table) in versions.into_iter().rev() {
        if end >= definitions.horizon(table).max(CommitId::FIRST) {
            let wanted = table.user_columns().iter().filter(|column| is_wanted(column) && seen.insert(column.id));
            let columns: String = wanted.map(|column| format!(", {}", quoted_name(&column.name))).collect();
            let query = || format!("SELECT _commit, _seq{columns} FROM {}", stored_events(table, end));
            queries.extend((!columns.is_empty()).then(query));
        }
        end = since;
    }
    queries
}
