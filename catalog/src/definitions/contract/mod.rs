//! Contracts: named Avro schemas with versions, and the rule by which each must fit those before it.

pub(crate) mod shape;

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::avro::resolve::{Mismatch, check};
use crate::avro::schema::AvroSchema;
use crate::model::error::{Error, ErrorKind, Result};
use crate::model::ids::CommitId;

/// Which earlier versions of a contract a new one must read, or be read by.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE", deny_unknown_fields)]
pub enum Compatibility {
    None,
    Backward,
    #[default]
    BackwardTransitive,
    Forward,
    ForwardTransitive,
    Full,
    FullTransitive,
}

impl Compatibility {
    pub fn named(name: &str) -> Result<Self> {
        serde_json::from_value(name.to_uppercase().into()).map_err(|_| {
            Error::invalid(format!(
                "There is no compatibility mode '{name}'. There are NONE, and BACKWARD, FORWARD and FULL, each also with _TRANSITIVE."
            ))
        })
    }
}

impl fmt::Display for Compatibility {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// One change of a contract, as the catalog stores it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum ContractChange {
    SetCompatibility(Compatibility),
    AddVersion { number: usize, id: i32, schema: Arc<AvroSchema> },
}

/// One Avro schema of a contract.
#[derive(Clone, Debug)]
pub struct ContractVersion {
    pub number: usize,
    /// The same for the same schema, in any contract.
    pub id: i32,
    pub schema: Arc<AvroSchema>,
    pub commit: CommitId,
}

/// A named series of Avro schemas, which registers can follow.
#[derive(Clone, Debug, Default)]
pub struct Contract {
    pub name: String,
    pub versions: Vec<ContractVersion>,
    modes: Vec<(CommitId, Compatibility)>,
}

impl Contract {
    pub fn new(name: &str) -> Self {
        Self { name: name.to_owned(), ..Self::default() }
    }

    pub fn compatibility(&self, at: CommitId) -> Compatibility {
        self.modes.iter().rfind(|(since, _)| *since <= at).map(|(_, mode)| *mode).unwrap_or_default()
    }

    pub fn version_of(&self, schema: &AvroSchema) -> Option<&ContractVersion> {
        self.versions.iter().rfind(|version| version.schema.is_same(schema))
    }

    /// Each way in which `schema` breaks `mode`, as a sentence. With `only`, against that version alone.
    pub fn problems(&self, schema: &AvroSchema, mode: Compatibility, only: Option<usize>) -> Vec<String> {
        use Compatibility::{Backward, BackwardTransitive, Forward, ForwardTransitive, Full, FullTransitive};
        let is_transitive = matches!(mode, BackwardTransitive | ForwardTransitive | FullTransitive);
        let is_compared = |old: &&ContractVersion| {
            only.map_or(is_transitive || old.number == self.versions.len(), |number| old.number == number)
        };
        let mut problems = Vec::new();
        for ContractVersion { number, schema: old, .. } in self.versions.iter().rev().filter(is_compared) {
            let mut note = |what: String, outcome: Result<(), Mismatch>| {
                problems.extend(outcome.err().map(|mismatch| format!("{what}: {mismatch}.")))
            };
            if matches!(mode, Backward | BackwardTransitive | Full | FullTransitive) {
                note(
                    format!("Under {mode}, the new schema must read the data of version {number}"),
                    check(&old.root, &schema.root),
                );
            }
            if matches!(mode, Forward | ForwardTransitive | Full | FullTransitive) {
                note(
                    format!("Under {mode}, version {number} must read the data of the new schema"),
                    check(&schema.root, &old.root),
                );
            }
        }
        problems
    }

    pub(crate) fn check(&self, change: &ContractChange) -> Result<()> {
        let ContractChange::AddVersion { number, schema, .. } = change else { return Ok(()) };
        if *number != self.versions.len() + 1 {
            return Err(Error::new(
                ErrorKind::Conflict,
                format!("The contract {} got another version meanwhile. Try again.", self.name),
            ));
        }
        match self.problems(schema, self.compatibility(CommitId::LATEST), None).first() {
            Some(problem) => Err(Error::new(
                ErrorKind::Precondition,
                format!("The schema is not compatible with the contract {}. {problem}", self.name),
            )),
            None => Ok(()),
        }
    }

    pub(crate) fn replay(&mut self, commit: CommitId, change: &ContractChange) {
        match change.clone() {
            ContractChange::SetCompatibility(mode) => self.modes.push((commit, mode)),
            ContractChange::AddVersion { number, id, schema } => {
                self.versions.push(ContractVersion { number, id, schema, commit })
            }
        }
    }
}
