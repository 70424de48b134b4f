//! `asofdb backup`.

use std::path::PathBuf;

use asofdb_catalog::backup::receive::{BackedUp, BackupFolder};
use clap::Args;
use futures::TryStreamExt;
use indicatif::HumanBytes;
use tokio::task::block_in_place;

use super::Result;
use super::client::{Target, URL_HELP};
use super::output::{bytes_progress, count};
use crate::flight::BACKUP_ACTION;

#[derive(Args)]
#[command(mut_arg("url", |url| url.help(URL_HELP)))]
pub(crate) struct Backup {
    /// An empty folder, or an earlier backup to bring up to date
    #[arg(value_name = "DIR")]
    destination: PathBuf,
    #[command(flatten)]
    target: Target,
}

impl Backup {
    pub(super) async fn run(self) -> Result<()> {
        let mut client = self.target.connect_to_running().await?;
        let (mut folder, request) = BackupFolder::open(&self.destination).await?;
        let (mut messages, progress) =
            (client.action_results(BACKUP_ACTION, serde_json::to_vec(&request)?).await?, bytes_progress(0)?);
        while let Some(message) = messages.try_next().await? {
            let (bytes, total) = block_in_place(|| folder.take(&message))?;
            progress.set_length(total);
            progress.inc(bytes);
        }
        progress.finish_and_clear();
        let BackedUp { commit, hash, files, fetched_files, fetched_bytes, removed_files } =
            block_in_place(|| folder.finish())?;
        eprintln!(
            "Backed up {} in {}: fetched {fetched_files} ({}), and removed {removed_files}.",
            count(commit.0, "commit"),
            count(files, "file"),
            HumanBytes(fetched_bytes)
        );
        println!("{commit}:{hash}");
        Ok(())
    }
}
