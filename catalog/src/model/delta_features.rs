//! Which of Delta's features a log needs. Each shuts out the readers that lack it.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::column::{Column, ColumnType};
use super::error::{Error, ErrorKind, Result};
use super::table::Table;

pub const DELTA_FEATURES: &str = "delta.features";
/// Spark takes a name with any of these only under column mapping.
const MAPPED_CHARACTERS: [char; 10] = [' ', ',', ';', '{', '}', '(', ')', '\n', '\t', '='];

/// A feature of Delta's protocol that a log can use, under the name that the protocol gives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) enum DeltaFeature {
    ColumnMapping,
    TimestampNtz,
    TypeWidening,
    /// Only state has them.
    DeletionVectors,
}

impl DeltaFeature {
    const OF_REGISTERS: [Self; 3] = [Self::ColumnMapping, Self::TimestampNtz, Self::TypeWidening];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::ColumnMapping => "columnMapping",
            Self::TimestampNtz => "timestampNtz",
            Self::TypeWidening => "typeWidening",
            Self::DeletionVectors => "deletionVectors",
        }
    }

    /// Those that a field needs, each with the reason. `earlier` are the definitions whose files are still read.
    pub(crate) fn needed_by(field: &Column, earlier: &[Arc<Table>]) -> impl Iterator<Item = (Self, &'static str)> {
        let needs = [
            (
                Self::ColumnMapping,
                field.name != field.stored_name || field.name.contains(MAPPED_CHARACTERS),
                "has another name in Parquet, or one that Delta must map",
            ),
            (Self::TimestampNtz, field.kind == ColumnType::Timestamp, "is a TIMESTAMP with no zone"),
            (Self::TypeWidening, !types_of(field, earlier).is_empty(), "is widened"),
        ];
        needs.into_iter().filter(|(_, is_needed, _)| *is_needed).map(|(feature, _, why)| (feature, why))
    }
}

fn list<'a>(features: impl IntoIterator<Item = &'a DeltaFeature>) -> String {
    features.into_iter().map(|feature| feature.name()).collect::<Vec<_>>().join(", ")
}

/// The settings of a register that keeps a Delta log.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Exposure {
    /// Those that the log declares. None is ever taken back.
    pub(crate) used: BTreeSet<DeltaFeature>,
    /// Those that an admin has let it take on.
    allowed: BTreeSet<DeltaFeature>,
}

impl Exposure {
    pub fn allow(&mut self, names: &str) -> Result<()> {
        let feature = |name: &str| {
            let found =
                DeltaFeature::OF_REGISTERS.into_iter().find(|feature| feature.name().eq_ignore_ascii_case(name));
            found.ok_or_else(|| {
                Error::invalid(format!(
                    "'{DELTA_FEATURES}' takes some of {}, and not '{name}'.",
                    list(&DeltaFeature::OF_REGISTERS)
                ))
            })
        };
        self.allowed =
            names.split(',').map(str::trim).filter(|name| !name.is_empty()).map(feature).collect::<Result<_>>()?;
        Ok(())
    }

    /// As the option takes them.
    pub fn allowed(&self) -> String {
        list(&self.allowed)
    }
}

impl Column {
    /// It and all the fields inside it.
    pub(crate) fn family(&self) -> Vec<&Self> {
        [self].into_iter().chain(self.children().into_iter().flat_map(Self::family)).collect()
    }
}

/// The types that a field has had, oldest first, if it has been widened.
pub(crate) fn types_of<'a>(field: &'a Column, earlier: &'a [Arc<Table>]) -> Vec<&'a ColumnType> {
    let fields = earlier.iter().flat_map(|table| &table.columns).flat_map(Column::family);
    let mut kinds: Vec<_> = fields
        .filter(|other| other.id == field.id && other.kind.widens_to(&field.kind))
        .map(|other| &other.kind)
        .collect();
    kinds.dedup();
    kinds.extend((!kinds.is_empty()).then_some(&field.kind));
    kinds
}

impl Table {
    /// Notes the features that this definition needs. A log that has readers takes one on only if that is allowed.
    pub fn settle_exposure(&mut self, earlier: &[Arc<Self>]) -> Result<()> {
        self.check_hudi_can_show(earlier)?;
        let Some(mut exposure) = self.exposure().cloned() else { return Ok(()) };
        let had_log = earlier.last().is_some_and(|last| last.exposure().is_some());
        for field in self.columns.iter().flat_map(Column::family) {
            let name = &field.name;
            for (feature, why) in DeltaFeature::needed_by(field, earlier) {
                if exposure.used.insert(feature) && had_log && !exposure.allowed.contains(&feature) {
                    exposure.allowed.insert(feature);
                    return Err(Error::new(
                        ErrorKind::Precondition,
                        format!(
                            "The column {name} {why}, so the Delta log needs the feature {}, which older readers refuse. To allow it: ALTER TABLE {} SET ('{DELTA_FEATURES}' = '{}').",
                            feature.name(),
                            self.name,
                            exposure.allowed()
                        ),
                    ));
                }
            }
        }
        self.rules_mut().into_iter().for_each(|rules| rules.delta = Some(exposure.clone()));
        Ok(())
    }
}
