//! Sends a result as it is worked out, in as many goes as the client likes.

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_sql::engine::Engine;
use asofdb_sql::engine::results::{Clearance, Part, Query};
use asofdb_sql::parse::Statement;
use asofdb_sql::semantics::postgres::{PostgresType, oid};
use asofdb_sql::session::{Caller, Setting};
use bytes::BufMut;
use futures::TryStreamExt;
use futures::stream::BoxStream;

use super::connection::Connection;
use super::errors::OTHER_COLUMNS;
use super::values::Cells;
use super::wire::{malformed, put_text};

/// So many rows are turned into the wire's form at a time.
const PIECE_ROWS: usize = 2048;
/// A value of each can be sent as any later one.
const WIDENING: [u32; 6] = [oid::INT2, oid::INT4, oid::INT8, oid::NUMERIC, oid::FLOAT4, oid::FLOAT8];

type PutRow<'a> = &'a (dyn Fn(&[Cells], usize, &mut Vec<u8>) + Sync);

#[derive(Clone)]
pub(super) struct Column {
    pub name: String,
    pub kind: PostgresType,
    /// In the query's result.
    place: usize,
}

/// A result that is not all sent.
pub(super) struct Rows {
    pub columns: Vec<Column>,
    tag: String,
    zone: String,
    is_subscription: bool,
    /// It starts with its first fetch, so that a cursor which waits holds no turn.
    query: Option<Query>,
    parts: Option<BoxStream<'static, Result<Part>>>,
    rest: Option<RecordBatch>,
    clearance: Option<Clearance>,
}

pub(super) fn columns_of(schema: &Schema, statement: &Statement) -> Vec<Column> {
    let each = schema.fields().iter().zip(statement.postgres_names(schema)).enumerate();
    each.map(|(place, (own, name))| Column { name, kind: PostgresType::of(own.data_type()), place }).collect()
}

/// No format means text, and one is for all.
pub(super) fn is_binary(formats: &[i16], place: usize) -> bool {
    formats.get(place).or(formats.first()) == Some(&1)
}

pub(super) fn zone_of(caller: &Caller) -> String {
    caller.show(Setting::TimeZone).unwrap_or_default()
}

impl Rows {
    pub(super) fn new(query: Query, statement: &Statement, caller: &Caller) -> Result<Self> {
        let (columns, is_subscription) = (columns_of(&query.schema(), statement), query.is_subscription());
        if columns.len() > i16::MAX as usize {
            return Err(Error::exhausted(format!("A result may have {} columns.", i16::MAX)));
        }
        let (tag, zone) = (statement.tag(), zone_of(caller));
        Ok(Self { columns, tag, zone, is_subscription, query: Some(query), parts: None, rest: None, clearance: None })
    }

    pub(super) fn tag(&self, count: u64) -> String {
        if self.tag == "SELECT" { format!("SELECT {count}") } else { self.tag.clone() }
    }

    pub(super) fn is_over(&self) -> bool {
        self.query.is_none() && self.parts.is_none() && self.rest.is_none()
    }

    pub(super) fn is_subscription(&self) -> bool {
        self.is_subscription
    }

    /// Sends its values in the types that the client expects. A parameter's value can show a type that its use did not.
    pub(super) fn keep_to(&mut self, announced: Option<Vec<Column>>) -> Result<&mut Self> {
        let Some(announced) = announced else { return Ok(self) };
        let fits = |(own, told): (&Column, &Column)| {
            let [from, to] = [own, told].map(|column| column.kind.plain.oid);
            let [narrow, wide] = [from, to].map(|oid| WIDENING.iter().position(|own| *own == oid));
            let is_wider = narrow.zip(wide).is_some_and(|(narrow, wide)| narrow <= wide);
            own.name == told.name
                && (own.kind.is_array == told.kind.is_array && (from == to || is_wider)
                    || [own, told].iter().any(|column| column.kind.oid() == oid::TEXT))
        };
        if self.columns.len() != announced.len() || !self.columns.iter().zip(&announced).all(fits) {
            return Err(Error::unsupported(OTHER_COLUMNS));
        }
        self.columns = announced;
        Ok(self)
    }
}

impl Connection {
    pub(super) fn describe_rows(&mut self, columns: &[Column], formats: &[i16]) -> Result<()> {
        if ![0, 1, columns.len()].contains(&formats.len()) {
            return Err(malformed("it gives formats for other columns than the result has"));
        }
        self.wire.send(b'T', |out| {
            out.put_u16(columns.len() as u16);
            for (place, Column { name, kind, .. }) in columns.iter().enumerate() {
                put_text(out, name);
                // It names no table and no column that it comes from.
                out.put_bytes(0, 6);
                out.put_u32(kind.oid());
                out.put_i16(kind.length());
                out.put_i32(kind.modifier);
                out.put_i16(is_binary(formats, place).into());
            }
        });
        Ok(())
    }

    /// Gives how many it has sent. See `stream_rows` for `limit`.
    pub(super) async fn send_rows(
        &mut self,
        rows: &mut Rows,
        formats: &[i16],
        limit: Option<(u64, bool)>,
    ) -> Result<u64> {
        self.stream_rows(rows, formats, limit, Some((b'D', &put_binary_row))).await
    }

    /// `limit` is the most rows to take, and whether a subscription stops sooner once it has given some.
    /// `message` is the tag of each row's message, and what writes its body. Without it, the rows are passed over.
    pub(super) async fn stream_rows(
        &mut self,
        rows: &mut Rows,
        formats: &[i16],
        limit: Option<(u64, bool)>,
        message: Option<(u8, PutRow<'_>)>,
    ) -> Result<u64> {
        Engine::check_transaction(&self.session)?;
        let ((count_max, stops_sooner), mut count) = (limit.unwrap_or((u64::MAX, false)), 0);
        if let Some(query) = rows.query.take() {
            rows.clearance = query.clearance();
            rows.parts = Some(query.run()?);
        }
        while count < count_max {
            let Some(batch) = rows.rest.take() else {
                if rows.is_subscription {
                    self.wire.flush().await?;
                }
                let Some(parts) = rows.parts.as_mut().filter(|_| !(rows.is_subscription && stops_sooner && count > 0))
                else {
                    break;
                };
                let part = tokio::select! {
                    biased;
                    reason = self.watch.interruption() => Err(reason),
                    reason = self.watch.stopped(), if rows.is_subscription => Err(reason),
                    part = parts.try_next() => part,
                    reason = tokio::task::unconstrained(self.wire.until_closed()) => Err(reason),
                };
                rows.rest = part?.map(|part| part.rows);
                rows.parts.take_if(|_| rows.rest.is_none());
                continue;
            };
            rows.clearance.iter().try_for_each(Clearance::check)?;
            let length = (count_max - count).min(batch.num_rows().min(PIECE_ROWS) as u64) as usize;
            rows.rest = Some(batch.slice(length, batch.num_rows() - length)).filter(|rest| rest.num_rows() > 0);
            count += length as u64;
            let Some((tag, put_row)) = message else { continue };
            let each = rows.columns.iter().enumerate().map(|(place, column)| {
                Cells::of(
                    &batch.column(column.place).slice(0, length),
                    column.kind,
                    is_binary(formats, place),
                    &rows.zone,
                )
            });
            let cells = each.collect::<Result<Vec<_>>>()?;
            for row in 0..length {
                self.wire.send(tag, |out| put_row(&cells, row, out));
                if self.wire.is_full() {
                    self.wire.flush().await?;
                }
            }
        }
        Ok(count)
    }
}

/// A count, and each value after its length. A `DataRow` and a row of a binary `COPY` are both so.
pub(super) fn put_binary_row(cells: &[Cells], row: usize, out: &mut Vec<u8>) {
    out.put_u16(cells.len() as u16);
    for value in cells.iter().map(|column| column.get(row)) {
        out.put_i32(value.map_or(-1, |bytes| bytes.len() as i32));
        out.extend_from_slice(value.unwrap_or_default());
    }
}
