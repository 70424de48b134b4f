//! Tokens with an agent's rights that see nothing after one commit. What they propose stays in memory.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::ids::CommitId;
use asofdb_catalog::model::rights::{Horizon, Principal};
use asofdb_catalog::model::token::{TokenHash, new_token};
use parking_lot::Mutex;

use super::Trail;
use super::propose::Draft;
use crate::context::Context;
use crate::session::point::Point;

const PROPOSALS_MAX: usize = 10_000;

#[derive(Default)]
pub(crate) struct Replays(Mutex<HashMap<TokenHash, Replay>>);

struct Replay {
    agent: Arc<Principal>,
    /// The token ends when this admin loses a right.
    issuer: Arc<Principal>,
    started: Instant,
    proposals: Vec<Draft>,
}

impl Replays {
    /// `None` if the token is not of a replay that still runs.
    pub(crate) fn authenticate(&self, context: &Context, token: TokenHash) -> Option<Arc<Principal>> {
        let (agent, issuer) = self.0.lock().get(&token).map(|replay| (replay.agent.clone(), replay.issuer.clone()))?;
        context
            .store()
            .logins()
            .check_unrestricted(&issuer)
            .and(context.store().logins().check_unrestricted(&agent))
            .ok()
            .map(|()| agent)
    }

    /// The id is negative, so that it is never taken for that of a real proposal.
    pub(super) fn note(&self, agent: &Principal, draft: Draft) -> Result<i64> {
        let mut replays = self.0.lock();
        let replay = replays.get_mut(&agent.token).ok_or_else(|| Error::unauthenticated("The replay has ended."))?;
        if replay.proposals.len() >= PROPOSALS_MAX {
            return Err(Error::exhausted(format!("A replay may make {PROPOSALS_MAX} proposals at one commit.")));
        }
        replay.proposals.push(Draft { payload: None, rule: None, holds_while: None, evidence: None, ..draft });
        Ok(-(replay.proposals.len() as i64))
    }

    /// Ends the replays that have run too long, in case the admin who began one never ends it.
    pub(super) fn sweep(&self, context: &Context) {
        self.0.lock().retain(|_, replay| replay.started.elapsed() < context.store().limits().handle_idle);
    }
}

pub(crate) async fn begin_replay(trail: &Trail, issuer: &Arc<Principal>, agent: &str, at: CommitId) -> Result<String> {
    let context = &trail.context;
    let (store, token) = (context.store(), new_token()?);
    let Point { commit, time, .. } = Point::at_version(store, issuer, &at.0.into(), CommitId::LATEST).await?;
    let mut agent = store.head().definitions.access().named(agent)?.up_to(Horizon { commit, time });
    if !agent.is_agent() {
        return Err(Error::invalid(format!(
            "{} is a {}, and only an agent can be replayed.",
            agent.name(),
            agent.kind
        )));
    }
    agent.token = TokenHash::of(&token);
    let replay =
        Replay { agent: Arc::new(agent), issuer: issuer.clone(), started: Instant::now(), proposals: Vec::new() };
    trail.replays.0.lock().insert(replay.agent.token, replay);
    Ok(token)
}

/// Gives what was proposed with the token.
pub(crate) fn end_replay(trail: &Trail, token: &str) -> Result<Vec<Draft>> {
    let replay = trail.replays.0.lock().remove(&TokenHash::of(token));
    let replay =
        replay.ok_or_else(|| Error::not_found("That replay has ended. A restart of the server ends them all."))?;
    trail.reads.forget(&replay.agent);
    Ok(replay.proposals)
}
