//! Who may connect, and what each may do. Only the present counts: rights do not travel in time.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::clock::Timestamp;
use super::error::{Error, ErrorKind, Result};
use super::ids::{CommitId, TableId};
use super::scram::Verifier;
use super::token::TokenHash;

/// The person whom a new database has. It always has every right, so that the folder's owner can get in.
pub const ADMIN: &str = "admin";
/// The actor of the commits that the server makes by itself.
pub(crate) const SERVER: &str = "system";

/// What a principal is, which bounds the rights that it can be granted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", deny_unknown_fields)]
pub enum PrincipalKind {
    Person,
    Module,
    Agent,
}

/// What a grant allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Privilege {
    Select,
    Insert,
    Propose,
    Approve,
    CarryOut,
    Admin,
}

/// What a grant is on.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", deny_unknown_fields)]
pub enum Securable {
    Database,
    Schema(String),
    Table(TableId),
    /// Proposals of one kind.
    Proposal(String),
}

/// A principal's name and the commit that created it. Both are needed, since a name can be used again after a drop.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Identity {
    pub name: String,
    pub since: CommitId,
}

/// A person, a module or an agent, with the rights that it had when it was looked up.
#[derive(Clone, Debug)]
pub struct Principal {
    pub identity: Identity,
    pub kind: PrincipalKind,
    pub token: TokenHash,
    /// The first admin and the tokens of format 1 have none.
    pub verifier: Option<Arc<Verifier>>,
    pub valid_until: Option<Timestamp>,
    /// Each with the commit that granted it.
    pub grants: BTreeMap<(Privilege, Securable), CommitId>,
    /// The last commit that took a right or a token away. Work from before it must end.
    restricted: CommitId,
    /// In a replay, or when a read is run again, it sees nothing later.
    pub horizon: Option<Horizon>,
}

/// The last commit and time that a principal can see.
#[derive(Clone, Copy, Debug)]
pub struct Horizon {
    pub commit: CommitId,
    pub time: Timestamp,
}

/// One change of a principal, as the catalog stores it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum AccessChange {
    Create(PrincipalKind, TokenHash),
    Drop,
    SetToken(TokenHash),
    SetVerifier(Arc<Verifier>),
    SetValidUntil(Option<Timestamp>),
    Grant(Privilege, Securable),
    Revoke(Privilege, Securable),
}

/// All principals and their grants.
#[derive(Clone, Debug, Default)]
pub struct Access {
    principals: BTreeMap<String, Arc<Principal>>,
    by_token: HashMap<TokenHash, String>,
}

impl fmt::Display for PrincipalKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Person => "person",
            Self::Module => "module",
            Self::Agent => "agent",
        })
    }
}

impl fmt::Display for Privilege {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Select => "SELECT",
            Self::Insert => "INSERT",
            Self::Propose => "PROPOSE",
            Self::Approve => "APPROVE",
            Self::CarryOut => "CARRY_OUT",
            Self::Admin => "ADMIN",
        })
    }
}

impl PrincipalKind {
    pub fn can_hold(self, privilege: Privilege) -> bool {
        match self {
            Self::Person => true,
            Self::Module => matches!(privilege, Privilege::Select | Privilege::Insert | Privilege::CarryOut),
            Self::Agent => matches!(privilege, Privilege::Select | Privilege::Propose),
        }
    }
}

impl Principal {
    pub fn name(&self) -> &str {
        &self.identity.name
    }

    pub fn is_admin(&self) -> bool {
        self.granted(Privilege::Admin, Securable::Database).is_some()
    }

    pub fn is_agent(&self) -> bool {
        self.kind == PrincipalKind::Agent
    }

    /// The commit that granted exactly this.
    pub fn granted(&self, privilege: Privilege, on: Securable) -> Option<CommitId> {
        self.grants.get(&(privilege, on)).copied()
    }

    /// The kinds of proposal that it may decide or carry out.
    pub fn proposal_kinds(&self) -> impl Iterator<Item = &str> {
        self.grants
            .keys()
            .filter(|(privilege, _)| *privilege != Privilege::Propose)
            .filter_map(|(_, on)| if let Securable::Proposal(kind) = on { Some(kind.as_str()) } else { None })
    }

    /// Whether it has `privilege` on a kind of proposal, by a grant or as an admin.
    pub fn may(&self, privilege: Privilege, kind: &str) -> bool {
        self.is_admin() || self.granted(privilege, Securable::Proposal(kind.to_owned())).is_some()
    }

    pub fn up_to(&self, horizon: Horizon) -> Self {
        Self { horizon: Some(horizon), ..self.clone() }
    }

    fn check_valid(&self, now: Timestamp) -> Result<()> {
        match self.valid_until.filter(|end| *end <= now) {
            Some(end) => Err(Error::new(
                ErrorKind::Unauthenticated,
                format!("The token expired at {end}. An admin can renew it."),
            )),
            None => Ok(()),
        }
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

    /// `None` if the token is nobody's.
    pub fn authenticate(&self, token: TokenHash, now: Timestamp) -> Option<Result<Arc<Principal>>> {
        let principal = self.find(self.by_token.get(&token)?)?;
        Some(principal.check_valid(now).map(|()| principal.clone()))
    }

    /// Whether work that `principal` began may go on.
    pub fn check_unrestricted(&self, principal: &Principal, now: Timestamp) -> Result<()> {
        match self.current(&principal.identity).filter(|current| current.restricted == principal.restricted) {
            Some(current) => current.check_valid(now),
            None => Err(Error::denied(format!(
                "{} lost a right or a token while this statement ran, which ends it.",
                principal.name()
            ))),
        }
    }

    pub(crate) fn check(&self, name: &str, change: &AccessChange) -> Result<()> {
        let fixed = |what: &str| {
            Err(Error::invalid(format!(
                "{ADMIN} is the way in for the owner of the data folder, so it cannot {what}. Rotate its token instead."
            )))
        };
        match change {
            AccessChange::Create(..) if name == SERVER => {
                Err(Error::invalid(format!("The name {SERVER} is the server's own.")))
            }
            AccessChange::Create(..) => match self.find(name) {
                Some(other) => {
                    Err(Error::new(ErrorKind::AlreadyExists, format!("The {} {name} already exists.", other.kind)))
                }
                None => Ok(()),
            },
            AccessChange::Drop if name == ADMIN => fixed("be dropped"),
            AccessChange::SetValidUntil(Some(_)) if name == ADMIN => fixed("expire"),
            AccessChange::Revoke(Privilege::Admin, _) if name == ADMIN => fixed("lose ADMIN"),
            AccessChange::Grant(privilege, _) => match self.named(name)?.kind {
                kind if kind.can_hold(*privilege) => Ok(()),
                kind => Err(Error::invalid(format!(
                    "{privilege} cannot be granted to {name}, because no {kind} can have it."
                ))),
            },
            _ => self.named(name).map(drop),
        }
    }

    pub(crate) fn replay(&mut self, commit: CommitId, name: &str, change: &AccessChange) {
        let old = self.principals.remove(name);
        old.iter().for_each(|old| drop(self.by_token.remove(&old.token)));
        let mut principal = match (old, change) {
            (_, AccessChange::Create(kind, token)) => {
                let identity = Identity { name: name.to_owned(), since: commit };
                Principal {
                    identity,
                    kind: *kind,
                    token: *token,
                    verifier: None,
                    valid_until: None,
                    grants: BTreeMap::new(),
                    restricted: commit,
                    horizon: None,
                }
            }
            (None, _) | (_, AccessChange::Drop) => return,
            (Some(old), _) => Arc::unwrap_or_clone(old),
        };
        match change {
            AccessChange::Create(..) | AccessChange::Drop => {}
            AccessChange::SetToken(token) => {
                (principal.token, principal.verifier, principal.restricted) = (*token, None, commit)
            }
            AccessChange::SetVerifier(verifier) => principal.verifier = Some(verifier.clone()),
            AccessChange::SetValidUntil(end) => principal.valid_until = *end,
            AccessChange::Grant(privilege, on) => {
                principal.grants.entry((*privilege, on.clone())).or_insert(commit);
            }
            AccessChange::Revoke(privilege, on) => {
                principal.grants.remove(&(*privilege, on.clone()));
                principal.restricted = commit;
            }
        }
        self.by_token.insert(principal.token, name.to_owned());
        self.principals.insert(name.to_owned(), Arc::new(principal));
    }

    /// A schema that is made again under the same name starts with no grants.
    pub(crate) fn forget_schema(&mut self, schema: &str) {
        for principal in self.principals.values_mut() {
            Arc::make_mut(principal)
                .grants
                .retain(|(_, on), _| !matches!(on, Securable::Schema(name) if name == schema));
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
