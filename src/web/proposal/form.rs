//! What the visitor can do with a proposal.

use asofdb_catalog::definitions::proposal_kind::CHANGE;
use asofdb_catalog::model::clock::Timestamp;
use asofdb_catalog::model::ids::CommitId;
use asofdb_catalog::model::rights::Privilege;
use maud::{Markup, html};

use crate::grid::Row;
use crate::web::visit::Visit;
use crate::web::{inbox, parts, plain_words};

/// How the facts of a proposal stand, as far as the page has shown them.
pub(super) struct Shown<'a> {
    /// All that the page shows is from this commit and this time, or later.
    pub commit: CommitId,
    pub time: Timestamp,
    pub holds: Option<bool>,
    pub has_changed: bool,
    /// The server may refuse an approval for a change that the page has not shown.
    pub is_unsure: bool,
    /// Its kind's condition takes the place of its evidence.
    pub goes_by_kind: bool,
    pub is_stale: bool,
    /// A source that it rests on is late.
    pub is_blind: bool,
    /// Why the visitor may not decide it.
    pub barred_because: Option<&'a str>,
}

pub(super) fn form(visit: &Visit, row: Row, shown: &Shown) -> Markup {
    let (principal, is_open) = (visit.principal(), row.text("status") == "open");
    let has_approvals = row.text("status") == "approved" || !row.list("approvers").is_empty();
    let can_revoke = has_approvals && row.get("carried_out_commit").is_none() && !row.is("is_erased");
    let has_right = principal.may(Privilege::Approve, row.text("kind"));
    let (id, title, content) = match shown.barred_because {
        _ if is_open && row.number("proposer_id") == Some(principal.identity.since.0) => {
            let content = html! {
                p { "Another person decides it. Until then you can withdraw it." }
                p.actions { button.danger name="decision" value="withdraw" { "Withdraw" } }
            };
            ("withdraw", "Your proposal", content)
        }
        Some(why) if has_right => return html! { p.notice #barred { (plain_words::of(&why)) } },
        _ if !has_right || principal.name() == row.text("proposer") || !(is_open || can_revoke) => {
            return html! { @if is_open { p.notice { "Another person decides this proposal." } } };
        }
        _ if is_open => ("decide", "Your decision", choices(visit, row, shown, can_revoke)),
        _ => ("revoke", "Until it is carried out", choices(visit, row, shown, can_revoke)),
    };
    html! {
        form.card.stack id=(id) method="post" action={ "/proposals/" (row.text("proposal_id")) } {
            h2 { (title) }
            (visit.guard())
            (parts::hidden(&visit.fields.named(&inbox::FILTERS)))
            input type="hidden" name="seen_commit" value=(shown.commit);
            input type="hidden" name="seen_at" value=(shown.time);
            (content)
        }
    }
}

fn choices(visit: &Visit, row: Row, shown: &Shown, can_revoke: bool) -> Markup {
    let (principal, is_open, is_change) = (visit.principal(), row.text("status") == "open", row.text("kind") == CHANGE);
    let is_stopped = shown.is_blind || shown.holds == Some(false) || (shown.has_changed && !shown.goes_by_kind);
    // An approval lapses when the evidence changes, and can then be given again.
    let has_approved = row.list("approvers").iter().any(|name| name == principal.name()) && !is_stopped;
    let can_approve = is_open && !has_approved && (principal.is_admin() || !is_change);
    html! {
        @match (shown.holds, shown.has_changed && is_open && !is_change) {
            (Some(false), _) => p.notice.bad { "What it relies on is not true now. It cannot be carried out until that is true again." },
            (Some(true), true) if shown.goes_by_kind => p.notice { "Its evidence has changed, but what it relies on is still true." },
            _ => {},
        }
        @if can_approve && !shown.is_stale && (is_stopped || (shown.is_unsure && !is_change)) {
            label.check.notice.warn { input type="checkbox" name="accept_changed"; "Approve in spite of the change. This is recorded." }
        }
        label { "Note" textarea name="note" rows="2" { (parts::typed(visit.fields.text("note"))) } }
        @if can_approve && is_change && row.text("subject").starts_with("create source ") {
            label { "The source's password" input type="password" name="password" autocomplete="off"; }
        }
        p.actions {
            @if can_approve { button.primary name="decision" value="approve" { "Approve" } }
            @if is_open { button.danger name="decision" value="reject" { "Reject" } }
            @if can_revoke { button name="decision" value="revoke" { "Take the approval back" } }
        }
    }
}
