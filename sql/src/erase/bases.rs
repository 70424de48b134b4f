//! Erasing from the bases of state tables, whose events were retired. A base can only lose whole keys.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch};
use arrow::compute::{filter_record_batch, not};
use arrow::datatypes::{Field, Schema, SchemaRef};
use asofdb_catalog::definitions::removals::Erasure;
use asofdb_catalog::model::batch::relabel;
use asofdb_catalog::model::error::{Error, Result, unless_stalled};
use asofdb_catalog::model::ids::{CommitId, FieldId, HistoryId, TableId};
use asofdb_catalog::model::table::Table;
use asofdb_catalog::register::erase::RowErasure;
use asofdb_catalog::state::history::History;
use datafusion::common::DFSchema;
use datafusion::common::cast::as_boolean_array;
use datafusion::logical_expr::Expr;
use datafusion::sql::sqlparser::ast::SetExpr;

use super::needles::Needles;
use super::search::Search;
use super::{Erasing, Reach};
use crate::parse::stored_query;

type Slots = Vec<(HistoryId, Vec<i64>)>;

fn record(table: TableId, slots: Slots, (reason, through): (&str, CommitId)) -> Erasure {
    let row_count = slots.iter().map(|(_, slots)| slots.len() as u64).max().unwrap_or(0);
    let (columns, open_bases, settles, also_in) = Default::default();
    Erasure {
        table,
        reason: reason.to_owned(),
        columns,
        row_count,
        first: CommitId(0),
        through,
        slots,
        open_bases,
        settles,
        also_in,
    }
}

impl Search<'_> {
    /// The predicate over a history's key, whose columns go by `names`. One with no name cannot be used.
    fn key_predicate(&self, history: &History, names: &[Option<String>]) -> Result<(Expr, SchemaRef)> {
        let SetExpr::Select(select) = *stored_query(&self.sql())?.body else {
            return Err(Error::internal("A predicate is no query."));
        };
        let table = history.table();
        let key = table.key().iter().filter_map(|name| table.column_index(name)).zip(names).enumerate();
        let fields = key.map(|(place, (column, name))| {
            table.columns[column].field().with_name(name.clone().unwrap_or_else(|| format!("#{place}")))
        });
        let key = Arc::new(Schema::new(fields.collect::<Vec<Field>>()));
        Ok((self.scope.exprs_over(&DFSchema::try_from(key.clone())?, select.selection)?.remove(0), key))
    }

    /// The slots of the keys in a history's base that the predicate picks. `None` if it has no base. The texts that only their
    /// rows have go into `needles`.
    async fn slots(
        &self,
        history: Arc<History>,
        (predicate, key): (Expr, SchemaRef),
        needles: &mut Needles,
    ) -> Result<Option<(HistoryId, Vec<i64>)>> {
        unless_stalled(history.reach(CommitId(0)).await)?;
        let (planner, id) = (self.scope.planner.clone(), history.table().history());
        let search = move || {
            let (table, mut texts) = (history.table(), Needles::default());
            let places: Vec<usize> = table.key().iter().filter_map(|name| table.column_index(name)).collect();
            let is_erased = |rows: &RecordBatch| {
                let keys = relabel(rows.project(&places)?.columns(), &key, rows.num_rows())?;
                let picked = planner.evaluate(predicate.clone(), &keys)?;
                Ok::<_, Error>(as_boolean_array(&picked)?.iter().map(|own| Some(own == Some(true))).collect())
            };
            let slots = history.slots_in_base(|rows| {
                let picked = is_erased(rows)?;
                texts.add_all(filter_record_batch(rows, &picked)?.columns()).map(|()| picked)
            })?;
            history.slots_in_base(|rows| {
                let picked: BooleanArray = is_erased(rows)?;
                texts.cross_off(filter_record_batch(rows, &not(&picked)?)?.columns()).map(|()| picked)
            })?;
            Ok::<_, Error>((slots, texts))
        };
        let (slots, texts) = tokio::task::spawn_blocking(search).await??;
        needles.absorb(texts);
        Ok(id.zip(slots))
    }

    /// Gives the erasures of the bases whose keys the predicate picks, and the other state tables whose bases may hold what goes.
    /// A predicate that tests anything else means only some events of a key, so it must not cost that key its whole row.
    pub(super) async fn reach_bases(
        &self,
        rows: &RowErasure,
        why: (&str, CommitId),
        needles: &mut Needles,
    ) -> Result<(Vec<Erasure>, Vec<Arc<Table>>)> {
        let (definitions, register) = (&self.definitions, self.table.id);
        // Retired events of this register are in its bases, whether or not a later one matches.
        let first = rows
            .rows
            .first()
            .filter(|_| definitions.horizon(&self.table).0 == 0)
            .map_or(CommitId::FIRST, |row| CommitId(row.0));
        let goes =
            |field: FieldId| rows.replacements.is_empty() || rows.replacements.iter().any(|(id, _)| *id == field);
        let (mut reached, mut open) = (BTreeMap::<TableId, Slots>::new(), BTreeMap::new());
        for base in definitions.bases_with(register, first) {
            let mut others = base.sources().filter(|id| *id != register).flat_map(|id| definitions.versions(id));
            let is_direct =
                !others.any(|(_, source)| definitions.ancestry(source, CommitId::LATEST).contains(&register));
            let mut used = base.query().into_iter().flat_map(|query| &query.fields);
            if is_direct
                && !rows.replacements.is_empty()
                && !used.any(|(table, field)| *table == register && goes(*field))
            {
                continue;
            }
            let mut histories = self.context.store().tables().histories(base.id)?.into_iter();
            let Some(history) = histories.find(|history| history.table().history() == base.history()) else { continue };
            let fields = history.key_fields(register);
            let field_of = |name: &String| self.table.column_by_id(fields.iter().find(|(own, _)| own == name)?.1);
            let names: Vec<_> = base.key().iter().map(|name| Some(field_of(name)?.name.clone())).collect();
            let is_about_an_erased_key = |(predicate, _): &(Expr, SchemaRef)| {
                let named = predicate.column_refs();
                base.key()
                    .iter()
                    .filter_map(field_of)
                    .any(|own| goes(own.id) && named.iter().any(|column| column.name == own.name))
            };
            match self.key_predicate(&history, &names).ok().filter(|found| is_direct && is_about_an_erased_key(found)) {
                Some(predicate) => match self.slots(history.clone(), predicate, needles).await {
                    Err(error) if error.is_damage() => drop(open.insert(base.id, base.clone())),
                    slots => reached.entry(base.id).or_default().extend(slots?),
                },
                None => drop(open.insert(base.id, base.clone())),
            }
        }
        let records = reached.into_iter().map(|(table, slots)| record(table, slots, why));
        Ok((records.filter(|record| record.row_count > 0).collect(), open.into_values().collect()))
    }
}

impl Erasing {
    /// For a call that names a state table.
    pub(super) async fn erase_from_base(&mut self, search: &Search<'_>, why: (&str, CommitId)) -> Result<Reach> {
        let Search { context, definitions, table, request, .. } = search;
        if !request.columns.is_empty() || request.replace_with.is_some() {
            return Err(Error::invalid("A base loses whole keys, so state takes neither columns nor replace_with."));
        }
        let (mut slots, mut refusal) = (Slots::new(), None);
        for history in context.store().tables().histories(table.id)? {
            let names: Vec<_> = history.table().key().iter().cloned().map(Some).collect();
            match search.key_predicate(&history, &names) {
                Ok(predicate) => slots.extend(search.slots(history, predicate, &mut self.needles).await?),
                Err(_) if history.table().has_hidden_key() => {
                    refusal = Some(Error::invalid(format!(
                        "{} has no key. The predicate 'true' erases all of its base.",
                        table.name
                    )))
                }
                // An earlier definition may have had another key.
                Err(error) => {
                    refusal = Some(error.context("With state, the predicate can name only the columns of the key"))
                }
            }
        }
        if slots.is_empty() {
            let no_base =
                format!("{} has no base, as none of its events were retired. Erase from its registers.", table.name);
            return Err(refusal.unwrap_or(Error::invalid(no_base)));
        }
        let mut record = record(table.id, slots, why);
        // It answers for those that wait with the same reason, or else for the latest.
        let earlier = definitions
            .erasures()
            .iter()
            .filter(|(commit, erasure)| definitions.open_bases(*commit, erasure).contains(&table.id));
        let mut waiting: Vec<(Option<CommitId>, &str)> =
            earlier.map(|(commit, erasure)| (Some(*commit), &erasure.reason[..])).collect();
        let own = self.records.iter().filter(|own| own.open_bases.contains(&table.id));
        let reasons: Vec<String> = own.map(|own| own.reason.clone()).collect();
        waiting.extend(reasons.iter().map(|reason| (None, &reason[..])));
        let reason = waiting.iter().rfind(|(_, reason)| *reason == why.0).or(waiting.last()).map(|(_, reason)| *reason);
        record.settles =
            waiting.iter().filter(|(_, own)| Some(*own) == reason).filter_map(|(commit, _)| *commit).collect();
        for own in self.records.iter_mut().filter(|own| Some(&own.reason[..]) == reason) {
            own.open_bases.retain(|base| *base != table.id);
        }
        let others: BTreeMap<_, _> = definitions
            .bases_with(table.id, CommitId::FIRST)
            .into_iter()
            .filter(|other| other.id != table.id)
            .map(|other| (other.id, other.name.to_string()))
            .collect();
        let reach =
            Reach { rows: record.row_count as usize, bases: others.values().cloned().collect(), ..Reach::default() };
        // A base further down that the same request waits for already needs no second call.
        let is_awaited = |base: &TableId| {
            let earlier = definitions.erasures().iter().map(|(_, erasure)| erasure.as_ref());
            earlier
                .chain(&self.records)
                .any(|erasure| Some(&erasure.reason[..]) == reason && erasure.open_bases.contains(base))
        };
        record.open_bases = others.into_keys().filter(|base| record.row_count > 0 && !is_awaited(base)).collect();
        self.records.extend((record.row_count > 0 || !record.settles.is_empty()).then_some(record));
        Ok(reach)
    }
}
