//! `asofdb restore`.

use std::path::PathBuf;

use clap::Args;
use indicatif::ProgressBar;

use super::output::count;
use super::{DataFolder, Result};

#[derive(Args)]
pub(crate) struct Restore {
    /// A folder that asofdb backup has made. It stays as it is
    #[arg(value_name = "BACKUP")]
    backup: PathBuf,
    #[command(flatten)]
    folder: DataFolder,
}

impl Restore {
    pub(super) async fn run(self) -> Result<()> {
        let (placement, limits, progress) =
            (self.folder.placement()?, self.folder.limits.build()?, ProgressBar::new(0));
        let show = |done: usize, all: usize| {
            progress.set_length(all as u64);
            progress.set_position(done as u64);
        };
        let (commit, hash, files) =
            asofdb_catalog::backup::restore::restore(&self.backup, (&self.folder.data, &placement, &limits), show)
                .await?;
        progress.finish_and_clear();
        eprintln!(
            "Restored {} and {}. Its tokens are those of the backup.",
            count(commit.0, "commit"),
            count(files, "file")
        );
        println!("{commit}:{hash}");
        Ok(())
    }
}
