//! Who may see a proposal's evidence, and who may decide it.

use std::sync::Arc;

use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::ids::CommitId;
use asofdb_catalog::model::rights::{Principal, Privilege};

use super::kind::Declared;
use super::receipt::Receipt;
use super::rerun::{differs, gives_the_same};
use super::tables::Proposal;
use crate::context::Context;
use crate::parse::evidence::EvidenceFunction;
use crate::session::point::Point;

/// Whether `reader` could have made the read itself, but for its policies.
pub(super) fn could_read(context: &Context, reader: &Principal, proposal: &Proposal, receipt: &Receipt) -> bool {
    let (definitions, is_own) = (context.store().head().definitions, proposal.is_by(reader));
    // The reader needs the right both to the definition that was read and to the newest one at the time of the read.
    // Otherwise evidence could show rows that a view has been narrowed to hide.
    let is_allowed = |id| {
        let mut versions = definitions.versions(id).filter(|(since, _)| *since <= receipt.head).map(|(_, table)| table);
        let read = definitions.version(id, receipt.at_commit).map(|(_, table)| table);
        read.into_iter().chain(versions.by_ref().last()).all(|table| {
            definitions.allows_some(reader, Privilege::Select, table)
                && definitions.gone_before_grant(reader, table).is_empty()
        })
    };
    (is_own || !(reader.is_agent() || receipt.is_private))
        && (is_own || !receipt.has_closed_past || receipt.table_ids.iter().all(|id| is_allowed(*id)))
        && receipt.named.iter().all(|id| (is_own && id.is_trail()) || is_allowed(*id))
}

/// Whether it has `APPROVE` on this very proposal, which a limit may leave out.
pub(super) async fn is_decider(context: &Arc<Context>, principal: &Principal, proposal: &Proposal) -> Result<bool> {
    match principal.limits_on(&proposal.kind) {
        [] => Ok(proposal.grants(principal, Privilege::Approve)),
        limits => match Declared::of(context, proposal)? {
            Some(kind) => kind.is_within(limits, principal, Point::present(context.store(), principal)).await,
            None => Ok(false),
        },
    }
}

pub(super) async fn check_may_decide(context: &Arc<Context>, principal: &Principal, proposal: &Proposal) -> Result<()> {
    let (name, id, kind) = (principal.name(), proposal.proposal_id, &proposal.kind);
    let why = if !proposal.grants(principal, Privilege::Approve) {
        format!("{name} has no APPROVE on proposals of the kind '{kind}'.")
    } else if proposal.proposer == name {
        // By name, so that a proposer who is dropped and created again still cannot decide its own proposal.
        format!("{name} made proposal {id}, so another person must decide it.")
    } else if !is_decider(context, principal, proposal).await? {
        let limits: Vec<&str> = principal.limits_on(kind).iter().map(|limit| limit.text.as_str()).collect();
        format!(
            "{name} may decide a {kind} only where {}, so another person must decide proposal {id}.",
            limits.join(", or ")
        )
    } else {
        return Ok(());
    };
    Err(Error::denied(why))
}

/// Refuses one kept read to a reader who may see the evidence as a whole. `kept_at` is the commit that keeps its rows.
pub(super) async fn check_is_open(
    context: &Arc<Context>,
    reader: &Principal,
    proposal: &Proposal,
    (kept_at, receipt): (CommitId, &Receipt),
) -> Result<()> {
    let (id, name) = (proposal.proposal_id, reader.name());
    // A read that was cited only by default may have nothing to do with the proposal.
    if !(reader.is_auditor() || receipt.is_named || could_read(context, reader, proposal, receipt)) {
        return Err(Error::denied(format!(
            "Proposal {id} did not name this read as its evidence, so {name} needs SELECT on what it read."
        )));
    }
    // Rows of any query cannot be filtered afterwards. They are shown if the reader's policies would have changed nothing.
    let is_checked = is_limited(reader, receipt) && !receipt.is_erased();
    if is_checked && !gives_the_same(context, kept_at, &receipt.shown_to(reader), None).await? {
        return Err(hidden_by_policy(reader));
    }
    Ok(())
}

fn is_limited(reader: &Principal, receipt: &Receipt) -> bool {
    !reader.is_auditor() && receipt.table_ids.iter().any(|table| reader.policies_on(*table).is_some())
}

fn hidden_by_policy(reader: &Principal) -> Error {
    Error::denied(format!("This read rests on rows that a policy hides from {}.", reader.name()))
}

/// The read to run for what it gives `now`. A part of that would pass for the whole, so it is refused if a policy changes it.
pub(super) async fn open_now(
    context: &Arc<Context>,
    reader: &Principal,
    receipt: &Receipt,
    now: Point,
) -> Result<Receipt> {
    if !is_limited(reader, receipt) {
        return Ok(receipt.clone());
    }
    let shown = receipt.shown_to(reader);
    if differs(context, [(receipt, now), (&shown, now)]).await? { Err(hidden_by_policy(reader)) } else { Ok(shown) }
}

/// Refuses the evidence as a whole.
pub(super) async fn check_may_see(
    context: &Arc<Context>,
    reader: &Principal,
    proposal: &Proposal,
    (function, wanted): (EvidenceFunction, &[Receipt]),
) -> Result<()> {
    // Today's rows are open only while the proposal is. Otherwise APPROVE and AUDIT would be lasting rights to read what the
    // agent can read.
    let is_timely = function != EvidenceFunction::RowsNow || reader.is_admin() || proposal.check_open(context).is_ok();
    // One who is outside her limit is told so by the check.
    let is_told = function == EvidenceFunction::Check && proposal.grants(reader, Privilege::Approve);
    if is_told || (is_timely && (reader.is_auditor() || is_decider(context, reader, proposal).await?)) {
        return Ok(());
    }
    let (id, is_reader) =
        (proposal.proposal_id, wanted.iter().all(|receipt| could_read(context, reader, proposal, receipt)));
    if (!is_reader || wanted.is_empty() || function == EvidenceFunction::Check) && !proposal.is_seen_by(context, reader)
    {
        return Err(Proposal::missing(reader, id));
    }
    let until = match reader.limits_on(&proposal.kind) {
        _ if is_reader => return Ok(()),
        _ if !is_timely => " while it is open",
        [] => "",
        _ => " with a limit that takes it in",
    };
    Err(Error::denied(format!(
        "{} needs SELECT on what proposal {id} cites, or APPROVE on its kind{until}.",
        reader.name()
    )))
}
