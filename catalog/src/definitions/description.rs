//! What the open formats say of a table's columns and comments, and since when.

use super::{Commented, Definitions};
use crate::model::column::Column;
use crate::model::ids::{CommitId, TableId};
use crate::model::published::Description;

impl Definitions {
    /// `columns` are the table's at that commit, under the field ids of some format.
    pub(crate) fn describe(&self, table: TableId, columns: &[Column], at: CommitId) -> Description {
        let comment = |on: Commented| self.comment(&on, at).map(str::to_owned);
        let of_column = |column: &Column| Some((column.id, comment(Commented::Column(table, column.name.clone()))?));
        Description {
            columns: columns.iter().map(Column::published).collect(),
            comment: comment(Commented::Table(table)),
            column_comments: columns.iter().filter_map(of_column).collect(),
        }
    }

    /// The last commit after which a table is published again though it wrote nothing to it: a comment, or an upgrade.
    pub(crate) fn last_described(&self, table: TableId) -> CommitId {
        let columns = self.comments.range(Commented::Column(table, String::new())..);
        let columns = columns.take_while(|(on, _)| matches!(on, Commented::Column(own, _) if *own == table));
        let all = columns.map(|(_, texts)| texts).chain(self.comments.get(&Commented::Table(table)));
        all.filter_map(|texts| Some(texts.0.last()?.0)).fold(self.last_upgrade(), CommitId::max)
    }
}
