//! Feeds that read a state table's changes, in which `-U` and `-D` take an earlier row back.

use std::sync::Arc;

use arrow::array::{ArrayRef, StringViewArray};
use arrow::util::display::array_value_to_string;
use datafusion::physical_expr::utils::collect_columns;

use super::changes::KIND_NAMES;
use super::feed::{Feed, FeedStep};
use crate::definitions::merge_options::{Function, KIND_COLUMN, MergeOptions, OnRetraction, ROW_KIND_OPTION};
use crate::model::error::{Error, Result};
use crate::model::table::{Table, TableKind};

const OTHER_WAY: &str = "That takes a materialized view, or a view over the table.";

fn options_of(table: &Table) -> Result<MergeOptions> {
    match &table.kind {
        TableKind::State { key, options, .. } => MergeOptions::parse(&table.columns, key, options),
        _ => Err(Error::internal(format!("{} is not a state table.", table.name))),
    }
}

/// The table with `_kind` as its row kind, if its feeds call for that and its options name no other. `gives_kind` says
/// whether its query has a column of that name.
pub fn with_row_kinds(table: &Table, feeds: &[Feed], gives_kind: bool) -> Result<Option<Table>> {
    let (own, mut table) = (options_of(table)?, table.clone());
    let has_changes = feeds.iter().any(|feed| feed.kind_of_source().is_some());
    if own.kind_column == Some(table.columns.len()) && !gives_kind && !has_changes {
        return Err(Error::invalid(format!("'{ROW_KIND_OPTION}': The query gives no column {KIND_COLUMN}.")));
    }
    let is_called_for = (gives_kind && has_changes) || feeds.iter().any(|feed| feed.unread_kind().is_some());
    match &mut table.kind {
        // An engine that takes no retraction keeps values that it has met, and an old row only repeats those.
        TableKind::State { options, .. }
            if is_called_for && own.kind_column.is_none() && own.on_delete != OnRetraction::Refuse =>
        {
            options.insert(ROW_KIND_OPTION.to_owned(), KIND_COLUMN.to_owned());
            check_takes_back_only_its_own(&table, feeds).map(|()| Some(table))
        }
        _ => Ok(None),
    }
}

/// What a change of one kind can do to the table.
#[derive(PartialEq)]
enum Effect {
    Nothing,
    Adds,
    Retracts(OnRetraction),
}

fn effect(feed: &Feed, options: &MergeOptions, kind: &str) -> Result<Effect> {
    let value = |column: &usize| {
        (Some(*column) == feed.kind_of_source()).then(|| Arc::new(StringViewArray::from(vec![kind])) as ArrayRef)
    };
    let Some(record) = feed.foresee(feed.columns.iter().map(value).collect(), 0)? else { return Ok(Effect::Nothing) };
    let given = match options.kind_column.map(|column| record.get(column)) {
        Some(Some(Some(known))) => array_value_to_string(known, 0)?.to_uppercase(),
        Some(Some(None)) => kind.to_owned(),
        Some(None) if feed.unread_kind().is_some() => kind.to_owned(),
        Some(None) | None => return Ok(Effect::Adds),
    };
    Ok(match (given.as_str(), options.on_update_before, options.on_delete) {
        ("-U", OnRetraction::Ignore, _) | ("-D", _, OnRetraction::Ignore) => Effect::Nothing,
        ("-U", action, _) | ("-D", _, action) => Effect::Retracts(action),
        _ => Effect::Adds,
    })
}

fn effects_of_old_rows(feed: &Feed, options: &MergeOptions) -> Result<[Effect; 2]> {
    Ok([effect(feed, options, "-U")?, effect(feed, options, "-D")?])
}

/// Whether the table's key has each column of the source's key unchanged, so that no two of the source's rows meet in it.
fn keeps_rows_apart(feed: &Feed, options: &MergeOptions) -> bool {
    let kept: Vec<usize> = options.key.iter().filter_map(|column| feed.source_column_of(*column)).collect();
    let source = &feed.source.table;
    source.key().iter().all(|name| source.column_index(name).is_some_and(|column| kept.contains(&column)))
}

/// Refuses a table in which an old row could take away what another row has given.
fn check_takes_back_only_its_own(table: &Table, feeds: &[Feed]) -> Result<()> {
    let options = options_of(table)?;
    for feed in feeds.iter().filter(|feed| feed.kind_of_source().is_some()) {
        let (effects, source) = (effects_of_old_rows(feed, &options)?, &feed.source.table.name);
        let does = |action| effects.contains(&Effect::Retracts(action));
        let shared = (0..table.columns.len()).find(|column| {
            use Function::{Collect, Last, LastNonNull, MergeMap};
            let rule = &options.rules[*column];
            !options.key.contains(column)
                && !rule.ignores_retraction
                && matches!(rule.function, Last | LastNonNull | MergeMap | Collect { is_distinct: true })
        });
        let why = match shared.map(|column| &table.columns[column].name) {
            _ if options.remembers_removed() && effects.iter().any(|effect| matches!(effect, Effect::Retracts(_))) => {
                format!(
                    "The changes of {source} come in order, and a sequence would drop an update that lowers it. Leave it out."
                )
            }
            _ if keeps_rows_apart(feed, &options) => continue,
            _ if does(OnRetraction::RemoveRow) => format!(
                "Several rows of {source} can have this key, and a change of one would remove the row of another. {OTHER_WAY} Or add {} to the key.",
                feed.source.table.key().join(", ")
            ),
            Some(name) if does(OnRetraction::RetractColumns) => format!(
                "Several rows of {source} can have this key, and a change of one would take from {name} what another gave. {OTHER_WAY} Or give 'fields.{name}.ignore-retract' = 'true'."
            ),
            _ => continue,
        };
        return Err(Error::invalid(why));
    }
    Ok(())
}

/// Refuses a table that could not process the old rows that its feeds would give it.
pub fn check_can_retract(table: &Table, feeds: &[Feed]) -> Result<()> {
    let options = options_of(table)?;
    for feed in feeds.iter().filter(|feed| feed.kind_of_source().is_some()) {
        let (effects, source) = (effects_of_old_rows(feed, &options)?, &feed.source.table.name);
        let lasting = table.columns.iter().zip(&options.rules).find(|(_, rule)| {
            use Function::{First, FirstNonNull, ListAgg, Max, Min};
            !rule.ignores_retraction && matches!(rule.function, Min | Max | First | FirstNonNull | ListAgg { .. })
        });
        let what = match lasting {
            _ if effects.contains(&Effect::Retracts(OnRetraction::Refuse)) => "This merge engine".to_owned(),
            Some((column, _)) if effects.contains(&Effect::Retracts(OnRetraction::RetractColumns)) => {
                format!("The aggregate function of {}", column.name)
            }
            _ if adds_old_rows(feed, &options)? => {
                return Err(Error::invalid(format!(
                    "The query uses {KIND_COLUMN}, and still adds the old row of each update of {source} to its totals. Leave {KIND_COLUMN} out, or give it as a column of that name."
                )));
            }
            _ => continue,
        };
        return Err(Error::invalid(format!(
            "{what} cannot take a value back when a row of {source} is updated or removed. {OTHER_WAY} To merge every value that {source} ever had, write WHERE _kind IN ('+I', '+U')."
        )));
    }
    Ok(())
}

/// The columns in which a table adds its records up.
fn totals(options: &MergeOptions) -> Vec<usize> {
    use Function::{Collect, MergeMap, Product, Sum};
    let adds_up = |column: &usize| matches!(options.rules[*column].function, Sum | Product | Collect { .. } | MergeMap);
    (0..options.rules.len()).filter(adds_up).collect()
}

/// Whether a feed sums every change alike, although its query reads their kinds.
fn adds_old_rows(feed: &Feed, options: &MergeOptions) -> Result<bool> {
    let is_kind = |column: &usize| Some(*column) == feed.kind_of_source();
    let (by_kind, _) = depending(feed, feed.columns.iter().map(is_kind).collect(), false);
    let sums: Vec<usize> =
        totals(options).into_iter().filter(|at| options.rules[*at].function == Function::Sum).collect();
    let effects = KIND_NAMES.map(|kind| effect(feed, options, kind)).into_iter().collect::<Result<Vec<_>>>()?;
    Ok(feed.unread_kind().is_none()
        && !sums.is_empty()
        && effects.iter().all(|effect| *effect == Effect::Adds)
        && !options.key.iter().chain(&sums).any(|column| by_kind[*column]))
}

/// Which of a feed's columns depend on the marked ones of its source, or on a lookup if `marks_lookups`. Also gives whether those
/// decide which rows it gives.
fn depending(feed: &Feed, mut columns: Vec<bool>, marks_lookups: bool) -> (Vec<bool>, bool) {
    let mut picks_rows = false;
    for step in &feed.steps {
        let depends = |expr| collect_columns(expr).iter().any(|column| columns[column.index()]);
        match step {
            FeedStep::Filter(predicate) => picks_rows |= depends(predicate),
            FeedStep::Project(exprs, _) => columns = exprs.iter().map(depends).collect(),
            FeedStep::Lookup(lookup) => {
                columns.extend(lookup.fields().iter().map(|_| marks_lookups));
                picks_rows |= marks_lookups && !lookup.keeps_unmatched();
            }
            FeedStep::Unnest(places, _) => picks_rows |= places.iter().any(|place| columns[*place]),
            FeedStep::Stall(_) => {}
        }
    }
    (columns, picks_rows)
}

/// Refuses a table whose old rows would be looked up afresh, and so could take back something other than they gave.
pub fn check_lookups(table: &Table, feeds: &[Feed]) -> Result<()> {
    let options = options_of(table)?;
    let totals = totals(&options);
    for feed in feeds.iter().filter(|feed| feed.kind_of_source().is_some()) {
        let Some((_, other)) = feed.lookups().next() else { continue };
        // A query may also take a row back by adding its negative.
        let undoes = effects_of_old_rows(feed, &options)?
            .iter()
            .any(|effect| matches!(effect, Effect::Retracts(_)) || (*effect == Effect::Adds && !totals.is_empty()));
        let (columns, picks_rows) = depending(feed, vec![false; feed.columns.len()], true);
        let matters = picks_rows || options.key.iter().chain(&totals).any(|column| columns[*column]);
        if undoes && matters && effect(feed, &options, "+I")? != Effect::Nothing {
            let (source, other) = (&feed.source.table.name, &other.name);
            return Err(Error::invalid(format!(
                "When a row of {source} changes, its old row would be looked up in {other} afresh, and could take back something other than it gave. {OTHER_WAY} Or do the lookup in the query of {source}."
            )));
        }
    }
    Ok(())
}
