//! `asofdb mcp`.

use clap::Args;
use rmcp::ServiceExt;
use rmcp::model::Extensions;
use serde_json::Value;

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
        let client = self.target.connect_to_running().await?;
        Handler(client).serve(rmcp::transport::stdio()).await?.waiting().await?;
        Ok(())
    }
}

impl Backend for Client {
    async fn call(&self, call: ToolCall, _: &Extensions) -> Result<Value, String> {
        let outcome: Result<Value> =
            async { Ok(serde_json::from_slice(&self.clone().action(TOOL_ACTION, serde_json::to_vec(&call)?).await?)?) }
                .await;
        outcome.map_err(|error| error.to_string())
    }
}
