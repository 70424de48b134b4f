//! The options of a topic.

use std::collections::BTreeMap;

use asofdb_catalog::definitions::source::Topic;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_sql::write::source::VARIABLE_PREFIX;
use url::Url;

use crate::sources::is_this_machine;

/// Those that librdkafka takes as they are, with its names for them.
const FILES: [(&str, &str); 3] =
    [("tls-ca", "ssl.ca.location"), ("tls-cert", "ssl.certificate.location"), ("tls-key", "ssl.key.location")];
const NAMES: &str = "'format', 'start', 'unknown-fields', 'freshness', 'url', 'tls', 'tls-ca', 'tls-cert', 'tls-key', 'user', \
                     'password', 'password-env', 'sasl-mechanism', 'registry' and 'registry-password-env'";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Format {
    Json,
    Avro,
    DebeziumJson,
}

pub(crate) struct Options {
    pub(super) topic: String,
    pub(super) format: Format,
    pub(super) starts_at_end: bool,
    pub(super) ignores_unknown_fields: bool,
    /// Another than our own, with the variable that has its password.
    pub(super) registry: Option<(Url, Option<String>)>,
    /// In librdkafka's terms, less the password.
    pub(super) connection: BTreeMap<&'static str, String>,
}

struct Unread(BTreeMap<String, String>);

impl Unread {
    /// The first is the default.
    fn choice<T: Copy, const N: usize>(&mut self, name: &str, choices: [(&str, T); N]) -> Result<T> {
        let given = self.0.remove(name);
        let found = choices.iter().find(|(own, _)| given.as_ref().is_none_or(|given| given.eq_ignore_ascii_case(own)));
        found.map(|(_, value)| *value).ok_or_else(|| {
            Error::invalid(format!("'{name}' is one of '{}'.", choices.map(|(own, _)| own).join("', '")))
        })
    }

    fn registry(&mut self) -> Result<Option<(Url, Option<String>)>> {
        let Some(text) = self.0.remove("registry") else { return Ok(None) };
        let url =
            Url::parse(&text).ok().filter(|url| ["http", "https"].contains(&url.scheme()) && url.password().is_none());
        let url = url.ok_or_else(|| {
            Error::invalid("Write 'registry' as https://user@host:8081. Its password goes by 'registry-password-env'.")
        })?;
        match self.0.remove("registry-password-env") {
            Some(variable) if !variable.starts_with(VARIABLE_PREFIX) => Err(Error::invalid(format!(
                "'registry-password-env' names a variable that begins with {VARIABLE_PREFIX}."
            ))),
            variable => Ok(Some((url, variable))),
        }
    }
}

fn host(broker: &str) -> Result<&str> {
    let parts = broker.trim().rsplit_once(':');
    let parts =
        parts.filter(|(host, port)| port.parse::<u16>().is_ok() && !host.is_empty() && !host.contains(['@', '/']));
    parts
        .map(|(host, _)| host)
        .ok_or_else(|| Error::invalid("Write the brokers as 'host:9092', with commas between several."))
}

impl Options {
    pub(crate) fn of(brokers: &str, topic: &Topic) -> Result<Self> {
        let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "._-".contains(letter);
        if topic.name.is_empty() || !topic.name.chars().all(is_plain) {
            return Err(Error::invalid("A topic's name has letters, digits, points, underscores and hyphens."));
        }
        let (hosts, mut unread) =
            (brokers.split(',').map(host).collect::<Result<Vec<_>>>()?, Unread(topic.options.clone()));
        let mut connection =
            BTreeMap::from_iter(FILES.iter().filter_map(|(ours, theirs)| Some((*theirs, unread.0.remove(*ours)?))));
        let has_tls = match unread.0.contains_key("tls") {
            true => unread.choice("tls", [("on", true), ("off", false)])?,
            false => !connection.is_empty() || !hosts.into_iter().all(is_this_machine),
        };
        let mechanisms = ["SCRAM-SHA-512", "SCRAM-SHA-256", "PLAIN"].map(|name| (name, name));
        let (user, mechanism) = (unread.0.remove("user"), unread.choice("sasl-mechanism", mechanisms)?);
        let protocol =
            format!("{}{}", if user.is_some() { "sasl_" } else { "" }, if has_tls { "ssl" } else { "plaintext" });
        connection.extend([("bootstrap.servers", brokers.to_owned()), ("security.protocol", protocol)]);
        connection.extend(
            user.into_iter().flat_map(|user| [("sasl.username", user), ("sasl.mechanism", mechanism.to_owned())]),
        );
        let formats = [("json", Format::Json), ("avro", Format::Avro), ("debezium-json", Format::DebeziumJson)];
        let options = Self {
            topic: topic.name.clone(),
            format: unread.choice("format", formats)?,
            starts_at_end: unread.choice("start", [("earliest", false), ("latest", true)])?,
            ignores_unknown_fields: unread.choice("unknown-fields", [("reject", false), ("ignore", true)])?,
            registry: unread.registry()?,
            connection,
        };
        match unread.0.keys().next() {
            Some(name) => Err(Error::invalid(format!("'{name}' is not an option of this source. There are {NAMES}."))),
            None if options.registry.is_some() && options.format != Format::Avro => {
                Err(Error::invalid("'registry' goes with 'format' = 'avro'."))
            }
            None => Ok(options),
        }
    }
}

#[cfg(test)]
mod tests {
    use asofdb_catalog::model::ids::{CommitId, TableId};

    use super::*;

    #[test]
    fn only_this_machine_is_reached_without_tls_unasked() {
        let topic =
            Topic { name: "t".to_owned(), register: TableId(1), options: [].into(), gaps_accepted_at: CommitId(0) };
        let protocol = |brokers| Options::of(brokers, &topic).unwrap().connection["security.protocol"].clone();
        assert_eq!(protocol("localhost:9092, [::1]:9092"), "plaintext");
        assert_eq!(protocol("localhost:9092,bus.example:9092"), "ssl");
    }
}
