//! Small transactions that need nothing but their own rows. Many are converted and sent together, and each is still one commit.

use std::collections::BTreeMap;

use arrow::array::TimestampMicrosecondArray;
use asofdb_catalog::commit::Change;
use asofdb_catalog::model::error::Result;
use asofdb_catalog::register::series::{SeriesRows, Stretch};

use super::pending::Pending;
use super::pgoutput::{Cell, Lsn, RowChange, Stamp};
use super::stream::Routes;

/// What a commit takes while it is under way, beyond its rows.
pub(super) const COMMIT_BYTES: usize = 2 << 10;

pub(super) struct Small {
    pub stamp: Stamp,
    pub end: Lsn,
    /// Those of followed tables, by table and then in their own order.
    pub rows: Vec<(u32, RowChange)>,
}

#[derive(Default)]
pub(super) struct Series {
    pub transactions: Vec<Small>,
    pub bytes: usize,
}

impl RowChange {
    /// The memory that it takes. `None` if it leaves out a value.
    pub(super) fn whole_bytes(&self) -> Option<usize> {
        let cells = self.old.iter().chain(&self.new).flatten();
        cells
            .map(|cell| (*cell != Cell::Unchanged).then(|| size_of::<Cell>() + cell.text().map_or(0, <[u8]>::len)))
            .sum()
    }
}

impl Series {
    /// `None` if a value does not fit its column.
    pub(super) fn changes(&self, routes: &Routes) -> Result<Option<Vec<Change>>> {
        let (mut tables, mut times) = (BTreeMap::<u32, (Pending, Vec<Stretch>)>::new(), Vec::new());
        for Small { stamp, rows, .. } in self.transactions.iter().filter(|own| !own.rows.is_empty()) {
            let (commit, mut next_seq) = (times.len(), 0);
            times.push(stamp.time.0);
            for alike in rows.chunk_by(|a, b| a.0 == b.0) {
                let Some(Some(route)) = routes.get(&alike[0].0) else { return Ok(None) };
                let (pending, stretches) =
                    tables.entry(alike[0].0).or_insert_with(|| (Pending::new(route.clone()), Vec::new()));
                let before = pending.row_count();
                alike.iter().try_for_each(|(_, change)| pending.push(change.clone()).map(drop))?;
                let count = pending.row_count() - before;
                stretches.push(Stretch { commit, first_seq: next_seq, count });
                next_seq += count as i64;
            }
        }
        let mut all = Vec::new();
        for (pending, stretches) in tables.into_values() {
            let Ok(columns) = pending.parsed()? else { return Ok(None) };
            let times = stretches.iter().flat_map(|own| std::iter::repeat_n(times[own.commit], own.count));
            let columns = pending.route.stored(
                &columns,
                pending.operations(),
                TimestampMicrosecondArray::from_iter_values(times),
            );
            all.push(SeriesRows::new(pending.route.register.clone(), columns, &stretches)?);
        }
        Ok(Some((!all.is_empty()).then_some(Change::Series(times.len(), all)).into_iter().collect()))
    }
}
