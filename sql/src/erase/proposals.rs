//! What an erasure takes from the proposals that are about an erased text, and from the notes on them.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringArray, StringViewArray};
use arrow::datatypes::{DataType, Int64Type};
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::ids::{CommitId, TableId};
use serde::Serialize;
use serde_json::Value;

use super::needles::Matcher;
use super::replacements::MARK;
use super::search::places;
use super::{Erasing, Place};
use crate::context::Context;
use crate::decision_trail::tables::{Event, each_batch, record};
use crate::write::Transaction;
use arrow::compute::cast;

/// A proposal that loses some of its words.
pub(super) struct Erased {
    id: i64,
    kind: String,
    proposer_id: CommitId,
}

fn has_value(json: &Value, matcher: &Matcher) -> bool {
    match json {
        Value::String(text) => matcher.equals(text),
        Value::Array(items) => items.iter().any(|item| has_value(item, matcher)),
        Value::Object(entries) => entries.iter().any(|(key, item)| matcher.equals(key) || has_value(item, matcher)),
        _ => false,
    }
}

fn is_about(subject: Option<&str>, payload: Option<&str>, matcher: &Matcher) -> bool {
    let is_in = |payload: &str| has_value(&serde_json::from_str(payload).unwrap_or_else(|_| payload.into()), matcher);
    subject.is_some_and(|subject| matcher.equals(subject)) || payload.is_some_and(is_in)
}

pub(super) fn texts<const N: usize>(batch: &RecordBatch, first: usize) -> Result<[StringViewArray; N]> {
    let each =
        (first..first + N).map(|place| Ok(cast(batch.column(place), &DataType::Utf8View)?.as_string_view().clone()));
    each.collect::<Result<Vec<_>>>()?.try_into().map_err(|_| Error::internal("A query of the trail has other columns."))
}

fn text(values: &StringViewArray, row: usize) -> Option<&str> {
    values.is_valid(row).then(|| values.value(row))
}

/// Notes in the erasure's commit that these proposals are never to be approved or carried out.
pub(super) async fn mark(context: &Context, transaction: &mut Transaction<'_>, proposals: &[Erased]) -> Result<()> {
    #[derive(Serialize)]
    struct Mark {
        is_erased: bool,
    }
    let event = |own| {
        let &Erased { id, ref kind, proposer_id } = own;
        Event { proposal_id: id, kind, proposer_id, rest: Mark { is_erased: true } }
    };
    let events: Vec<_> = proposals.iter().map(event).collect();
    if events.is_empty() { Ok(()) } else { record(context, transaction, TableId::CLOSURES, &events).await }
}

impl Erasing {
    pub(super) fn is_picked(&self, table: TableId, place: &Place) -> bool {
        self.rows.iter().any(|own| own.table == table && own.rows.binary_search(place).is_ok())
    }

    /// It goes first, so that it brings back nothing that a call erases by name.
    pub(super) fn erase_first(
        &mut self,
        context: &Context,
        (table, rows): (TableId, Vec<Place>),
        columns: Vec<(&str, Option<ArrayRef>)>,
        why: (&str, CommitId),
    ) -> Result<()> {
        if !rows.is_empty() {
            self.affected.extend(context.store().head().definitions.with_derived(table));
            self.push_values(context, (table, rows), columns, why)?;
            self.rows.rotate_right(1);
        }
        Ok(())
    }

    /// Gives how many proposals lose words, with those that a call has named.
    pub(super) async fn erase_proposals(
        &mut self,
        context: &Arc<Context>,
        matcher: &Matcher,
        reason: &str,
    ) -> Result<usize> {
        let (at, is_of_trail) = (context.store().head().commit, self.named.iter().all(|table| table.is_trail()));
        let (mut rows, mut kept, mut about) = (Vec::new(), [const { Vec::new() }; 3], HashSet::new());
        let sql = "SELECT _commit, _seq, proposal_id, proposer_id, kind, subject, payload, reason, rule, holds_while
                   FROM system.proposals ORDER BY 1, 2";
        each_batch(context, sql, at, |batch| {
            let [ids, proposers] = [2, 3].map(|place| batch.column(place).as_primitive::<Int64Type>().values());
            let [kinds, words @ ..] = texts::<6>(&batch, 4)?;
            for (row, place) in places(&batch).enumerate() {
                let all @ [subject, payload, _, rule, holds_while] = words.each_ref().map(|values| text(values, row));
                let is_about = !is_of_trail && is_about(subject, payload, matcher);
                if is_about {
                    let unless_named =
                        |text: Option<&str>| text.filter(|text| !matcher.may_be_in(text)).map(str::to_owned);
                    let own = [
                        unless_named(subject).or(Some(MARK.to_owned())),
                        unless_named(rule),
                        unless_named(holds_while),
                    ];
                    kept.iter_mut().zip(own).for_each(|(values, own)| values.push(own));
                    rows.push(place);
                    about.insert(ids[row]);
                }
                if is_about || self.is_picked(TableId::PROPOSALS, &place) {
                    let (kind, proposer_id) = (kinds.value(row).to_owned(), CommitId(proposers[row]));
                    self.erased_proposals.push(Erased { id: ids[row], kind, proposer_id });
                } else if all.into_iter().flatten().any(|text| matcher.is_found_in(text)) {
                    self.also_in.insert(TableId::PROPOSALS);
                }
            }
            Ok(())
        })
        .await?;
        let [subject, rule, holds_while] = kept.map(|values| Some(Arc::new(StringArray::from(values)) as ArrayRef));
        let columns = vec![
            ("subject", subject),
            ("payload", None),
            ("reason", None),
            ("rule", rule),
            ("holds_while", holds_while),
        ];
        self.erase_first(context, (TableId::PROPOSALS, rows), columns, (reason, at))?;

        let mut notes = Vec::new();
        each_batch(
            context,
            "SELECT _commit, _seq, proposal_id, note FROM system.decisions WHERE note IS NOT NULL ORDER BY 1, 2",
            at,
            |batch| {
                let (ids, [texts]) = (batch.column(2).as_primitive::<Int64Type>().values(), texts(&batch, 3)?);
                for (row, place) in places(&batch).enumerate() {
                    if about.contains(&ids[row]) {
                        notes.push(place);
                    } else if matcher.is_found_in(texts.value(row)) && !self.is_picked(TableId::DECISIONS, &place) {
                        self.also_in.insert(TableId::DECISIONS);
                    }
                }
                Ok(())
            },
        )
        .await?;
        self.erase_first(context, (TableId::DECISIONS, notes), vec![("note", None)], (reason, at))?;
        Ok(self.erased_proposals.len())
    }
}
