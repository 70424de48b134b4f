//! A new version of a contract, with the changes to its registers.

use std::sync::Arc;

use asofdb_catalog::avro::schema::AvroSchema;
use asofdb_catalog::definitions::DefinitionChange;
use asofdb_catalog::definitions::contract::{Compatibility, ContractChange};
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::ids::CommitId;
use asofdb_catalog::model::table::Binding;

use super::Transaction;

impl Transaction<'_> {
    pub(crate) fn set_compatibility(&mut self, name: &str, mode: Compatibility) -> Result<()> {
        if self.definitions.contract(name).is_ok_and(|contract| contract.compatibility(CommitId::LATEST) == mode) {
            return Ok(());
        }
        self.define(DefinitionChange::Contract {
            name: name.to_owned(),
            change: ContractChange::SetCompatibility(mode),
        })
    }

    /// Gives the version's number and id. A schema that is a version already changes nothing.
    pub(crate) fn add_version(
        &mut self,
        name: &str,
        schema: Arc<AvroSchema>,
        wanted_id: Option<i32>,
    ) -> Result<(usize, i32)> {
        let contract = self.definitions.contract(name).ok();
        if let Some(same) = contract.and_then(|contract| contract.version_of(&schema)) {
            return match wanted_id.is_none_or(|id| id == same.id) {
                true => Ok((same.number, same.id)),
                false => Err(Error::new(
                    ErrorKind::AlreadyExists,
                    format!("That schema is version {} of {name}, with the id {}.", same.number, same.id),
                )),
            };
        }
        let (number, all) = (contract.map_or(0, |contract| contract.versions.len()) + 1, || {
            self.definitions.contracts().flat_map(|contract| &contract.versions)
        });
        let known = || all().find(|version| version.schema.is_same(&schema)).map(|version| version.id);
        let id = wanted_id.or_else(known).or_else(|| all().map(|version| version.id).max().unwrap_or(0).checked_add(1));
        let id = id.ok_or_else(|| Error::invalid("No id is left after the highest. Give one."))?;
        self.define(DefinitionChange::Contract {
            name: name.to_owned(),
            change: ContractChange::AddVersion { number, id, schema },
        })?;
        for table in self.definitions.followers(name).cloned().collect::<Vec<_>>() {
            let binding = Binding {
                name: name.to_owned(),
                first: table.contract().map_or(number, |binding| binding.first),
                last: number,
            };
            self.follow_contract(&table, binding).map_err(|error| {
                let who = if self.job.principal.is_admin() {
                    format!("The register {}", table.name)
                } else {
                    "A register".to_owned()
                };
                Error::new(ErrorKind::Precondition, format!("{who} cannot follow this version of {name}. {error}"))
            })?;
        }
        Ok((number, id))
    }
}
