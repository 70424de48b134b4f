//! An erasure from a source's register must leave its table as the source has it, or the next copy would undo it.

use arrow::array::AsArray;
use arrow::datatypes::Int64Type;
use asofdb_catalog::definitions::source::OPERATION_COLUMN;
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::table::quoted_name;
use asofdb_catalog::register::erase::RowErasure;

use super::search::Search;
use crate::write::followed::REMOVALS;

impl Search<'_> {
    /// Refuses to change what a key's last event says, and to part the events of a key from the one that removed it.
    pub(super) async fn check_is_not_current(&self, erasure: &RowErasure) -> Result<()> {
        let Some((source, followed)) =
            self.definitions.source_of(self.table.id).filter(|(_, own)| !own.is_register_only)
        else {
            return Ok(());
        };
        let (register, name) = (self.definitions.live(self.table.id)?, &self.table.name);
        let quoted = |id| Some(quoted_name(&register.column_by_id(id)?.name));
        let key: Vec<_> = followed.key.iter().map(|place| followed.fields[*place]).collect();
        let is_structural =
            |id| key.contains(id) || register.column_by_id(*id).is_some_and(|own| own.name == OPERATION_COLUMN);
        let is_whole = erasure.replacements.is_empty() || erasure.replacements.iter().any(|(id, _)| is_structural(id));
        let current = erasure.replacements.iter().filter(|(id, _)| followed.fields.contains(id));
        let changes = current.filter_map(|(id, value)| match value.is_none() {
            true => Some(format!(" OR {} IS NOT NULL", quoted(*id)?)),
            false => Some(" OR true".to_owned()),
        });
        let changes = if is_whole { " OR true".to_owned() } else { changes.collect() };
        let (key, removals) =
            (key.into_iter().filter_map(quoted).collect::<Vec<_>>().join(", "), REMOVALS.join("', '"));
        let sql = format!(
            "SELECT count(*) FROM (
               SELECT *, row_number() OVER (PARTITION BY {key} ORDER BY _commit DESC, _seq DESC) = 1 AS _is_last,
                      bool_and(_is_picked) OVER (PARTITION BY {key}) AS _are_all_picked,
                      bool_or(_is_picked) OVER (PARTITION BY {key}) AS _is_any_picked
               FROM (SELECT *, (_commit, _seq) IN ({picked}) AS _is_picked FROM {table} VERSION AS OF {head} WHERE _commit > {since}))
             WHERE _is_last AND CASE WHEN {OPERATION_COLUMN} IN ('{removals}') THEN {is_whole} AND _is_picked AND NOT _are_all_picked
                                     ELSE _is_picked AND (false{changes}) END
                OR _is_last AND {rekeys} AND _is_any_picked AND NOT _are_all_picked",
            picked = self.sql(),
            table = name.qualified(),
            head = self.context.store().head().commit,
            since = followed.keyed_since,
            rekeys = is_whole && !erasure.replacements.is_empty(),
        );
        let mut count = 0;
        self.run(&sql, |batch| {
            count += batch.column(0).as_primitive::<Int64Type>().values().iter().sum::<i64>();
            Ok(())
        })
        .await?;
        if count == 0 {
            return Ok(());
        }
        let message = format!(
            "This would change how {count} of the rows of {name} stand, which follows the source {source}, and its next copy would undo that. Change or delete them at the source first, and then erase what they were."
        );
        Err(Error::new(ErrorKind::Precondition, message))
    }
}
