//! The merge options of a state table, under Apache Paimon's names.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::datatypes::{Field, Fields};

use super::shape::HIDDEN_COLUMNS;
use crate::table::refuse_reserved;
use crate::{Column, ColumnType, Error, Result, SYSTEM_COLUMNS};

const ENGINE: &str = "merge-engine";
const DEFAULT_FUNCTION: &str = "fields.default-aggregate-function";
const FUNCTION_SUFFIX: &str = ".aggregate-function";
/// The same widening as SQL's `sum`.
const SUM_EXTRA_DIGITS: u8 = 10;

/// How a record's value and the stored one give a column's new value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Rule {
    Last,
    LastNonNull,
    Sum,
    Min,
    Max,
}

#[derive(Debug)]
pub struct MergeOptions {
    /// One for each column.
    pub(super) rules: Vec<Rule>,
    /// The indexes of the key columns.
    pub(super) key: Vec<usize>,
}

impl MergeOptions {
    /// The columns of a state table whose query gives `fields`. Refuses what cannot be merged.
    pub fn columns(fields: &Fields, key: &[String], options: &BTreeMap<String, String>) -> Result<Vec<Column>> {
        refuse_reserved(fields, &[SYSTEM_COLUMNS, HIDDEN_COLUMNS].concat())?;
        let field = |field: &Arc<Field>| field.as_ref().clone().with_nullable(!key.contains(field.name()));
        let mut columns = Column::from_fields(&fields.iter().map(field).collect())?;
        let parsed = Self::parse(&columns, key, options)?;
        for (column, rule) in columns.iter_mut().zip(parsed.rules) {
            match rule {
                Rule::Sum => column.kind = sum_type(column)?,
                Rule::Min | Rule::Max if column.kind.is_nested() => {
                    return Err(Error::invalid(format!(
                        "{} is {}, which has no min or max.",
                        column.name, column.kind
                    )));
                }
                _ => {}
            }
        }
        Ok(columns)
    }

    pub(super) fn parse(columns: &[Column], key: &[String], options: &BTreeMap<String, String>) -> Result<Self> {
        let key = key_indexes(columns, key)?;
        let engine = options.get(ENGINE).map_or("deduplicate".to_owned(), |engine| engine.to_lowercase());
        let default = match engine.as_str() {
            "deduplicate" => Rule::Last,
            "partial-update" => Rule::LastNonNull,
            "aggregation" => options.get(DEFAULT_FUNCTION).map_or(Ok(Rule::LastNonNull), |name| function(name))?,
            _ => {
                return Err(Error::invalid(format!(
                    "'{ENGINE}' = '{engine}' is not known. Use 'deduplicate', 'partial-update' or 'aggregation'."
                )));
            }
        };
        let mut rules: Vec<Rule> =
            (0..columns.len()).map(|index| if key.contains(&index) { Rule::Last } else { default }).collect();
        for (option, value) in options.iter().filter(|(option, _)| *option != ENGINE) {
            let column = option.strip_prefix("fields.").and_then(|rest| rest.strip_suffix(FUNCTION_SUFFIX));
            if column.is_none() && option != DEFAULT_FUNCTION {
                return Err(Error::invalid(format!(
                    "'{option}' is not an option of a state table. There are 'freshness', '{ENGINE}', 'fields.COLUMN{FUNCTION_SUFFIX}' and '{DEFAULT_FUNCTION}'."
                )));
            }
            if engine != "aggregation" {
                return Err(Error::invalid(format!("'{option}' needs '{ENGINE}' = 'aggregation'.")));
            }
            if let Some(name) = column {
                let index = index_of(columns, name).map_err(|error| error.context(format!("'{option}'")))?;
                if key.contains(&index) {
                    return Err(Error::invalid(format!("{name} is part of the key, so it cannot be aggregated.")));
                }
                rules[index] = function(value)?;
            }
        }
        Ok(Self { rules, key })
    }
}

fn function(name: &str) -> Result<Rule> {
    match name.to_lowercase().as_str() {
        "sum" => Ok(Rule::Sum),
        "min" => Ok(Rule::Min),
        "max" => Ok(Rule::Max),
        "last_value" => Ok(Rule::Last),
        "last_non_null_value" => Ok(Rule::LastNonNull),
        _ => Err(Error::invalid(format!(
            "The aggregate function '{name}' is not known. Use 'sum', 'min', 'max', 'last_value' or 'last_non_null_value'."
        ))),
    }
}

fn index_of(columns: &[Column], name: &str) -> Result<usize> {
    columns.iter().position(|column| column.name == name).ok_or_else(|| {
        let names: Vec<&str> = columns.iter().map(|column| column.name.as_str()).collect();
        Error::invalid(format!("The query gives no column {name}. It gives {}.", names.join(", ")))
    })
}

fn key_indexes(columns: &[Column], key: &[String]) -> Result<Vec<usize>> {
    let mut indexes = Vec::new();
    for name in key {
        let index = index_of(columns, name).map_err(|error| error.context("PRIMARY KEY"))?;
        let kind = &columns[index].kind;
        if kind.is_nested() || kind.is_float() {
            return Err(Error::invalid(format!(
                "{name} is {kind}, which cannot be part of a key. Cast it to an exact type."
            )));
        }
        if indexes.contains(&index) {
            return Err(Error::invalid(format!("The key names {name} twice.")));
        }
        indexes.push(index);
    }
    Ok(indexes)
}

fn sum_type(column: &Column) -> Result<ColumnType> {
    match column.kind {
        ColumnType::Int | ColumnType::BigInt => Ok(ColumnType::BigInt),
        ColumnType::Real | ColumnType::Double => Ok(ColumnType::Double),
        ColumnType::Decimal { precision, scale } => {
            Ok(ColumnType::Decimal { precision: (precision + SUM_EXTRA_DIGITS).min(38), scale })
        }
        _ => Err(Error::invalid(format!("{} is {}, which cannot be summed.", column.name, column.kind))),
    }
}
