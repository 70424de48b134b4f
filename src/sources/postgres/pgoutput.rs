//! The messages of logical replication, in version 1 of `pgoutput`, with values as text.

use std::fmt;
use std::str::FromStr;

use asofdb_catalog::model::clock::Timestamp;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::table::TableName;
use bytes::{Buf, BufMut, Bytes};

use super::connection::garbled;

/// PostgreSQL counts from 2000.
const EPOCH_MICROS: i64 = 946_684_800_000_000;

/// A place in the write-ahead log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Lsn(pub u64);

impl fmt::Display for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:X}/{:X}", self.0 >> 32, self.0 as u32)
    }
}

impl FromStr for Lsn {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let half = |digits| u32::from_str_radix(digits, 16).ok().map(u64::from);
        text.split_once('/').and_then(|(high, low)| Some(Self(half(high)? << 32 | half(low)?))).ok_or_else(garbled)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Cell {
    Null,
    /// A large value that an update left alone.
    Unchanged,
    Text(Bytes),
}

impl Cell {
    pub(super) fn text(&self) -> Option<&[u8]> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }
}

#[derive(Debug)]
pub(super) struct RelationColumn {
    /// An update or a delete sends its old value.
    pub is_identity: bool,
    pub name: String,
    pub type_oid: u32,
    pub modifier: i32,
}

/// A table as it was when the rows that follow were written.
#[derive(Debug)]
pub(super) struct Relation {
    pub oid: u32,
    pub name: TableName,
    pub is_identity_full: bool,
    pub columns: Vec<RelationColumn>,
}

/// An insert has only `new`, and a delete only `old`.
#[derive(Clone, Debug)]
pub(super) struct RowChange {
    pub old: Option<Vec<Cell>>,
    pub new: Option<Vec<Cell>>,
    pub is_update: bool,
}

/// What tells a transaction from all others.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Stamp {
    pub commit_at: Lsn,
    pub time: Timestamp,
}

#[derive(Debug)]
pub(super) enum Event {
    /// Every transaction that committed before this has been sent.
    Reached(Lsn),
    /// With the number of the transaction.
    Begin(Stamp, u32),
    Commit {
        end: Lsn,
    },
    Relation(Relation),
    /// `None` if it is too large to read.
    Row(u32, Option<RowChange>),
    Truncate(Vec<u32>),
    Other,
}

fn name(body: &mut Bytes) -> Option<String> {
    let text = body.split_to(body.iter().position(|byte| *byte == 0)?);
    body.advance(1);
    String::from_utf8(text.into()).ok()
}

fn cells(body: &mut Bytes) -> Option<Vec<Cell>> {
    let count = body.try_get_u16().ok()?;
    let mut cells = Vec::with_capacity(count.into());
    for _ in 0..count {
        cells.push(match body.try_get_u8().ok()? {
            b'n' => Cell::Null,
            b'u' => Cell::Unchanged,
            b't' => {
                let length = body.try_get_u32().ok()? as usize;
                Cell::Text((length <= body.len()).then(|| body.split_to(length))?)
            }
            _ => return None,
        });
    }
    Some(cells)
}

fn row_change(body: &mut Bytes, is_update: bool) -> Option<RowChange> {
    let mut change = RowChange { old: None, new: None, is_update };
    while let Ok(part) = body.try_get_u8() {
        *(if part == b'N' { &mut change.new } else { &mut change.old }) = Some(cells(body)?);
    }
    Some(change)
}

fn relation(body: &mut Bytes) -> Option<Relation> {
    let (oid, table) = (body.try_get_u32().ok()?, TableName { schema: name(body)?, table: name(body)? });
    let is_identity_full = body.try_get_u8().ok()? == b'f';
    let columns = (0..body.try_get_u16().ok()?).map(|_| {
        Some(RelationColumn {
            is_identity: body.try_get_u8().ok()? & 1 == 1,
            name: name(body)?,
            type_oid: body.try_get_u32().ok()?,
            modifier: body.try_get_i32().ok()?,
        })
    });
    Some(Relation { oid, name: table, is_identity_full, columns: columns.collect::<Option<_>>()? })
}

impl Event {
    /// `None` if it is garbled.
    pub(super) fn parse(mut body: Bytes, is_cut: bool) -> Option<Self> {
        let lsn = |body: &mut Bytes| body.try_get_u64().ok().map(Lsn);
        if body.try_get_u8().ok()? == b'k' {
            return lsn(&mut body).map(Self::Reached);
        }
        // Two places in the log, and the time of sending.
        body = body.get(24..).map(|rest| body.slice_ref(rest))?;
        Some(match body.try_get_u8().ok()? {
            b'B' => {
                let (commit_at, micros) = (lsn(&mut body)?, body.try_get_i64().ok()?);
                let time = Timestamp(micros.checked_add(EPOCH_MICROS)?);
                Self::Begin(Stamp { commit_at, time }, body.try_get_u32().ok()?)
            }
            b'C' => Self::Commit { end: Lsn(body.get(9..)?.try_get_u64().ok()?) },
            b'R' => Self::Relation(relation(&mut body)?),
            b'I' | b'U' | b'D' if is_cut => Self::Row(body.try_get_u32().ok()?, None),
            tag @ (b'I' | b'U' | b'D') => {
                Self::Row(body.try_get_u32().ok()?, Some(row_change(&mut body, tag == b'U')?))
            }
            b'T' => {
                let (count, _flags) = (body.try_get_u32().ok()?, body.try_get_u8().ok()?);
                Self::Truncate((0..count).map(|_| body.try_get_u32().ok()).collect::<Option<_>>()?)
            }
            _ => Self::Other,
        })
    }
}

/// Tells the source that it need not keep its log before `durable`, and asks how far it has sent.
pub(super) fn status(durable: Lsn, now: Timestamp) -> Vec<u8> {
    let mut bytes = vec![b'r'];
    [durable.0; 3].into_iter().for_each(|place| bytes.put_u64(place));
    bytes.put_i64(now.0 - EPOCH_MICROS);
    bytes.put_u8(1);
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_that_ends_early_is_garbled() {
        let mut whole = [b"w".as_slice(), &[0; 24], b"U\0\0\0\x07K\0\x01t\0\0\0\x011N\0\x02t\0\0\0\x012u"].concat();
        let Some(Event::Row(7, Some(RowChange { old: Some(old), new: Some(new), .. }))) =
            Event::parse(whole.clone().into(), false)
        else {
            panic!("it is no update");
        };
        assert_eq!((old, new), (vec![Cell::Text("1".into())], vec![Cell::Text("2".into()), Cell::Unchanged]));
        while whole.pop().is_some() {
            let parsed = Event::parse(whole.clone().into(), false);
            assert!(!matches!(parsed, Some(Event::Row(_, Some(RowChange { new: Some(_), .. })))), "{whole:?}");
        }
    }

    #[test]
    fn a_place_in_the_log_is_written_as_postgres_writes_it() {
        assert_eq!("16/B374D848".parse::<Lsn>().unwrap(), Lsn(0x16_B374_D848));
        assert_eq!(Lsn(0x16_0000_00A8).to_string(), "16/A8");
    }
}
