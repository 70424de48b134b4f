//! Who a token stands for, and the file with the first admin's token.

use std::sync::Arc;

use super::Store;
use crate::disk::ADMIN_TOKEN_FILE;
use crate::model::error::{ErrorKind, Result};
use crate::model::rights::{ADMIN, Principal};
use crate::model::scram::Verifier;
use crate::model::token::TokenHash;

/// Tokens, and the principals that they stand for.
#[derive(Clone, Copy)]
pub struct Logins<'a> {
    pub(super) store: &'a Store,
}

impl Logins<'_> {
    /// `None` if the token is nobody's.
    pub fn authenticate(self, token: TokenHash) -> Option<Result<Arc<Principal>>> {
        let found = self.store.head().definitions.access().authenticate(token, self.store.clock.now())?;
        Some(found.and_then(|principal| self.check_is_served(&principal).map(|()| principal)))
    }

    pub fn check_is_served(self, principal: &Principal) -> Result<()> {
        if principal.is_agent() { self.check_can_record("an agent's reads") } else { Ok(()) }
    }

    /// Fails on a replica.
    pub fn check_can_record(self, what: &str) -> Result<()> {
        let refusal = self
            .store
            .log
            .following()
            .map(|own| own.refusal(ErrorKind::Denied, &format!(", which cannot record {what}")));
        refusal.map_or(Ok(()), Err)
    }

    pub fn admin(self) -> Result<Arc<Principal>> {
        self.store.head().definitions.access().named(ADMIN).cloned()
    }

    /// That of the first admin is made from its file, as no commit has issued its token.
    pub fn verifier(self, principal: &Principal) -> Option<Arc<Verifier>> {
        principal.verifier.clone().or_else(|| {
            let token = std::fs::read_to_string(self.store.folder().join(ADMIN_TOKEN_FILE)).ok()?;
            (TokenHash::of(token.trim()) == principal.token).then(|| Verifier::of(token.trim()).into())
        })
    }

    /// Fails if a principal has lost a right or a token since it was looked up.
    pub fn check_unrestricted(self, principal: &Principal) -> Result<()> {
        self.store.head().definitions.access().check_unrestricted(principal, self.store.clock.now())
    }

    pub fn write_admin_token_file(self, token: &str) -> Result<()> {
        self.store.folder.write_admin_token(token)
    }

    /// The same, unless the folder's owner has removed the file. The token must reach its client even if this fails.
    pub fn update_admin_token_file(self, token: &str) {
        if self.store.folder().join(ADMIN_TOKEN_FILE).exists() {
            self.write_admin_token_file(token).unwrap_or_else(|error| tracing::error!("{error}"));
        }
    }
}
