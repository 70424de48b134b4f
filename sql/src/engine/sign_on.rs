//! Whom a token stands for: one of ours, a replay's, or one that the identity provider has vouched for.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use asofdb_catalog::commit::{Change, Commit};
use asofdb_catalog::definitions::DefinitionChange;
use asofdb_catalog::model::access::AccessChange;
use asofdb_catalog::model::clock::Timestamp;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::rights::{Identity, Principal, PrincipalKind, SignOn};
use asofdb_catalog::model::token::TokenHash;
use parking_lot::Mutex;

use super::Engine;
use super::permit::{kind_of, permit_body};
use crate::parse::Statement;

/// What the identity provider says of the bearer of a token.
pub struct Vouched {
    pub issuer: String,
    pub subject: String,
    /// A person's verified address, or a machine's client id.
    pub name: Option<String>,
    pub is_machine: bool,
    pub groups: Vec<String>,
    pub issued_at: Timestamp,
    pub until: Timestamp,
}

#[derive(Clone)]
struct Admitted {
    identity: Identity,
    identified_by: Option<String>,
    sign_on: SignOn,
}

/// The provider's tokens that have been checked.
pub(super) struct SignOns {
    /// In whole seconds, as tokens give their times.
    began: Timestamp,
    admitted: Mutex<HashMap<TokenHash, Admitted>>,
    /// Held while groups are compared and committed. It guards when each principal's newest token was issued.
    syncing: tokio::sync::Mutex<HashMap<Identity, Timestamp>>,
}

impl SignOns {
    pub(super) fn new(now: Timestamp) -> Self {
        let (admitted, syncing) = Default::default();
        Self { began: Timestamp(now.0 - now.0.rem_euclid(1_000_000)), admitted, syncing }
    }
}

impl Engine {
    /// `None` if the token is nobody's.
    pub fn authenticate(&self, token: TokenHash) -> Option<Result<Arc<Principal>>> {
        let of_replay = || self.procedures.trail.replays.authenticate(&self.context, token).map(Ok);
        self.store().logins().authenticate(token).or_else(|| self.signed_on(token)).or_else(of_replay)
    }

    fn signed_on(&self, token: TokenHash) -> Option<Result<Arc<Principal>>> {
        let Admitted { identity, identified_by, sign_on } = self.sign_ons.admitted.lock().get(&token)?.clone();
        let (definitions, logins) = (self.store().head().definitions, self.store().logins());
        let mut principal =
            Principal::clone(definitions.access().current(&identity).filter(|own| own.identified_by == identified_by)?);
        (principal.token, principal.sign_on) = (token, Some(sign_on));
        Some(
            logins.check_unrestricted(&principal).and(logins.check_is_served(&principal)).map(|()| Arc::new(principal)),
        )
    }

    /// From now on, `token` stands for the principal that the provider has vouched for.
    pub async fn sign_on(self: &Arc<Self>, token: TokenHash, vouched: Vouched) -> Result<()> {
        let engine = self.clone();
        // A task of its own, so that a lost role ends its queries even if this client goes away.
        tokio::spawn(async move { engine.admit(token, vouched).await }).await?
    }

    async fn admit(&self, token: TokenHash, vouched: Vouched) -> Result<()> {
        let mut newest = self.sign_ons.syncing.lock().await;
        self.store().sharing().catch_up().await?;
        let (definitions, Vouched { issuer, subject, name, is_machine, until, .. }) =
            (self.store().head().definitions, &vouched);
        let by_subject = definitions.access().all().find(|own| own.identified_by.as_ref() == Some(subject));
        let found = by_subject.or_else(|| definitions.access().identified_by(name.as_ref()?));
        let (called, wanted) =
            (name.as_ref().unwrap_or(subject), if *is_machine { "module or agent" } else { "person" });
        let principal = found.filter(|own| (own.kind == PrincipalKind::Person) != *is_machine).ok_or_else(|| {
            Error::unauthenticated(format!("No {wanted} is IDENTIFIED BY '{called}'. An admin can create one."))
        })?;
        self.sync_groups(principal, &vouched, newest.get(&principal.identity).copied()).await?;
        let known = newest.entry(principal.identity.clone()).or_insert(vouched.issued_at);
        *known = vouched.issued_at.max(*known);
        let sign_on = SignOn { verified: format!("{called} ({subject} at {issuer})"), until: *until };
        let (mut admitted, now) = (self.sign_ons.admitted.lock(), self.store().now());
        admitted.retain(|_, own| own.sign_on.until > now);
        let own = || admitted.iter().filter(|(_, own)| own.identity == principal.identity);
        if own().count() >= self.store().limits().of(principal).handles
            && let Some(first) = own().min_by_key(|(_, own)| own.sign_on.until).map(|(token, _)| *token)
        {
            admitted.remove(&first);
        }
        let (identity, identified_by) = (principal.identity.clone(), principal.identified_by.clone());
        admitted.insert(token, Admitted { identity, identified_by, sign_on });
        Ok(())
    }

    /// Commits the roles that its groups give, if they are others than before.
    async fn sync_groups(
        &self,
        principal: &Principal,
        Vouched { groups, issued_at, .. }: &Vouched,
        newest: Option<Timestamp>,
    ) -> Result<()> {
        let (store, definitions) = (self.store(), self.store().head().definitions);
        let (access, own) = (definitions.access(), definitions.access().holdings(principal.name())?);
        let role_of = |group: &String| {
            [group.clone(), group.to_lowercase()].into_iter().find(|name| access.roles().contains_key(name))
        };
        let mut roles: BTreeSet<String> = groups.iter().filter_map(role_of).collect();
        // An older token that is still valid must not bring a role back.
        let told = own.groups_told_at.max(newest);
        if told.is_some_and(|told| *issued_at < told) {
            return Ok(());
        }
        // A newer one that changed nothing is forgotten at a restart, so a token from before that can only take roles away.
        if told == Some(*issued_at) || *issued_at < self.sign_ons.began {
            roles.retain(|role| own.groups.contains_key(role));
        }
        if own.groups.keys().eq(&roles) {
            return Ok(());
        }
        store.logins().check_can_record(&format!("the new groups of {}", principal.name()))?;
        let change = AccessChange::SetGroups(roles.into_iter().collect(), *issued_at);
        let changes = vec![Change::Define(DefinitionChange::Access { principal: principal.name().to_owned(), change })];
        store.commits().commit(Commit { actor: None, kind: "sign_on", changes, reads: Vec::new(), at: None }).await?;
        self.context.jobs.end_restricted(store);
        Ok(())
    }

    /// Puts a login into the access log. `name` is the one that the client gave, if it gave any.
    pub fn note_login(&self, way: &str, name: Option<&str>, outcome: Result<&Arc<Principal>, &Error>) {
        match outcome {
            Ok(principal) if principal.horizon.is_some() => {}
            Ok(principal) => self.context.access_log.note_login(principal, way),
            Err(error) => self.context.access_log.note_failed_login(name, way, error),
        }
    }

    /// The same for a statement that a way in does not take, if the engine would have refused it too.
    pub fn note_if_refused(&self, principal: &Principal, statement: &Statement) {
        if let Ok(kind) = kind_of(&statement.body)
            && let Err(error) = permit_body(principal, &statement.body, kind)
        {
            self.context.access_log.note_refusal(principal, kind.name(), || statement.for_the_log(), &error);
        }
    }

    /// The same for a refusal of something that is no statement.
    pub fn note_refusal(&self, principal: &Principal, kind: &str, error: &Error) {
        self.context.access_log.note_refusal(principal, kind, || format!("-- {kind}"), error);
    }
}
