//! A topic of Kafka. Its offsets are stored with its rows, so each record counts once, and Kafka keeps nothing for us.

mod client;
mod debezium;
mod follower;
mod message;
mod options;
mod place;
mod registry;
mod topic_id;

use asofdb_catalog::definitions::source::Topic;
use asofdb_catalog::model::error::Result;
use asofdb_sql::context::sources::Access;

use self::client::Client;
pub(super) use self::follower::follow;
pub(super) use self::options::Options;
use self::registry::Registry;

pub(super) async fn check(source: Access<'_>, topic: &Topic) -> Result<()> {
    let options = Options::of(&source.settings.url, topic)?;
    Client::open(&options, source.password, None)?.offsets().await?;
    match Registry::of(&options)? {
        Some(registry) => registry.check().await,
        None => Ok(()),
    }
}
