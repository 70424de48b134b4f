//! Avro's binary encoding. No length or count in it is trusted.

use std::io::{BufRead, Read};
use std::sync::Arc;

use arrow::datatypes::TimeUnit;

use super::framing::AvroReader;
use super::resolve::Plan;
use super::schema::{Logical, Type};
use crate::model::limits::Limits;

#[derive(Clone, Debug)]
pub(crate) enum Datum {
    Null,
    Boolean(bool),
    /// Also a date in days, and a time in microseconds.
    Long(i64),
    Double(f64),
    Decimal(i128),
    Bytes(Vec<u8>),
    Symbol(Arc<str>),
    /// Also a record's fields.
    List(Vec<Datum>),
    /// Each key, and then its value.
    Map(Vec<Datum>),
}

/// The rest of a sentence about a row.
pub(super) type Problem = String;

pub(super) struct Decoder<'a> {
    pub input: &'a mut dyn BufRead,
    /// Of memory, for the row. An array of nulls takes no input at all.
    pub bytes_left: usize,
    pub rounds_times: bool,
}

fn cut(cause: std::io::Error) -> Problem {
    match cause.kind() {
        std::io::ErrorKind::UnexpectedEof => "is cut short".to_owned(),
        _ => format!("cannot be read: {cause}"),
    }
}

impl<'a> Decoder<'a> {
    pub(super) fn new(input: &'a mut dyn BufRead) -> Self {
        Self { input, bytes_left: Limits::ROW_BYTES_MAX, rounds_times: false }
    }

    fn spend(&mut self, bytes: usize) -> Result<(), Problem> {
        self.bytes_left = self
            .bytes_left
            .checked_sub(bytes)
            .ok_or_else(|| format!("is damaged, or has more than {} bytes", Limits::ROW_BYTES_MAX))?;
        Ok(())
    }

    pub(super) fn array<const N: usize>(&mut self) -> Result<[u8; N], Problem> {
        let mut bytes = [0; N];
        self.input.read_exact(&mut bytes).map(|()| bytes).map_err(cut)
    }

    pub(super) fn long(&mut self) -> Result<i64, Problem> {
        let mut zigzag = 0_u64;
        for shift in (0..64).step_by(7) {
            let [byte] = self.array()?;
            zigzag |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 && (shift < 63 || byte < 2) {
                return Ok((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64));
            }
        }
        Err("has a number of more than 64 bits".to_owned())
    }

    pub(super) fn count(&mut self) -> Result<usize, Problem> {
        usize::try_from(self.long()?).map_err(|_| "has a negative length or index".to_owned())
    }

    fn exactly(&mut self, length: usize) -> Result<Vec<u8>, Problem> {
        self.spend(length)?;
        let mut bytes = Vec::with_capacity(length.min(1 << 16));
        match (&mut *self.input).take(length as u64).read_to_end(&mut bytes).map_err(cut)? {
            read if read == length => Ok(bytes),
            _ => Err(cut(std::io::ErrorKind::UnexpectedEof.into())),
        }
    }

    pub(super) fn bytes(&mut self) -> Result<Vec<u8>, Problem> {
        self.count().and_then(|length| self.exactly(length))
    }

    /// The items of an array or a map.
    pub(super) fn blocks(&mut self, mut item: impl FnMut(&mut Self) -> Result<(), Problem>) -> Result<(), Problem> {
        loop {
            let count = match self.long()? {
                0 => return Ok(()),
                // Its size in bytes follows, for readers that skip.
                count @ ..0 => self.count().map(|_| count.unsigned_abs())?,
                count => count.unsigned_abs(),
            };
            (0..count).try_for_each(|_| self.spend(size_of::<Datum>()).and_then(|()| item(self)))?;
        }
    }

    pub(super) fn value(&mut self, plan: &Plan) -> Result<Datum, Problem> {
        let (mut items, no_such) = (Vec::new(), |what: &str| format!("has an index that its {what} lacks"));
        Ok(match plan {
            Plan::Scalar(kind) => self.scalar(kind)?,
            Plan::Enum(symbols) => Datum::Symbol(symbols.get(self.count()?).ok_or_else(|| no_such("enum"))?.clone()),
            Plan::Union(branches) => {
                let branch = branches.get(self.count()?).ok_or_else(|| no_such("union"))?;
                self.value(branch)?
            }
            Plan::Array(element) => {
                self.blocks(|own| own.value(element).map(|item| items.push(item))).map(|()| Datum::List(items))?
            }
            Plan::Map(value) => {
                let entry = |own: &mut Self| {
                    items.extend([own.scalar(&Type::String)?, own.value(value)?]);
                    Ok(())
                };
                self.blocks(entry).map(|()| Datum::Map(items))?
            }
            Plan::Record { fields, defaults } => {
                self.spend(size_of::<Datum>() * defaults.len().max(fields.len()))?;
                items.clone_from(defaults);
                for (name, plan, place) in fields {
                    let value = self.value(plan).map_err(|problem| {
                        if problem.contains(" in the field ") {
                            problem
                        } else {
                            format!("{problem} in the field {name}")
                        }
                    })?;
                    if let Some(place) = place {
                        items[*place] = value;
                    }
                }
                Datum::List(items)
            }
        })
    }

    fn scalar(&mut self, kind: &Type) -> Result<Datum, Problem> {
        Ok(match kind {
            Type::Null => Datum::Null,
            Type::Boolean => match self.array()? {
                [byte @ (0 | 1)] => Datum::Boolean(byte == 1),
                _ => return Err("has a boolean that is neither 0 nor 1".to_owned()),
            },
            Type::Int => {
                Datum::Long(i32::try_from(self.long()?).map_err(|_| "has an int of more than 32 bits")?.into())
            }
            Type::Long => Datum::Long(self.long()?),
            Type::Float => Datum::Double(f32::from_le_bytes(self.array()?).into()),
            Type::Double => Datum::Double(f64::from_le_bytes(self.array()?)),
            Type::Bytes => Datum::Bytes(self.bytes()?),
            Type::String => {
                Datum::Bytes(String::from_utf8(self.bytes()?).map_err(|_| "has a string that is not UTF-8")?.into())
            }
            Type::Fixed(_, size) => Datum::Bytes(self.exactly(*size)?),
            Type::Logical(Logical::Timestamp { unit: TimeUnit::Nanosecond, .. }, _) if self.rounds_times => {
                Datum::Long(self.long()?.saturating_add(500).div_euclid(1000))
            }
            Type::Logical(logical, plain) => interpret(*logical, plain, self.scalar(plain)?)?,
            other => return Err(format!("has {other}, which cannot be stored,")),
        })
    }
}

pub(super) fn interpret(logical: Logical, plain: &Type, value: Datum) -> Result<Datum, Problem> {
    Ok(match (logical, value) {
        (Logical::Decimal { precision, .. }, Datum::Bytes(bytes)) => {
            let sign = if bytes.first().is_some_and(|first| *first >= 0x80) { -1 } else { 0 };
            let unscaled =
                bytes.iter().try_fold(sign, |sum: i128, byte| sum.checked_mul(256)?.checked_add((*byte).into()));
            let fitting = unscaled
                .filter(|unscaled| 10_u128.checked_pow(precision).is_none_or(|limit| unscaled.unsigned_abs() < limit));
            Datum::Decimal(fitting.ok_or_else(|| format!("has a decimal of more than {precision} digits"))?)
        }
        (Logical::Uuid, Datum::Bytes(bytes)) if *plain != Type::String => {
            Datum::Bytes(uuid::Uuid::from_slice(&bytes).map_err(|_| "has a UUID of the wrong size")?.to_string().into())
        }
        (Logical::Time(unit) | Logical::Timestamp { unit, .. }, Datum::Long(time)) => Datum::Long(match unit {
            TimeUnit::Nanosecond if time % 1000 != 0 => {
                return Err(format!("has a time of {time} ns, which {},", AvroReader::TOO_FINE));
            }
            TimeUnit::Nanosecond => time / 1000,
            TimeUnit::Microsecond => time,
            _ => time.checked_mul(1000).ok_or("has a time that is out of range")?,
        }),
        (_, value) => value,
    })
}
