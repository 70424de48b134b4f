//! Constants, parameters, and the types that a cast names.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Fields};
use asofdb_catalog::model::conform::{bytes_of, has_offset};
use asofdb_catalog::model::error::{Error, Result};
use datafusion::common::{Column, ScalarValue};
use datafusion::logical_expr::expr::Placeholder;
use datafusion::logical_expr::{Expr, Operator};
use datafusion::sql::sqlparser::ast::{self, ArrayElemTypeDef, CharacterLength, ExactNumberInfo, TimezoneInfo};

use super::postgres::catalog_type;
use super::{Translator, unsupported};
use crate::parse::normalize;
use crate::semantics::arithmetic::operate;
use crate::semantics::casts::{cast, try_cast};
use crate::semantics::intervals;
use crate::semantics::types::{
    BIGINT, DATE, DIGITS_MAX, DOUBLE, INTERVAL, JSON, OPEN_SCALE, TEXT, TIME, TIMESTAMP, UUID, as_decimal, decimal,
    list_of, read_as,
};
use crate::semantics::value::Value;

/// The binary digits of a `REAL`.
const REAL_PRECISION: u64 = 24;

/// Numbers are exact, but a decimal cannot hold one like `1e300`, so any with an exponent is a double.
pub(super) fn number(digits: &str) -> Result<Value> {
    if let Ok(whole) = digits.parse::<i64>() {
        return Ok(Value::literal(whole));
    }
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    let whole_digits = whole.trim_start_matches(['-', '0']).len();
    let kind = match whole_digits + fraction.len() {
        _ if digits.contains(['e', 'E']) => DOUBLE,
        count if count > DIGITS_MAX.into() => {
            return Err(Error::invalid(format!("{digits} has more than {DIGITS_MAX} digits. For a DOUBLE, add e0.")));
        }
        _ => decimal(whole_digits as i16, fraction.len() as i8),
    };
    cast(Value::literal(digits), &kind)
}

impl Translator<'_> {
    /// A parameter keeps the type that it was sent in.
    pub(super) fn literal(&self, value: &ast::Value) -> Result<Value> {
        match value {
            ast::Value::Number(digits, _) => number(digits),
            ast::Value::Boolean(truth) => Ok(Value::literal(*truth)),
            ast::Value::Null => Ok(Value::literal(ScalarValue::Null)),
            ast::Value::Placeholder(id) => self.parameter(id),
            ast::Value::HexStringLiteral(digits) => {
                let bytes = bytes_of(&format!("\\x{}{digits}", "0".repeat(digits.len() % 2)));
                Ok(Value::literal(ScalarValue::Binary(Some(
                    bytes.ok_or_else(|| Error::invalid(format!("{value} is not hexadecimal.")))?,
                ))))
            }
            ast::Value::SingleQuotedByteStringLiteral(_) | ast::Value::DoubleQuotedByteStringLiteral(_) => {
                Err(unsupported(format!("The bit string {value}")))
            }
            _ => value.clone().into_string().map(Value::literal).ok_or_else(|| unsupported(value)),
        }
    }

    fn parameter(&self, id: &str) -> Result<Value> {
        let place = id[1..].parse::<usize>().ok().and_then(|number| number.checked_sub(1));
        let Some(parameters) = &self.scope.parameters else {
            let open = Expr::Placeholder(Placeholder { id: id.to_owned(), field: None });
            let declared = place.and_then(|place| self.scope.declared.get(place)?.clone());
            let open = Value { expr: open, kind: DataType::Utf8 };
            return if let Some(kind) = declared { cast(open, &kind) } else { Ok(open) };
        };
        let place = place
            .filter(|place| *place < parameters.0.num_columns())
            .ok_or_else(|| Error::invalid(format!("{id} is not bound.")))?;
        if self.is_standalone {
            let kind = parameters.0.column(place).data_type().clone();
            return Ok(Value { expr: Expr::Column(Column::new_unqualified(id)), kind });
        }
        Ok(Value::literal(ScalarValue::try_from_array(&parameters.only_row()?[place], 0)?))
    }

    pub(crate) fn data_type(&self, kind: &ast::DataType) -> Result<DataType> {
        use ast::DataType as Sql;
        Ok(match kind {
            Sql::Boolean | Sql::Bool => DataType::Boolean,
            Sql::TinyInt(_) => DataType::Int8,
            Sql::SmallInt(_) | Sql::Int2(_) => DataType::Int16,
            Sql::Int(_) | Sql::Integer(_) | Sql::Int4(_) => DataType::Int32,
            Sql::TinyIntUnsigned(_) | Sql::SmallIntUnsigned(_) => DataType::Int32,
            Sql::BigInt(_) | Sql::Int8(_) | Sql::IntUnsigned(_) | Sql::IntegerUnsigned(_) => BIGINT,
            Sql::BigIntUnsigned(_) => DataType::Decimal128(20, 0),
            Sql::Real | Sql::Float4 | Sql::Float(ExactNumberInfo::Precision(..=REAL_PRECISION)) => DataType::Float32,
            Sql::Float(_) | Sql::Float8 | Sql::Double(ExactNumberInfo::None) | Sql::DoublePrecision => DOUBLE,
            Sql::Numeric(digits) | Sql::Decimal(digits) | Sql::Dec(digits) => {
                let (precision, scale) = match *digits {
                    ExactNumberInfo::None => (DIGITS_MAX.into(), OPEN_SCALE.into()),
                    ExactNumberInfo::Precision(precision) => (precision, 0),
                    ExactNumberInfo::PrecisionAndScale(precision, scale) => (precision, scale),
                };
                if !(1..=DIGITS_MAX.into()).contains(&precision) || !(0..=precision as i64).contains(&scale) {
                    return Err(Error::invalid(format!(
                        "{kind} is not a type. A decimal has 1 to {DIGITS_MAX} digits, of which none to all follow the point."
                    )));
                }
                DataType::Decimal128(precision as u8, scale as i8)
            }
            Sql::Text | Sql::String(_) | Sql::Varchar(_) | Sql::Nvarchar(_) | Sql::Char(_) | Sql::Character(_) => TEXT,
            Sql::CharacterVarying(_) | Sql::CharVarying(_) => TEXT,
            Sql::Bytea | Sql::Binary(_) | Sql::Varbinary(_) | Sql::Blob(_) => DataType::Binary,
            Sql::JSON | Sql::JSONB => JSON,
            Sql::Uuid => UUID,
            Sql::Date => DATE,
            Sql::Time(_, TimezoneInfo::None | TimezoneInfo::WithoutTimeZone) => TIME,
            Sql::Timestamp(_, TimezoneInfo::Tz | TimezoneInfo::WithTimeZone) => self.functions.zoned.clone(),
            Sql::Timestamp(..) | Sql::Datetime(_) => TIMESTAMP,
            Sql::Interval { fields: None, precision: None } => INTERVAL,
            Sql::Array(ArrayElemTypeDef::AngleBracket(element) | ArrayElemTypeDef::SquareBracket(element, _)) => {
                list_of(self.data_type(element)?)
            }
            Sql::Map(key, value) => {
                let entry =
                    [Field::new("key", self.data_type(key)?, false), Field::new("value", self.data_type(value)?, true)];
                DataType::Map(
                    Arc::new(Field::new("entries", DataType::Struct(entry.into_iter().collect()), false)),
                    false,
                )
            }
            Sql::Struct(fields, _) => {
                let field = |(place, field): (usize, &ast::StructField)| {
                    let name = field.field_name.as_ref().map_or_else(|| format!("c{place}"), normalize);
                    Ok(Arc::new(Field::new(name, self.data_type(&field.field_type)?, true)))
                };
                DataType::Struct(fields.iter().enumerate().map(field).collect::<Result<Fields>>()?)
            }
            other => catalog_type(other).ok_or_else(|| unsupported(format!("The type {other}")))?,
        })
    }

    pub(super) fn cast(&self, value: Value, to: &ast::DataType, gives_null: bool) -> Result<Value> {
        use ast::DataType as Sql;
        let mut kind = self.data_type(to)?;
        if let Sql::Numeric(ExactNumberInfo::None) | Sql::Decimal(ExactNumberInfo::None) = to {
            let written = value.constant_text().and_then(|_| read_as(&value, &kind).ok());
            let scale = as_decimal(&written.as_ref().unwrap_or(&value).kind).map_or(0, |(_, scale)| scale);
            kind = DataType::Decimal128(DIGITS_MAX, scale.max(OPEN_SCALE));
        }
        let convert = |value, kind: &DataType| if gives_null { try_cast(value, kind) } else { cast(value, kind) };
        // In a point or a value to be stored, a TIMESTAMP whose text has an offset means that moment: the offset is not
        // dropped.
        let is_moment = self.is_standalone && kind == TIMESTAMP && value.constant_text().is_some_and(has_offset);
        let value = convert(if is_moment { convert(value, &self.functions.zoned)? } else { value }, &kind)?;
        match to {
            Sql::Varchar(Some(CharacterLength::IntegerLength { length, .. }))
            | Sql::CharacterVarying(Some(CharacterLength::IntegerLength { length, .. }))
            | Sql::Character(Some(CharacterLength::IntegerLength { length, .. }))
            | Sql::Char(Some(CharacterLength::IntegerLength { length, .. })) => {
                self.call("left", [value, Value::literal((*length).min(i32::MAX as u64) as i64)])
            }
            Sql::Char(None) | Sql::Character(None) => self.call("left", [value, Value::literal(1_i64)]),
            Sql::Timestamp(Some(digits @ ..6), _) | Sql::Time(Some(digits @ ..6), _) => {
                let seconds = self.call("date_part", [Value::literal("second"), value.clone()])?;
                let rounded = self.call("round", [seconds.clone(), Value::literal(*digits as i64)])?;
                operate(
                    value,
                    Operator::Plus,
                    intervals::of_unit(operate(rounded, Operator::Minus, seconds)?, "second")?,
                )
            }
            _ => Ok(value),
        }
    }

    pub(super) fn interval(&mut self, interval: &ast::Interval) -> Result<Value> {
        let value = self.expr(&interval.value)?;
        let [first, last] = [&interval.leading_field, &interval.last_field]
            .map(|field| field.as_ref().map(|field| field.to_string().to_lowercase().trim_end_matches('s').to_owned()));
        let Some(first) = first else {
            return if value.kind.is_numeric() { intervals::of_unit(value, "second") } else { cast(value, &INTERVAL) };
        };
        let unit = last.as_ref().unwrap_or(&first);
        let span = match value.constant_text().map(str::trim) {
            Some(count) if count.parse::<f64>().is_ok() => cast(Value::literal(format!("{count} {unit}")), &INTERVAL)?,
            // Two numbers with a colon would be read as hours and minutes.
            Some(clock) if first == "minute" && clock.matches(':').count() == 1 => {
                let (sign, clock) = clock.strip_prefix('-').map_or(("", clock), |clock| ("-", clock));
                cast(Value::literal(format!("{sign}0:{clock}")), &INTERVAL)?
            }
            Some(parts)
                if unit == "hour" && !parts.contains(|letter: char| letter == ':' || letter.is_alphabetic()) =>
            {
                cast(Value::literal(format!("{parts}:00")), &INTERVAL)?
            }
            Some(_) => cast(value, &INTERVAL)?,
            None => intervals::of_unit(value, unit)?,
        };
        match &unit[..] {
            "year" | "month" | "day" | "hour" | "minute" => self.call("date_trunc", [Value::literal(&unit[..]), span]),
            _ => Ok(span),
        }
    }
}
