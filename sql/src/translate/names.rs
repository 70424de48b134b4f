//! Which column a name means: one of the nearest query that has it.

use asofdb_catalog::model::error::{Error, Result};
use datafusion::common::utils::quote_identifier;
use datafusion::common::{ScalarValue, TableReference};
use datafusion::logical_expr::Expr;
use datafusion::sql::sqlparser::ast::{self, Ident, NamedWindowDefinition};

use super::Translator;
use super::plans::{Order, Slot};
use super::windows::WindowCall;
use crate::parse::normalize;
use crate::semantics::value::Value;

const LISTED_COLUMNS_MAX: usize = 40;

#[derive(Clone)]
pub(super) struct Visible {
    pub table: Option<TableReference>,
    pub name: String,
    pub value: Value,
    pub reach: Reach,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reach {
    Anyhow,
    /// Only with its table's name, as for one side's column of a `USING`.
    ByItsTable,
    /// Only by name: it is a second name for a column, and `*` leaves it out.
    ByName,
}

impl Visible {
    pub(super) fn new(name: &str, value: Value) -> Self {
        Self { table: None, name: name.to_owned(), value, reach: Reach::Anyhow }
    }

    pub(super) fn is_of(&self, table: &TableReference) -> bool {
        self.table.as_ref().is_some_and(|own| own.resolved_eq(table))
    }
}

/// What an expression may hold, by the clause that it stands in.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Allowed {
    Scalars,
    Aggregates,
    Windows,
}

/// One `SELECT`: the columns of its `FROM`, and the calls that its expressions have made so far.
pub(super) struct Level {
    pub columns: Vec<Visible>,
    /// The columns of the select list, which a name means only if no other column has it.
    pub aliases: Vec<Visible>,
    /// The clause at hand, and what it allows.
    pub clause: (&'static str, Allowed),
    /// The order of the rows of its `FROM`.
    pub order: Order,
    pub named_windows: Vec<NamedWindowDefinition>,
    /// Its subqueries by their text, so that one which `GROUP BY` or `ORDER BY` repeats is recognised as the same value.
    pub subqueries: Vec<(ast::Expr, Value)>,
    pub aggregates: Vec<(Slot, Expr)>,
    /// The arguments of each `grouping()`.
    pub groupings: Vec<(Slot, Vec<Value>)>,
    pub windows: Vec<(Slot, WindowCall)>,
    pub unnests: Vec<(Slot, Value)>,
}

impl Level {
    pub(super) fn new(columns: Vec<Visible>, clause: &'static str) -> Self {
        Self {
            columns,
            aliases: Vec::new(),
            clause: (clause, Allowed::Scalars),
            order: Vec::new(),
            named_windows: Vec::new(),
            subqueries: Vec::new(),
            aggregates: Vec::new(),
            groupings: Vec::new(),
            windows: Vec::new(),
            unnests: Vec::new(),
        }
    }

    pub(super) fn check_allows(&self, needed: Allowed, name: &str) -> Result<()> {
        match self.clause {
            (_, allowed) if allowed >= needed => Ok(()),
            ("WHERE", _) => {
                let other = if needed == Allowed::Aggregates { "HAVING" } else { "QUALIFY, or a subquery" };
                Err(Error::invalid(format!("{name}() cannot stand in WHERE. Use {other}.")))
            }
            (clause, _) => Err(Error::invalid(format!("{name}() cannot stand in {clause}. Use a subquery."))),
        }
    }
}

pub(super) fn table_reference(parts: &[String]) -> Option<TableReference> {
    Some(match parts {
        [table] => TableReference::bare(&table[..]),
        [schema, table] => TableReference::partial(&schema[..], &table[..]),
        [catalog, schema, table] => TableReference::full(&catalog[..], &schema[..], &table[..]),
        _ => return None,
    })
}

/// The one column with this name, if there is any.
pub(super) fn find<'c>(
    columns: &'c [Visible],
    table: Option<&TableReference>,
    name: &str,
) -> Result<Option<&'c Visible>> {
    let is_reached = |column: &&Visible| table.map_or(column.reach != Reach::ByItsTable, |table| column.is_of(table));
    let mut found = columns.iter().filter(|column| column.name == name).filter(is_reached);
    let first = found.next();
    match found.any(|other| first.is_some_and(|first| first.value != other.value)) {
        true => Err(Error::invalid(format!(
            "The name {name} is ambiguous, as several columns bear it. Qualify it with its table."
        ))),
        false => Ok(first),
    }
}

impl Translator<'_> {
    pub(super) fn level(&mut self) -> Result<&mut Level> {
        self.levels.last_mut().ok_or_else(|| Error::internal("An expression stands in no query."))
    }

    /// Runs `work` with `level` as the innermost query, and gives the level back with the calls that `work` added to it.
    pub(super) fn within<T>(&mut self, level: Level, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<(T, Level)> {
        self.levels.push(level);
        let (outcome, level) = (work(self), self.levels.pop());
        Ok((outcome?, level.ok_or_else(|| Error::internal("A query ended twice."))?))
    }

    pub(super) fn in_clause<T>(
        &mut self,
        clause: (&'static str, Allowed),
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let before = std::mem::replace(&mut self.level()?.clause, clause);
        let outcome = work(self);
        self.level()?.clause = before;
        outcome
    }

    /// A column, and then perhaps fields within it.
    pub(super) fn column(&self, written: &[Ident]) -> Result<Value> {
        let parts: Vec<String> = written.iter().map(normalize).collect();
        let with_fields = |value: Value, fields: &[String]| {
            fields.iter().try_fold(self.functions.usual(value)?, |value, field| self.field(value, field))
        };
        for (depth, level) in self.levels.iter().rev().enumerate() {
            for place in (0..parts.len().min(4)).rev() {
                let table = table_reference(&parts[..place]);
                match find(&level.columns, table.as_ref(), &parts[place])?.map(|column| column.value.clone()) {
                    Some(Value { expr: Expr::Column(column), kind }) if depth > 0 => {
                        return with_fields(Slot { column, kind }.outer(), &parts[place + 1..]);
                    }
                    Some(value) => return with_fields(value, &parts[place + 1..]),
                    None => {}
                }
            }
            // A table's name hides the same name further out.
            let table = table_reference(&parts[..parts.len() - 1]);
            if table.is_some_and(|table| level.columns.iter().any(|column| column.is_of(&table))) {
                break;
            }
        }
        if let (Some(payload), [table, name, fields @ ..]) = (&self.scope.payload, &parts[..])
            && table == "payload"
        {
            let Some(values) = payload.column_by_name(name) else {
                let names: Vec<&str> =
                    payload.schema_ref().fields().iter().map(|field| field.name().as_str()).collect();
                return Err(Error::invalid(format!(
                    "The payload has no column {name}. It has ({}).",
                    names.join(", ")
                )));
            };
            return with_fields(Value::literal(ScalarValue::try_from_array(values, 0)?), fields);
        }
        let level = self.levels.last();
        match level.map(|level| find(&level.aliases, None, &parts[0])).transpose()?.flatten() {
            Some(alias) => with_fields(alias.value.clone(), &parts[1..]),
            None => Err(no_such_column(&parts, level.map_or(&[], |level| &level.columns))),
        }
    }

    pub(super) fn field(&self, value: Value, name: &str) -> Result<Value> {
        match &value.kind {
            arrow::datatypes::DataType::Struct(fields) if fields.find(name).is_some() => {}
            arrow::datatypes::DataType::Map(..) => {}
            other => {
                return Err(Error::invalid(format!(
                    "{} has no field {name}.",
                    crate::semantics::types::type_name(other)
                )));
            }
        }
        self.call("get_field", [value, Value::literal(name)])
    }
}

pub(super) fn no_such_column(parts: &[String], columns: &[Visible]) -> Error {
    let shown = |column: &Visible| match column.table.as_ref().filter(|_| parts.len() > 1) {
        Some(table) => format!("{}.{}", table.to_quoted_string(), quote_identifier(&column.name)),
        None => quote_identifier(&column.name).into_owned(),
    };
    let mut known: Vec<String> = columns.iter().take(LISTED_COLUMNS_MAX).map(shown).collect();
    known.extend((columns.len() > LISTED_COLUMNS_MAX).then(|| "…".to_owned()));
    let advice = match known.is_empty() {
        true => "Text goes in single quotes.".to_owned(),
        false => format!("There are {}.", known.join(", ")),
    };
    Error::invalid(format!("There is no column {}. {advice}", parts.join(".")))
}
