//! Who may send which kind of statement. Every path into the engine asks here first.
//!
//! This decides by kind alone. The binder and the transaction then check each table.

use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::rights::{Principal, PrincipalKind, Privilege};

use crate::parse::kind::{StatementKind, Who};
use crate::parse::{Body, Step};
use crate::procedure::Procedure;

/// The kinds that a replica takes.
pub(super) fn only_reads(kind: StatementKind) -> bool {
    kind == StatementKind::Cancel || kind.who() == Who::Anyone
}

pub(super) fn permit(principal: &Principal, kind: StatementKind) -> Result<()> {
    let name = principal.name();
    let refusal = match kind.who() {
        Who::Anyone => return Ok(()),
        Who::Writers if principal.kind.can_hold(Privilege::Insert) => return Ok(()),
        Who::Proposers if principal.kind != PrincipalKind::Module => return Ok(()),
        Who::People if principal.kind == PrincipalKind::Person => return Ok(()),
        Who::Admins if principal.is_admin() => return Ok(()),
        Who::Creators if principal.may_create_anywhere() => return Ok(()),
        Who::Auditors if principal.is_auditor() => return Ok(()),
        Who::Admins | Who::Creators | Who::Auditors if principal.is_agent() => {
            format!("Only an admin can {kind}. {name} is an agent and can only read and propose.")
        }
        _ if principal.is_agent() => {
            format!("{name} is an agent and can only read and propose, so this {kind} is refused.")
        }
        Who::Proposers | Who::People => format!("{name} is a module, and no module can {kind}."),
        Who::Writers | Who::Admins => format!("Only an admin can {kind}, and {name} is not one."),
        Who::Creators => {
            format!("Only an admin can {kind}, or a person with CREATE on a schema, and {name} is neither.")
        }
        Who::Auditors => format!("Only an admin can {kind}, or one with AUDIT, and {name} is neither."),
    };
    Err(Error::denied(refusal))
}

/// The statement's kind, which is also that of its commit.
pub(super) fn kind_of(body: &Body) -> Result<StatementKind> {
    Ok(match body {
        Body::Query { .. } => StatementKind::Query,
        Body::Subscribe(_) => StatementKind::Subscribe,
        Body::Describe(_) => StatementKind::Describe,
        Body::ShowCreate(_) => StatementKind::ShowCreate,
        Body::ExplainState(_) => StatementKind::CreateState,
        Body::Set { .. } => StatementKind::Set,
        Body::Transaction(_) => StatementKind::Transaction,
        Body::Show(_) => StatementKind::Show,
        Body::Call(call) => Procedure::named(&call.name)?.kind,
        Body::Source(statement) => statement.kind(),
        Body::IssueToken(request) if request.is_new => StatementKind::CreatePrincipal,
        Body::IssueToken(_) => StatementKind::AlterPrincipal,
        Body::Write { steps, is_script, .. } => {
            steps.first().filter(|_| !is_script).map_or(StatementKind::Script, Step::kind)
        }
    })
}

pub(super) fn permit_body(principal: &Principal, body: &Body, kind: StatementKind) -> Result<()> {
    if let Body::Write { steps, .. } = body {
        steps.iter().try_for_each(|step| permit(principal, step.kind()))?;
    }
    permit(principal, kind)
}
