//! Who may send which kind of statement. Every path into the engine asks here first.
//!
//! This decides by kind alone. The binder and the transaction then check each table.

use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::rights::{Principal, PrincipalKind, Privilege};

use crate::parse::{Body, Write};
use crate::procedure::Procedure;

#[derive(Clone, Copy, PartialEq)]
enum Who {
    Anyone,
    /// People and modules.
    Writers,
    /// People and agents.
    Proposers,
    People,
    Admins,
}

/// A kind that is missing here is refused to everyone.
const ALLOWED: [(&str, Who); 44] = [
    ("query", Who::Anyone),
    ("subscribe", Who::Anyone),
    ("describe", Who::Anyone),
    ("show_create", Who::Anyone),
    ("set", Who::Anyone),
    ("show", Who::Anyone),
    ("insert", Who::Writers),
    ("ingest", Who::Writers),
    ("script", Who::Writers),
    ("mutate", Who::Writers),
    ("carry_out", Who::Writers),
    ("propose", Who::Proposers),
    ("propose_change", Who::Proposers),
    ("withdraw", Who::Proposers),
    ("approve", Who::People),
    ("reject", Who::People),
    ("begin_replay", Who::Admins),
    ("end_replay", Who::Admins),
    ("create_register", Who::Admins),
    ("alter_table", Who::Admins),
    ("register_contract", Who::Admins),
    ("set_compatibility", Who::Admins),
    ("check_contract", Who::Writers),
    ("create_state", Who::Admins),
    ("create_view", Who::Admins),
    ("create_schema", Who::Admins),
    ("drop", Who::Admins),
    ("drop_schema", Who::Admins),
    ("comment", Who::Admins),
    ("create_principal", Who::Admins),
    ("alter_principal", Who::Admins),
    ("drop_principal", Who::Admins),
    ("grant", Who::Admins),
    ("revoke", Who::Admins),
    ("cancel", Who::Admins),
    ("compact", Who::Admins),
    ("create_tag", Who::Admins),
    ("delete_tag", Who::Admins),
    ("publish", Who::Admins),
    ("expire_snapshots", Who::Admins),
    ("erase", Who::Admins),
    ("retire_history", Who::Admins),
    ("verify", Who::Admins),
    ("backup", Who::Admins),
];

pub fn statement_kinds() -> impl Iterator<Item = &'static str> {
    ALLOWED.into_iter().map(|(kind, _)| kind)
}

/// The kinds that a replica takes.
pub(crate) fn only_reads(kind: &str) -> bool {
    kind == "cancel" || ALLOWED.contains(&(kind, Who::Anyone))
}

pub(crate) fn permit(principal: &Principal, kind: &str) -> Result<()> {
    let (name, what) = (principal.name(), kind.replace('_', " "));
    let refusal = match ALLOWED.iter().find(|(listed, _)| *listed == kind).map(|(_, who)| *who) {
        Some(Who::Anyone) => return Ok(()),
        Some(Who::Writers) if principal.kind.can_hold(Privilege::Insert) => return Ok(()),
        Some(Who::Proposers) if principal.kind != PrincipalKind::Module => return Ok(()),
        Some(Who::People) if principal.kind == PrincipalKind::Person => return Ok(()),
        Some(Who::Admins) if principal.is_admin() => return Ok(()),
        Some(Who::Admins) if principal.is_agent() => {
            format!("Only an admin can {what}. {name} is an agent and can only read and propose.")
        }
        Some(_) if principal.is_agent() => {
            format!("{name} is an agent and can only read and propose, so this {what} is refused.")
        }
        Some(Who::Proposers | Who::People) => format!("{name} is a module, and no module can {what}."),
        Some(_) => format!("Only an admin can {what}, and {name} is not one."),
        None => format!("Nobody may run a statement of the kind {kind}."),
    };
    Err(Error::denied(refusal))
}

/// Gives the statement's kind, which is also that of its commit.
pub(crate) fn permit_body(principal: &Principal, body: &Body) -> Result<&'static str> {
    let kind = match body {
        Body::Query { .. } => "query",
        Body::Subscribe(_) => "subscribe",
        Body::Describe(_) => "describe",
        Body::ShowCreate(_) => "show_create",
        Body::Set { .. } => "set",
        Body::Show(_) => "show",
        Body::Call(call) => Procedure::named(&call.name)?.name,
        Body::IssueToken(request) if request.is_new => "create_principal",
        Body::IssueToken(_) => "alter_principal",
        Body::Write { steps, is_script, .. } => {
            steps.iter().try_for_each(|step| permit(principal, kind_of(step)))?;
            steps.first().filter(|_| !is_script).map_or("script", kind_of)
        }
    };
    permit(principal, kind).map(|()| kind)
}

pub(crate) fn kind_of(step: &Write) -> &'static str {
    match step {
        Write::Insert { .. } => "insert",
        Write::Mutate { .. } => "mutate",
        Write::CarryOut(_) => "carry_out",
        Write::Erase(_) => "erase",
        Write::CreateRegister { .. } => "create_register",
        Write::Alter { .. } => "alter_table",
        Write::CreateState { .. } => "create_state",
        Write::CreateView { .. } => "create_view",
        Write::CreateSchema { .. } => "create_schema",
        Write::Drop { .. } => "drop",
        Write::DropSchema { .. } => "drop_schema",
        Write::Comment { .. } => "comment",
        Write::SetValidUntil { .. } => "alter_principal",
        Write::DropPrincipal { .. } => "drop_principal",
        Write::Rights { is_grant: true, .. } => "grant",
        Write::Rights { is_grant: false, .. } => "revoke",
    }
}
