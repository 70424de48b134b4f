//! Replaces the published files that other engines cannot take as they are. Those from before a register was exposed to
//! Hudi get new names. Those of format 1 that lack their stand-in types are written again.

use std::sync::Arc;

use tokio::task::spawn_blocking;

use super::Register;
use super::data_file::DataFile;
use super::hudi::instant::Instant;
use super::output::{ALL_COMMITS, Output};
use super::publish::RegisterContext;
use crate::definitions::Head;
use crate::model::clock::Timestamp;
use crate::model::error::Result;
use crate::model::formats::Format;
use crate::model::ids::CommitId;
use crate::model::published::need_stand_ins;

impl Register {
    pub(super) fn lacks_stand_ins(&self, data: &DataFile) -> bool {
        !data.summary.has_stand_ins
            && self.definition(data.summary.revision).is_ok_and(|own| need_stand_ins(&own.columns))
    }

    pub(crate) fn needs_refit(&self) -> bool {
        !self.files_to_refit().is_empty()
    }

    fn files_to_refit(&self) -> Vec<Arc<DataFile>> {
        let (mut files, is_hudi) = {
            let contents = self.contents.lock();
            let is_hudi = contents.definitions.last().is_some_and(|last| last.formats().contains(&Format::Hudi));
            if !is_hudi && !contents.definitions.iter().any(|own| need_stand_ins(&own.columns)) {
                return Vec::new();
            }
            (contents.files_that_count(CommitId::LATEST), is_hudi)
        };
        files.retain(|data| self.lacks_stand_ins(data) || (is_hudi && Instant::of_file(&data.file.relative).is_none()));
        files
    }

    /// They are all replaced in one snapshot. The caller shares the past.
    pub(crate) async fn refit(
        self: &Arc<Self>,
        head: impl Fn() -> (Head, Timestamp),
        context: &RegisterContext,
    ) -> Result<()> {
        let _upkeep = self.upkeep.lock().await;
        context.log.settle().await?;
        let (register, output, removed) = (self.clone(), Output::new(context, self)?, self.files_to_refit());
        if removed.is_empty() {
            return Ok(());
        }
        let files = removed.clone();
        let write = move || {
            let each = files.iter().map(|data| match register.lacks_stand_ins(data) {
                true => output.copy_part(&register, data, ALL_COMMITS),
                false => output.link(data).map(Some),
            });
            each.filter_map(Result::transpose).collect::<Result<_>>()
        };
        self.replace_files(removed, spawn_blocking(write).await??, head, context).await
    }
}
