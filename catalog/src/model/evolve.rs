//! A register's columns from one definition to the next. A field keeps its id and its name in Parquet for good, so
//! no file is rewritten, and values are matched by id whenever they are read.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, ListArray, MapArray, StructArray, new_null_array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Fields};

use super::column::{Column, ColumnType, SYSTEM_COLUMNS};
use super::error::{Error, Result};
use super::ids::FieldId;
use super::table::{Table, refuse_reserved};

/// A field by the names of the structs around it and its own, and its new name.
pub type Rename = (Vec<String>, String);

impl Column {
    pub(crate) fn children(&self) -> Vec<&Self> {
        match &self.kind {
            ColumnType::List(element) => vec![element],
            ColumnType::Struct(fields) => fields.iter().collect(),
            ColumnType::Map { key, value } => vec![key, value],
            _ => Vec::new(),
        }
    }

    pub(crate) fn children_mut(&mut self) -> Vec<&mut Self> {
        match &mut self.kind {
            ColumnType::List(element) => vec![element],
            ColumnType::Struct(fields) => fields.iter_mut().collect(),
            ColumnType::Map { key, value } => vec![key, value],
            _ => Vec::new(),
        }
    }

    fn has_fields_of(&self, earlier: &Self) -> bool {
        let own = self.children();
        earlier.children().iter().all(|old| own.iter().any(|own| own.id == old.id && own.has_fields_of(old)))
    }

    /// Takes on each type that `later` has widened, and keeps its own names and fields.
    fn widen_like(&mut self, later: Option<&Self>) {
        self.nullable |= later.is_none_or(|later| later.nullable);
        let Some(later) = later else { return };
        if self.kind.widens_to(&later.kind) {
            self.kind = later.kind.clone();
        }
        for child in self.children_mut() {
            child.widen_like(later.children().into_iter().find(|other| other.id == child.id));
        }
    }
}

impl ColumnType {
    /// Iceberg's promotions.
    pub fn widens_to(&self, wider: &Self) -> bool {
        match (self, wider) {
            (Self::Int, Self::BigInt) | (Self::Real, Self::Double) => true,
            (Self::Decimal { precision, scale }, Self::Decimal { precision: more, scale: same }) => {
                precision < more && scale == same
            }
            _ => false,
        }
    }
}

struct Evolution<'a> {
    renames: &'a [Rename],
    last_id: i32,
    /// In lower case.
    stored_names: HashSet<String>,
}

impl Evolution<'_> {
    fn note(&mut self, column: &Column) {
        self.last_id = self.last_id.max(column.id.0);
        self.stored_names.insert(column.stored_name.to_lowercase());
        column.children().into_iter().for_each(|child| self.note(child));
    }

    fn renumber(&mut self, column: &mut Column) {
        self.last_id += 1;
        column.id = FieldId(self.last_id);
        column.children_mut().into_iter().for_each(|child| self.renumber(child));
    }

    /// Gives each of `new` the identity of the old field whose name it has, or else one of its own.
    fn fields(&mut self, old: &[Column], new: &mut [Column], path: &[String]) -> Result<()> {
        let path_of = |old: &Column| [path, std::slice::from_ref(&old.name)].concat();
        for column in new {
            let renamed = |old: &Column| self.renames.iter().find(|(from, _)| *from == path_of(old)).map(|(_, to)| to);
            match old.iter().find(|old| *renamed(old).unwrap_or(&old.name) == column.name) {
                Some(old) => self.column(old, column, &path_of(old))?,
                None => {
                    self.renumber(column);
                    while !self.stored_names.insert(column.stored_name.to_lowercase()) {
                        column.stored_name = format!("{}_{}", column.stored_name, column.id.0);
                    }
                    column.nullable = true;
                }
            }
        }
        Ok(())
    }

    fn column(&mut self, old: &Column, new: &mut Column, path: &[String]) -> Result<()> {
        (new.id, new.stored_name, new.nullable) = (old.id, old.stored_name.clone(), new.nullable || old.nullable);
        match (&old.kind, &mut new.kind) {
            (ColumnType::Struct(old), ColumnType::Struct(new)) => self.fields(old, new, path),
            (ColumnType::List(old), ColumnType::List(new)) => self.column(old, new, path),
            (ColumnType::Map { key, value }, ColumnType::Map { key: new_key, value: new_value })
                if !key.kind.is_nested() =>
            {
                self.column(key, new_key, path).and_then(|()| self.column(value, new_value, path))
            }
            (old, new) if old.declared() == new.declared() => {
                *new = old.clone();
                Ok(())
            }
            (old, new) if old.widens_to(new) => Ok(()),
            (old, new) => Err(Error::invalid(format!(
                "The column {} cannot change from {old} to {new}. Iceberg widens only INTEGER to BIGINT, REAL to DOUBLE, and a DECIMAL's precision.",
                path.join(".")
            ))),
        }
    }
}

impl Table {
    /// The next definition of a register, with `fields` for its user's columns. `history` is all its definitions so far.
    pub fn evolved<'a>(
        &self,
        history: impl Iterator<Item = &'a Arc<Self>>,
        fields: &Fields,
        renames: &[Rename],
    ) -> Result<Self> {
        if fields.is_empty() {
            return Err(Error::invalid(format!("{} needs at least one column.", self.name)));
        }
        refuse_reserved(fields, &SYSTEM_COLUMNS)?;
        let mut evolution = Evolution { renames, last_id: 0, stored_names: HashSet::new() };
        history.flat_map(|table| &table.columns).for_each(|column| evolution.note(column));
        let (mut columns, (own, system)) =
            (Column::from_fields(fields)?, self.columns.split_at(self.user_columns().len()));
        evolution.fields(own, &mut columns, &[])?;
        columns.extend_from_slice(system);
        let mut table = Self { columns, ..self.clone() };
        table.rules_mut().into_iter().for_each(|rules| rules.revision += 1);
        Ok(table)
    }

    /// Whether it shows every value of an earlier definition, those of nested fields too.
    pub fn has_all_of(&self, earlier: &Self) -> bool {
        let is_kept = |old: &Column| self.column_by_id(old.id).is_some_and(|own| own.has_fields_of(old));
        self.extends(earlier) && (!self.is_register() || earlier.columns.iter().all(is_kept))
    }

    /// The columns that a view was planned with, in types that hold the values of a `later` definition.
    pub fn widened_like(&self, later: &Self) -> Self {
        let mut table = self.clone();
        if later.revision() > self.revision() {
            table.columns.iter_mut().for_each(|column| column.widen_like(later.column_by_id(column.id)));
        }
        table
    }

    /// A register's definition with more columns of the user's.
    pub fn with_columns(&self, added: &[Column]) -> Self {
        let (mut table, end) = (self.clone(), self.user_columns().len());
        table.columns.splice(end..end, added.iter().cloned());
        table
    }

    /// The field that has the values of `id` in this definition, which is another if they were converted.
    pub fn successor_of(&self, id: FieldId) -> FieldId {
        let conversions = self.rules().into_iter().flat_map(|rules| &rules.converted);
        conversions.fold(id, |id, (from, to)| if id == *from { *to } else { id })
    }

    pub fn column_by_id(&self, id: FieldId) -> Option<&Column> {
        self.columns.iter().find(|column| column.id == id)
    }
}

/// Values that were written as `from`, in the type `kind` of `to`, which is the same field in another definition.
/// They are never narrowed: a type that is wider than `to`'s stays.
pub(crate) fn adapt(values: &ArrayRef, from: &Column, to: &Column, kind: &DataType) -> Result<ArrayRef> {
    let child = |values: &ArrayRef, from: &Column, to: &Column, field: &Field| {
        let adapted = adapt(values, from, to, field.data_type())?;
        Ok::<_, Error>((Arc::new(field.clone().with_data_type(adapted.data_type().clone())), adapted))
    };
    let nulls = values.nulls().cloned();
    Ok(match (&from.kind, &to.kind, kind) {
        (old, new, _) if old == new && values.data_type() == kind => values.clone(),
        (ColumnType::List(from), ColumnType::List(to), DataType::List(field))
            if let Some(lists) = values.as_list_opt::<i32>() =>
        {
            let (field, elements) = child(lists.values(), from, to, field)?;
            Arc::new(ListArray::try_new(field, lists.offsets().clone(), elements, nulls)?)
        }
        (ColumnType::Struct(from), ColumnType::Struct(to), DataType::Struct(fields))
            if let Some(structs) = values.as_struct_opt() =>
        {
            let each = to.iter().zip(fields).map(|(to, field)| {
                match from.iter().zip(structs.columns()).find(|(from, _)| from.id == to.id) {
                    Some((from, values)) => child(values, from, to, field),
                    None => Ok((field.clone(), new_null_array(field.data_type(), values.len()))),
                }
            });
            let (fields, columns): (Vec<_>, Vec<_>) = each.collect::<Result<_>>()?;
            Arc::new(StructArray::try_new(fields.into(), columns, nulls)?)
        }
        (ColumnType::Map { key, value }, ColumnType::Map { key: to_key, value: to_value }, DataType::Map(entry, _))
            if let (Some(maps), DataType::Struct(pair)) = (values.as_map_opt(), entry.data_type()) =>
        {
            let (keys, items) =
                (child(maps.keys(), key, to_key, &pair[0])?, child(maps.values(), value, to_value, &pair[1])?);
            let entries = StructArray::try_new(vec![keys.0, items.0].into(), vec![keys.1, items.1], None)?;
            let entry = Arc::new(entry.as_ref().clone().with_data_type(entries.data_type().clone()));
            Arc::new(MapArray::try_new(entry, maps.offsets().clone(), entries, nulls, false)?)
        }
        (wider, narrower, _) if narrower.widens_to(wider) => values.clone(),
        _ => cast(values, kind)?,
    })
}

/// `column` for some rows that were written under `written`. `stored` gives one of their columns by its place there.
pub(crate) fn read_column(
    written: &Table,
    column: &Column,
    (kind, rows): (&DataType, usize),
    stored: impl FnOnce(usize) -> Result<ArrayRef>,
) -> Result<ArrayRef> {
    match written.columns.iter().position(|own| own.id == column.id) {
        Some(place) => adapt(&stored(place)?, &written.columns[place], column, kind),
        None => Ok(new_null_array(kind, rows)),
    }
}
