//! What a token's claims say of its bearer.

use asofdb_catalog::model::clock::Timestamp;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_sql::engine::sign_on::Vouched;
use serde_json::{Map, Value};

pub(super) struct Claims(pub Map<String, Value>);

impl Claims {
    pub(super) fn text(&self, name: &str) -> Option<&str> {
        self.0.get(name)?.as_str()
    }

    fn time(&self, name: &str) -> Option<Timestamp> {
        Some(Timestamp((self.0.get(name)?.as_f64()? * 1e6) as i64))
    }

    fn client(&self) -> Option<&str> {
        ["client_id", "azp", "cid", "appid"].into_iter().find_map(|name| self.text(name))
    }

    /// RFC 9068 gives a client's own token the client's id as its subject. The other marks are those of Entra ID, Auth0 and
    /// Keycloak.
    pub(super) fn is_of_machine(&self) -> bool {
        let subject = self.text("sub");
        subject.is_none_or(|own| Some(own) == self.client() || own.ends_with("@clients"))
            || self.text("idtyp") == Some("app")
            || (subject == self.text("oid") && self.text("scp").is_none())
            || self
                .text("gty")
                .or(self.text("grant_type"))
                .is_some_and(|grant| grant.replace('-', "_") == "client_credentials")
            || self.text("preferred_username").is_some_and(|name| name.starts_with("service-account-"))
    }

    /// At many providers, anyone can enter any address.
    pub(super) fn verified_address(&self) -> Option<&str> {
        let is_verified = self.0.get("email_verified").is_some_and(|own| *own == true || own == "true");
        self.text("email").filter(|address| is_verified && address.contains('@'))
    }

    /// A name with dots may be a path, as Keycloak's `realm_access.roles` is.
    fn groups(&self, claim: &str) -> Vec<String> {
        let nested = || {
            claim
                .split_once('.')
                .and_then(|(first, rest)| rest.split('.').try_fold(self.0.get(first)?, |own, name| own.get(name)))
        };
        let all = match self.0.get(claim).or_else(nested) {
            Some(Value::Array(groups)) => groups.iter().collect(),
            one => Vec::from_iter(one),
        };
        all.into_iter().filter_map(|group| Some(group.as_str()?.to_owned())).collect()
    }

    pub(super) fn vouched(&self, issuer: &str, roles_claim: &str) -> Result<Vouched> {
        let (is_machine, lacks) =
            (self.is_of_machine(), || Error::unauthenticated("The token lacks its subject or its times."));
        Ok(Vouched {
            issuer: issuer.to_owned(),
            subject: self.text("sub").or(self.client()).ok_or_else(lacks)?.to_owned(),
            name: if is_machine { self.client() } else { self.verified_address() }.map(str::to_owned),
            is_machine,
            groups: self.groups(roles_claim),
            issued_at: self.time("iat").ok_or_else(lacks)?,
            until: self.time("exp").ok_or_else(lacks)?,
        })
    }
}
