//! Follows outside databases and topics. Each source has one task, which begins anew whenever its settings change or it fails.

mod kafka;
mod postgres;
mod target;

use std::collections::HashMap;
use std::net::IpAddr;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::{Duration, Instant};

use asofdb_catalog::definitions::source::{Pattern, Settings};
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::ids::CommitId;
use asofdb_sql::context::sources::{Access, Connector, Status};
use asofdb_sql::engine::Engine;
use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use self::target::Target;

/// A statement that changes a source says so, unless its client has left by then.
const LOOK_EVERY: Duration = Duration::from_secs(1);
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

/// Only such a host is reached without a checked certificate, unless that is asked for.
fn is_this_machine(host: &str) -> bool {
    host == "localhost" || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

struct Connectors;

impl Connector for Connectors {
    fn check_settings(&self, settings: &Settings) -> Result<()> {
        match &settings.topic {
            Some(topic) => kafka::Options::of(&settings.url, topic).map(drop),
            None => postgres::Address::parse(&settings.url).map(drop),
        }
    }

    fn check<'a>(&self, source: Access<'a>, named: &'a [Pattern], is_new: bool) -> BoxFuture<'a, Result<()>> {
        match &source.settings.topic {
            Some(topic) => kafka::check(source, topic).boxed(),
            None => postgres::check(source, named, is_new).boxed(),
        }
    }

    fn reach<'a>(&self, source: Access<'a>) -> BoxFuture<'a, Result<()>> {
        postgres::reach(source).boxed()
    }

    fn release<'a>(&self, source: Access<'a>) -> BoxFuture<'a, Result<()>> {
        postgres::release(source).boxed()
    }
}

/// Lets statements reach sources. The future keeps a follower running for each, until `stop`.
pub(crate) fn follow_all(engine: Arc<Engine>, stop: CancellationToken) -> impl Future<Output = ()> {
    let _ = engine.sources().connector.set(Arc::new(Connectors));
    async move {
        let mut followers: HashMap<String, (CommitId, Option<AbortOnDropHandle<()>>)> = HashMap::new();
        loop {
            let (definitions, is_over) = (engine.store().head().definitions, stop.is_cancelled());
            let revision_of = |name: &str| definitions.source(name).ok().filter(|_| !is_over).map(|(commit, _)| commit);
            let outdated = followers.extract_if(|name, (revision, _)| revision_of(name) != Some(*revision));
            for (name, (_, task)) in outdated.collect::<Vec<_>>() {
                if let Some(task) = task {
                    task.abort();
                    let _ = task.await;
                }
                if revision_of(&name).is_none() {
                    engine.sources().statuses.send_modify(|all| drop(all.remove(&name)));
                }
            }
            if is_over {
                return;
            }
            for (name, settings) in definitions.sources(CommitId::LATEST) {
                if let Some(revision) = revision_of(name).filter(|_| !followers.contains_key(name)) {
                    followers.insert(name.to_owned(), (revision, start(&engine, name, settings, revision)));
                }
            }
            stop.run_until_cancelled(timeout(LOOK_EVERY, engine.sources().changed.notified())).await;
        }
    }
}

fn start(
    engine: &Arc<Engine>,
    name: &str,
    settings: &Arc<Settings>,
    revision: CommitId,
) -> Option<AbortOnDropHandle<()>> {
    let is_paused = settings.is_paused || engine.store().sources().is_held(settings);
    engine.sources().statuses.send_modify(|all| {
        let status = all.entry(name.to_owned()).or_default();
        let (current_at, awaited_at, tables) =
            (status.current_at, status.awaited_at, std::mem::take(&mut status.tables));
        *status = Status { revision, is_surveyed: is_paused, current_at, awaited_at, tables, ..Status::default() };
    });
    let follower = keep_following(engine.clone(), name.to_owned(), settings.clone(), revision);
    (!is_paused).then(|| AbortOnDropHandle::new(tokio::spawn(follower)))
}

async fn keep_following(engine: Arc<Engine>, name: String, settings: Arc<Settings>, revision: CommitId) {
    let mut pause = FIRST_PAUSE;
    loop {
        let began = Instant::now();
        let follow = async {
            let target = Target::open(&engine, &name, &settings, revision).await?;
            match &settings.topic {
                Some(topic) => kafka::follow(target, topic).boxed().await,
                None => postgres::follow(target).boxed().await,
            }
        };
        let Err(error) = AssertUnwindSafe(follow).catch_unwind().await.unwrap_or(Err(Error::panicked()));
        if engine.store().head().definitions.source(&name).map_or(true, |(commit, _)| commit != revision) {
            return;
        }
        engine.sources().update(&name, |status| {
            if status.failure.as_ref().is_none_or(|(_, last)| last.to_string() != error.to_string()) {
                tracing::error!("cannot follow the source {name}: {error}");
            }
            (status.failure, status.is_surveyed, status.lag_bytes) = (Some((began, error)), true, None);
        });
        pause = if began.elapsed() > LONGEST_PAUSE { FIRST_PAUSE } else { LONGEST_PAUSE.min(pause * 2) };
        let _ = timeout(pause, target::until_awaited(&engine, &name, began)).await;
    }
}
