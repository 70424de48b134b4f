//! `asofdb replay`.

mod report;

use std::io::{ErrorKind, stderr};
use std::process::Stdio;

use arrow::json::writer::LineDelimited;
use asofdb_catalog::model::json_rows::row_writer;
use asofdb_catalog::model::table::{DEFAULT_SCHEMA, TableName};
use asofdb_sql::parse::table_name;
use clap::Args;
use futures::TryStreamExt;
use indicatif::{ProgressBar, ProgressStyle};
use serde::Deserialize;
use tokio::io::AsyncWriteExt;
use tokio::process::{ChildStdin, Command};

use super::Result;
use super::client::{Answer, Client, Target, URL_HELP};
use crate::grid::quoted_text;
use report::{Format, Proposed, Report};

#[derive(Args)]
#[command(mut_arg("url", |url| url.help(URL_HELP)))]
pub(crate) struct Replay {
    /// The agent whose rights the command gets
    #[arg(long = "as", env = "ASOFDB_AS", value_name = "AGENT")]
    agent: String,
    /// The command runs once for each commit to this register
    #[arg(long = "on", env = "ASOFDB_ON", value_name = "REGISTER")]
    register: String,
    /// Begin after this commit, tag or time. 0 is the start
    #[arg(long, env = "ASOFDB_FROM", value_name = "POINT")]
    from: String,
    /// End with this commit, tag or time
    #[arg(long, env = "ASOFDB_TO", value_name = "POINT")]
    to: String,
    /// How to print the report
    #[arg(long, env = "ASOFDB_FORMAT", value_enum, default_value = "table")]
    format: Format,
    #[command(flatten)]
    target: Target,
    /// It gets the commit's events as JSON Lines on standard input, with ASOFDB_URL, ASOFDB_TOKEN and ASOFDB_COMMIT
    #[arg(last = true, required = true)]
    command: Vec<String>,
}

#[derive(Deserialize)]
struct Commit {
    commit: Option<i64>,
}

async fn commit_at(client: &mut Client, flag: &str, point: &str) -> Result<i64> {
    if point.trim() == "0" {
        return Ok(0);
    }
    client.run(&format!("SET as_of = {}", quoted_text(point))).await.map_err(|error| format!("{flag}: {error}"))?;
    let commit = client.first_value("SELECT current_commit()").await?.parse()?;
    client.run("RESET as_of").await.map(|_| commit)
}

impl Replay {
    pub(super) async fn run(self) -> Result<()> {
        let (schema, table) = table_name(&self.register)?;
        let register = TableName { schema: schema.unwrap_or(DEFAULT_SCHEMA.to_owned()), table }.to_string();
        let mut run =
            Run { client: self.target.connect_to_running().await?, agent: self.agent, register, command: self.command };
        let (from, to) = (
            commit_at(&mut run.client, "--from", &self.from).await?,
            commit_at(&mut run.client, "--to", &self.to).await?,
        );
        if from > to {
            return Err(format!("--from is commit {from}, which is after --to, commit {to}.").into());
        }
        // Shows at once whether this agent can be replayed, and by this principal.
        let token = run.begin(to.max(1)).await?;
        run.end(&token).await?;

        let commits = format!(
            "SELECT DISTINCT _commit AS commit FROM {} WHERE _commit > {from} AND _commit <= {to} ORDER BY 1",
            run.register
        );
        let commits =
            run.client.rows::<Commit>(&commits).await.map_err(|error| format!("--on takes a register: {error}"))?;
        let commits: Vec<i64> = commits.into_iter().filter_map(|row| row.commit).collect();
        let progress = ProgressBar::new(commits.len() as u64)
            .with_style(ProgressStyle::with_template("{wide_bar} {pos}/{len} commits, {eta} left")?);
        let mut proposed = Vec::new();
        for commit in &commits {
            let token = run.begin(*commit).await?;
            let outcome = run.command(*commit, &token).await;
            proposed.extend(run.end(&token).await?.into_iter().map(|proposal| (*commit, proposal)));
            outcome.map_err(|error| format!("At commit {commit}: {error}"))?;
            progress.inc(1);
        }
        progress.finish_and_clear();

        let next = format!("SELECT min(_commit) AS commit FROM {} WHERE _commit > {to}", run.register);
        let end = run.client.rows::<Commit>(&next).await?.pop().and_then(|row| row.commit).unwrap_or(i64::MAX);
        let real = format!(
            "SELECT proposal_id, proposer, kind, subject, status, proposed_commit FROM system.inbox WHERE proposed_commit > {} ORDER BY 1",
            commits.first().unwrap_or(&end)
        );
        Report::new(&run.agent, commits.len(), proposed, &run.client.rows(&real).await?, end).print(self.format)
    }
}

struct Run {
    client: Client,
    agent: String,
    /// As it is written in SQL.
    register: String,
    command: Vec<String>,
}

impl Run {
    async fn begin(&mut self, commit: i64) -> Result<String> {
        self.client.first_value(&format!("CALL system.begin_replay({}, {commit})", quoted_text(&self.agent))).await
    }

    async fn end(&mut self, token: &str) -> Result<Vec<Proposed>> {
        self.client.rows(&format!("CALL system.end_replay({})", quoted_text(token))).await
    }

    async fn command(&mut self, commit: i64, token: &str) -> Result<()> {
        let (program, arguments) = self.command.split_first().ok_or("Give a command after --.")?;
        let mut child = Command::new(program)
            .args(arguments)
            .env_remove("ASOFDB_ADMIN_TOKEN")
            .env_remove("ASOFDB_DATA")
            .envs([
                ("ASOFDB_URL", self.client.url.as_str()),
                ("ASOFDB_TOKEN", token),
                ("ASOFDB_COMMIT", &commit.to_string()),
            ])
            .stdin(Stdio::piped())
            // Standard output is for the report.
            .stdout(stderr())
            .kill_on_drop(true)
            .spawn()
            .map_err(|cause| format!("Cannot run {program}: {cause}."))?;
        let program = program.clone();
        self.feed(commit, child.stdin.take().ok_or("The command has no input.")?).await?;
        match child.wait().await? {
            status if status.success() => Ok(()),
            status => Err(format!("{program} failed ({status}), so there is no report.").into()),
        }
    }

    async fn feed(&mut self, commit: i64, mut input: ChildStdin) -> Result<()> {
        let sql = format!("SELECT * FROM {} WHERE _commit = {commit} ORDER BY _seq", self.register);
        let Answer::Rows(_, mut batches) = self.client.run(&sql).await? else { return Ok(()) };
        while let Some(batch) = batches.try_next().await? {
            let mut lines = row_writer().build::<_, LineDelimited>(Vec::new());
            lines.write(&batch)?;
            match input.write_all(&lines.into_inner()).await {
                // A command need not read its input.
                Err(cause) if cause.kind() == ErrorKind::BrokenPipe => break,
                outcome => outcome?,
            }
        }
        Ok(())
    }
}
