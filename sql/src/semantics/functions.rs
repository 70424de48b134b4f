//! Scalar functions by name: ours where DataFusion lacks one or gives another answer, and otherwise its own.
//!
//! Upstream: apache/datafusion#22247 (answers that differ from PostgreSQL's).

use datafusion::logical_expr;
use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, TimeUnit};
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::text_types::with_plain_bytes;
use datafusion::common::ScalarValue;
use datafusion::execution::SessionState;
use datafusion::logical_expr::type_coercion::functions::{UDFCoercionExt, fields_with_udf};
use datafusion::logical_expr::{AggregateUDF, Operator, ReturnFieldArgs, ScalarUDF, WindowUDF};

use super::arithmetic::{exact, operate};
use super::casts::{cast, has_text_types, try_cast};
use super::logic::{case, coalesce, is_not_null, is_null, null_if};
use super::maths::Rounding;
use super::once::once;
use super::times::{as_timestamp, as_timestamps, at_time_zone};
use super::types::{
    BIGINT, DATE, DOUBLE, INTERVAL, JSON, TEXT, TIME, TIMESTAMP, UUID, element_of, is_bytes, list_of, type_name, unify,
    usual,
};
use super::value::Value;
use super::{date_parts, intervals, maths, number_formats, order, patterns, time_formats, times};

/// Functions of one date or time, with the field that each gives as an `INTEGER`.
const FIELDS: [(&str, &str); 13] = [
    ("year", "year"),
    ("quarter", "quarter"),
    ("month", "month"),
    ("week", "week"),
    ("day", "day"),
    ("dayofmonth", "day"),
    ("hour", "hour"),
    ("minute", "minute"),
    ("second", "second"),
    ("dayofyear", "doy"),
    ("dayofweek", "dow"),
    ("isodow", "isodow"),
    ("isoyear", "isoyear"),
];
/// DataFusion would work these out as a `REAL`, if given one.
const OF_DOUBLES: [&str; 12] =
    ["acosh", "asinh", "atan", "atan2", "atanh", "cbrt", "cosh", "cot", "degrees", "radians", "sinh", "tanh"];
pub(crate) const INTERVAL_PARTS: [&str; 7] = ["years", "months", "weeks", "days", "hours", "mins", "secs"];

/// All that a query can call, in one time zone.
pub(crate) struct Functions {
    scalars: HashMap<String, Arc<ScalarUDF>>,
    pub(super) aggregates: HashMap<String, Arc<AggregateUDF>>,
    pub windows: HashMap<String, Arc<WindowUDF>>,
    /// `TIMESTAMPTZ` in that zone.
    pub zoned: DataType,
}

pub(crate) fn no_function(name: &str, arguments: &[Value]) -> Error {
    let kinds: Vec<String> = arguments.iter().map(|argument| type_name(&argument.kind)).collect();
    Error::invalid(format!("There is no function {name}({}). Check the arguments, or cast them.", kinds.join(", ")))
}

fn field(kind: DataType) -> FieldRef {
    Arc::new(Field::new("", kind, true))
}

fn have_text_types(values: &[Value]) -> bool {
    values.iter().any(|value| has_text_types(&value.kind))
}

/// For a function that means bytes by an Arrow type of `JSON` or `UUID`.
fn as_plain_bytes(value: Value, kind: &DataType) -> Value {
    Value::new(logical_expr::cast(value.expr, with_plain_bytes(kind)), with_plain_bytes(kind))
}

/// The arguments in the types that one of DataFusion's functions takes. `None` if it takes none like them.
pub(super) fn coerced(function: &impl UDFCoercionExt, arguments: &[Value]) -> Option<Result<Vec<Value>>> {
    // First as they are. Then an open parameter is anything, and a whole decimal, as from `extract`, an integer.
    let offers: [fn(&Value) -> DataType; 2] = [
        |value| value.kind.clone(),
        |value| match value.kind {
            DataType::Decimal128(_, 0) => BIGINT,
            _ if value.is_untyped() => DataType::Null,
            _ => value.kind.clone(),
        },
    ];
    let wanted = offers.into_iter().find_map(|offer| {
        fields_with_udf(&arguments.iter().map(offer).map(field).collect::<Vec<_>>(), function).ok()
    })?;
    // A value that must become text is offered again, as a cast would give it.
    let is_shown = |place: usize| {
        let Value { kind, .. } = &arguments[place];
        let wanted = wanted[place].data_type();
        // Nor may a function take the text of a JSON or a UUID for bytes.
        let is_taken_for_bytes = [JSON, UUID].contains(kind) && wanted != kind && wanted.is_binary();
        is_taken_for_bytes || (wanted.is_string() && !kind.is_string() && !kind.is_null())
    };
    if (0..wanted.len()).any(is_shown) {
        let shown = arguments.iter().enumerate().map(|(place, value)| match is_shown(place) {
            true => cast(value.clone(), &TEXT),
            false => Ok(value.clone()),
        });
        return shown
            .collect::<Result<Vec<_>>>()
            .map_or_else(|error| Some(Err(error)), |shown| coerced(function, &shown));
    }
    let take = |(value, wanted): (&Value, FieldRef)| match wanted.data_type() {
        DataType::Null => Ok(value.clone()),
        kind if !have_text_types(arguments) && has_text_types(kind) => Ok(as_plain_bytes(value.clone(), kind)),
        kind => cast(value.clone(), kind),
    };
    Some(arguments.iter().zip(wanted).map(take).collect())
}

impl Functions {
    pub(crate) fn new(state: &SessionState, zone: &str) -> Self {
        Self {
            scalars: state.scalar_functions().clone(),
            aggregates: state.aggregate_functions().clone(),
            windows: state.window_functions().clone(),
            zoned: DataType::Timestamp(TimeUnit::Microsecond, Some(zone.into())),
        }
    }

    /// The value in its usual type. One from within a list or a struct, or a parameter, may be in another zone.
    pub(crate) fn usual(&self, value: Value) -> Result<Value> {
        match usual(&value.kind) {
            DataType::Timestamp(_, Some(_)) => cast(value, &self.zoned),
            kind if kind == value.kind => Ok(value),
            kind => cast(value, &kind),
        }
    }

    pub(crate) fn parameter_names(&self, name: &str) -> &[String] {
        let signature = self.scalars.get(name).map(|function| function.signature());
        let signature = signature.or_else(|| Some(self.aggregates.get(name)?.signature()));
        signature.and_then(|signature| signature.parameter_names.as_deref()).unwrap_or_default()
    }

    pub(crate) fn call(&self, written: &str, arguments: impl IntoIterator<Item = Value>) -> Result<Value> {
        let name = self.scalars.get(written).map_or(written, |function| function.name());
        let sorts = [Self::of_any, Self::of_json, Self::of_numbers, Self::of_text, Self::of_times, Self::of_lists];
        once(arguments.into_iter().collect(), |arguments| {
            match sorts.into_iter().find_map(|sort| sort(self, name, &arguments).transpose()) {
                Some(own) => own,
                None => self.datafusion(written, arguments),
            }
        })
    }

    pub(super) fn datafusion(&self, name: &str, arguments: Vec<Value>) -> Result<Value> {
        let wrong = || no_function(name, &arguments);
        let function = self.scalars.get(name).ok_or_else(wrong)?;
        let taken = coerced(function.as_ref(), &arguments).ok_or_else(wrong)??;
        let fields: Vec<FieldRef> = taken.iter().map(|value| field(value.kind.clone())).collect();
        let constants: Vec<Option<&ScalarValue>> = taken.iter().map(Value::constant).collect();
        let gives =
            function.return_field_from_args(ReturnFieldArgs { arg_fields: &fields, scalar_arguments: &constants });
        let gives = match gives.map_err(Error::from) {
            Ok(field) => field.data_type().clone(),
            Err(error) => return Err(if error.is_about_the_request() { error } else { wrong() }),
        };
        let means_bytes = has_text_types(&gives) && !have_text_types(&taken);
        let gives = if means_bytes { with_plain_bytes(&gives) } else { gives };
        let result = match (function.name(), &taken[..]) {
            ("arrow_cast", [value, _]) if differs_in_arrow(&value.kind, &gives) => {
                Value::new(logical_expr::cast(value.expr.clone(), gives.clone()), gives.clone())
            }
            ("arrow_try_cast", [value, _]) if differs_in_arrow(&value.kind, &gives) => {
                Value::new(logical_expr::try_cast(value.expr.clone(), gives.clone()), gives.clone())
            }
            ("arrow_cast" | "cast_to_type", [value, _]) => cast(value.clone(), &gives)?,
            ("arrow_try_cast" | "try_cast_to_type", [value, _]) => try_cast(value.clone(), &gives)?,
            _ => {
                let result =
                    Value::new(function.call(taken.into_iter().map(|value| value.expr).collect()), gives.clone());
                let result = if means_bytes { as_plain_bytes(result, &gives) } else { result };
                // Only text in quotes takes the type of what it meets.
                if result.kind.is_string() && result.is_untyped() { cast(result, &TEXT)? } else { result }
            }
        };
        // These two can be given a zone of their own.
        if matches!(function.name(), "arrow_cast" | "from_unixtime") {
            cast(result, &usual(&gives))
        } else {
            self.usual(result)
        }
    }

    fn of_any(&self, name: &str, arguments: &[Value]) -> Result<Option<Value>> {
        Ok(Some(match (name, arguments) {
            ("coalesce", [_, ..]) | ("nvl", [_, _]) => coalesce(arguments.to_vec())?,
            ("gen_random_uuid" | "uuidv4", []) => cast(self.call("uuid", [])?, &UUID)?,
            ("nvl2", [test, known, unknown]) => {
                case(vec![(is_not_null(test.clone()), known.clone())], Some(unknown.clone()))?
            }
            ("nullif", [value, other]) => null_if(value.clone(), other.clone())?,
            ("greatest" | "least", [_, ..]) => {
                let (values, kind) = unify(arguments.to_vec(), name)?;
                let ordinals = values.into_iter().map(order::ordinal).collect::<Result<Vec<_>>>()?;
                // Not called through `Self::datafusion`, whose coercion would narrow an interval's ordinal.
                let (function, gives) =
                    (self.scalars.get(name).ok_or_else(|| no_function(name, arguments))?, ordinals[0].kind.clone());
                let chosen = function.call(ordinals.into_iter().map(|value| value.expr).collect());
                order::from_ordinal(Value::new(chosen, gives), &kind)?
            }
            ("num_nulls" | "num_nonnulls", [_, ..]) => {
                let test = if name == "num_nulls" { is_null } else { is_not_null };
                let mut counts = arguments.iter().map(|value| cast(test(value.clone()), &DataType::Int32));
                counts.try_fold(Value::literal(0), |sum, one| operate(sum, Operator::Plus, one?))?
            }
            _ => return Ok(None),
        }))
    }

    fn of_numbers(&self, name: &str, arguments: &[Value]) -> Result<Option<Value>> {
        let is_ours = matches!(name, "round" | "trunc" | "floor" | "ceil" | "signum" | "power" | "log");
        if !arguments.iter().all(|value| value.kind.is_numeric() || value.is_untyped()) {
            return if is_ours { Err(no_function(name, arguments)) } else { Ok(None) };
        }
        let round = |rounding| maths::round(arguments[0].clone(), arguments.get(1).cloned(), rounding);
        Ok(Some(match (name, arguments) {
            ("round", [_] | [_, _]) => round(Rounding::Nearest)?,
            ("trunc", [_] | [_, _]) => round(Rounding::TowardsZero)?,
            ("floor", [_]) => round(Rounding::Down)?,
            ("ceil" | "ceiling", [_]) => round(Rounding::Up)?,
            ("sign", [number]) => maths::sign(number.clone())?,
            ("mod", [a, b]) => operate(a.clone(), Operator::Modulo, b.clone())?,
            ("div", [a, b]) => maths::whole_quotient(a.clone(), b.clone())?,
            ("power", [base, exponent]) => maths::power(base.clone(), exponent.clone())?,
            ("log", [base, number]) => maths::logarithm(base.clone(), number.clone())?,
            ("to_hex", [number]) if number.kind == DataType::Int32 => {
                let bits = cast(number.clone(), &BIGINT)?.expr & Value::literal(i64::from(u32::MAX)).expr;
                self.datafusion(name, vec![Value::new(bits, BIGINT)])?
            }
            ("width_bucket", [value, low, high, count]) => {
                maths::width_bucket(value.clone(), low.clone(), high.clone(), count.clone())?
            }
            (_, [number]) if let Some(result) = maths::of_double(name, number) => result?,
            _ if OF_DOUBLES.contains(&name) => self
                .datafusion(name, arguments.iter().map(|value| cast(value.clone(), &DOUBLE)).collect::<Result<_>>()?)?,
            _ => return Ok(None),
        }))
    }

    fn of_text(&self, name: &str, arguments: &[Value]) -> Result<Option<Value>> {
        let text = |value: &Value| cast(value.clone(), &TEXT);
        let flags = |place: usize| arguments.get(place).cloned().unwrap_or(Value::literal(""));
        let first = |list| self.call("array_element", [list, Value::literal(1_i64)]);
        Ok(Some(match (name, arguments) {
            ("concat", [list, ..]) if element_of(&list.kind).is_some() => {
                self.call("array_concat", arguments.to_vec())?
            }
            ("concat" | "concat_ws", _) => {
                let shown = |value: &Value| match value.kind {
                    DataType::Boolean => self.call("left", [text(value)?, Value::literal(1_i64)]),
                    _ => text(value),
                };
                self.datafusion(name, arguments.iter().map(shown).collect::<Result<_>>()?)?
            }
            ("character_length", [bytes]) if is_bytes(&bytes.kind) => {
                let hex = self.call("encode", [bytes.clone(), Value::literal("hex")])?;
                operate(self.call(name, [hex])?, Operator::Divide, Value::literal(2))?
            }
            ("encode", [bytes, format]) if format.constant_text() == Some("base64") => {
                let line = self.datafusion(name, vec![bytes.clone(), Value::literal("base64pad")])?;
                patterns::replace_matches(
                    line,
                    Value::literal("[^=]{76}"),
                    Value::literal("\\&\n"),
                    Value::literal("g"),
                )?
            }
            ("decode", [lines, format]) if format.constant_text() == Some("base64") && !lines.kind.is_binary() => {
                let line = patterns::replace_matches(
                    lines.clone(),
                    Value::literal(r"\s"),
                    Value::literal(""),
                    Value::literal("g"),
                )?;
                self.datafusion(name, vec![line, format.clone()])?
            }
            ("replace", [_, _, _]) => {
                patterns::REPLACE.call(arguments.iter().map(text).collect::<Result<Vec<_>>>()?, TEXT)
            }
            ("regexp_like", [value, pattern] | [value, pattern, _]) => {
                patterns::is_match(value.clone(), pattern.clone(), flags(2))?
            }
            ("regexp_match", [value, pattern] | [value, pattern, _]) => {
                first(patterns::all_matches(value.clone(), pattern.clone(), flags(2))?)?
            }
            ("substr", [value, pattern]) if pattern.kind.is_string() && !pattern.is_open_parameter() => {
                first(self.call("regexp_match", [value.clone(), pattern.clone()])?)?
            }
            ("regexp_split_to_array", [value, pattern] | [value, pattern, _]) => {
                patterns::split(value.clone(), pattern.clone(), flags(2))?
            }
            ("regexp_substr", [value, pattern, rest @ ..]) if rest.len() <= 4 => {
                let given = |place: usize, default: i64| rest.get(place).cloned().unwrap_or(Value::literal(default));
                let [start, end] = [0_i64, 1].map(|end| {
                    let numbers = [given(0, 1), given(1, 1), Value::literal(end), given(3, 0)];
                    null_if(
                        patterns::position(value.clone(), pattern.clone(), flags(4), numbers)?,
                        Value::literal(0_i64),
                    )
                });
                let start = start?;
                self.call("substr", [value.clone(), start.clone(), operate(end?, Operator::Minus, start)?])?
            }
            ("regexp_count", [value, pattern, rest @ ..]) if rest.len() <= 2 => {
                let later =
                    self.call("substr", [value.clone(), rest.first().cloned().unwrap_or(Value::literal(1_i64))])?;
                let every = self.concatenate(flags(3), Value::literal("g"))?;
                self.call("array_length", [patterns::all_matches(later, pattern.clone(), every)?])?
            }
            ("regexp_instr", [value, pattern, rest @ ..]) if rest.len() <= 5 => {
                let mut rest = rest.to_vec();
                // DataFusion's has the flags where PostgreSQL's asks which end.
                if rest.get(2).is_some_and(|third| third.kind.is_string()) {
                    rest.insert(2, Value::literal(0_i64));
                }
                let given = |place: usize, default: i64| rest.get(place).cloned().unwrap_or(Value::literal(default));
                let flags = rest.get(3).cloned().unwrap_or(Value::literal(""));
                patterns::position(
                    value.clone(),
                    pattern.clone(),
                    flags,
                    [given(0, 1), given(1, 1), given(2, 0), given(4, 0)],
                )?
            }
            ("regexp_replace", [value, pattern, replacement] | [value, pattern, replacement, _]) => {
                patterns::replace_matches(value.clone(), pattern.clone(), replacement.clone(), flags(3))?
            }
            _ => return Ok(None),
        }))
    }

    fn of_times(&self, name: &str, arguments: &[Value]) -> Result<Option<Value>> {
        let is_time = |value: &Value| value.kind.is_temporal() || value.kind.is_string() || value.kind.is_null();
        let is_strftime = |pattern: &Value| pattern.constant_text().is_some_and(time_formats::is_strftime);
        let scanned = |text: &Value, pattern: &Value, gives: &DataType| -> Result<Value> {
            Ok(time_formats::SCAN.call([cast(text.clone(), &TEXT)?, cast(pattern.clone(), &TEXT)?], gives.clone()))
        };
        let epoch_micros = match name {
            "to_timestamp" | "to_timestamp_seconds" | "from_unixtime" => Some(1_000_000_i64),
            "to_timestamp_millis" => Some(1000),
            "to_timestamp_micros" => Some(1),
            _ => None,
        };
        Ok(Some(match (name, arguments) {
            ("date_part", [field, value]) if is_time(value) => {
                let wrong = || Error::invalid("date_part takes its field as a constant, such as 'year'.");
                date_parts::extract(field.constant_text().ok_or_else(wrong)?, value.clone())?
            }
            (_, [value]) if let Some((_, field)) = FIELDS.iter().find(|(own, _)| *own == name && is_time(value)) => {
                cast(
                    maths::round(date_parts::extract(field, value.clone())?, None, Rounding::TowardsZero)?,
                    &DataType::Int32,
                )?
            }
            ("date_trunc", [unit, value]) if is_time(value) => date_parts::truncate(unit.clone(), value.clone())?,
            ("date_trunc", [unit, value, zone]) if is_time(value) => {
                let labelled =
                    zone.constant_text().map(|zone| DataType::Timestamp(TimeUnit::Microsecond, Some(zone.into())));
                let labelled = labelled.ok_or_else(|| Error::invalid("date_trunc takes its zone as a constant."))?;
                let there = cast(cast(value.clone(), &self.zoned)?, &labelled)?;
                cast(date_parts::truncate(unit.clone(), there)?, &self.zoned)?
            }
            ("date_bin", [stride, value, origin]) if is_time(value) && value.kind != TIME => {
                let [value, origin] = as_timestamps(value.clone(), origin.clone())?;
                let gives = value.kind.clone();
                date_parts::BIN.call([cast(stride.clone(), &INTERVAL)?, value, origin], gives)
            }
            // With no origin, bins follow the zone's clock, so that a day starts at its midnight.
            ("date_bin", [stride, value]) if is_time(value) && value.kind != TIME => {
                let (value, stride) = (as_timestamp(value.clone())?, cast(stride.clone(), &INTERVAL)?);
                let (reading, origin) = (cast(value.clone(), &TIMESTAMP)?, Value::literal("1970-01-01"));
                let start = self.call(name, [stride.clone(), reading.clone(), origin])?;
                let by_clock =
                    operate(value.clone(), Operator::Minus, operate(reading, Operator::Minus, start.clone())?)?;
                let is_short = super::compare::compare(stride, Operator::LtEq, Value::literal("1 hour"))?;
                case(vec![(is_short, by_clock)], Some(cast(start, &value.kind)?))?
            }
            ("date" | "to_date", [value]) if is_time(value) => cast(value.clone(), &DATE)?,
            ("to_date", [text, pattern]) if !is_strftime(pattern) => cast(scanned(text, pattern, &TIMESTAMP)?, &DATE)?,
            ("to_timestamp", [text, pattern]) if !is_strftime(pattern) => scanned(text, pattern, &self.zoned)?,
            (_, [count]) if let Some(micros) = epoch_micros.filter(|_| count.kind.is_numeric()) => {
                let micros = cast(operate(count.clone(), Operator::Multiply, Value::literal(micros))?, &BIGINT)?;
                times::FROM_EPOCH.call([micros], self.zoned.clone())
            }
            ("to_timestamp_nanos", [count]) if count.kind.is_integer() => {
                self.call("to_timestamp_micros", [operate(count.clone(), Operator::Divide, Value::literal(1000_i64))?])?
            }
            ("to_timestamp" | "to_timestamp_micros" | "to_timestamp_nanos", [value]) => {
                cast(value.clone(), &self.zoned)?
            }
            ("to_local_time", [value]) if is_time(value) => cast(value.clone(), &TIMESTAMP)?,
            ("to_char", [number, pattern]) if number.kind.is_numeric() => {
                number_formats::FORMAT.call([exact(number.clone())?, cast(pattern.clone(), &TEXT)?], TEXT)
            }
            ("to_char", [value, pattern]) if is_time(value) && value.kind != INTERVAL => {
                let value = if value.kind == TIME { value.clone() } else { as_timestamp(value.clone())? };
                time_formats::FORMAT.call([value, cast(pattern.clone(), &TEXT)?], TEXT)
            }
            ("to_char", _) => return Err(no_function(name, arguments)),
            ("age", [a, b]) if is_time(a) && is_time(b) => {
                times::AGE.call(as_timestamps(a.clone(), b.clone())?, INTERVAL)
            }
            ("timezone", [zone, value]) if is_time(value) => at_time_zone(value.clone(), zone.clone(), &self.zoned)?,
            ("justify_hours", [span]) => intervals::JUSTIFY_HOURS.call([cast(span.clone(), &INTERVAL)?], INTERVAL),
            ("justify_days", [span]) => intervals::JUSTIFY_DAYS.call([cast(span.clone(), &INTERVAL)?], INTERVAL),
            ("justify_interval", [span]) => intervals::JUSTIFY.call([cast(span.clone(), &INTERVAL)?], INTERVAL),
            ("make_interval", parts) if parts.len() <= INTERVAL_PARTS.len() => {
                let mut spans =
                    parts.iter().zip(INTERVAL_PARTS).map(|(count, unit)| intervals::of_unit(count.clone(), unit));
                spans
                    .try_fold(cast(Value::literal("0"), &INTERVAL)?, |sum, span| operate(sum, Operator::Plus, span?))?
            }
            ("make_timestamp" | "make_timestamptz", [whole @ .., seconds]) if whole.len() == 5 => {
                let parts =
                    whole.iter().map(|part| cast(part.clone(), &BIGINT)).chain([cast(seconds.clone(), &DOUBLE)]);
                let reading = times::MAKE_TIMESTAMP.call(parts.collect::<Result<Vec<_>>>()?, TIMESTAMP);
                if name == "make_timestamp" { reading } else { cast(reading, &self.zoned)? }
            }
            ("generate_series" | "range", [first, last, step]) if first.kind.is_temporal() || step.kind == INTERVAL => {
                let [first, last] = as_timestamps(first.clone(), last.clone())?;
                let (gives, has_last) = (list_of(first.kind.clone()), Value::literal(name != "range"));
                times::SERIES.call([first, last, cast(step.clone(), &INTERVAL)?, has_last], gives)
            }
            _ => return Ok(None),
        }))
    }
}

/// Whether `arrow_cast` has a meaning of its own: Arrow's forms of text, and offsets that it does not pass over.
fn differs_in_arrow(from: &DataType, to: &DataType) -> bool {
    use DataType::{Binary, Interval, Time64, Timestamp};
    match from {
        DataType::List(from) => element_of(to).is_some_and(|to| differs_in_arrow(from.data_type(), to)),
        Timestamp(..) | Time64(_) | Interval(_) | Binary => to.is_string(),
        _ => (from.is_floating() && to.is_string()) || (from.is_string() && matches!(to, Timestamp(_, None))),
    }
}
