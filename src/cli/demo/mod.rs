//! `asofdb demo`.

use std::collections::HashMap;
use std::io::{Write, stdout};
use std::path::PathBuf;

use asofdb_catalog::disk::ADMIN_TOKEN_FILE;
use asofdb_catalog::log::placement::Placement;
use asofdb_catalog::model::ids::CommitId;
use asofdb_catalog::model::rights::ADMIN;
use asofdb_sql::parse::script::split_script;
use clap::Args;

use super::client::{Client, finish};
use super::output::{Format, print};
use super::serve::stop_signal;
use super::{LimitFlags, Ports, Result};
use crate::server::{Server, ServerOptions};
use crate::spreadsheet::csv::Csv;

const CREDIT: &str = include_str!("../../../examples/credit.sql");
const STOCK: &str = include_str!("../../../examples/stock.sql");
const RELEASING: &str = include_str!("../../../examples/releasing.sql");
/// In these, a comment such as `-- As anna:` changes who sends the statements.
const LOOP: &str = include_str!("loop.sql");
const LEFT_OPEN: &str = include_str!("left_open.sql");

#[derive(Args)]
pub(crate) struct Demo {
    /// Keep the data in this new folder, not in a temporary one
    #[arg(long, env = "ASOFDB_DATA", value_name = "DIR")]
    data: Option<PathBuf>,
    /// Keep the server up afterwards, and print how to connect
    #[arg(long, env = "ASOFDB_SERVE")]
    serve: bool,
    #[command(flatten)]
    ports: Ports,
    #[command(flatten)]
    limits: LimitFlags,
}

impl Demo {
    pub(super) async fn run(self) -> Result<()> {
        let (stop, temporary) = (stop_signal()?, tempfile::Builder::new().prefix("asofdb-demo-").tempdir()?);
        let data = self.data.unwrap_or_else(|| temporary.path().to_owned());
        let private = ServerOptions::private(data, Placement::default(), self.limits.build()?);
        let options = if self.serve { self.ports.open_up(private)? } else { private };
        let server = Server::start(options).await?;
        let client = Client::of(&server).await?;
        let outcome = async {
            let store = server.engine.store();
            if store.head().commit >= CommitId::FIRST {
                return Err(format!(
                    "{} already holds a database. Give the demo a new folder.",
                    store.folder().display()
                )
                .into());
            }
            let mut stage = Stage { server: &server, client: client.clone(), cast: HashMap::new() };
            stage.play_stories().await?;
            if self.serve {
                stage.play(LEFT_OPEN).await?;
                print_how_to_connect(&server)?;
                stop.await;
            }
            Ok(())
        };
        finish(outcome.await, client, Some(server)).await
    }
}

struct Stage<'a> {
    server: &'a Server,
    client: Client,
    /// A connection for each principal.
    cast: HashMap<String, Client>,
}

impl Stage<'_> {
    async fn play_stories(&mut self) -> Result<()> {
        self.cast.insert(ADMIN.to_owned(), self.client.clone());
        self.play(CREDIT).await?;
        // A script cannot know beforehand when it will run, so this question is put together here.
        let blocked_at =
            self.client.first_value("SELECT _recorded_at FROM order_events WHERE status = 'blocked'").await?;
        let by_time = format!(
            "-- No tag is needed: any moment can be asked about. This is the one at which the order was blocked.\n\
             SELECT customer, owed FROM balance FOR SYSTEM_TIME AS OF '{blocked_at}';"
        );
        for script in [&by_time, STOCK, RELEASING, LOOP] {
            self.play(script).await?;
        }
        Ok(())
    }

    async fn play(&mut self, script: &str) -> Result<()> {
        for sql in split_script(script).0 {
            writeln!(stdout(), "{sql}")?;
            if let Some((name, _)) = sql.lines().find_map(|line| line.strip_prefix("-- As ")?.split_once(':')) {
                self.client = self.cast.get(name).ok_or_else(|| format!("The demo has no {name}."))?.clone();
            }
            // The narration is no part of an agent's receipt.
            let sql = &sql.split_inclusive('\n').skip_while(|line| line.starts_with("--")).collect::<String>();
            match sql.trim_end_matches(';').split(' ').collect::<Vec<_>>()[..] {
                ["CREATE", "PERSON" | "MODULE" | "AGENT", name] | ["ALTER", "AGENT", name, "ROTATE", "TOKEN"] => {
                    let token = self.client.first_value(sql).await?;
                    self.cast.insert(name.to_owned(), Client::local(&self.server.addresses, &token).await?);
                    writeln!(stdout(), "A token, not shown")?;
                }
                _ => print(self.client.run(sql).await?, Format::Table, Csv { escapes_formulas: false }).await?,
            }
            writeln!(stdout())?;
        }
        Ok(())
    }
}

fn print_how_to_connect(server: &Server) -> Result<()> {
    let (folder, url) = (server.engine.store().folder(), &server.addresses.url);
    let pages = server.addresses.http.as_deref().unwrap_or_default();
    let quoted = folder.display().to_string().replace('\'', r"'\''");
    Ok(writeln!(
        stdout(),
        "The server is still running. Ctrl-C stops it.\n  \
         Inbox:       {pages}, where a proposal waits\n  \
         Shell:       asofdb sql --data '{quoted}'\n  \
         Flight SQL:  {url}, with any user name and the token as the password\n  \
         Token:       in {}",
        folder.join(ADMIN_TOKEN_FILE).display()
    )?)
}
