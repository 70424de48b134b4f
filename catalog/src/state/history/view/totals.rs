//! Aggregates that keep a running value for each group, and none of its rows. With no aggregate, this is `DISTINCT`.

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray, BinaryBuilder, Int64Array, RecordBatch};
use arrow::compute::SortOptions;
use arrow::datatypes::{DataType, Decimal128Type, DecimalType, Float64Type, Int64Type, i256};
use bytes::Buf;
use datafusion::common::HashMap;
use num_bigint::BigInt;

use super::codec::{Codec, put_double, put_number};
use super::events::{self, Event, Output, with_commits};
use super::exact::Exact;
use super::index::Index;
use super::rows::Weighted;
use super::{Keyed, Operator};
use crate::model::error::{Error, Result};

/// Each takes the next column after the key, and passes over NULL.
#[derive(Clone, Debug, PartialEq)]
pub enum Total {
    Count,
    /// With the type of the sum: `Int64`, `Decimal128` or `Float64`.
    Sum(DataType),
    Variance {
        is_sample: bool,
        is_root: bool,
    },
    /// Takes a column for each of these, and gives them from the row that sorts first. No row may ever be taken back.
    First(Vec<SortOptions>),
}

/// What one total keeps of one group.
#[derive(Clone, Default)]
struct Running {
    count: i64,
    whole: i256,
    floats: Option<Box<Floats>>,
    first: Option<Vec<u8>>,
}

#[derive(Clone, Default)]
struct Floats {
    /// Of the values, and of their squares.
    sums: [Exact; 2],
    /// How many are infinity, minus infinity, and NaN.
    odd: [i64; 3],
}

/// The first counts its rows.
type Group = Vec<Running>;

pub(super) struct Totals {
    /// The first is that of the rows. Each `First` has a codec.
    totals: Vec<(Total, Option<Codec>)>,
}

fn put_bytes(row: &mut Vec<u8>, bytes: &[u8]) {
    row.extend((bytes.len() as u32).to_be_bytes());
    row.extend_from_slice(bytes);
}

fn take_bytes<'a>(row: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = row.try_get_u32().ok()?;
    row.split_off(..length as usize)
}

impl Running {
    fn add_float(&mut self, value: f64, weight: i64, with_square: bool) {
        let floats = self.floats.get_or_insert_default();
        if !value.is_finite() {
            floats.odd[if value.is_nan() { 2 } else { usize::from(value < 0.0) }] += weight;
            return;
        }
        let exact = Exact::of(value);
        floats.sums[0].add(&exact, weight);
        if with_square {
            floats.sums[1].add(&exact.squared(), weight);
        }
    }

    fn offer(&mut self, row: &[u8]) {
        if self.first.as_deref().is_none_or(|first| row < first) {
            self.first = Some(row.to_vec());
        }
    }
}

impl Total {
    pub(super) fn width(&self) -> usize {
        if let Self::First(order) = self { order.len() } else { 1 }
    }

    fn has_floats(&self) -> bool {
        matches!(self, Self::Sum(DataType::Float64) | Self::Variance { .. })
    }

    fn write(&self, own: &Running, row: &mut Vec<u8>) {
        if let Self::First(_) = self {
            return put_bytes(row, own.first.as_deref().unwrap_or_default());
        }
        row.extend(own.count.to_be_bytes());
        if self.has_floats() {
            let floats = own.floats.clone().unwrap_or_default();
            for Exact { digits, exponent } in floats.sums.iter().map(Exact::shortest) {
                put_bytes(row, &digits.to_signed_bytes_be());
                row.extend((exponent as i32).to_be_bytes());
            }
            floats.odd.iter().for_each(|count| row.extend(count.to_be_bytes()));
        } else if let Self::Sum(_) = self {
            match own.whole.to_i128().and_then(|whole| i64::try_from(whole).ok()) {
                Some(small) => put_bytes(row, &small.to_be_bytes()),
                None => put_bytes(row, &own.whole.to_be_bytes()),
            }
        }
    }

    /// Adds what `write` wrote.
    fn absorb(&self, own: &mut Running, row: &mut &[u8]) -> Option<()> {
        if let Self::First(_) = self {
            return take_bytes(row).map(|first| own.offer(first));
        }
        own.count += row.try_get_i64().ok()?;
        if self.has_floats() {
            let floats = own.floats.get_or_insert_default();
            for sum in &mut floats.sums {
                let digits = BigInt::from_signed_bytes_be(take_bytes(row)?);
                sum.add(&Exact { digits, exponent: row.try_get_i32().ok()?.into() }, 1);
            }
            for count in &mut floats.odd {
                *count += row.try_get_i64().ok()?;
            }
        } else if let Self::Sum(_) = self {
            let bytes = take_bytes(row)?;
            let small = bytes.try_into().map(|small| i256::from(i64::from_be_bytes(small)));
            own.whole = own.whole.wrapping_add(small.or_else(|_| bytes.try_into().map(i256::from_be_bytes)).ok()?);
        }
        Some(())
    }

    /// Adds its value to a row, or says what it does not fit.
    fn put_value(&self, own: &Running, row: &mut Vec<u8>) -> Result<(), &'static str> {
        let (count, whole) = (own.count, own.whole.to_i128());
        let floats = own.floats.as_deref().filter(|_| count > 0);
        match self {
            Self::Count => put_number(row, Some(count.to_be_bytes())),
            Self::First(_) => row.extend_from_slice(own.first.as_deref().unwrap_or_default()),
            Self::Sum(DataType::Float64) => {
                let sum = floats.map(|floats| {
                    let odd = floats
                        .odd
                        .iter()
                        .zip([f64::INFINITY, f64::NEG_INFINITY, f64::NAN])
                        .filter(|(count, _)| **count > 0);
                    odd.map(|(_, value)| value)
                        .reduce(|one, other| one + other)
                        .unwrap_or_else(|| floats.sums[0].over(1.0))
                });
                put_double(row, sum.map(|sum| if sum.is_nan() { f64::NAN } else { sum }));
            }
            Self::Sum(DataType::Decimal128(precision, _)) => {
                let fitting = whole.filter(|whole| Decimal128Type::is_valid_decimal_precision(*whole, *precision));
                put_number(row, Some(fitting.ok_or("38 digits")?.to_be_bytes()).filter(|_| count > 0));
            }
            Self::Sum(_) => {
                let fitting = whole.and_then(|whole| i64::try_from(whole).ok());
                put_number(
                    row,
                    Some(fitting.ok_or("BIGINT. Cast to DECIMAL(38,0) first")?.to_be_bytes()).filter(|_| count > 0),
                );
            }
            Self::Variance { is_sample, is_root } => {
                let freedom = count - i64::from(*is_sample);
                let variance = floats.filter(|_| freedom > 0).map(|Floats { sums: [sum, squares], odd }| {
                    let mut spread = Exact::default();
                    spread.add(squares, count);
                    spread.add(&sum.squared(), -1);
                    if *odd == [0; 3] { spread.over(count as f64 * freedom as f64) } else { f64::NAN }
                });
                put_double(row, variance.map(|variance| if *is_root { variance.sqrt() } else { variance }));
            }
        }
        Ok(())
    }
}

/// Calls `add` for each value that is not NULL, with its group and its weight, and counts it.
fn each_value(
    values: &ArrayRef,
    (groups, weights): (&[usize], &[i64]),
    own: &mut [Running],
    mut add: impl FnMut(&mut Running, usize, i64),
) {
    let nulls = values.logical_nulls();
    for (row, (group, weight)) in groups.iter().zip(weights).enumerate() {
        if nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)) {
            own[*group].count += weight;
            add(&mut own[*group], row, *weight);
        }
    }
}

fn add_whole(own: &mut Running, value: i128, weight: i64) {
    let value = i256::from_i128(value);
    own.whole = own.whole.wrapping_add(if weight == 1 { value } else { value.wrapping_mul(weight.into()) });
}

impl Totals {
    /// `fields` are those after the key.
    pub(super) fn new(totals: &[Total], mut fields: &[arrow::datatypes::FieldRef]) -> Result<Self> {
        let mut all = vec![(Total::Count, None)];
        for total in totals {
            let own;
            (own, fields) = fields.split_at(total.width());
            all.push((
                total.clone(),
                if let Total::First(order) = total { Some(Codec::new(own, order)?) } else { None },
            ));
        }
        Ok(Self { totals: all })
    }

    fn absorb(&self, group: &mut Group, mut row: &[u8]) -> Result<()> {
        let absorbed = self.totals.iter().zip(group).try_for_each(|((total, _), own)| total.absorb(own, &mut row));
        absorbed.ok_or_else(|| Error::internal("The totals of a view are cut short."))
    }

    fn written(&self, group: &[Running]) -> Vec<u8> {
        let mut row = Vec::new();
        self.totals.iter().zip(group).for_each(|((total, _), own)| total.write(own, &mut row));
        row
    }

    fn row(&self, group: &Group) -> Option<Result<Vec<u8>, &'static str>> {
        let (mut row, mut each) = (Vec::new(), self.totals.iter().zip(group).skip(1));
        (group[0].count > 0)
            .then(|| each.try_for_each(|((total, _), own)| total.put_value(own, &mut row)).map(|()| row))
    }
}

impl Operator for Totals {
    fn describe(&self) -> [String; 2] {
        let names = self.totals[1..].iter().map(|(total, _)| match total {
            Total::Count => "count",
            Total::Sum(_) => "sum",
            Total::Variance { .. } => "variance",
            Total::First(_) => "first in order",
        });
        match names.collect::<Vec<_>>().join(", ") {
            names if names.is_empty() => ["distinct", "a count for each row"].map(str::to_owned),
            names => [names, "running values for each group".to_owned()],
        }
    }

    /// One event for each group and commit, whose row has its totals.
    fn events(&self, step: &Keyed, _: usize, rows: &Weighted) -> Result<RecordBatch> {
        let (key, mut columns) = rows.batch.columns().split_at(step.key.kinds.len());
        let orders = with_commits(&step.key.encode(key, rows.len())?, rows.commits.values());
        let (mut places, mut firsts) = (HashMap::with_capacity(rows.len().min(1024)), Vec::new());
        let mut place_of = |order| {
            *places.entry(order).or_insert_with(|| {
                firsts.push(order);
                firsts.len() - 1
            })
        };
        let groups: Vec<usize> = orders.iter().flatten().map(&mut place_of).collect();
        let (by, mut all) = (
            (&groups[..], &rows.weights.values()[..]),
            vec![vec![Running::default(); firsts.len()]; self.totals.len()],
        );
        groups.iter().zip(by.1).for_each(|(group, weight)| all[0][*group].count += weight);
        for ((total, codec), own) in self.totals.iter().zip(&mut all).skip(1) {
            let taken;
            (taken, columns) = columns.split_at(total.width());
            let values = &taken[0];
            if let Some(codec) = codec {
                let rows = codec.encode(taken, rows.len())?;
                groups.iter().enumerate().for_each(|(row, group)| own[*group].offer(rows.value(row)));
            } else if *total == Total::Count {
                each_value(values, by, own, |_, _, _| {});
            } else if let Some(floats) = values.as_primitive_opt::<Float64Type>() {
                let with_square = matches!(total, Total::Variance { .. });
                each_value(values, by, own, |own, row, weight| own.add_float(floats.value(row), weight, with_square));
            } else if let Some(wholes) = values.as_primitive_opt::<Int64Type>() {
                each_value(values, by, own, |own, row, weight| add_whole(own, wholes.value(row).into(), weight));
            } else {
                let decimals = values.as_primitive::<Decimal128Type>();
                each_value(values, by, own, |own, row, weight| add_whole(own, decimals.value(row), weight));
            }
        }
        let (mut written, mut row) = (BinaryBuilder::new(), Vec::new());
        for group in 0..firsts.len() {
            row.clear();
            self.totals.iter().zip(&all).for_each(|((total, _), own)| total.write(&own[group], &mut row));
            written.append_value(&row);
        }
        events::batch(
            BinaryArray::from_iter_values(&firsts),
            written.finish(),
            Int64Array::from_value(1, firsts.len()),
            0,
        )
    }

    fn sum_up(&self, events: &[Event]) -> Result<Vec<u8>> {
        let mut group = vec![Running::default(); self.totals.len()];
        events.iter().try_for_each(|event| self.absorb(&mut group, event.row)).map(|()| self.written(&group))
    }

    fn apply(&self, key: &[u8], events: &mut Vec<Event>, indexes: &mut [Index], output: &mut Output) -> Result<()> {
        let (mut group, mut old) = (vec![Running::default(); self.totals.len()], None);
        indexes[0].each_row(key, |row, _| {
            old = Some(row.to_vec());
            self.absorb(&mut group, row).map(|()| false)
        })?;
        let mut before = self.row(&group);
        for events in events.chunk_by(|one, other| one.commit == other.commit) {
            events.iter().try_for_each(|event| self.absorb(&mut group, event.row))?;
            let after = self.row(&group);
            for (version, weight) in [(&before, -1), (&after, 1)].into_iter().filter(|_| before != after) {
                match version {
                    Some(Ok(row)) => output.give(&[key, row], events[0].commit, weight)?,
                    Some(Err(kind)) => output.fail(
                        &format!("Arithmetic overflow: a sum does not fit {kind}."),
                        events[0].commit,
                        weight,
                    )?,
                    None => {}
                }
            }
            before = after;
        }
        // Within a commit, a group can have no rows and yet a sum.
        let is_needed =
            |new: &Vec<u8>| group[0].count != 0 || *new != self.written(&vec![Running::default(); group.len()]);
        let mut entries = [(old, -1), (Some(self.written(&group)).filter(is_needed), 1)];
        entries.sort_unstable();
        entries.iter().try_for_each(|(row, weight)| row.iter().try_for_each(|row| indexes[0].add(key, row, *weight)))
    }
}
