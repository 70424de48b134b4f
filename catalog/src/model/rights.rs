//! Who may connect, and what each may do. Only the present counts: rights do not travel in time.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::clock::Timestamp;
use super::error::{Error, ErrorKind, Result};
use super::ids::{CommitId, TableId};
use super::token::TokenHash;

/// The person whom a new database has. It always has every right, so that the folder's owner can get in.
pub const ADMIN: &str = "admin";
/// The actor of the commits that the server makes by itself.
pub(crate) const SERVER: &str = "system";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PrincipalKind {
    Person,
    Module,
    Agent,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Privilege {
    Select,
    Insert,
    Approve,
    CarryOut,
    Admin,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Securable {
    Database,
    Schema(String),
    Table(TableId),
    /// Proposals of one kind.
    Proposal(String),
}

/// A name can be used again after a drop, so the commit that created the principal goes with it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Identity {
    pub name: String,
    pub since: CommitId,
}

#[derive(Clone, Debug)]
pub struct Principal {
    pub identity: Identity,
    pub kind: PrincipalKind,
    pub token: TokenHash,
    pub valid_until: Option<Timestamp>,
    /// Each with the commit that granted it.
    pub grants: BTreeMap<(Privilege, Securable), CommitId>,
    /// The last commit that took a right or a token away. Work from before it must end.
    restricted: CommitId,
    /// In a replay, or when a read is run again, it sees nothing later.
    pub horizon: Option<Horizon>,
}

#[derive(Clone, Copy, Debug)]
pub struct Horizon {
    pub commit: CommitId,
    pub time: Timestamp,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AccessChange {
    Create(PrincipalKind, TokenHash),
    Drop,
    SetToken(TokenHash),
    SetValidUntil(Option<Timestamp>),
    Grant(Privilege, Securable),
    Revoke(Privilege, Securable),
}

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
            Self::Agent => privilege == Privilege::Select,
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
            .filter_map(|(_, on)| if let Securable::Proposal(kind) = on { Some(kind.as_str()) } else { None })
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
            AccessChange::SetToken(token) => (principal.token, principal.restricted) = (*token, commit),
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
