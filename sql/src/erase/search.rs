//! Finds the rows, or the keys of a base, that a call names.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::compute::filter_record_batch;
use arrow::datatypes::{Int64Type, Schema};
use asofdb_catalog::definitions::Definitions;
use asofdb_catalog::definitions::removals::Erasure;
use asofdb_catalog::json::json_texts;
use asofdb_catalog::model::column::{Column, ColumnType};
use asofdb_catalog::model::conform::conform;
use asofdb_catalog::model::error::{Error, Result, unless_stalled};
use asofdb_catalog::model::ids::{CommitId, FieldId, TableId};
use asofdb_catalog::model::table::{Table, TableName};
use asofdb_catalog::register::erase::RowErasure;
use datafusion::common::DFSchema;
use datafusion::common::cast::as_boolean_array;
use datafusion::common::utils::quote_identifier;
use datafusion::sql::sqlparser::ast::SetExpr;
use futures::TryStreamExt;
use serde_json::Value;

use super::needles::Needles;
use super::{Erasing, Reach, Request, blank};
use crate::bind::Binder;
use crate::context::Context;
use crate::decision_trail::Trail;
use crate::parse::{condition_literals, stored_query, table_name};
use crate::session::jobs::Job;
use crate::session::point::{Origin, Point, no_such_table};
use crate::translate::scope::{Purpose, Scope};

const REASON_BYTES_MAX: usize = 1 << 10;

/// The trail's columns that people and agents wrote in their own words. Only these can have their values erased.
const FREE_TEXT: [(TableId, &[&str]); 2] = [
    (TableId::PROPOSALS, &["subject", "payload", "reason", "rule", "holds_while", "diff", "dry_run"]),
    (TableId::DECISIONS, &["note"]),
];

/// The `_commit` and `_seq` that begin each row.
pub(crate) fn places(batch: &RecordBatch) -> impl Iterator<Item = (i64, i64)> {
    let [commits, seqs] = [0, 1].map(|place| batch.column(place).as_primitive::<Int64Type>().values());
    commits.iter().copied().zip(seqs.iter().copied())
}

struct Search<'a> {
    context: &'a Arc<Context>,
    job: &'a Arc<Job>,
    /// Its point is the commit at which the request's table and column names are resolved.
    scope: Scope,
    definitions: Arc<Definitions>,
    table: Arc<Table>,
    request: &'a Request,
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
        trail.reads.write().await?;
        let (search, mut needles) = (Search::new(context, scope, job, request)?, Needles::default());
        let (table, own) = (search.table.id, (request.reason.as_str(), scope.point.commit));
        if request.columns.is_empty() {
            literals.iter().for_each(|text| needles.add(text));
        }

        let (mut reach, mut named_reads, horizon) =
            (Reach::default(), Vec::new(), search.definitions.horizon(&search.table));
        if request.state.is_some() {
            let slots = search.slots().await?;
            reach.rows = slots.iter().map(|(_, slots)| slots.len()).max().unwrap_or(0);
            let others =
                search.definitions.bases_with(table, CommitId::FIRST).into_iter().filter(|other| other.id != table);
            reach.bases = others.map(|other| other.name.to_string()).collect();
            let (reason, row_count) = (request.reason.clone(), reach.rows as u64);
            self.records.extend((row_count > 0).then_some(Erasure {
                table,
                reason,
                columns: Vec::new(),
                row_count,
                first: CommitId(0),
                through: own.1,
                slots,
            }));
        } else if table == TableId::READS {
            named_reads = search.rows().await?;
            (reach.rows, needles) = (named_reads.len(), Needles::default());
        } else {
            let replacements = search.replacements()?;
            let rows = RowErasure { table, rows: search.rows().await?, replacements };
            search.gather(&rows, &self.rows, &mut needles).await?;
            let first = rows.rows.first().map_or(CommitId::LATEST, |(commit, _)| CommitId(*commit));
            // Retired events of this register are in its bases, whether or not a later one matches.
            let first = if horizon.0 > 0 { CommitId::FIRST } else { first };
            reach.bases =
                search.definitions.bases_with(table, first).into_iter().map(|base| base.name.to_string()).collect();

            (reach.rows, reach.files) = (rows.rows.len(), context.store().removal().count_files_with(&rows)?);
            // The erasure is made even if no row matched, since retired rows may still be in files that wait to be deleted.
            if reach.rows > 0 || horizon.0 > 0 {
                self.push(rows, request.columns.clone(), own);
            }
        }

        let affected = if reach.rows > 0 && table != TableId::READS {
            context.store().head().definitions.with_derived(table)
        } else {
            [].into()
        };
        let derived = affected.iter().filter_map(|id| search.definitions.version(*id, CommitId::LATEST));
        reach.state_tables =
            derived.filter(|(_, table)| !table.is_register()).map(|(_, table)| table.name.to_string()).collect();
        reach.reads =
            blank::blank_naming(trail, self, (needles.matcher()?, &named_reads), (&affected, table, horizon), own)
                .await?;
        Ok(reach)
    }
}

impl<'a> Search<'a> {
    fn new(context: &'a Arc<Context>, scope: &Scope, job: &'a Arc<Job>, request: &'a Request) -> Result<Self> {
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
        let table = definitions
            .resolve(&name, commit)
            .ok_or_else(|| no_such_table(&definitions, &job.principal, &name))?
            .clone();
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
        Ok(Self { context, job, scope, definitions, table, request })
    }

    /// The fields that `name` can mean: each one whose last name it is, dropped or not, and the one that has it at the
    /// request's commit. Each is given in its last definition.
    fn fields_named(&self, name: &str) -> Vec<&Column> {
        let all = self.definitions.versions(self.table.id).flat_map(|(_, table)| table.user_columns());
        let mut last: BTreeMap<FieldId, &Column> = all.map(|column| (column.id, column)).collect();
        let then = self.table.user_columns().iter().find(|column| column.name == name).map(|column| column.id);
        last.retain(|id, column| column.name == name || Some(*id) == then);
        last.into_values().collect()
    }

    fn replacements(&self) -> Result<Vec<(FieldId, Option<ArrayRef>)>> {
        let (table, Request { columns: names, replace_with, .. }) = (&self.table, self.request);
        let free_text = FREE_TEXT.iter().find(|(id, _)| *id == table.id).map_or(&[][..], |(_, names)| names);
        if table.id.is_trail() && (names.is_empty() || names.iter().any(|name| !free_text.contains(&name.as_str()))) {
            let columns = if free_text.is_empty() { "none".to_owned() } else { free_text.join(", ") };
            return Err(Error::invalid(format!(
                "Of {}, only the values in these columns can be erased: {columns}.",
                table.name
            )));
        }
        let wrong = |_| Error::invalid(r#"replace_with is a JSON object, such as '{"customer": "erased-17"}'."#);
        let mut given: BTreeMap<String, Value> =
            replace_with.as_deref().map_or(Ok(BTreeMap::new()), serde_json::from_str).map_err(wrong)?;
        if let Some(name) = given.keys().find(|name| !names.contains(name)) {
            return Err(Error::invalid(format!("replace_with has {name}, and columns does not.")));
        }
        if table.id == TableId::PROPOSALS {
            // An erased condition becomes false. With none at all, the proposal could be carried out whatever had changed.
            given.insert("holds_while".to_owned(), "SELECT false".into());
        }
        let mut replacements = Vec::new();
        for name in names {
            let (fields, value) = (self.fields_named(name), given.get(name).filter(|value| !value.is_null()));
            if fields.is_empty() {
                return Err(Error::invalid(format!("{} has no column {name}, and never dropped one.", table.name)));
            }
            for column in fields {
                let typed = |value| {
                    let texts = json_texts(&[value], &column.kind)
                        .map_err(|(_, problem)| Error::invalid(format!("column {name} {problem}")))?;
                    Ok::<_, Error>(conform(&texts, column, &self.scope.planner.zone)?)
                };
                match value {
                    Some(value) => replacements
                        .push((column.id, Some(typed(value).map_err(|error| error.context("replace_with"))?))),
                    None => replacements.push((self.check_may_be_null(column).map(|()| column.id)?, None)),
                }
            }
        }
        Ok(replacements)
    }

    fn check_may_be_null(&self, column: &Column) -> Result<()> {
        let mut versions =
            self.definitions.versions(self.table.id).filter_map(|(_, table)| table.column_by_id(column.id));
        let why = match self.context.store().removal().keyed_by(self.table.id, column.id) {
            Some(state) => format!("the key of {} is made from it", state.name),
            None if self.table.event_id().is_some_and(|id| id.fields.contains(&column.id)) => {
                "it is the event id".to_owned()
            }
            None if versions.any(|version| !version.nullable) => "it is or was NOT NULL".to_owned(),
            None => return Ok(()),
        };
        Err(Error::invalid(format!("{} needs a value in replace_with, because {why}.", column.name)))
    }

    /// Pasting the predicate in is safe, as it was checked to be one expression. It gets its own line, as it may end in a
    /// comment.
    fn sql(&self) -> String {
        format!("SELECT _commit, _seq FROM {} WHERE (\n{}\n)", self.qualified_name(), self.request.predicate)
    }

    fn qualified_name(&self) -> String {
        format!("{}.{}", quote_identifier(&self.table.name.schema), quote_identifier(&self.table.name.table))
    }

    async fn run(&self, sql: &str, mut each: impl FnMut(&RecordBatch) -> Result<()>) -> Result<()> {
        let mut binder = Binder::new(self.context, self.job.principal.clone());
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
        // Each column is read at the last commit that had it.
        let (mut end, mut seen, mut queries) = (self.scope.point.commit, BTreeSet::new(), Vec::new());
        let versions: Vec<_> = self.definitions.versions(self.table.id).filter(|(since, _)| *since <= end).collect();
        for (since, table) in versions.into_iter().rev() {
            let is_readable = since <= end && end >= self.definitions.horizon(table);
            let texts = table.user_columns().iter().filter(|column| {
                is_readable && column.kind == ColumnType::Varchar && goes(column) && seen.insert(column.id)
            });
            let columns: String = texts.map(|column| format!(", \"{}\"", column.name.replace('"', "\"\""))).collect();
            queries.extend(
                (!columns.is_empty()).then(|| {
                    format!("SELECT _commit, _seq{columns} FROM {} VERSION AS OF {end}", self.qualified_name())
                }),
            );
            end = since.previous();
        }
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

    /// The slots of the keys that the predicate picks, for each definition of the state table that has a base.
    async fn slots(&self) -> Result<Vec<(asofdb_catalog::model::ids::HistoryId, Vec<i64>)>> {
        if !self.request.columns.is_empty() || self.request.replace_with.is_some() {
            return Err(Error::invalid("A base loses whole keys, so state takes neither columns nor replace_with."));
        }
        let SetExpr::Select(select) = *stored_query(&self.sql())?.body else {
            return Err(Error::internal("A predicate is no query."));
        };
        let (mut all, mut refusal) = (Vec::new(), None);
        for history in self.context.store().tables().histories(self.table.id)? {
            let table = history.table().clone();
            let key = table.key().iter().filter_map(|name| Some(table.columns[table.column_index(name)?].field()));
            let key = DFSchema::try_from(Schema::new(key.collect::<Vec<_>>()))?;
            let predicate = match self.scope.exprs_over(&key, select.selection.clone()) {
                Ok(mut planned) => planned.remove(0),
                // An earlier definition may have had another key.
                Err(error) => {
                    refusal = Some(error.context("With state, the predicate can name only the columns of the key"));
                    continue;
                }
            };
            unless_stalled(history.reach(CommitId(0)).await)?;
            let planner = self.scope.planner.clone();
            let is_erased =
                move |keys: &RecordBatch| Ok(as_boolean_array(&planner.evaluate(predicate.clone(), keys)?)?.clone());
            all.extend(
                table.history().zip(tokio::task::spawn_blocking(move || history.slots_in_base(is_erased)).await??),
            );
        }
        let no_base = || {
            Error::invalid(format!(
                "{} has no base, as none of its events were retired. Erase from its registers.",
                self.table.name
            ))
        };
        if all.is_empty() { Err(refusal.unwrap_or_else(no_base)) } else { Ok(all) }
    }
}
