//! Lists and maps, where DataFusion's functions take NULL or a repeated element otherwise than PostgreSQL's.
//!
//! Upstream: apache/datafusion#6808 (NULL).

use arrow::array::UInt32Array;
use arrow::compute::take;
use arrow::datatypes::DataType;
use asofdb_catalog::model::error::{Error, Result};
use datafusion::logical_expr::{Operator, binary_expr};

use super::casts::cast;
use super::compare::{Summary, holds_for_extreme, meet};
use super::functions::{Functions, no_function};
use super::kernel::{Kernel, Risk};
use super::logic::{and, case, is_not_null, is_null, is_true, not, null_if, or};
use super::types::{
    DIGITS_MAX, INTERVAL, JSON, OPEN_SCALE, TEXT, adopt, element_of, is_bytes, list_of, type_name, unify,
};
use super::value::Value;

pub(super) static KERNELS: &[&Kernel] = &[&FOR_EACH_ROW];

/// Gives a constant once for each row of its second argument.
static FOR_EACH_ROW: Kernel = Kernel::new("for_each_row", Risk::None, |call| {
    Ok(take(&call.values[0], &UInt32Array::from_value(0, call.rows), None)?)
});

impl Functions {
    pub(super) fn of_lists(&self, name: &str, arguments: &[Value]) -> Result<Option<Value>> {
        let is_list = |value: &Value| element_of(&value.kind).is_some();
        let without_nulls = |list: &Value| self.call("array_compact", [list.clone()]);
        Ok(Some(match (name, arguments) {
            ("make_array", _) => self.datafusion(name, unify(arguments.to_vec(), "A list")?.0)?,
            ("make_map" | "map", [first, _, ..]) if !is_list(first) && arguments.len().is_multiple_of(2) => {
                let list = |start| self.call("make_array", arguments.iter().skip(start).step_by(2).cloned());
                self.call("map", [list(0)?, list(1)?])?
            }
            // DataFusion's `map` fails if only one argument is a constant, so a constant is repeated for each row.
            ("map", [keys, values]) => {
                let beside = |own: &Value, other: &Value| match own.constant().is_some() {
                    true => FOR_EACH_ROW.call([own.clone(), other.clone()], own.kind.clone()),
                    false => own.clone(),
                };
                self.datafusion(name, vec![beside(keys, values), beside(values, keys)])?
            }
            ("array_remove", [list, value]) if is_list(list) => {
                let others = self.datafusion("array_remove_all", arguments.to_vec())?;
                case(vec![(is_null(value.clone()), without_nulls(list)?)], Some(others))?
            }
            ("array_replace", [_, _, _]) => self.datafusion("array_replace_all", arguments.to_vec())?,
            ("array_length", [_, _]) => null_if(self.datafusion(name, arguments.to_vec())?, Value::literal(0_i64))?,
            ("array_position", [list, value, start]) => {
                let start = self.call("greatest", [start.clone(), Value::literal(1_i64)])?;
                self.datafusion(name, vec![list.clone(), value.clone(), start])?
            }
            ("array_any_value", [list]) => self.call("array_element", [without_nulls(list)?, Value::literal(1_i64)])?,
            ("array_sort" | "array_min" | "array_max", [list, ..]) if element_of(&list.kind) == Some(&INTERVAL) => {
                return Err(no_function(name, arguments));
            }
            ("array_sort", [list, options @ ..])
                if options.len() <= 2 && options.iter().all(|option| option.kind == DataType::Boolean) =>
            {
                let either = |test: Option<&Value>, [yes, no]: [&str; 2]| {
                    let test = test.cloned().unwrap_or(Value::literal(false));
                    case(vec![(test, Value::literal(yes))], Some(Value::literal(no)))
                };
                let direction = either(options.first(), ["DESC", "ASC"])?;
                self.datafusion(
                    name,
                    vec![list.clone(), direction, either(options.last(), ["NULLS FIRST", "NULLS LAST"])?],
                )?
            }
            ("array_to_string", [list, rest @ ..]) if is_list(list) => {
                let flat = match element_of(&list.kind) {
                    Some(DataType::List(_)) => {
                        let flat = self.call("flatten", [list.clone()])?;
                        return self.call(name, [flat].into_iter().chain(rest.to_vec())).map(Some);
                    }
                    Some(DataType::Boolean) => {
                        ["true", "false"].into_iter().try_fold(cast(list.clone(), &list_of(TEXT))?, |list, word| {
                            self.call("array_replace_all", [list, Value::literal(word), Value::literal(&word[..1])])
                        })?
                    }
                    _ => cast(list.clone(), &list_of(TEXT))?,
                };
                self.datafusion(name, [flat].into_iter().chain(rest.to_vec()).collect())?
            }
            ("array_has_all" | "array_has_any" | "array_concat", [a, b])
                if (is_list(a) && b.is_untyped()) || (a.is_untyped() && is_list(b)) =>
            {
                self.call(name, [adopt(a.clone(), b)?, adopt(b.clone(), a)?])?
            }
            // A NULL list adds nothing.
            ("array_concat", [a, b]) if is_list(a) && is_list(b) => {
                let joined = self.datafusion(name, arguments.to_vec())?;
                match element_of(&a.kind).is_some_and(DataType::is_nested)
                    == element_of(&b.kind).is_some_and(DataType::is_nested)
                {
                    true => case(vec![(is_null(a.clone()), b.clone()), (is_null(b.clone()), a.clone())], Some(joined))?,
                    false => joined,
                }
            }
            // NULL is no element of anything.
            ("array_has_all" | "array_has_any", [list, wanted]) if is_list(list) && is_list(wanted) => {
                let has = self.datafusion(name, vec![without_nulls(list)?, wanted.clone()])?;
                case(vec![(and(is_not_null(list.clone()), is_not_null(wanted.clone())), has)], None)?
            }
            _ => return Ok(None),
        }))
    }

    /// `||`, of text, bytes, JSON or lists.
    pub(crate) fn concatenate(&self, left: Value, right: Value) -> Result<Value> {
        let is_list_text = |value: &Value| {
            value.kind.is_null()
                || (value.is_untyped() && value.constant_text().is_some_and(|text| text.starts_with('{')))
        };
        let name = match (element_of(&left.kind), element_of(&right.kind)) {
            (Some(_), None) if is_list_text(&right) => "array_concat",
            (None, Some(_)) if is_list_text(&left) => "array_concat",
            (Some(own), Some(_)) if *own == right.kind => "array_append",
            (Some(_), Some(_)) => "array_concat",
            (Some(_), None) => "array_append",
            (None, Some(_)) => "array_prepend",
            (None, None) => {
                let are_both = |is_so: fn(&DataType) -> bool| {
                    let sides = [&left, &right];
                    sides.iter().any(|side| is_so(&side.kind))
                        && sides.iter().all(|side| is_so(&side.kind) || side.is_untyped())
                };
                if are_both(|kind| *kind == JSON) {
                    return self.call("jsonb_concat", [left, right]);
                }
                let kind = if are_both(is_bytes) { DataType::Binary } else { TEXT };
                let joined = binary_expr(cast(left, &kind)?.expr, Operator::StringConcat, cast(right, &kind)?.expr);
                return Ok(Value::new(joined, kind));
            }
        };
        self.call(name, [left, right])
    }

    /// `value = ANY (list)` and the like.
    pub(crate) fn any_in_list(&self, value: Value, operator: Operator, list: Value) -> Result<Value> {
        let list = match (list.is_untyped(), &value.kind) {
            (true, DataType::Decimal128(..)) => cast(list, &list_of(DataType::Decimal128(DIGITS_MAX, OPEN_SCALE)))?,
            (true, kind) => cast(list, &list_of(if kind.is_null() { TEXT } else { kind.clone() }))?,
            (false, _) => list,
        };
        let Some(element) = element_of(&list.kind) else {
            return Err(Error::invalid(format!(
                "ANY and ALL take a subquery or a list, not {}.",
                type_name(&list.kind)
            )));
        };
        let member = Value { expr: list.expr.clone().is_null(), kind: element.clone() };
        let (value, member) = meet(value, operator, member)?;
        let list = cast(list, &list_of(member.kind))?;
        let of_list = |name| self.call(name, [list.clone()]);
        let is_found = match operator {
            Operator::Eq => is_true(self.call("array_has", [list.clone(), value.clone()])?),
            _ => holds_for_extreme(&value, operator, of_list("array_min")?, of_list("array_max")?)?,
        };
        let has_null = is_not_null(self.call("array_position", [list.clone(), Value::null(&value.kind)?])?);
        let summary = Summary { has_any: not(of_list("empty")?), has_null: or(has_null, is_null(list)) };
        Ok(summary.any(value, is_found))
    }
}
