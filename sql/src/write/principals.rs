//! Principals, their tokens, and roles.

use std::sync::Arc;

use asofdb_catalog::model::access::AccessChange;
use asofdb_catalog::model::clock::Timestamp;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::rights::{Principal, PrincipalKind};
use asofdb_catalog::model::scram::Verifier;
use asofdb_catalog::model::token::{TokenHash, new_token};
use datafusion::sql::sqlparser::ast::Expr;

use super::Transaction;
use crate::parse::access::{Settings, TokenRequest};
use crate::session::point::instant;

impl Transaction<'_> {
    fn principal(&self, kind: PrincipalKind, name: &str) -> Result<Arc<Principal>> {
        match self.definitions.access().named(name)? {
            principal if principal.kind == kind => Ok(principal.clone()),
            other => Err(Error::invalid(format!(
                "{name} is no {kind}. Write {} {name}.",
                other.kind.to_string().to_uppercase()
            ))),
        }
    }

    /// Evaluates the time of a `VALID UNTIL`. NULL gives `None`, which means that there is no end.
    fn end_of_validity(&mut self, time: &Expr) -> Result<Option<Timestamp>> {
        let value = self.scope.constant(time, &self.scope.zoned_time(), &mut self.binder.parameter_types)?;
        value.filter(|value| !value.is_null()).map(|value| instant(&value, &self.scope.planner.zone)).transpose()
    }

    /// Gives the token, which is stored nowhere. `None` if there was nothing to do, or the principal is to have none.
    pub(crate) fn issue_token(&mut self, request: &TokenRequest) -> Result<Option<String>> {
        let TokenRequest { kind, name, is_new, if_not_exists, settings } = request;
        if *if_not_exists && self.principal(*kind, name).is_ok() {
            return Ok(None);
        }
        let token = new_token()?;
        let change = match is_new {
            true => AccessChange::Create(*kind, TokenHash::of(&token)),
            false => self.principal(*kind, name).map(|_| AccessChange::SetToken(TokenHash::of(&token)))?,
        };
        self.change_access(name, change)?;
        let token = request.gives_token().then_some(token);
        if let Some(token) = &token {
            self.change_access(name, AccessChange::SetVerifier(Verifier::of(token).into()))?;
        }
        self.settle_principal(*kind, name, settings).map(|()| token)
    }

    pub(super) fn alter_principal(&mut self, kind: PrincipalKind, name: &str, settings: &Settings) -> Result<()> {
        self.principal(kind, name).and_then(|_| self.settle_principal(kind, name, settings))?;
        // Its token, which an admin has seen, gives way to one that nobody has.
        match settings.identified_by {
            Some(Some(_)) => self.change_access(name, AccessChange::SetToken(TokenHash::of(&new_token()?))),
            _ => Ok(()),
        }
    }

    fn settle_principal(&mut self, kind: PrincipalKind, name: &str, settings: &Settings) -> Result<()> {
        let Settings { valid_until, identified_by, owner, version } = settings;
        if kind != PrincipalKind::Agent && (owner.is_some() || version.is_some()) {
            return Err(Error::invalid("Only an agent has an OWNER and a VERSION."));
        }
        let changes = [
            valid_until.as_ref().map(|time| self.end_of_validity(time)).transpose()?.map(AccessChange::SetValidUntil),
            identified_by.clone().map(AccessChange::Identify),
            owner.clone().map(AccessChange::SetOwner),
            version.clone().map(AccessChange::SetVersion),
        ];
        changes.into_iter().flatten().try_for_each(|change| self.change_access(name, change))
    }

    pub(super) fn drop_principal(&mut self, kind: PrincipalKind, name: &str, if_exists: bool) -> Result<()> {
        if if_exists && self.definitions.access().find(name).is_none() {
            return Ok(());
        }
        self.principal(kind, name).and_then(|_| self.change_access(name, AccessChange::Drop))
    }

    pub(super) fn create_role(&mut self, name: &str, if_not_exists: bool) -> Result<()> {
        let is_there = if_not_exists && self.definitions.access().roles().contains_key(name);
        if is_there { Ok(()) } else { self.change_access(name, AccessChange::CreateRole) }
    }

    pub(super) fn drop_role(&mut self, name: &str, if_exists: bool) -> Result<()> {
        let is_gone = if_exists && !self.definitions.access().roles().contains_key(name);
        if is_gone { Ok(()) } else { self.change_access(name, AccessChange::DropRole) }
    }

    pub(super) fn change_membership(&mut self, is_grant: bool, role: &str, member: &str) -> Result<()> {
        let (access, role_name) = (self.definitions.access(), role.to_owned());
        let own = access.holdings(member)?;
        match (is_grant, own.roles.contains_key(role)) {
            (true, false) => self.change_access(member, AccessChange::Join(role_name)),
            (false, true) => self.change_access(member, AccessChange::Leave(role_name)),
            (false, false) if own.groups.contains_key(role) => Err(Error::invalid(format!(
                "{member} has the role {role} from a group, and would get it back at the next sign-on. Change the group at the identity provider."
            ))),
            _ if access.roles().contains_key(role) => Ok(()),
            _ => Err(Error::not_found(format!("There is no role {role}. system.roles lists them."))),
        }
    }
}
