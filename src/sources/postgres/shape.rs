//! What we last knew of a table, and whether a change of it has changed rows that replication does not send.

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use asofdb_catalog::definitions::source::Followed;
use asofdb_catalog::model::column::ColumnType;
use asofdb_catalog::model::error::Result;
use asofdb_catalog::model::table::TableName;
use asofdb_sql::write::followed::Layout;
use serde::{Deserialize, Serialize};

use super::pgoutput::Relation;
use super::survey::{Found, Survey};
use super::values::{PADDED, TEXT, VARCHAR, ladder, parse};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Shape {
    pub oid: u32,
    column_count: usize,
    /// Of its place in our publication.
    mark: Option<String>,
    pub is_partitioned: bool,
    /// The table or each of its partitions, with its file. Truncating and rewriting make a new file.
    pub parts: Vec<(u32, u32)>,
    /// Each partition, with the transactions that attached it and those above it.
    attachments: Vec<(u32, String)>,
    pub key: Vec<usize>,
    pub columns: Vec<Column>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Column {
    /// It is 0 if only replication has told of the column.
    number: i16,
    pub name: String,
    type_oid: u32,
    modifier: i32,
    version: String,
    /// The plain type, its modifier, and whether this is an array of it.
    plain: (u32, i32, bool),
    /// Old values read otherwise once any of these has gone.
    labels: Vec<String>,
    /// On the ladder of its type.
    pub rung: usize,
}

/// A change of rows that was not sent.
pub(super) struct Doubt {
    /// It ends a sentence that begins with "it".
    pub why: String,
    /// Replication would have described the table anew, so all that it has sent of it came before the change.
    pub is_announced: bool,
}

impl Shape {
    pub(super) fn of(followed: &Followed) -> Result<Self> {
        Ok(Self::deserialize(&followed.notes)?)
    }

    pub(super) fn has_oid(followed: &Followed, oid: u32) -> bool {
        followed.notes["oid"] == oid
    }

    pub(super) fn found(survey: &Survey, found: &Found, earlier: Option<&Self>) -> Self {
        let columns = survey.sent_columns(found).into_iter().map(|own| Column {
            number: own.number,
            version: own.version.clone(),
            ..Column::new(survey, &own.name, own.type_oid, own.modifier)
        });
        let shape = Self {
            oid: found.oid,
            column_count: found.column_count,
            mark: survey.members.iter().find(|member| member.oid == found.oid).map(|member| member.mark.clone()),
            is_partitioned: found.is_partitioned,
            parts: found.parts.iter().map(|part| (part.oid, part.file)).collect(),
            attachments: found.parts.iter().map(|part| (part.oid, part.attached_by.clone())).collect(),
            key: survey.key_of(found).unwrap_or_default(),
            columns: columns.collect(),
        };
        earlier.into_iter().fold(shape, Self::with_rungs_of)
    }

    /// For rows of a table that has changed again since, where only their columns matter.
    pub(super) fn as_described(&self, survey: &Survey, relation: &Relation) -> Self {
        let columns = relation.columns.iter().map(|own| Column::new(survey, &own.name, own.type_oid, own.modifier));
        Self { key: Vec::new(), columns: columns.collect(), ..self.clone() }.with_rungs_of(self)
    }

    fn with_rungs_of(mut self, earlier: &Self) -> Self {
        for place in 0..self.columns.len() {
            let same = self.place_in(earlier, place).map(|place| &earlier.columns[place]);
            let column = &mut self.columns[place];
            column.rung = same.filter(|same| same.plain == column.plain).map_or(0, |same| same.rung);
        }
        self
    }

    /// Where a column was earlier.
    fn place_in(&self, earlier: &Self, place: usize) -> Option<usize> {
        let own = &self.columns[place];
        earlier.columns.iter().position(|other| match self.oid == earlier.oid && own.number > 0 && other.number > 0 {
            true => own.number == other.number,
            false => own.name == other.name,
        })
    }

    fn ladder(&self, place: usize) -> Vec<DataType> {
        ladder(self.columns[place].plain, self.key.contains(&place))
    }

    pub(super) fn kind(&self, place: usize) -> DataType {
        self.ladder(place).into_iter().nth(self.columns[place].rung).unwrap_or(DataType::Utf8)
    }

    /// A column's values. If one does not fit, it gives the first rung on which all do.
    pub(super) fn values(&self, place: usize, kind: &DataType, texts: &[Option<&str>]) -> Result<ArrayRef, usize> {
        let (column, fitted) =
            (&self.columns[place], |kind: &DataType| parse(texts, kind, self.columns[place].plain.0 == PADDED));
        fitted(kind).ok_or_else(|| {
            let mut higher = self.ladder(place).into_iter().enumerate().skip(column.rung + 1);
            higher.find(|(_, kind)| fitted(kind).is_some()).map_or(column.rung + 1, |(rung, _)| rung)
        })
    }

    pub(super) fn layout(&self, name: &TableName, known: Option<&Followed>, is_register_only: bool) -> Result<Layout> {
        let known = known.map(|own| Self::of(own).map(|earlier| (earlier, &own.fields))).transpose()?;
        let columns = self.columns.iter().enumerate().map(|(place, column)| {
            let field =
                known.as_ref().and_then(|(earlier, fields)| fields.get(self.place_in(earlier, place)?).copied());
            (column.name.clone(), self.kind(place), field)
        });
        let (name, key, notes) = (name.clone(), self.key.clone(), serde_json::to_value(self)?);
        Ok(Layout { name, columns: columns.collect(), key, is_register_only, has_rows_under_way: false, notes })
    }

    fn described(&self) -> impl Iterator<Item = (&str, u32, i32)> {
        self.columns.iter().map(|column| (&*column.name, column.type_oid, column.modifier))
    }

    pub(super) fn has_columns_of(&self, relation: &Relation) -> bool {
        self.described().eq(relation.columns.iter().map(|column| (&*column.name, column.type_oid, column.modifier)))
    }

    /// Whether updates and deletes name their rows by our key.
    pub(super) fn has_key_of(&self, relation: &Relation) -> bool {
        let mut columns = relation.columns.iter().enumerate();
        relation.is_identity_full || columns.all(|(place, column)| column.is_identity == self.key.contains(&place))
    }

    /// The partitions that it has gained.
    pub(super) fn new_parts(&self, earlier: &Self) -> Vec<(u32, u32)> {
        self.parts.iter().copied().filter(|(oid, _)| earlier.parts.iter().all(|(other, _)| other != oid)).collect()
    }

    /// What may have changed unseen since `earlier`, apart from the rows of new partitions. Of a table that only grows, only
    /// missing rows count.
    pub(super) fn doubt(&self, earlier: &Self, found: &Found, is_register_only: bool) -> Option<Doubt> {
        let mut doubts: Vec<(String, bool)> = Vec::new();
        let has_left = |(oid, by): &(u32, String)| earlier.attachments.iter().any(|own| own.0 == *oid && own.1 != *by);
        if self.oid != earlier.oid {
            doubts.push(("was replaced by another table".to_owned(), false));
        } else if self.mark != earlier.mark {
            doubts.push(("was out of its publication, or that was altered".to_owned(), false));
        } else if self.attachments.iter().any(has_left) {
            doubts.push(("had a partition detached for a while".to_owned(), false));
        } else if !is_register_only {
            doubts = self.changes_of_rows(earlier, found);
        }
        let is_announced = doubts.iter().all(|(_, is_announced)| *is_announced);
        doubts.into_iter().next().map(|(why, _)| Doubt { why, is_announced })
    }

    fn changes_of_rows(&self, earlier: &Self, found: &Found) -> Vec<(String, bool)> {
        let (mut doubts, mut added) = (Vec::new(), 0);
        let is_rewritten = earlier.parts.iter().any(|part| !self.parts.contains(part));
        let mut is_rewrite_explained = false;
        for (place, column) in self.columns.iter().enumerate() {
            let name = &column.name;
            // Replication tells columns only by their names.
            if earlier.columns.iter().any(|own| own.name == *name && own.number != column.number) {
                doubts.push((format!("gave the name {name} to another column"), false));
            }
            let Some(old_place) = self.place_in(earlier, place) else {
                added += 1;
                if is_rewritten || found.parts.iter().any(|part| part.defaulted.contains(name)) {
                    is_rewrite_explained = true;
                    doubts.push((format!("gained the column {name}, with a value in its old rows"), true));
                }
                continue;
            };
            let old = &earlier.columns[old_place];
            let (kinds, is_text) =
                ([earlier.kind(old_place), self.kind(place)], |own: &Column| [TEXT, VARCHAR].contains(&own.plain.0));
            let [before, after] = kinds.each_ref().map(ColumnType::nearest);
            let is_alike = (old.plain.0 == column.plain.0 || (is_text(old) && is_text(column)))
                && (kinds[0] == kinds[1] || before.zip(after).is_some_and(|(before, after)| before.widens_to(&after)));
            if !is_alike || (is_rewritten && old.version != column.version) {
                let is_retyped = (old.type_oid, old.modifier) != (column.type_oid, column.modifier);
                is_rewrite_explained |= is_retyped;
                doubts.push((format!("had its column {name} converted"), is_retyped));
            } else if old.labels.iter().any(|label| !column.labels.contains(label)) {
                doubts.push((format!("had the type of its column {name} altered"), false));
            }
        }
        let has_lost_part = earlier.parts.iter().any(|(oid, _)| self.parts.iter().all(|(other, _)| other != oid));
        if self.is_partitioned && (has_lost_part || (is_rewritten && !is_rewrite_explained)) {
            doubts.push(("had a partition truncated, detached or rewritten".to_owned(), false));
        }
        let numbers = |shape: &Self| shape.key.iter().map(|place| shape.columns[*place].number).collect::<Vec<_>>();
        if numbers(self) != numbers(earlier) {
            doubts.push(("got another key".to_owned(), false));
        }
        // A column that came and went, or took the place of its like, cannot be told from the one that rows were sent with.
        if self.column_count != earlier.column_count + added || (added > 0 && self.described().eq(earlier.described()))
        {
            doubts.push(("had a column replaced".to_owned(), false));
        }
        doubts
    }
}

impl Column {
    fn new(survey: &Survey, name: &str, type_oid: u32, modifier: i32) -> Self {
        let (plain, labels) = survey.resolve(type_oid, modifier);
        Self { number: 0, name: name.to_owned(), type_oid, modifier, version: String::new(), plain, labels, rung: 0 }
    }
}
