//! Expressions, other than calls and subqueries.

use arrow::datatypes::DataType;
use asofdb_catalog::model::error::{Error, Result};
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Operator, binary_expr};
use datafusion::sql::sqlparser::ast::{
    self, AccessExpr, BinaryOperator, CastKind, CeilFloorKind, DateTimeField, Expr as Sql, Subscript, TrimWhereField,
    UnaryOperator,
};

use super::literals::number;
use super::{Translator, unsupported};
use crate::parse::normalize;
use crate::semantics::arithmetic::{negative, no_operator, operate};
use crate::semantics::casts::cast;
use crate::semantics::compare::{compare, compare_rows, in_list};
use crate::semantics::logic::{all, and, any, case, condition, is_not_null, is_null, not, or};
use crate::semantics::once::once;
use crate::semantics::postgres::FROM_ZERO;
use crate::semantics::types::{BIGINT, JSON, adopt, operand_type};
use crate::semantics::value::Value;
use crate::semantics::{json, patterns, times};

/// Functions such as `coalesce` name an argument twice, so nesting them doubles an expression at each level.
const NODES_MAX: usize = 1_000_000;

/// Text is always ordered by its bytes.
const COLLATIONS: [&str; 3] = ["C", "POSIX", "default"];

pub(super) fn comparison(operator: &BinaryOperator) -> Option<Operator> {
    Some(match operator {
        BinaryOperator::Eq => Operator::Eq,
        BinaryOperator::NotEq => Operator::NotEq,
        BinaryOperator::Lt => Operator::Lt,
        BinaryOperator::LtEq => Operator::LtEq,
        BinaryOperator::Gt => Operator::Gt,
        BinaryOperator::GtEq => Operator::GtEq,
        BinaryOperator::Spaceship => Operator::IsNotDistinctFrom,
        _ => return None,
    })
}

pub(super) fn negated_if(is_negated: bool, value: Value) -> Value {
    if is_negated { not(value) } else { value }
}

pub(super) fn without_brackets(expr: &Sql) -> &Sql {
    if let Sql::Nested(inner) = expr { without_brackets(inner) } else { expr }
}

/// The items of `(a, b)` or `ROW(a, b)`.
pub(super) fn row_items(expr: &Sql) -> Option<Vec<&Sql>> {
    match without_brackets(expr) {
        Sql::Tuple(items) => Some(items.iter().collect()),
        Sql::Function(call) if call.name.to_string().eq_ignore_ascii_case("row") => super::calls::plain_arguments(call),
        _ => None,
    }
}

/// After `LIKE`, sqlparser takes `ALL (…)` for a call.
fn argument_of_all(expr: &Sql) -> Option<&Sql> {
    let Sql::Function(call) = expr else { return None };
    let [list] = super::calls::plain_arguments(call)?[..] else { return None };
    call.name.to_string().eq_ignore_ascii_case("all").then_some(list)
}

impl Translator<'_> {
    /// Translates a value that is returned or stored. A bare parameter keeps the type that it was sent in, so nothing is
    /// lost.
    pub(crate) fn output(&mut self, expr: &Sql) -> Result<Value> {
        match expr {
            Sql::Value(value) => self.literal(value),
            _ if self.levels.len() == 1 => self.expr(expr).and_then(|value| self.as_name(expr, value)),
            _ => self.expr(expr),
        }
    }

    pub(super) fn exprs<'e>(&mut self, exprs: impl IntoIterator<Item = &'e Sql>) -> Result<Vec<Value>> {
        exprs.into_iter().map(|expr| self.expr(expr)).collect()
    }

    pub(super) fn condition(&mut self, expr: &Sql, place: &str) -> Result<Value> {
        condition(self.expr(expr)?, place)
    }

    /// The values of a row, or else the one value.
    pub(super) fn row(&mut self, expr: &Sql) -> Result<Vec<Value>> {
        self.exprs(row_items(expr).unwrap_or_else(|| vec![expr]))
    }

    pub(super) fn expr(&mut self, expr: &Sql) -> Result<Value> {
        match expr {
            Sql::Identifier(name) => {
                self.column(std::slice::from_ref(name)).or_else(|error| self.bare_function(name, error))
            }
            Sql::CompoundIdentifier(parts) => self.column(parts),
            Sql::Nested(inner) => self.expr(inner),
            Sql::Value(value) => self.functions.usual(self.literal(value)?),
            Sql::BinaryOp { left, op, right } => self.binary(left, op, right),
            Sql::Subquery(_) | Sql::Exists { .. } | Sql::InSubquery { .. } | Sql::AnyOp { .. } | Sql::AllOp { .. } => {
                self.subquery_once(expr)
            }
            _ => {
                let (value, mut count) = (self.compound(expr)?, 0);
                value.expr.apply(|_| {
                    count += 1;
                    Ok(TreeNodeRecursion::Continue)
                })?;
                match count > NODES_MAX {
                    true => {
                        Err(Error::exhausted("An expression nests too deeply. Work out a part of it in a subquery."))
                    }
                    false => Ok(value),
                }
            }
        }
    }

    fn call_with<'e>(&mut self, name: &str, arguments: impl IntoIterator<Item = &'e Sql>) -> Result<Value> {
        let arguments = self.exprs(arguments)?;
        self.call(name, arguments)
    }

    pub(super) fn compound(&mut self, whole: &Sql) -> Result<Value> {
        const PLAIN: CeilFloorKind = CeilFloorKind::DateTimeField(DateTimeField::NoDateTime);
        Ok(match whole {
            Sql::Function(call) => self.function(call)?,
            Sql::TypedString(typed) => self.cast(self.literal(&typed.value)?, &typed.data_type, false)?,
            Sql::Interval(interval) => self.interval(interval)?,
            Sql::Cast { kind, expr, data_type, array: false, format: None } => {
                let mut value = self.expr(expr)?;
                if self.data_type(data_type)?.is_string() {
                    value = self.as_name(expr, value)?;
                }
                value = self.as_reference(&value, data_type)?.unwrap_or(value);
                self.cast(value, data_type, matches!(kind, CastKind::TryCast | CastKind::SafeCast))?
            }
            Sql::UnaryOp { op, expr } => self.unary(op, expr)?,
            Sql::Case { operand, conditions, else_result, .. } => once(self.exprs(operand.as_deref())?, |subject| {
                let mut branches = Vec::new();
                for branch in conditions {
                    let when = match subject.first() {
                        Some(subject) => compare(subject.clone(), Operator::Eq, self.expr(&branch.condition)?)?,
                        None => self.condition(&branch.condition, "WHEN")?,
                    };
                    branches.push((when, self.expr(&branch.result)?));
                }
                case(branches, else_result.as_ref().map(|last| self.expr(last)).transpose()?)
            })?,
            Sql::AtTimeZone { timestamp, time_zone } => {
                times::at_time_zone(self.expr(timestamp)?, self.expr(time_zone)?, &self.functions.zoned)?
            }
            Sql::Extract { field, expr, .. } => {
                let value = self.expr(expr)?;
                self.call("date_part", [Value::literal(field.to_string()), value])?
            }
            Sql::Ceil { expr, field } if *field == PLAIN => self.call_with("ceil", [&**expr])?,
            Sql::Floor { expr, field } if *field == PLAIN => self.call_with("floor", [&**expr])?,
            Sql::Position { expr, r#in } => self.call_with("strpos", [&**r#in, &**expr])?,
            Sql::Substring { expr, substring_from, substring_for, .. } => {
                let first = Sql::value(ast::Value::Number("1".to_owned(), false));
                let from = substring_from.as_deref().unwrap_or(&first);
                self.call_with("substr", [&**expr, from].into_iter().chain(substring_for.as_deref()))?
            }
            Sql::Trim { trim_where, trim_what, expr, trim_characters } => {
                let name = match trim_where {
                    Some(TrimWhereField::Leading) => "ltrim",
                    Some(TrimWhereField::Trailing) => "rtrim",
                    _ => "btrim",
                };
                self.call_with(
                    name,
                    [&**expr].into_iter().chain(trim_what.as_deref()).chain(trim_characters.iter().flatten()),
                )?
            }
            Sql::Overlay { expr, overlay_what, overlay_from, overlay_for } => {
                let (text, new, from) = (self.expr(expr)?, self.expr(overlay_what)?, self.expr(overlay_from)?);
                let count = overlay_for.as_ref().map(|count| self.expr(count)).transpose()?;
                self.call("overlay", [text, new, from].into_iter().chain(count))?
            }
            Sql::Collate { expr, collation } if COLLATIONS.contains(&collation.to_string().trim_matches('"')) => {
                self.expr(expr)?
            }
            Sql::Subquery(query) => self.scalar_subquery(query)?,
            Sql::Exists { subquery, negated } => negated_if(*negated, self.exists(subquery)?),
            _ => match self.predicate(whole)? {
                Some(value) => value,
                None => self.nested_value(whole)?,
            },
        })
    }

    fn predicate(&mut self, whole: &Sql) -> Result<Option<Value>> {
        let mut is = |expr: &Sql, operator, truth: Option<bool>| {
            compare(self.condition(expr, "IS TRUE, FALSE or UNKNOWN")?, operator, Value::literal(truth))
        };
        Ok(Some(match whole {
            Sql::IsTrue(expr) => is(expr, Operator::IsNotDistinctFrom, Some(true))?,
            Sql::IsNotTrue(expr) => is(expr, Operator::IsDistinctFrom, Some(true))?,
            Sql::IsFalse(expr) => is(expr, Operator::IsNotDistinctFrom, Some(false))?,
            Sql::IsNotFalse(expr) => is(expr, Operator::IsDistinctFrom, Some(false))?,
            Sql::IsUnknown(expr) => is(expr, Operator::IsNotDistinctFrom, None)?,
            Sql::IsNotUnknown(expr) => is(expr, Operator::IsDistinctFrom, None)?,
            Sql::IsNull(expr) => all(self.row(expr)?.into_iter().map(is_null).collect()),
            Sql::IsNotNull(expr) => all(self.row(expr)?.into_iter().map(is_not_null).collect()),
            Sql::IsDistinctFrom(left, right) => self.compare(left, Operator::IsDistinctFrom, right)?,
            Sql::IsNotDistinctFrom(left, right) => self.compare(left, Operator::IsNotDistinctFrom, right)?,
            Sql::Between { expr, negated, low, high } => {
                let (row, low, high) = (self.row(expr)?, self.row(low)?, self.row(high)?);
                negated_if(
                    *negated,
                    and(compare_rows(&row, Operator::GtEq, &low)?, compare_rows(&row, Operator::LtEq, &high)?),
                )
            }
            Sql::InList { expr, list, negated } => {
                let found = match &self.row(expr)?[..] {
                    [value] => in_list(value.clone(), self.exprs(list)?)?,
                    row => any(list
                        .iter()
                        .map(|item| compare_rows(row, Operator::Eq, &self.row(item)?))
                        .collect::<Result<_>>()?),
                };
                negated_if(*negated, found)
            }
            Sql::InSubquery { expr, subquery, negated } => {
                negated_if(*negated, self.any_row(expr, Operator::Eq, subquery)?)
            }
            Sql::AnyOp { left, compare_op, right, .. } => self.quantified(left, compare_op, right, false)?,
            Sql::AllOp { left, compare_op, right } => self.quantified(left, compare_op, right, true)?,
            Sql::Like { negated, any, expr, pattern, escape_char: None }
            | Sql::ILike { negated, any, expr, pattern, escape_char: None }
                if let Some(patterns) = if *any { Some(&**pattern) } else { argument_of_all(pattern) } =>
            {
                let operator = match (matches!(whole, Sql::ILike { .. }), negated) {
                    (false, false) => BinaryOperator::PGLikeMatch,
                    (false, true) => BinaryOperator::PGNotLikeMatch,
                    (true, false) => BinaryOperator::PGILikeMatch,
                    (true, true) => BinaryOperator::PGNotILikeMatch,
                };
                self.quantified(expr, &operator, patterns, !any)?
            }
            Sql::Like { negated, any: false, expr, pattern, escape_char }
            | Sql::ILike { negated, any: false, expr, pattern, escape_char }
            | Sql::SimilarTo { negated, expr, pattern, escape_char } => {
                let (text, pattern) = (self.expr(expr)?, self.expr(pattern)?);
                let escape = escape_char.as_ref().map(|escape| self.literal(escape)).transpose()?;
                let matches = match whole {
                    Sql::SimilarTo { .. } => patterns::similar(text, pattern, escape)?,
                    _ => patterns::like(text, pattern, escape, matches!(whole, Sql::ILike { .. }))?,
                };
                negated_if(*negated, matches)
            }
            _ => return Ok(None),
        }))
    }

    /// Lists, structs and maps, and their parts.
    fn nested_value(&mut self, whole: &Sql) -> Result<Value> {
        match whole {
            Sql::Array(list) => self.call_with("make_array", &list.elem),
            Sql::Tuple(values) if !values.is_empty() => self.call_with("struct", values),
            Sql::Struct { values, fields } if fields.is_empty() => {
                let fields = values.iter().enumerate().map(|(place, value)| match value {
                    Sql::Named { expr, name } => (name.value.clone(), &**expr),
                    value => (format!("c{place}"), value),
                });
                self.named_struct(fields)
            }
            Sql::Dictionary(fields) => {
                self.named_struct(fields.iter().map(|field| (field.key.value.clone(), &*field.value)))
            }
            Sql::Map(map) => {
                let keys = self.call_with("make_array", map.entries.iter().map(|entry| &*entry.key))?;
                let values = self.call_with("make_array", map.entries.iter().map(|entry| &*entry.value))?;
                self.call("map", [keys, values])
            }
            Sql::CompoundFieldAccess { root, access_chain } => {
                // The names up to the first bracket may be a table's and a column's.
                let mut names = if let Sql::Identifier(name) = &**root { vec![name.clone()] } else { Vec::new() };
                let mut chain = &access_chain[..];
                while let ([AccessExpr::Dot(Sql::Identifier(name)), rest @ ..], false) = (chain, names.is_empty()) {
                    names.push(name.clone());
                    chain = rest;
                }
                let root = if names.is_empty() { self.expr(root)? } else { self.column(&names)? };
                chain.iter().try_fold(root, |value, access| self.part(value, access))
            }
            _ => Err(unsupported(whole)),
        }
    }

    fn named_struct<'e>(&mut self, fields: impl Iterator<Item = (String, &'e Sql)>) -> Result<Value> {
        let pairs =
            fields.map(|(name, value)| Ok([Value::literal(name), self.expr(value)?])).collect::<Result<Vec<_>>>()?;
        self.call("named_struct", pairs.into_iter().flatten())
    }

    fn part(&mut self, value: Value, access: &AccessExpr) -> Result<Value> {
        match access {
            AccessExpr::Dot(Sql::Identifier(name)) => self.field(value, &normalize(name)),
            AccessExpr::Dot(index) | AccessExpr::Subscript(Subscript::Index { index }) => {
                match (&value.kind, self.expr(index)?) {
                    (&JSON, key) => json::subscripted(value, key),
                    (DataType::Map(..), key) if key.constant().is_none() || !key.kind.is_string() => {
                        self.call("array_element", [self.call("map_extract", [value, key])?, Value::literal(1_i64)])
                    }
                    (_, ref name) if let Some(name) = name.constant_text() => self.field(value, name),
                    (DataType::List(element), place) if element.name() == FROM_ZERO => {
                        self.call("array_element", [value, operate(place, Operator::Plus, Value::literal(1_i64))?])
                    }
                    (_, place) => self.call("array_element", [value, place]),
                }
            }
            AccessExpr::Subscript(Subscript::Slice { lower_bound, upper_bound, stride }) => {
                let mut bound = |given: &Option<Sql>, default: i64| {
                    given.as_ref().map_or(Ok(Value::literal(default)), |given| self.expr(given))
                };
                let arguments = [value, bound(lower_bound, 1)?, bound(upper_bound, -1)?, bound(stride, 1)?];
                self.call("array_slice", arguments)
            }
        }
    }

    fn unary(&mut self, operator: &UnaryOperator, operand: &Sql) -> Result<Value> {
        match (operator, operand) {
            // The sign is read with the digits, since the digits of the least BIGINT alone do not fit a BIGINT.
            (UnaryOperator::Minus, Sql::Value(value)) if let ast::Value::Number(digits, _) = &value.value => {
                number(&format!("-{digits}"))
            }
            (UnaryOperator::Minus, _) => negative(self.expr(operand)?),
            (UnaryOperator::Plus, _) => self.expr(operand).and_then(|value| negative(value.clone()).and(Ok(value))),
            (UnaryOperator::Not, _) => self.condition(operand, "NOT").map(not),
            (UnaryOperator::BitwiseNot, _) => bitwise(self.expr(operand)?, Operator::BitwiseXor, Value::literal(-1)),
            _ => Err(unsupported(format!("The operator {operator}"))),
        }
    }

    fn compare(&mut self, left: &Sql, operator: Operator, right: &Sql) -> Result<Value> {
        match (row_items(left), row_items(right), without_brackets(right)) {
            (Some(_), Some(_), _) => compare_rows(&self.row(left)?, operator, &self.row(right)?),
            (Some(_), _, Sql::Subquery(query)) => compare_rows(&self.row(left)?, operator, &self.single_row(query)?),
            _ => compare(self.expr(left)?, operator, self.expr(right)?),
        }
    }

    fn binary(&mut self, left: &Sql, operator: &BinaryOperator, right: &Sql) -> Result<Value> {
        match operator {
            BinaryOperator::And => Ok(and(self.condition(left, "AND")?, self.condition(right, "AND")?)),
            BinaryOperator::Or => Ok(or(self.condition(left, "OR")?, self.condition(right, "OR")?)),
            _ if let Some(operator) = comparison(operator) => self.compare(left, operator, right),
            _ => {
                let (left, right) = (self.expr(left)?, self.expr(right)?);
                self.operate(left, operator, right)
            }
        }
    }

    pub(super) fn operate(&self, left: Value, operator: &BinaryOperator, right: Value) -> Result<Value> {
        use BinaryOperator as Op;
        let is_negated =
            matches!(operator, Op::PGRegexNotMatch | Op::PGRegexNotIMatch | Op::PGNotLikeMatch | Op::PGNotILikeMatch);
        let value = match operator {
            Op::Arrow => json::part(left, right),
            Op::LongArrow => json::part(left, right).map(json::as_text),
            Op::HashArrow => json::at_path(left, right),
            Op::HashLongArrow => json::at_path(left, right).map(json::as_text),
            Op::HashMinus => self.call("jsonb_delete_path", [left, right]),
            Op::Minus if left.kind == JSON => self.call("jsonb_delete", [left, right]),
            Op::AtArrow if left.kind == JSON || right.kind == JSON => self.call("jsonb_contains", [left, right]),
            Op::ArrowAt if left.kind == JSON || right.kind == JSON => self.call("jsonb_contains", [right, left]),
            Op::Plus => operate(left, Operator::Plus, right),
            Op::Minus => operate(left, Operator::Minus, right),
            Op::Multiply => operate(left, Operator::Multiply, right),
            Op::Divide => operate(left, Operator::Divide, right),
            Op::Modulo => operate(left, Operator::Modulo, right),
            Op::PGExp => self.call("power", [left, right]),
            Op::StringConcat => self.functions.concatenate(left, right),
            Op::BitwiseAnd => bitwise(left, Operator::BitwiseAnd, right),
            Op::BitwiseOr => bitwise(left, Operator::BitwiseOr, right),
            Op::Xor if left.kind == DataType::Boolean => compare(left, Operator::NotEq, condition(right, "XOR")?),
            Op::Xor | Op::PGBitwiseXor => bitwise(left, Operator::BitwiseXor, right),
            Op::PGBitwiseShiftLeft => bitwise(left, Operator::BitwiseShiftLeft, right),
            Op::PGBitwiseShiftRight => bitwise(left, Operator::BitwiseShiftRight, right),
            Op::PGRegexMatch | Op::PGRegexNotMatch => patterns::is_match(left, right, Value::literal("")),
            Op::PGRegexIMatch | Op::PGRegexNotIMatch => patterns::is_match(left, right, Value::literal("i")),
            Op::PGLikeMatch | Op::PGNotLikeMatch => patterns::like(left, right, None, false),
            Op::PGILikeMatch | Op::PGNotILikeMatch => patterns::like(left, right, None, true),
            Op::PGStartsWith => self.call("starts_with", [left, right]),
            Op::AtArrow => self.call("array_has_all", [left, right]),
            Op::ArrowAt => self.call("array_has_all", [right, left]),
            Op::PGOverlap => self.call("array_has_any", [left, right]),
            _ if let Some(operator) = comparison(operator) => compare(left, operator, right),
            _ => Err(unsupported(format!("The operator {operator}"))),
        };
        Ok(negated_if(is_negated, value?))
    }
}

fn bitwise(left: Value, operator: Operator, right: Value) -> Result<Value> {
    let left = if left.is_untyped() { cast(left, &BIGINT)? } else { left };
    let right = adopt(right, &left)?;
    let kind = operand_type(&left.kind, &right.kind).filter(DataType::is_integer);
    let kind = match operator {
        Operator::BitwiseShiftLeft | Operator::BitwiseShiftRight => kind.map(|_| left.kind.clone()),
        _ => kind,
    };
    let kind = kind.ok_or_else(|| no_operator(&left, operator, &right))?;
    Ok(Value::new(binary_expr(cast(left, &kind)?.expr, operator, cast(right, &kind)?.expr), kind))
}
