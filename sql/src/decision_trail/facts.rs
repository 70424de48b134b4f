//! Whether what a proposal rests on still stands: its conditions, and its evidence.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use asofdb_catalog::commit::ReadSet;
use asofdb_catalog::model::clock::Timestamp;
use asofdb_catalog::model::error::Result;
use asofdb_catalog::model::ids::{CommitId, TableId};
use serde::Deserialize;

use super::evidence::receipts;
use super::kind::Declared;
use super::receipt::Receipt;
use super::rerun::{has_changed, has_changed_between, holds};
use super::tables::{Proposal, select};
use crate::context::Context;
use crate::session::point::{Origin, Point};

pub(super) struct Facts<'a> {
    context: &'a Arc<Context>,
    proposal: &'a Proposal,
    pub kind: Option<Declared<'a>>,
    /// The reads to check. The condition of a kind takes their place.
    receipts: Vec<Receipt>,
    now: Point,
    /// What the checks so far have read.
    tables: BTreeSet<TableId>,
}

impl<'a> Facts<'a> {
    pub(super) async fn of(context: &'a Arc<Context>, proposal: &'a Proposal, now: Point) -> Result<Self> {
        let kind = Declared::of(context, proposal)?;
        let receipts = match kind.as_ref().is_some_and(Declared::has_condition) {
            true => Vec::new(),
            false => receipts(context, proposal).await?,
        };
        let live = receipts.iter().filter(|receipt| receipt.is_live);
        let tables = live.flat_map(|receipt| receipt.table_ids.iter().copied()).collect();
        Ok(Self { context, proposal, kind, receipts, now, tables })
    }

    /// For a commit that must fail if the facts change before it.
    pub(super) fn read_set(&self) -> ReadSet {
        let tables = self.tables.iter().copied().filter(|table| *table != TableId::READS).collect();
        ReadSet { at: self.now.commit, tables, ..ReadSet::default() }
    }

    /// How far behind the sources are that the checks so far have rested on, and a sentence if one is late.
    pub(super) fn lag(&self) -> (Option<Duration>, Option<String>) {
        self.context.lag_behind(&self.tables)
    }

    /// The conditions that are not true at a point, in words.
    pub(super) async fn false_conditions(&mut self, at: Point) -> Result<Vec<&'static str>> {
        let mut checks = vec![("its holds_while", holds(self.context, self.proposal, at).await?)];
        if let Some(kind) = &self.kind {
            checks.push(("the HOLDS WHILE of its kind", kind.holds(at).await?));
        }
        self.tables.extend(checks.iter().flat_map(|(_, (_, tables))| tables));
        Ok(checks.into_iter().filter(|(_, (is_true, _))| !is_true).map(|(name, _)| name).collect())
    }

    /// What speaks against the evidence as it stands beside what was sent, as a sentence.
    pub(super) async fn doubt_of_evidence(&self) -> Result<Option<String>> {
        let (id, mut is_checked) = (self.proposal.proposal_id, self.receipts.is_empty());
        for (position, receipt) in (1..).zip(&self.receipts) {
            if receipt.is_erased() || receipt.has_gap {
                return Ok(Some(format!("Some of the evidence of proposal {id} was erased.")));
            }
            let changed = has_changed(self.context, self.proposal, receipt, self.now).await?;
            is_checked |= changed.is_some();
            if changed == Some(true) {
                return Ok(Some(format!(
                    "The evidence of proposal {id} has changed since it was read: evidence_rows({id}, {position}) is not what that read gives now."
                )));
            }
        }
        let unchecked =
            || format!("Proposal {id} cites only reads of the past, so nothing shows whether things still stand so.");
        Ok((!is_checked).then(unchecked))
    }

    /// The position of a read that has changed since someone looked at it.
    pub(super) async fn read_changed_since(&self, seen: Point) -> Result<Option<usize>> {
        for (position, receipt) in (1..).zip(&self.receipts) {
            if has_changed_between(self.context, self.proposal, receipt, [seen, self.now]).await? {
                return Ok(Some(position));
            }
        }
        Ok(None)
    }

    /// The same, since the last approval. Each earlier one that still counts saw the same rows as that.
    pub(super) async fn read_changed_since_approval(&self) -> Result<Option<usize>> {
        #[derive(Deserialize)]
        struct Judged {
            commit: CommitId,
            time: Timestamp,
        }
        if self.receipts.is_empty() {
            return Ok(None);
        }
        let (id, since) = (self.proposal.proposal_id, self.proposal.proposed_commit);
        // An approval of format version 1 did not record the commit that it was judged at.
        let sql = format!(
            "SELECT coalesce(judged_commit, _commit) AS commit, _recorded_at AS time FROM system.decisions
             WHERE _commit > {since} AND proposal_id = {id} AND decision = 'approved' ORDER BY _commit DESC LIMIT 1"
        );
        match select(self.context, &sql, self.now.commit).await?.pop() {
            Some(Judged { commit, time }) => {
                self.read_changed_since(Point { commit, time: time.min(self.now.time), origin: Origin::Version }).await
            }
            None => Ok(None),
        }
    }
}
