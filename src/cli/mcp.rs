//! `asofdb mcp`.

use clap::Args;
use rmcp::ServiceExt;
use rmcp::model::Extensions;
use serde_json::Value;
use tokio::sync::Mutex;

use super::Result;
use super::client::{Client, Target, URL_HELP};
use crate::mcp::{Backend, Handler};
use crate::tools::{TOOL_ACTION, ToolCall};

#[derive(Args)]
#[command(mut_arg("url", |url| url.help(URL_HELP)))]
// With the folder's own token, a model would read everything.
#[command(mut_arg("token", |token| token.required(true).help("The token of the agent that the model acts as")))]
pub(crate) struct Mcp {
    #[command(flatten)]
    target: Target,
}

impl Mcp {
    pub(super) async fn run(self) -> Result<()> {
        let link = Link { client: self.target.clone().connect_to_running().await?, login: 0, reads: Reads::None };
        Handler(Relay { target: self.target, link: Mutex::new(link) })
            .serve(rmcp::transport::stdio())
            .await?
            .waiting()
            .await?;
        Ok(())
    }
}

/// Passes each call on to the server, and logs in again when that has restarted.
struct Relay {
    target: Target,
    link: Mutex<Link>,
}

struct Link {
    client: Client,
    /// Counts the logins, so that calls which fail together make only one.
    login: usize,
    reads: Reads,
}

/// What a proposal would cite by default.
#[derive(PartialEq)]
enum Reads {
    None,
    Uncited,
    /// Some were made before the last login, and the server has forgotten them.
    Lost,
}

impl Relay {
    async fn send(&self, call: &ToolCall) -> Result<Value> {
        let (mut client, is_proposal) = (self.link.lock().await.client.clone(), call.name == "propose");
        if is_proposal && call.arguments["evidence"].is_null() {
            let reads = &mut self.link.lock().await.reads;
            if *reads == Reads::Lost {
                *reads = Reads::None;
                return Err(
                    "The server has restarted, and lost the reads from before. Read them again, then propose.".into()
                );
            }
        }
        let result: Value = serde_json::from_slice(&client.action(TOOL_ACTION, serde_json::to_vec(call)?).await?)?;
        let reads = &mut self.link.lock().await.reads;
        if is_proposal {
            *reads = Reads::None;
        } else if !result["read_id"].is_null() && *reads == Reads::None {
            *reads = Reads::Uncited;
        }
        Ok(result)
    }

    /// Logs in again if the connection of `login` has ended. Gives whether the call is worth another try.
    async fn mend(&self, login: usize) -> Result<bool> {
        let mut link = self.link.lock().await;
        if link.login == login && link.client.action("GetSessionOptions", Vec::new()).await.is_err() {
            link.client = self.target.clone().connect_to_running().await?;
            link.login += 1;
            if link.reads == Reads::Uncited {
                link.reads = Reads::Lost;
            }
        }
        Ok(link.login != login)
    }
}

impl Backend for Relay {
    /// Every tool is safe to call twice, as a proposal that equals an open one gives that.
    async fn call(&self, call: ToolCall, _: &Extensions) -> Result<Value, String> {
        let login = self.link.lock().await.login;
        match self.send(&call).await.map_err(|error| error.to_string()) {
            Err(_) if self.mend(login).await.map_err(|error| error.to_string())? => {
                self.send(&call).await.map_err(|error| error.to_string())
            }
            outcome => outcome,
        }
    }
}
