//! The columns of a register that is created for some files.

use arrow::datatypes::{DataType, Field, FieldRef, Fields};

use super::avro::AvroFile;
use super::guess::Guess;
use super::leaves::{change_types, element};
use super::parquet::ParquetFile;
use super::source::{Contents, Source, column_for};
use super::strays::Census;
use super::{Reading, Result, argument, strays};

/// What the files so far say about one column.
struct NewColumn<'a> {
    name: String,
    /// From files that have types.
    kind: DataType,
    guess: Guess,
    /// From the others, each with the name of its file.
    censuses: Vec<(&'a str, &'a Census)>,
}

/// `first`, with what it leaves open taken from `later`, as where one file has only empty lists.
fn completed(first: &DataType, later: &DataType) -> DataType {
    let within = |own: &FieldRef, other: Option<&FieldRef>| {
        let kind = completed(own.data_type(), other.map_or(&DataType::Null, |other| other.data_type()));
        Field::new(own.name(), kind, own.is_nullable())
    };
    match (first, later) {
        (DataType::Null, _) | (DataType::Float32, DataType::Float64) => later.clone(),
        (DataType::Struct(own), DataType::Struct(others)) => DataType::Struct(
            own.iter().map(|field| within(field, others.find(field.name()).map(|(_, other)| other))).collect(),
        ),
        (DataType::Map(own, _), DataType::Map(other, _)) => DataType::Map(within(own, Some(other)).into(), false),
        _ => element(first).map_or_else(|| first.clone(), |own| DataType::List(within(own, element(later)).into())),
    }
}

impl NewColumn<'_> {
    fn field(self, reading: &Reading) -> Result<Field> {
        if reading.is_text(&self.name) {
            return Ok(Field::new(self.name, DataType::Utf8, true));
        }
        if self.kind.is_null() && matches!(self.guess, Guess::Text | Guess::Mixed) {
            strays::check(&self.name, &self.censuses)?;
        }
        if self.kind.is_null() && self.guess.has_mixed_part() {
            let labels: Vec<&str> = self.censuses.iter().map(|(label, _)| *label).collect();
            return Err(format!(
                "{}: a part of column {} has both numbers and text, which would make them all text. Create the register first, with the types that you mean, or give --text {} to keep the column as JSON text.",
                labels.join(", "),
                self.name,
                argument(&self.name)
            )
            .into());
        }
        // What has no value in any file is text, which can take whatever comes later.
        let mut or_text = |kind: &DataType| if kind.is_null() { DataType::Utf8 } else { kind.clone() };
        Ok(Field::new(self.name, change_types(&completed(&self.kind, &self.guess.arrow()), &mut or_text), true))
    }
}

/// A file's own type decides; otherwise every value does.
pub(crate) fn new_columns(sources: &[&Source], reading: &Reading) -> Result<Fields> {
    let mut columns: Vec<NewColumn> = Vec::new();
    for source in sources {
        let known = columns.len();
        for (place, name) in source.names().into_iter().enumerate().filter(|(_, name)| !source.drops(name)) {
            let earlier: Vec<&str> = columns[..known].iter().map(|column| column.name.as_str()).collect();
            let target = column_for(&earlier, name).unwrap_or(columns.len());
            if target == columns.len() {
                let name = match source.contents {
                    Contents::Text(_) => name.split_whitespace().collect::<Vec<_>>().join("_"),
                    _ => name.to_owned(),
                };
                columns.push(NewColumn {
                    name: name.to_lowercase(),
                    kind: DataType::Null,
                    guess: Guess::Nothing,
                    censuses: Vec::new(),
                });
            }
            let column = &mut columns[target];
            match &source.contents {
                Contents::Text(file) => {
                    column.guess = std::mem::take(&mut column.guess).and(file.spellings[place].guess.clone());
                    column.censuses.push((&source.input.label, &file.spellings[place].census));
                }
                Contents::Parquet(ParquetFile { fields, .. }) | Contents::Avro(AvroFile { fields, .. }) => {
                    column.kind = completed(&column.kind, fields[place].data_type());
                }
            }
        }
    }
    if columns.is_empty() {
        let first = sources.first().map_or("", |source| &source.input.label);
        return Err(format!("{first}: it is empty, so there are no columns to create.").into());
    }
    columns.into_iter().map(|column| column.field(reading)).collect()
}
