//! A principal, and what it may do. Only the present counts: rights do not travel in time.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::clock::Timestamp;
use super::error::{Error, ErrorKind, Result};
use super::ids::{CommitId, TableId};
use super::scram::Verifier;
use super::table::BoundQuery;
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
    Create,
    Audit,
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
    /// The commit that made its token.
    pub token_commit: CommitId,
    /// What the identity provider calls it.
    pub identified_by: Option<String>,
    /// Of an agent, the person who answers for it.
    pub owner: Option<String>,
    pub version: Option<String>,
    pub rights: Arc<Rights>,
    /// Set if the identity provider has vouched for it, and not a token of ours.
    pub sign_on: Option<SignOn>,
    /// The last commit that took a right or a token away. Work from before it must end.
    pub(super) restricted: CommitId,
    /// In a replay, or when a read is run again, it sees nothing later.
    pub horizon: Option<Horizon>,
}

/// All that a principal holds, by itself and through its roles.
#[derive(Debug, Default)]
pub struct Rights {
    pub grants: BTreeMap<(Privilege, Securable), Grant>,
    pub roles: BTreeSet<String>,
    /// The tables of which it gets only the rows that one of these policies admits. With no policy, it gets none.
    pub(super) policies: BTreeMap<TableId, Vec<Arc<Policy>>>,
}

#[derive(Clone, Debug)]
pub struct Grant {
    pub since: CommitId,
    /// If there are any, it holds only for proposals of which one is true.
    pub limits: Vec<Arc<Condition>>,
}

/// The condition of a policy or of a grant.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Condition {
    /// As it was written.
    pub text: String,
    /// It has the text as its `WHERE`, and runs with its creator's rights.
    pub query: BoundQuery,
}

/// Admits some rows of a table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Policy {
    /// Principals and roles. If there are none, it is for all.
    pub to: Vec<Identity>,
    pub condition: Condition,
}

/// What the identity provider has vouched for.
#[derive(Clone, Debug)]
pub struct SignOn {
    /// As a decision records it.
    pub verified: String,
    pub until: Timestamp,
}

/// The last commit and time that a principal can see.
#[derive(Clone, Copy, Debug)]
pub struct Horizon {
    pub commit: CommitId,
    pub time: Timestamp,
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
            Self::Create => "CREATE",
            Self::Audit => "AUDIT",
        })
    }
}

impl Securable {
    pub(crate) fn is_of_trail(&self) -> bool {
        match self {
            Self::Schema(name) => name == super::table::SYSTEM_SCHEMA,
            Self::Table(id) => id.is_trail(),
            Self::Database | Self::Proposal(_) => false,
        }
    }
}

impl PrincipalKind {
    pub fn can_hold(self, privilege: Privilege) -> bool {
        match self {
            Self::Person => true,
            Self::Module => {
                matches!(privilege, Privilege::Select | Privilege::Insert | Privilege::CarryOut | Privilege::Audit)
            }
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

    /// An admin is one too.
    pub fn is_auditor(&self) -> bool {
        self.is_admin() || self.granted(Privilege::Audit, Securable::Database).is_some()
    }

    pub fn may_create_anywhere(&self) -> bool {
        self.is_admin() || self.rights.grants.keys().any(|(privilege, _)| *privilege == Privilege::Create)
    }

    pub fn may_create_in(&self, schema: &str) -> bool {
        self.is_admin() || self.granted(Privilege::Create, Securable::Schema(schema.to_owned())).is_some()
    }

    /// `None` if no policy limits its rows of the table.
    pub fn policies_on(&self, table: TableId) -> Option<&[Arc<Policy>]> {
        self.rights.policies.get(&table).map(Vec::as_slice)
    }

    /// The conditions of which one must be true of a proposal for it to decide that. With none, it may decide any.
    pub fn limits_on(&self, kind: &str) -> &[Arc<Condition>] {
        let grant = self.rights.grants.get(&(Privilege::Approve, Securable::Proposal(kind.to_owned())));
        grant.filter(|_| !self.is_admin()).map_or(&[], |grant| &grant.limits)
    }

    pub fn is_agent(&self) -> bool {
        self.kind == PrincipalKind::Agent
    }

    /// The commit that granted exactly this.
    pub fn granted(&self, privilege: Privilege, on: Securable) -> Option<CommitId> {
        self.rights.grants.get(&(privilege, on)).map(|grant| grant.since)
    }

    /// The kinds of proposal that it may decide or carry out.
    pub fn proposal_kinds(&self) -> impl Iterator<Item = &str> {
        self.rights
            .grants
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

    pub(super) fn check_valid(&self, now: Timestamp) -> Result<()> {
        match self.valid_until.filter(|end| *end <= now) {
            Some(end) => Err(Error::new(
                ErrorKind::Unauthenticated,
                format!("The token expired at {end}. An admin can renew it."),
            )),
            None => Ok(()),
        }
    }
}
