//! `system.contracts`.

use super::Kind::{Number, Text};
use super::{Columns, Reading, Spec, numbers, one_page, texts};

pub(super) static TABLE: Spec = Spec {
    name: "contracts",
    columns: &[
        ("name", Text),
        ("version", Number),
        ("id", Number),
        ("compatibility", Text),
        ("commit", Number),
        ("fingerprint", Number),
        ("avro", Text),
        ("canonical_form", Text),
    ],
    pages: |reading| one_page(async move { Ok(contracts(&reading)) }),
};

fn contracts(reading: &Reading) -> Columns {
    let (definitions, at) = (reading.context.store().head().definitions, reading.point.commit);
    let shown = definitions.contracts().filter(|contract| definitions.shows_contract(&reading.reader, &contract.name));
    let versions = shown.flat_map(|contract| contract.versions.iter().map(move |version| (contract, version)));
    let rows: Vec<_> = versions.filter(|(_, version)| version.commit <= at).collect();
    vec![
        texts(&rows, |(contract, _)| Some(&contract.name)),
        numbers(&rows, |(_, version)| Some(version.number as i64)),
        numbers(&rows, |(_, version)| Some(version.id.into())),
        texts(&rows, |(contract, _)| Some(contract.compatibility(at).to_string())),
        numbers(&rows, |(_, version)| Some(version.commit.0)),
        numbers(&rows, |(_, version)| Some(version.schema.fingerprint)),
        texts(&rows, |(_, version)| Some(&version.schema.text)),
        texts(&rows, |(_, version)| Some(&version.schema.canonical)),
    ]
}
