//! All principals, roles and policies, and the changes that the catalog stores of them.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::clock::Timestamp;
use super::error::{Error, ErrorKind, Result};
use super::ids::{CommitId, TableId};
use super::rights::{
    ADMIN, Condition, Grant, Identity, Policy, Principal, PrincipalKind, Privilege, Rights, SERVER, Securable,
};
use super::scram::Verifier;
use super::token::TokenHash;

/// In `CREATE POLICY`, it stands for everyone.
pub const PUBLIC: &str = "public";

/// One change of a principal or a role, as the catalog stores it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum AccessChange {
    Create(PrincipalKind, TokenHash),
    Drop,
    SetToken(TokenHash),
    SetVerifier(Arc<Verifier>),
    SetValidUntil(Option<Timestamp>),
    /// It ends any limit that the right had.
    Grant(Privilege, Securable),
    Revoke(Privilege, Securable),
    /// Grants `APPROVE` on a kind, where a condition holds.
    GrantWhere(String, Arc<Condition>),
    CreateRole,
    DropRole,
    Join(String),
    Leave(String),
    /// The roles that the identity provider's groups give, and when it said so.
    SetGroups(Vec<String>, Timestamp),
    Identify(Option<String>),
    SetOwner(Option<String>),
    SetVersion(Option<String>),
}

/// What was given to one principal or role itself, each with its commit.
#[derive(Clone, Debug, Default)]
pub struct Holdings {
    pub grants: BTreeMap<(Privilege, Securable), Grant>,
    pub roles: BTreeMap<String, CommitId>,
    /// The roles that its groups give.
    pub groups: BTreeMap<String, CommitId>,
    pub groups_told_at: Option<Timestamp>,
}

/// Principals and roles have their names in common.
#[derive(Clone, Debug, Default)]
pub struct Access {
    principals: BTreeMap<String, Arc<Principal>>,
    by_token: HashMap<TokenHash, String>,
    /// Each with the commit that created it.
    roles: BTreeMap<String, CommitId>,
    holdings: BTreeMap<String, Arc<Holdings>>,
    policies: BTreeMap<(TableId, String), Arc<Policy>>,
}

impl Rights {
    fn has_lost_any_of(&self, before: &Self) -> bool {
        let is_kept = |(right, old): (_, &Grant)| {
            self.grants.get(right).is_some_and(|new| {
                let is_as_wide = !old.limits.is_empty() && old.limits.iter().all(|limit| new.limits.contains(limit));
                new.since <= old.since && (new.limits.is_empty() || is_as_wide)
            })
        };
        !before.grants.iter().all(is_kept)
    }
}

impl Access {
    pub(crate) fn with_admin(token: TokenHash) -> Self {
        let mut access = Self::default();
        access.replay(CommitId(0), ADMIN, &AccessChange::Create(PrincipalKind::Person, token));
        access.replay(CommitId(0), ADMIN, &AccessChange::Grant(Privilege::Admin, Securable::Database));
        access
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<Principal>> {
        self.principals.values()
    }

    pub fn find(&self, name: &str) -> Option<&Arc<Principal>> {
        self.principals.get(name)
    }

    pub fn named(&self, name: &str) -> Result<&Arc<Principal>> {
        self.find(name).ok_or_else(|| {
            Error::not_found(format!("There is no person, module or agent {name}. system.principals lists them."))
        })
    }

    pub fn current(&self, identity: &Identity) -> Option<&Arc<Principal>> {
        self.find(&identity.name).filter(|principal| principal.identity == *identity)
    }

    /// The one whom the identity provider calls so. An address can be in any case.
    pub fn identified_by(&self, name: &str) -> Option<&Arc<Principal>> {
        let is_it = |own: &str| own == name || (own.contains('@') && own.eq_ignore_ascii_case(name));
        self.all().find(|principal| principal.identified_by.as_deref().is_some_and(is_it))
    }

    /// Each with the commit that created it.
    pub fn roles(&self) -> &BTreeMap<String, CommitId> {
        &self.roles
    }

    /// Of a principal or a role.
    pub fn identity(&self, name: &str) -> Result<Identity> {
        match self.roles.get(name) {
            Some(since) => Ok(Identity { name: name.to_owned(), since: *since }),
            None => self.named(name).map(|principal| principal.identity.clone()),
        }
    }

    /// Of a principal or a role.
    pub fn holdings(&self, name: &str) -> Result<&Holdings> {
        self.holdings.get(name).map(Arc::as_ref).ok_or_else(|| {
            Error::not_found(format!(
                "There is no person, module or agent {name}, and no such role. system.principals and system.roles list them."
            ))
        })
    }

    pub fn all_holdings(&self) -> impl Iterator<Item = (&str, &Holdings)> {
        self.holdings.iter().map(|(name, holdings)| (name.as_str(), &**holdings))
    }

    /// By table and name.
    pub fn policies(&self) -> &BTreeMap<(TableId, String), Arc<Policy>> {
        &self.policies
    }

    /// `None` if the token is nobody's.
    pub fn authenticate(&self, token: TokenHash, now: Timestamp) -> Option<Result<Arc<Principal>>> {
        let principal = self.find(self.by_token.get(&token)?)?;
        Some(principal.check_valid(now).map(|()| principal.clone()))
    }

    /// Whether work that `principal` began may go on.
    pub fn check_unrestricted(&self, principal: &Principal, now: Timestamp) -> Result<()> {
        if let Some(end) = principal.sign_on.as_ref().map(|own| own.until).filter(|end| *end <= now) {
            return Err(Error::unauthenticated(format!("The sign-on ended at {end}. Sign in again.")));
        }
        match self.current(&principal.identity).filter(|current| current.restricted == principal.restricted) {
            Some(current) => current.check_valid(now),
            None => Err(Error::denied(format!(
                "{} lost a right or a token while this statement ran, which ends it.",
                principal.name()
            ))),
        }
    }

    /// Whether a policy now hides rows of these tables that it did not hide when `principal` was looked up.
    pub fn check_policies<'t>(
        &self,
        principal: &Principal,
        tables: impl IntoIterator<Item = &'t TableId>,
    ) -> Result<()> {
        let is_narrower = |table: &TableId| {
            let now = self.current(&principal.identity).and_then(|current| current.policies_on(*table));
            now.is_some_and(|now| {
                principal.policies_on(*table).is_none_or(|old| old.iter().any(|policy| !now.contains(policy)))
            })
        };
        let message =
            || format!("{} lost a right, by a policy, while this statement ran, which ends it.", principal.name());
        if tables.into_iter().any(is_narrower) { Err(Error::denied(message())) } else { Ok(()) }
    }

    fn check_role(&self, name: &str) -> Result<()> {
        let missing = || Error::not_found(format!("There is no role {name}. system.roles lists them."));
        self.roles.get(name).map(drop).ok_or_else(missing)
    }

    fn check_can_hold(&self, name: &str, privilege: Privilege, on: &Securable) -> Result<()> {
        match self.find(name) {
            None => self.holdings(name).map(drop),
            Some(agent) if agent.is_agent() && on.is_of_trail() => {
                Err(Error::invalid(format!("{name} is an agent, and sees only its own reads and proposals.")))
            }
            Some(principal) if principal.kind.can_hold(privilege) => Ok(()),
            Some(principal) => Err(Error::invalid(format!(
                "{privilege} cannot be granted to {name}, because no {} can have it.",
                principal.kind
            ))),
        }
    }

    pub(crate) fn check(&self, name: &str, change: &AccessChange) -> Result<()> {
        let fixed = |what: &str| {
            Err(Error::invalid(format!(
                "{ADMIN} is the way in for the owner of the data folder, so it cannot {what}. Rotate its token instead."
            )))
        };
        let exists = |what: String| Err(Error::new(ErrorKind::AlreadyExists, what));
        match change {
            AccessChange::Create(..) | AccessChange::CreateRole if name == SERVER => {
                Err(Error::invalid(format!("The name {SERVER} is the server's own.")))
            }
            AccessChange::CreateRole if name == PUBLIC => {
                Err(Error::invalid(format!("The name {PUBLIC} stands for everyone.")))
            }
            AccessChange::Create(..) | AccessChange::CreateRole => match self.find(name) {
                Some(other) => exists(format!("The {} {name} already exists.", other.kind)),
                None if self.roles.contains_key(name) => exists(format!("The role {name} already exists.")),
                None => Ok(()),
            },
            AccessChange::Drop if name == ADMIN => fixed("be dropped"),
            AccessChange::SetValidUntil(Some(_)) if name == ADMIN => fixed("expire"),
            AccessChange::Revoke(Privilege::Admin, _) if name == ADMIN => fixed("lose ADMIN"),
            AccessChange::Identify(Some(_)) if name == ADMIN => fixed("depend on an identity provider"),
            AccessChange::Grant(privilege, on) => self.check_can_hold(name, *privilege, on),
            AccessChange::GrantWhere(..) => self.check_can_hold(name, Privilege::Approve, &Securable::Database),
            AccessChange::DropRole => self.check_role(name),
            AccessChange::Join(role) if self.roles.contains_key(role) && self.reached_from(role).contains_key(name) => {
                Err(Error::invalid(format!("{name} would be a member of itself.")))
            }
            AccessChange::Join(role) => self.check_role(role).and(self.holdings(name).map(drop)),
            AccessChange::Revoke(..) | AccessChange::Leave(_) => self.holdings(name).map(drop),
            AccessChange::SetGroups(roles, _) => {
                self.named(name).and_then(|_| roles.iter().try_for_each(|role| self.check_role(role)))
            }
            AccessChange::Identify(Some(text))
                if let Some(other) = self.identified_by(text).filter(|other| other.name() != name) =>
            {
                exists(format!("'{text}' identifies {} already.", other.name()))
            }
            AccessChange::SetOwner(Some(owner)) if self.named(owner)?.kind != PrincipalKind::Person => {
                Err(Error::invalid(format!("Only a person can own an agent, and {owner} is none.")))
            }
            _ => self.named(name).map(drop),
        }
    }

    /// A holder and all its roles, each with the first commit since which it has had that one without a break.
    fn reached_from<'a>(&'a self, name: &'a str) -> BTreeMap<&'a str, CommitId> {
        let (mut found, mut pending) = (BTreeMap::new(), vec![(name, CommitId(0))]);
        while let Some((name, since)) = pending.pop() {
            if let Some(own) = self.holdings.get(name).filter(|_| found.get(name).is_none_or(|old| since < *old)) {
                found.insert(name, since);
                pending.extend(own.roles.iter().chain(&own.groups).map(|(role, at)| (role.as_str(), since.max(*at))));
            }
        }
        found
    }

    /// A role gives each member only what its kind may hold.
    fn rights_of(&self, principal: &Principal) -> Rights {
        let (reached, mut rights) = (self.reached_from(principal.name()), Rights::default());
        let can_hold = |(privilege, on): &(Privilege, Securable)| {
            principal.kind.can_hold(*privilege) && !(principal.is_agent() && on.is_of_trail())
        };
        for (holder, joined) in &reached {
            let grants = self.holdings.get(*holder).into_iter().flat_map(|own| &own.grants);
            for (right, grant) in grants.filter(|(right, _)| can_hold(right)) {
                let since = grant.since.max(*joined);
                let join = |other: &mut Grant| {
                    other.since = other.since.min(since);
                    match other.limits.is_empty() || grant.limits.is_empty() {
                        true => other.limits.clear(),
                        false => other.limits.extend(grant.limits.iter().cloned()),
                    }
                };
                rights.grants.entry(right.clone()).and_modify(join).or_insert_with(|| Grant { since, ..grant.clone() });
            }
        }
        let is_it =
            |to: &Identity| reached.contains_key(&*to.name) && self.identity(&to.name).is_ok_and(|own| own == *to);
        if !rights.grants.contains_key(&(Privilege::Admin, Securable::Database)) {
            for ((table, _), policy) in &self.policies {
                let applies = policy.to.is_empty() || policy.to.iter().any(is_it);
                rights.policies.entry(*table).or_default().extend(applies.then(|| policy.clone()));
            }
            rights
                .policies
                .retain(|_, own| !own.iter().any(|policy| policy.condition.text.eq_ignore_ascii_case("true")));
        }
        rights.roles = reached.into_keys().filter(|name| *name != principal.name()).map(str::to_owned).collect();
        rights
    }

    /// Works out the rights of one principal again, or else of all.
    fn settle(&mut self, commit: CommitId, only: Option<&str>) {
        let concerned = self.all().filter(|principal| only.is_none_or(|name| name == principal.name()));
        let settled: Vec<_> = concerned.map(|own| (own.name().to_owned(), self.rights_of(own))).collect();
        for (name, rights) in settled {
            let Some(principal) = self.principals.get_mut(&name).map(Arc::make_mut) else { continue };
            if rights.has_lost_any_of(&principal.rights) {
                principal.restricted = commit;
            }
            principal.rights = Arc::new(rights);
        }
    }

    pub(crate) fn replay(&mut self, commit: CommitId, name: &str, change: &AccessChange) {
        match change {
            AccessChange::Create(..) | AccessChange::CreateRole => {
                self.holdings.insert(name.to_owned(), Arc::default());
                self.roles.extend(matches!(change, AccessChange::CreateRole).then(|| (name.to_owned(), commit)));
            }
            AccessChange::Drop | AccessChange::DropRole => {
                self.holdings.remove(name);
                self.roles.remove(name);
                let is_member = |own: &Holdings| own.roles.contains_key(name) || own.groups.contains_key(name);
                for own in self.holdings.values_mut().filter(|own| is_member(own)).map(Arc::make_mut) {
                    own.roles.remove(name);
                    own.groups.remove(name);
                }
            }
            _ => self.holdings.get_mut(name).into_iter().for_each(|own| Arc::make_mut(own).replay(commit, change)),
        }
        self.replay_principal(commit, name, change);
        self.settle(commit, Some(name).filter(|name| self.principals.contains_key(*name)));
    }

    fn replay_principal(&mut self, commit: CommitId, name: &str, change: &AccessChange) {
        let old = self.principals.remove(name);
        old.iter().for_each(|old| drop(self.by_token.remove(&old.token)));
        let mut principal = match (old, change) {
            (_, AccessChange::Create(kind, token)) => Principal {
                identity: Identity { name: name.to_owned(), since: commit },
                kind: *kind,
                token: *token,
                verifier: None,
                valid_until: None,
                token_commit: commit,
                identified_by: None,
                owner: None,
                version: None,
                rights: Arc::default(),
                sign_on: None,
                restricted: commit,
                horizon: None,
            },
            (None, _) | (_, AccessChange::Drop) => return,
            (Some(old), _) => Arc::unwrap_or_clone(old),
        };
        match change {
            AccessChange::SetToken(token) => {
                (principal.token, principal.verifier) = (*token, None);
                (principal.token_commit, principal.restricted) = (commit, commit);
            }
            AccessChange::SetVerifier(verifier) => principal.verifier = Some(verifier.clone()),
            AccessChange::SetValidUntil(end) => principal.valid_until = *end,
            AccessChange::Identify(text) => (principal.identified_by, principal.restricted) = (text.clone(), commit),
            AccessChange::SetOwner(owner) => principal.owner.clone_from(owner),
            AccessChange::SetVersion(version) => principal.version.clone_from(version),
            _ => {}
        }
        self.by_token.insert(principal.token, name.to_owned());
        self.principals.insert(name.to_owned(), Arc::new(principal));
    }

    pub(crate) fn replay_policy(&mut self, commit: CommitId, key: (TableId, String), policy: Option<&Arc<Policy>>) {
        match policy {
            Some(policy) => self.policies.insert(key, policy.clone()),
            None => self.policies.remove(&key),
        };
        self.settle(commit, None);
    }

    /// A schema that is made again under the same name starts with no grants.
    pub(crate) fn forget_schema(&mut self, commit: CommitId, schema: &str) {
        for own in self.holdings.values_mut() {
            Arc::make_mut(own).grants.retain(|(_, on), _| !matches!(on, Securable::Schema(name) if name == schema));
        }
        self.settle(commit, None);
    }
}

impl Holdings {
    fn grant(&mut self, commit: CommitId, right: (Privilege, Securable), limits: Vec<Arc<Condition>>) {
        self.grants.entry(right).or_insert(Grant { since: commit, limits: Vec::new() }).limits = limits;
    }

    fn replay(&mut self, commit: CommitId, change: &AccessChange) {
        match change {
            AccessChange::Grant(privilege, on) => self.grant(commit, (*privilege, on.clone()), Vec::new()),
            AccessChange::GrantWhere(kind, limit) => {
                self.grant(commit, (Privilege::Approve, Securable::Proposal(kind.clone())), vec![limit.clone()])
            }
            AccessChange::Revoke(privilege, on) => drop(self.grants.remove(&(*privilege, on.clone()))),
            AccessChange::Join(role) => drop(self.roles.entry(role.clone()).or_insert(commit)),
            AccessChange::Leave(role) => drop(self.roles.remove(role)),
            AccessChange::SetGroups(roles, told_at) => {
                let since = |role: &String| (role.clone(), self.groups.get(role).copied().unwrap_or(commit));
                (self.groups, self.groups_told_at) = (roles.iter().map(since).collect(), Some(*told_at));
            }
            // The groups were those of another identity.
            AccessChange::Identify(_) => (self.groups, self.groups_told_at) = Default::default(),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Timestamp = Timestamp(100);

    fn with(kind: PrincipalKind) -> Access {
        let mut access = Access::with_admin(TokenHash::of("root"));
        access.replay(CommitId(1), "kim", &AccessChange::Create(kind, TokenHash::of("first")));
        access
    }

    fn grant(privilege: Privilege) -> AccessChange {
        AccessChange::Grant(privilege, Securable::Database)
    }

    #[test]
    fn an_agent_can_be_granted_nothing_but_reading_and_proposing() {
        let access = with(PrincipalKind::Agent);
        assert!(access.check("kim", &grant(Privilege::Select)).is_ok());
        for privilege in [Privilege::Insert, Privilege::Approve, Privilege::CarryOut, Privilege::Admin] {
            assert!(access.check("kim", &grant(privilege)).is_err(), "{privilege}");
        }
    }

    #[test]
    fn work_outlives_a_grant_and_not_a_revocation() {
        let mut access = with(PrincipalKind::Person);
        let began = access.named("kim").unwrap().clone();
        access.replay(CommitId(2), "kim", &grant(Privilege::Select));
        assert!(access.check_unrestricted(&began, NOW).is_ok());
        access.replay(CommitId(3), "kim", &AccessChange::Revoke(Privilege::Select, Securable::Database));
        assert_eq!(access.check_unrestricted(&began, NOW).unwrap_err().kind(), ErrorKind::Denied);
    }

    #[test]
    fn a_token_ends_when_it_is_rotated_or_its_time_is_up() {
        let mut access = with(PrincipalKind::Module);
        access.replay(CommitId(2), "kim", &AccessChange::SetToken(TokenHash::of("second")));
        access.replay(CommitId(3), "kim", &AccessChange::SetValidUntil(Some(NOW)));
        assert!(access.authenticate(TokenHash::of("first"), Timestamp(0)).is_none());
        assert!(access.authenticate(TokenHash::of("second"), Timestamp(NOW.0 - 1)).unwrap().is_ok());
        assert!(access.authenticate(TokenHash::of("second"), NOW).unwrap().is_err());
    }

    #[test]
    fn a_name_that_is_used_again_is_another_principal() {
        let mut access = with(PrincipalKind::Person);
        access.replay(CommitId(2), "kim", &grant(Privilege::Admin));
        let first = access.named("kim").unwrap().identity.clone();
        access.replay(CommitId(3), "kim", &AccessChange::Drop);
        access.replay(CommitId(4), "kim", &AccessChange::Create(PrincipalKind::Person, TokenHash::of("other")));
        assert!(access.current(&first).is_none() && !access.named("kim").unwrap().is_admin());
    }
}
