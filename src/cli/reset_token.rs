//! `asofdb reset-token`.

use asofdb_catalog::disk::{ADMIN_TOKEN_FILE, is_in_use};
use asofdb_catalog::model::rights::ADMIN;
use clap::Args;

use super::client::{Client, finish};
use super::{DataFolder, Result};
use crate::server::Server;

#[derive(Args)]
pub(crate) struct ResetToken {
    #[command(flatten)]
    folder: DataFolder,
}

impl ResetToken {
    /// It asks for no token, since whoever can open the folder can read and change all of it already.
    pub(super) async fn run(self) -> Result<()> {
        let data = self.folder.data.clone();
        if !self.folder.has_database() {
            return Err(format!("{} holds no database. Name the data folder with --data.", data.display()).into());
        }
        if is_in_use(&data) {
            return Err(
                format!("{} is in use. Stop the server, reset the token, and start it again.", data.display()).into()
            );
        }
        let server = Server::start(self.folder.private_server()?).await?;
        let mut client = Client::of(&server).await?;
        let outcome = async {
            let token = client.first_value(&format!("ALTER PERSON {ADMIN} ROTATE TOKEN")).await?;
            server.engine.store().logins().write_admin_token_file(&token)?;
            println!("The new token of {ADMIN} is in {}.", data.join(ADMIN_TOKEN_FILE).display());
            Ok(())
        };
        finish(outcome.await, client, Some(server)).await
    }
}
