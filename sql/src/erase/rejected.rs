//! What an erasure takes from the records that sources could not read.

use std::sync::Arc;

use arrow::array::Array;
use asofdb_catalog::model::conform::bytes_of;
use asofdb_catalog::model::error::Result;
use asofdb_catalog::model::ids::TableId;
use serde_json::Value;

use super::Erasing;
use super::needles::Matcher;
use super::proposals::texts;
use super::search::places;
use crate::context::Context;
use crate::decision_trail::tables::each_batch;

/// A cause may quote a value.
const CONTENTS: [&str; 4] = ["_key", "value", "headers", "cause"];

fn may_name_one(text: &str, matcher: &Matcher) -> bool {
    // JSON can spell any letter by its number.
    let respelled = || serde_json::from_str::<Value>(text).ok().map(|json| json.to_string());
    matcher.may_be_in(text)
        || (text.contains("\\u") && respelled().is_some_and(|text| matcher.may_be_in(&text)))
        || (text.starts_with("\\x") && bytes_of(text).is_some_and(|bytes| matcher.may_be_among(&bytes)))
}

impl Erasing {
    /// A record that names an erased text keeps only its place.
    pub(super) async fn erase_rejected(
        &mut self,
        context: &Arc<Context>,
        matcher: &Matcher,
        reason: &str,
    ) -> Result<()> {
        if self.named.iter().all(|table| table.is_trail()) {
            return Ok(());
        }
        let (at, mut rows) = (context.store().head().commit, Vec::new());
        let sql = format!("SELECT _commit, _seq, {} FROM system.rejected", CONTENTS.join(", "));
        each_batch(context, &sql, at, |batch| {
            let contents = texts::<{ CONTENTS.len() }>(&batch, 2)?;
            let is_hit =
                |row: usize| contents.iter().any(|own| own.is_valid(row) && may_name_one(own.value(row), matcher));
            let hits = places(&batch).enumerate().filter(|(row, _)| is_hit(*row)).map(|(_, place)| place);
            rows.extend(hits.filter(|place| !self.is_picked(TableId::REJECTED, place)));
            Ok(())
        })
        .await?;
        rows.sort_unstable();
        self.erase_first(context, (TableId::REJECTED, rows), CONTENTS.map(|name| (name, None)).into(), (reason, at))
    }
}
