//! PostgreSQL's types as its protocol and its catalog number them, and the kernels behind that catalog's functions.
//!
//! Upstream: none, as DataFusion has no such catalog.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int32Array, ListArray, StringViewArray, StructArray};
use arrow::datatypes::{DataType, Field, TimeUnit};
use asofdb_catalog::model::column::UTC;
use asofdb_catalog::model::error::Result;
use datafusion::common::ScalarValue;

use super::casts::{cast, convert};
use super::json_values::{of_array, written};
use super::kernel::{Kernel, Risk};
use super::types::{
    DATE, DIGITS_MAX, INTERVAL, JSON, OPEN_SCALE, TEXT, TIME, TIMESTAMP, UUID, element_of, list_of, usual,
};
use super::value::Value;

/// The name of a list's element if PostgreSQL counts that list from 0, as it does the columns of an index.
pub(crate) const FROM_ZERO: &str = "from_zero";

/// One of PostgreSQL's plain types.
#[derive(Debug, PartialEq)]
pub struct PlainType {
    pub oid: u32,
    pub array_oid: u32,
    pub name: &'static str,
    /// As SQL spells it.
    pub spelling: &'static str,
    /// In bytes, or -1 if that varies.
    pub length: i16,
    pub category: char,
}

macro_rules! plain_types {
    ($($constant:ident $oid:literal $array:literal $name:literal $spelling:literal $length:literal $category:literal,)*) => {
        /// The number of each.
        pub mod oid {
            $(pub const $constant: u32 = $oid;)*
        }

        pub static PLAIN_TYPES: &[PlainType] = &[$(
            PlainType { oid: $oid, array_oid: $array, name: $name, spelling: $spelling, length: $length, category: $category },
        )*];
    };
}

plain_types! {
    TEXT 25 1009 "text" "text" -1 'S',
    BOOL 16 1000 "bool" "boolean" 1 'B',
    BYTEA 17 1001 "bytea" "bytea" -1 'U',
    CHAR 18 1002 "char" "\"char\"" 1 'Z',
    NAME 19 1003 "name" "name" 64 'S',
    INT8 20 1016 "int8" "bigint" 8 'N',
    INT2 21 1005 "int2" "smallint" 2 'N',
    INT2VECTOR 22 1006 "int2vector" "int2vector" -1 'A',
    INT4 23 1007 "int4" "integer" 4 'N',
    OID 26 1028 "oid" "oid" 4 'N',
    JSON 114 199 "json" "json" -1 'U',
    FLOAT4 700 1021 "float4" "real" 4 'N',
    FLOAT8 701 1022 "float8" "double precision" 8 'N',
    BPCHAR 1042 1014 "bpchar" "character" -1 'S',
    VARCHAR 1043 1015 "varchar" "character varying" -1 'S',
    DATE 1082 1182 "date" "date" 4 'D',
    TIME 1083 1183 "time" "time without time zone" 8 'D',
    TIMESTAMP 1114 1115 "timestamp" "timestamp without time zone" 8 'D',
    TIMESTAMPTZ 1184 1185 "timestamptz" "timestamp with time zone" 8 'D',
    INTERVAL 1186 1187 "interval" "interval" 16 'T',
    NUMERIC 1700 1231 "numeric" "numeric" -1 'N',
    UUID 2950 2951 "uuid" "uuid" 16 'U',
    JSONB 3802 3807 "jsonb" "jsonb" -1 'U',
}

/// The type of a column or a parameter.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PostgresType {
    pub plain: &'static PlainType,
    pub is_array: bool,
    /// A decimal's digits, as `atttypmod` has them.
    pub modifier: i32,
}

impl PostgresType {
    pub fn numbered(oid: u32) -> Option<Self> {
        let plain = PLAIN_TYPES.iter().find(|own| [own.oid, own.array_oid].contains(&oid))?;
        Some(Self { plain, is_array: oid == plain.array_oid, modifier: -1 })
    }

    /// PostgreSQL has no struct without a name, no map and no list of lists, so those are `jsonb`.
    pub fn of(kind: &DataType) -> Self {
        let is_vector = matches!(kind, DataType::List(item) if item.name() == FROM_ZERO);
        let element = element_of(kind).filter(|element| !element.is_nested() && !is_vector);
        let kind = usual(element.unwrap_or(kind));
        let oid = match kind {
            _ if is_vector => oid::INT2VECTOR,
            DataType::Boolean => oid::BOOL,
            DataType::Int8 | DataType::Int16 => oid::INT2,
            DataType::Int32 => oid::INT4,
            DataType::Int64 => oid::INT8,
            DataType::Float32 => oid::FLOAT4,
            DataType::Float64 => oid::FLOAT8,
            DATE => oid::DATE,
            TIME => oid::TIME,
            TIMESTAMP => oid::TIMESTAMP,
            DataType::Timestamp(..) => oid::TIMESTAMPTZ,
            INTERVAL => oid::INTERVAL,
            UUID => oid::UUID,
            _ if kind == JSON || kind.is_nested() => oid::JSONB,
            _ if kind.is_decimal() => oid::NUMERIC,
            _ if kind.is_binary() => oid::BYTEA,
            _ => oid::TEXT,
        };
        let modifier = match kind {
            DataType::Decimal128(precision, scale) => (i32::from(precision) << 16) + i32::from(scale) + 4,
            _ => -1,
        };
        let plain = PLAIN_TYPES.iter().find(|own| own.oid == oid).unwrap_or(&PLAIN_TYPES[0]);
        Self { plain, is_array: element.is_some(), modifier }
    }

    pub fn oid(self) -> u32 {
        if self.is_array { self.plain.array_oid } else { self.plain.oid }
    }

    pub fn length(self) -> i16 {
        if self.is_array { -1 } else { self.plain.length }
    }

    /// The type that holds its values. A decimal's digits are only a guess.
    pub fn kind(self) -> DataType {
        let plain = match self.plain.oid {
            oid::BOOL => DataType::Boolean,
            oid::BYTEA => DataType::Binary,
            oid::INT2 => DataType::Int16,
            oid::INT4 => DataType::Int32,
            oid::INT8 | oid::OID => DataType::Int64,
            oid::FLOAT4 => DataType::Float32,
            oid::FLOAT8 => DataType::Float64,
            oid::NUMERIC => DataType::Decimal128(DIGITS_MAX, OPEN_SCALE),
            oid::DATE => DATE,
            oid::TIME => TIME,
            oid::TIMESTAMP => TIMESTAMP,
            oid::TIMESTAMPTZ => DataType::Timestamp(TimeUnit::Microsecond, Some(UTC.into())),
            oid::INTERVAL => INTERVAL,
            oid::JSON | oid::JSONB => JSON,
            oid::UUID => UUID,
            _ => TEXT,
        };
        if self.is_array { list_of(plain) } else { plain }
    }
}

/// What `CAST` gives, or for a nested value as `JSON` what `to_jsonb` does.
pub fn converted(values: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    if *to == JSON && values.data_type().is_nested() {
        let texts = of_array(values)?.into_iter().map(|value| value.as_ref().map(written).transpose());
        return Ok(arrow::compute::cast(&texts.collect::<Result<StringViewArray>>()?, to)?);
    }
    convert(&convert(values, &usual(values.data_type()))?, to)
}

pub(super) static KERNELS: &[&Kernel] = &[&LOOK_UP, &NUMBERED];

/// Its other arguments are two constant lists: the keys, and their values.
static LOOK_UP: Kernel = Kernel::new("look_up", Risk::None, |call| {
    let [keys, values] = [1, 2].map(|place| call.values[place].as_list::<i32>().value(0));
    let known: HashMap<_, _> = keys.as_string::<i32>().iter().zip(values.as_string::<i32>()).collect();
    let key = call.argument::<&str>(0)?;
    call.each_row(|row| Ok(known.get(&key(row)).copied().flatten().map(str::to_owned)))
})
.giving_nulls();

static NUMBERED: Kernel = Kernel::new("numbered", Risk::None, |call| {
    let lists = call.values[0].as_list::<i32>();
    let (first, count) = (lists.value_offsets()[0] as usize, lists.values().len());
    let numbers = std::iter::repeat_n(0, first).chain(lists.offsets().lengths().flat_map(|length| 1..=length as i32));
    let numbers = Int32Array::from_iter_values(numbers.chain(std::iter::repeat(0)).take(count));
    let pairs = StructArray::try_new(pair(lists.value_type()), vec![lists.values().clone(), Arc::new(numbers)], None)?;
    let item = Arc::new(Field::new_list_field(DataType::Struct(pairs.fields().clone()), true));
    Ok(Arc::new(ListArray::try_new(
        item,
        lists.offsets().clone(),
        Arc::new(pairs),
        arrow::array::Array::nulls(lists).cloned(),
    )?))
});

fn pair(element: DataType) -> arrow::datatypes::Fields {
    vec![Field::new("x", element, true), Field::new("n", DataType::Int32, true)].into()
}

/// Each element `x` of a list with its number `n`. `None` for what is no list.
pub(crate) fn numbered(list: &Value) -> Option<Value> {
    let DataType::List(element) = &list.kind else { return None };
    Some(NUMBERED.call([list.clone()], list_of(DataType::Struct(pair(element.data_type().clone())))))
}

/// The text that `pairs` have for a key, or NULL.
pub(crate) fn look_up(key: Value, pairs: &[(String, String)]) -> Result<Value> {
    let list = |text: fn(&(String, String)) -> &String| {
        let texts: Vec<ScalarValue> = pairs.iter().map(|pair| text(pair).as_str().into()).collect();
        Value::literal(ScalarValue::List(ScalarValue::new_list_nullable(&texts, &DataType::Utf8)))
    };
    Ok(LOOK_UP.call([cast(key, &TEXT)?, list(|pair| &pair.0), list(|pair| &pair.1)], TEXT))
}
