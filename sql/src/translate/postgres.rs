//! The functions and types that queries of `pg_catalog` use. `postgres_functions.sql` defines the functions.
//!
//! A `regclass` and its like is its number. It becomes its name where PostgreSQL would print it: as text, and in the result.

use std::collections::{BTreeSet, HashMap};
use std::ops::ControlFlow;
use std::sync::LazyLock;

use arrow::datatypes::DataType;
use asofdb_catalog::model::error::{Error, Result};
use datafusion::sql::sqlparser::ast::{self, Expr as Sql, Query, visit_expressions};

use super::Translator;
use super::calls::function_name;
use super::expr::without_brackets;
use super::names::{Level, Visible};
use crate::parse::own_expression;
use crate::semantics::casts::cast;
use crate::semantics::logic::coalesce;
use crate::semantics::once::once;
use crate::semantics::postgres::look_up;
use crate::semantics::types::{BIGINT, TEXT, list_of};
use crate::semantics::value::Value;

/// A key and its value.
pub(crate) type Fact = (String, String);
/// By their kinds.
pub(crate) type Facts = HashMap<&'static str, Vec<Fact>>;

/// Each with the kind of fact that gives its name.
const REFERENCES: [(&str, &str); 5] = [
    ("regclass", "regclass name"),
    ("regnamespace", "regnamespace name"),
    ("regproc", "regproc name"),
    ("regrole", "regrole name"),
    ("regtype", "regtype name"),
];

struct Definition {
    parameters: Vec<&'static str>,
    gives_rows: bool,
    body: &'static str,
}

static DEFINITIONS: LazyLock<HashMap<&str, Vec<Definition>>> = LazyLock::new(|| {
    let mut all = HashMap::<_, Vec<_>>::new();
    let lines = include_str!("postgres_functions.sql").lines().filter(|line| !line.starts_with("--"));
    for ((name, parameters), body) in lines.filter_map(|line| {
        let (head, body) = line.split_once(") = ")?;
        Some((head.split_once('(')?, body))
    }) {
        let parameters = parameters.split(", ").filter(|own| !own.is_empty()).collect();
        let rows = body.strip_prefix("rows ");
        all.entry(name).or_default().push(Definition {
            parameters,
            gives_rows: rows.is_some(),
            body: rows.unwrap_or(body),
        });
    }
    all
});

fn type_name(kind: &ast::DataType) -> Option<String> {
    match kind {
        ast::DataType::Regclass => Some("regclass".to_owned()),
        ast::DataType::Custom(name, _) => Some(function_name(name)),
        _ => None,
    }
}

fn reference(kind: &ast::DataType) -> Option<(&'static str, &'static str)> {
    type_name(kind).and_then(|name| REFERENCES.into_iter().find(|(own, _)| *own == name))
}

/// What one of the catalog's own types is here.
pub(super) fn catalog_type(kind: &ast::DataType) -> Option<DataType> {
    Some(match type_name(kind)?.trim_start_matches("information_schema.") {
        "name" | "char" | "bpchar" | "sql_identifier" | "character_data" | "yes_or_no" => TEXT,
        "cardinal_number" => DataType::Int32,
        "int2vector" | "oidvector" => list_of(BIGINT),
        name if name == "oid" || REFERENCES.iter().any(|(own, _)| *own == name) => BIGINT,
        _ => return None,
    })
}

/// The kinds of fact that a query's calls and casts may look up.
pub(crate) fn facts_needed(query: &Query) -> BTreeSet<&'static str> {
    fn add(name: &str, (kinds, seen): &mut (BTreeSet<&'static str>, BTreeSet<&'static str>)) {
        let Some((name, definitions)) = DEFINITIONS.get_key_value(name).filter(|(name, _)| !seen.contains(*name))
        else {
            return;
        };
        seen.insert(name);
        let mut found = (std::mem::take(kinds), std::mem::take(seen));
        for Definition { body, .. } in definitions {
            found.0.extend(body.split("fact('").skip(1).filter_map(|rest| rest.split('\'').next()));
            body.split(|letter: char| !letter.is_alphanumeric() && letter != '_').for_each(|word| {
                add(word, &mut found);
                add(&format!("to_{word}"), &mut found);
            });
        }
        (*kinds, *seen) = found;
    }
    let mut found = Default::default();
    let _ = visit_expressions(query, |expr| {
        match expr {
            Sql::Function(call) => add(&function_name(&call.name), &mut found),
            Sql::Cast { data_type, .. } if let Some((name, names)) = reference(data_type) => {
                add(&format!("to_{name}"), &mut found);
                found.0.insert(names);
            }
            _ => {}
        }
        ControlFlow::<()>::Continue(())
    });
    found.0
}

impl Translator<'_> {
    pub(crate) fn with_facts(self, facts: Facts) -> Self {
        Self { facts, ..self }
    }

    fn fact(&self, kind: &str, key: Value) -> Result<Value> {
        let missing = || Error::invalid("A function that reads the catalog can only stand in a query.");
        look_up(key, self.facts.get(kind).ok_or_else(missing)?)
    }

    /// `None` if there is no such function. For one that gives rows, this is the list of their values.
    pub(super) fn defined(&mut self, name: &str, arguments: &[Value], gives_rows: bool) -> Result<Option<Value>> {
        match (name, arguments) {
            _ if gives_rows => {}
            ("fact", [kind, key]) if self.is_in_definition => {
                return self.fact(kind.constant_text().unwrap_or_default(), key.clone()).map(Some);
            }
            ("format", [pattern, values @ ..]) => return self.format(pattern, values).map(Some),
            _ => {}
        }
        let fits = |own: &&Definition| own.parameters.len() == arguments.len() && own.gives_rows == gives_rows;
        let Some(definition) = DEFINITIONS.get(name).and_then(|all| all.iter().find(fits)) else { return Ok(None) };
        let (body, was_in_definition) =
            (own_expression(definition.body)?, std::mem::replace(&mut self.is_in_definition, true));
        let value = once(arguments.to_vec(), |arguments| {
            let named = definition.parameters.iter().zip(arguments).map(|(name, value)| Visible::new(name, value));
            Ok(self.within(Level::new(named.collect(), "a function"), |this| this.expr(&body))?.0)
        });
        self.is_in_definition = was_in_definition;
        value.map(Some).map_err(|error| error.context(format!("{name}()")))
    }

    fn format(&mut self, pattern: &Value, values: &[Value]) -> Result<Value> {
        let wrong = || {
            Error::invalid("format takes a constant with %s, %I, %L and %%, and a value for each of the first three.")
        };
        let (mut rest, mut values, mut parts) = (pattern.constant_text().ok_or_else(wrong)?, values.iter(), Vec::new());
        while let Some((before, after)) = rest.split_once('%') {
            let (letter, after) = after.split_at_checked(1).ok_or_else(wrong)?;
            let mut next = || values.next().cloned().ok_or_else(wrong);
            let part = match letter {
                "%" => Some(Value::literal("%")),
                "s" => Some(next()?),
                "I" => self.defined("quote_ident", &[cast(next()?, &TEXT)?], false)?,
                "L" => self.defined("quote_nullable", &[next()?], false)?,
                _ => None,
            };
            parts.extend([Value::literal(before), part.ok_or_else(wrong)?]);
            rest = after;
        }
        self.call("concat", parts.into_iter().chain([Value::literal(rest)]))
    }

    /// The number that a name or a number stands for. `None` for a cast to any other type.
    pub(super) fn as_reference(&mut self, value: &Value, to: &ast::DataType) -> Result<Option<Value>> {
        let is_name = |text: &str| text.parse::<u32>().is_err();
        let Some((kind, _)) =
            reference(to).filter(|_| value.kind.is_string() && value.constant_text().is_none_or(is_name))
        else {
            return Ok(None);
        };
        let found = self.defined(&format!("to_{kind}"), &[cast(value.clone(), &TEXT)?], false)?;
        match (value.constant_text(), found.as_ref().and_then(Value::constant)) {
            (Some(name), Some(number)) if number.is_null() => {
                let noun = kind.replace("regclass", "table").replace("regnamespace", "schema").replace("reg", "");
                Err(Error::not_found(format!("There is no {noun} {name}.")))
            }
            _ => Ok(found),
        }
    }

    /// The name of `value`, if `written` casts to a `regclass` or its like.
    pub(super) fn as_name(&self, written: &Sql, value: Value) -> Result<Value> {
        match without_brackets(written) {
            Sql::Cast { data_type, .. } if let Some((_, names)) = reference(data_type) => {
                coalesce(vec![self.fact(names, value.clone())?, cast(value, &TEXT)?])
            }
            _ => Ok(value),
        }
    }
}
