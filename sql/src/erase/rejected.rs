//! What an erasure takes from the records that sources could not read, and from the access log.

use std::sync::Arc;

use arrow::array::Array;
use asofdb_catalog::model::conform::bytes_of;
use asofdb_catalog::model::error::Result;
use asofdb_catalog::model::ids::TableId;

use super::Erasing;
use super::needles::Matcher;
use super::proposals::texts;
use super::search::places;
use crate::context::Context;
use crate::decision_trail::tables::{each_batch, register};

/// A cause may quote a value.
pub(super) const REJECTED: (TableId, [&str; 4]) = (TableId::REJECTED, ["_key", "value", "headers", "cause"]);
pub(super) const ACCESS_LOG: (TableId, [&str; 3]) = (TableId::ACCESS_LOG, ["sql", "message", "verified_identity"]);

fn may_name_one(text: &str, matcher: &Matcher) -> bool {
    match text.starts_with("\\x").then(|| bytes_of(text)).flatten() {
        Some(bytes) => {
            matcher.may_be_among(&bytes) || matcher.may_be_among(unescaped(&String::from_utf8_lossy(&bytes)).as_bytes())
        }
        None => matcher.may_be_in(text) || matcher.may_be_in(&unescaped(text)),
    }
}

/// A text without JSON's escapes, however often it was put into a JSON string. It need not be whole JSON.
fn unescaped(text: &str) -> String {
    let mut parts = text.split('\\');
    let mut units: Vec<u16> = parts.next().unwrap_or_default().encode_utf16().collect();
    for part in parts {
        let numbered = part.strip_prefix('u').and_then(|rest| u16::from_str_radix(rest.get(..4)?, 16).ok());
        let (unit, length) = match (numbered, part.as_bytes().first()) {
            (Some(unit), _) => (Some(unit), "u0000".len()),
            (_, Some(b'n')) => (Some(b'\n'.into()), 1),
            (_, Some(b'r')) => (Some(b'\r'.into()), 1),
            (_, Some(b't')) => (Some(b'\t'.into()), 1),
            _ => (None, 0),
        };
        units.extend(unit.into_iter().chain(part[length..].encode_utf16()));
    }
    String::from_utf16_lossy(&units)
}

impl Erasing {
    /// A row that names an erased text in one of these columns loses them all.
    pub(super) async fn erase_naming<const COUNT: usize>(
        &mut self,
        context: &Arc<Context>,
        (table, columns): (TableId, [&str; COUNT]),
        matcher: &Matcher,
        reason: &str,
    ) -> Result<()> {
        if self.named.iter().all(|table| table.is_trail()) {
            return Ok(());
        }
        let (at, mut rows) = (context.store().head().commit, Vec::new());
        let sql = format!("SELECT _commit, _seq, {} FROM {}", columns.join(", "), register(context, table)?.name);
        each_batch(context, &sql, at, |batch| {
            let contents = texts::<COUNT>(&batch, 2)?;
            let is_hit =
                |row: usize| contents.iter().any(|own| own.is_valid(row) && may_name_one(own.value(row), matcher));
            let hits = places(&batch).enumerate().filter(|(row, _)| is_hit(*row)).map(|(_, place)| place);
            rows.extend(hits.filter(|place| !self.is_picked(table, place)));
            Ok(())
        })
        .await?;
        rows.sort_unstable();
        self.erase_first(context, (table, rows), columns.map(|name| (name, None)).into(), (reason, at))
    }
}
