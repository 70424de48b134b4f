//! `system.proposal_kinds`: what can be proposed, and what approving it does.

use std::sync::Arc;

use arrow::array::BooleanArray;
use asofdb_catalog::definitions::proposal_kind::{Insertion, ProposalKind};
use asofdb_catalog::definitions::{Commented, Definitions};
use asofdb_catalog::model::ids::TableId;
use asofdb_catalog::model::rights::Privilege;
use asofdb_catalog::model::table::BoundQuery;
use datafusion::common::utils::quote_identifier;

use super::Kind::{Flag, Text};
use super::{Columns, Reading, Spec, one_page, texts};
use crate::bind::show_create::{Audience, column_list};

pub(super) static TABLE: Spec = Spec {
    name: "proposal_kinds",
    columns: &[
        ("name", Text),
        ("comment", Text),
        ("columns", Text),
        ("holds_while", Text),
        ("approvals", Text),
        ("valid_for", Text),
        ("carry_out", Text),
        ("creator", Text),
        ("can_propose", Flag),
    ],
    pages: |reading| one_page(async move { Ok(proposal_kinds(&reading)) }),
};

impl Reading {
    /// Those on which the reader has any right.
    pub(super) fn proposal_kinds<'d>(&self, definitions: &'d Definitions) -> Vec<(&'d str, &'d Arc<ProposalKind>)> {
        let rights = [Privilege::Propose, Privilege::Approve, Privilege::CarryOut];
        let kinds = definitions.proposal_kinds(self.point.commit);
        kinds
            .filter(|(name, _)| {
                self.reader.is_auditor() || rights.into_iter().any(|right| self.reader.may(right, name))
            })
            .collect()
    }
}

fn proposal_kinds(reading: &Reading) -> Columns {
    let (definitions, reader, at) = (reading.context.store().head().definitions, &reading.reader, reading.point.commit);
    let rows = reading.proposal_kinds(&definitions);
    // Those who decide must know what their approval does. To others, a clause must name no table that is hidden from them.
    let is_shown = |name: &str, table: TableId| {
        reader.may(Privilege::Approve, name)
            || definitions.version(table, at).is_some_and(|(_, table)| definitions.describes(reader, table))
    };
    let shown = |name: &str, query: &BoundQuery| {
        let audience =
            Audience { definitions: &definitions, commit: at, schema: &query.default_schema, zone: &query.time_zone };
        let text = || audience.text(query, false).unwrap_or_else(|_| query.sql.clone());
        query.tables.iter().all(|(_, id)| is_shown(name, *id)).then(text)
    };
    let value = |name: &str, query: &Option<BoundQuery>| {
        Some(shown(name, query.as_ref()?)?.strip_prefix("SELECT ")?.to_owned())
    };
    let insert = |name: &str, Insertion { register, fields, query }: &Insertion| {
        let (_, table) = definitions.version(*register, at).filter(|_| is_shown(name, *register))?;
        let columns: Vec<_> =
            fields.iter().filter_map(|id| Some(quote_identifier(&table.column_by_id(*id)?.name))).collect();
        Some(format!("INSERT INTO {} ({}) {}", table.name, columns.join(", "), shown(name, query)?))
    };
    vec![
        texts(&rows, |(name, _)| Some(name)),
        texts(&rows, |(name, _)| definitions.comment(&Commented::Proposal((*name).to_owned()), at)),
        texts(&rows, |(_, kind)| column_list(&kind.columns)),
        texts(&rows, |(name, kind)| shown(name, kind.holds_while.as_ref()?)),
        texts(&rows, |(name, kind)| value(name, &kind.approvals)),
        texts(&rows, |(name, kind)| value(name, &kind.valid_for)),
        texts(&rows, |(name, kind)| insert(name, kind.carry_out.as_ref()?)),
        texts(&rows, |(_, kind)| Some(&kind.creator.name)),
        Arc::new(rows.iter().map(|(name, _)| Some(reader.may(Privilege::Propose, name))).collect::<BooleanArray>()),
    ]
}
