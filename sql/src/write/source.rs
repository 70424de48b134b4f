//! `CREATE SOURCE`, `ALTER SOURCE` and `DROP SOURCE`. They check the source and store the settings, which its follower takes up.

use std::sync::Arc;

use asofdb_catalog::definitions::source::{Followed, OPERATION_COLUMN, Pattern, Settings, SourceChange, Topic};
use asofdb_catalog::definitions::{DefinitionChange, Definitions};
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::ids::CommitId;
use asofdb_catalog::model::table::{DEFAULT_SCHEMA, Freshness, TableName, is_reserved};
use asofdb_catalog::model::token::new_token;
use url::Url;

use super::Transaction;
use crate::context::sources::Access;
use crate::parse::source::{SourceAction, SourceStatement, patterns};
use crate::parse::{Name, Options};

/// Other variables may hold the server's own secrets, which a source's host must not be sent.
pub const VARIABLE_PREFIX: &str = "ASOFDB_SECRET_";
const OF_EVERY_SOURCE: [&str; 3] = ["freshness", "password", "password-env"];
const OPTIONS: &str = "'freshness', 'register-only', 'password', 'password-env' and 'url'";

pub(super) fn events_schema(source: &str) -> String {
    format!("{source}_events")
}

/// Gives the URL without its password, and that.
fn split_url(text: &str) -> Result<(String, Option<String>)> {
    let wrong = || {
        Error::invalid(
            "Write the URL as postgresql://user:password@host/db. In a password, write / as %2F, ? as %3F, # as %23 and % as %25.",
        )
    };
    let mut url = Url::parse(text.trim()).map_err(|_| wrong())?;
    // These are signs of a password that was cut in two.
    if url.fragment().is_some() || url.path().contains('@') || url.query().is_some_and(|query| query.contains('@')) {
        return Err(wrong());
    }
    let decoded = url.password().map(|text| percent_encoding::percent_decode_str(text).decode_utf8());
    let mut password = decoded.transpose().map_err(|_| wrong())?.map(String::from);
    let (secret, others): (Vec<_>, Vec<_>) = url.query_pairs().into_owned().partition(|(name, _)| name == "password");
    if let Some((_, given)) = secret.into_iter().next_back() {
        password = Some(given);
        url.set_query(None);
        others.iter().for_each(|(name, value)| _ = url.query_pairs_mut().append_pair(name, value));
    }
    url.set_password(None).map_err(|()| wrong())?;
    Ok((url.into(), password))
}

/// Gives the password, if the options have one.
fn set_options(settings: &mut Settings, options: &Options) -> Result<Option<String>> {
    let mut password = None;
    for (name, value) in options {
        match name.as_str() {
            "url" if settings.topic.is_some() => settings.url.clone_from(value),
            other
                if !OF_EVERY_SOURCE.contains(&other)
                    && let Some(topic) = &mut settings.topic =>
            {
                topic.options.insert(name.clone(), value.clone());
                topic.options.retain(|_, value| !value.is_empty());
            }
            "freshness" => settings.freshness = Freshness::parse(value)?,
            "register-only" => {
                settings.register_only = patterns(value).map_err(|error| error.context("'register-only'"))?
            }
            "password" => password = Some(value.clone()),
            "password-env" if value.starts_with(VARIABLE_PREFIX) => settings.password_variable = Some(value.clone()),
            "password-env" => {
                return Err(Error::invalid(format!(
                    "'password-env' names a variable that begins with {VARIABLE_PREFIX}."
                )));
            }
            "url" => {
                let (url, own) = split_url(value)?;
                (settings.url, password) = (url, password.or(own));
            }
            _ => return Err(Error::invalid(format!("'{name}' is not an option of a source. There are {OPTIONS}."))),
        }
    }
    if password.is_some() && options.contains_key("password-env") {
        return Err(Error::invalid("Give a password or 'password-env', and not both."));
    }
    settings.password_variable.take_if(|_| password.is_some());
    Ok(password)
}

/// The statement that makes a source with these settings.
pub(super) fn statement(definitions: &Definitions, name: &str, settings: &Settings) -> String {
    let (text, list) = (
        |value: &str| format!("'{}'", value.replace('\'', "''")),
        |patterns: Vec<&Pattern>| patterns.iter().map(ToString::to_string).collect::<Vec<_>>().join(", "),
    );
    let kind = if settings.topic.is_some() { "KAFKA" } else { "POSTGRES" };
    let mut sql = format!("CREATE SOURCE {name} FROM {kind} {}", text(&settings.url));
    if !settings.wants_all {
        sql += &format!("\nFOR TABLES ({})", list(settings.choices.iter().map(|(pattern, _)| pattern).collect()));
    }
    let mut options = vec![format!("'freshness' = {}", text(&settings.freshness.text))];
    options.extend(settings.password_variable.iter().map(|variable| format!("'password-env' = {}", text(variable))));
    if let Some(topic) = &settings.topic {
        let register = definitions.version(topic.register, CommitId::LATEST).map(|(_, own)| own.name.to_string());
        sql += &format!(" TOPIC {} INTO {}", text(&topic.name), register.unwrap_or_default());
        options.extend(topic.options.iter().map(|(name, value)| format!("{} = {}", text(name), text(value))));
    }
    if !settings.register_only.is_empty() {
        options.push(format!("'register-only' = {}", text(&list(settings.register_only.iter().collect()))));
    }
    format!("{sql}\nWITH ({})", options.join(", "))
}

impl Transaction<'_> {
    pub(super) fn change_source(&mut self, name: &str, change: SourceChange) -> Result<()> {
        self.define(DefinitionChange::Source { name: name.to_owned(), change })
    }

    /// `supplied` is the password that an approver gives. A trial connects nowhere.
    pub(crate) async fn run_source(&mut self, statement: &SourceStatement, supplied: Option<String>) -> Result<()> {
        let (name, known) = (&statement.name, self.definitions.source(&statement.name));
        let known = known.map(|(_, settings)| Settings::clone(settings));
        let (settings, password, named) = match (&statement.action, known) {
            (SourceAction::Create { if_not_exists: true, .. }, Ok(_))
            | (SourceAction::Drop { if_exists: true, .. }, Err(_)) => return Ok(()),
            (SourceAction::Create { url, tables, topic, options, .. }, _) => {
                let (settings, password) = self.new_source(name, url, (tables.as_deref(), topic.as_ref()), options)?;
                if self.trial_at.is_some() && password.is_some() {
                    return Err(Error::invalid(
                        "A proposal is kept for good, so it holds no password. Its approver gives that.",
                    ));
                }
                (settings, password.or(supplied), Some(tables.clone().unwrap_or_default()))
            }
            (SourceAction::Drop { keeps_slot, .. }, known) => {
                return self.drop_source(name, &known?, *keeps_slot).await;
            }
            (SourceAction::Set(options), known) => {
                let mut settings = known?;
                let password = set_options(&mut settings, options)?;
                let is_checked = options.keys().any(|option| option != "freshness");
                (settings, password, is_checked.then(Vec::new))
            }
            (action, known) => {
                let mut settings = known?;
                let named = self.alter_source(name, &mut settings, action)?;
                (settings, None, named)
            }
        };
        let (is_new, settings) = (self.definitions.source(name).is_err(), Arc::new(settings));
        self.change_source(name, SourceChange::Set(settings.clone()))?;
        let (connector, passwords) = (self.context.sources.connector()?, self.context.store().sources());
        connector.check_settings(&settings)?;
        settings.topic.iter().try_for_each(|topic| self.check_takes_records(topic))?;
        if let Some(named) = named.filter(|_| self.trial_at.is_none()) {
            let stored = if password.is_none() { passwords.password(&settings)? } else { None };
            let access = Access { settings: &settings, password: password.as_deref().or(stored.as_deref()) };
            connector.check(access, &named, is_new).await?;
            if password.is_some() || settings.password_variable.is_some() {
                passwords.set_password(&settings, password.as_deref())?;
            }
        }
        Ok(())
    }

    fn create_schemas_of(&mut self, source: &str) -> Result<()> {
        if is_reserved(source) || source == DEFAULT_SCHEMA {
            return Err(Error::invalid(format!(
                "A source's tables go into a schema of its name, which cannot be {source}."
            )));
        }
        for schema in [source.to_owned(), events_schema(source)] {
            if !self.definitions.has_schema(&schema) {
                self.define(DefinitionChange::CreateSchema(schema))?;
            }
        }
        Ok(())
    }

    fn check_takes_records(&self, topic: &Topic) -> Result<()> {
        let register = self.definitions.live(topic.register)?;
        if !register.is_register() || register.id.is_trail() {
            return Err(Error::invalid(format!(
                "A topic goes into a register of yours, and {} is none.",
                register.name
            )));
        }
        self.definitions.check_not_followed(register.id).and(self.definitions.check_approved(register.id, None))?;
        // Without the operation, a row that was deleted would look like a new one.
        let has_changes = topic.options.get("format").is_some_and(|format| format.starts_with("debezium"));
        match has_changes && register.column_index(OPERATION_COLUMN).is_none() {
            true => Err(Error::invalid(format!(
                "{} needs the column {OPERATION_COLUMN} VARCHAR, which tells what happened to each row.",
                register.name
            ))),
            false => Ok(()),
        }
    }

    fn new_source(
        &mut self,
        name: &str,
        url: &str,
        (tables, topic): (Option<&[Pattern]>, Option<&(String, Name)>),
        options: &Options,
    ) -> Result<(Settings, Option<String>)> {
        let topic = topic.map(|(name, register)| {
            let register = self.existing(register)?.id;
            Ok::<_, Error>(Topic {
                name: name.clone(),
                register,
                options: Options::new(),
                gaps_accepted_at: CommitId(0),
            })
        });
        let topic = topic.transpose()?;
        if topic.is_none() {
            self.create_schemas_of(name)?;
        }
        let mut settings = Settings {
            id: blake3::hash(new_token()?.as_bytes()).to_hex()[..16].to_owned(),
            url: String::new(),
            topic,
            password_variable: None,
            freshness: Freshness::default(),
            wants_all: tables.is_none(),
            choices: tables.into_iter().flatten().map(|pattern| (pattern.clone(), true)).collect(),
            register_only: Vec::new(),
            is_paused: false,
            resumed_at: self.scope.point.commit.next(),
        };
        let mut options = options.clone();
        options.insert("url".to_owned(), url.to_owned());
        set_options(&mut settings, &options).map(|password| (settings, password))
    }

    /// Gives the tables to check at the source, if it is to be checked.
    fn alter_source(
        &mut self,
        name: &str,
        settings: &mut Settings,
        action: &SourceAction,
    ) -> Result<Option<Vec<Pattern>>> {
        let now = self.scope.point.commit;
        match action {
            SourceAction::Pause => settings.is_paused = true,
            SourceAction::Resume => (settings.is_paused, settings.resumed_at) = (false, now.next()),
            SourceAction::CopyAgain(None, _) if let Some(topic) = &mut settings.topic => {
                topic.gaps_accepted_at = now.next()
            }
            _ if settings.topic.is_some() => {
                return Err(Error::invalid(format!("The source {name} is a topic, and has no tables.")));
            }
            SourceAction::Choose { tables, is_wanted } => {
                let is_chosen = |table: &TableName| tables.iter().any(|pattern| pattern.matches(table));
                if !is_wanted {
                    self.check_are_known(name, tables, |table| {
                        settings.choices.iter().any(|(own, is)| own == table && *is)
                    })?;
                    for (table, followed) in self.followed_tables(name, is_chosen) {
                        let released = Followed { is_released: true, ..Followed::clone(&followed) };
                        self.change_source(name, SourceChange::Follow(table, Arc::new(released)))?;
                    }
                }
                settings.choices.retain(|(pattern, _)| !tables.contains(pattern));
                settings.choices.extend(tables.iter().map(|pattern| (pattern.clone(), *is_wanted)));
                return Ok(is_wanted.then(|| tables.clone()));
            }
            SourceAction::CopyAgain(tables, missing) => {
                self.check_are_known(name, tables.as_deref().unwrap_or_default(), |_| false)?;
                let is_chosen =
                    |table: &TableName| tables.as_ref().is_none_or(|all| all.iter().any(|own| own.matches(table)));
                for (table, followed) in self.followed_tables(name, is_chosen) {
                    if missing.is_some() && !followed.is_register_only {
                        return Err(Error::invalid(format!(
                            "A copy makes {table} equal to the source. ADD MISSING and SKIP MISSING are for tables in 'register-only'."
                        )));
                    }
                    let (register, why) = (followed.register, "was to be copied again".to_owned());
                    self.change_source(name, SourceChange::Unseen { register, after: now, why, missing: *missing })?;
                }
            }
            SourceAction::Create { .. } | SourceAction::Set(_) | SourceAction::Drop { .. } => {}
        }
        Ok(None)
    }

    fn followed_tables(&self, name: &str, is_chosen: impl Fn(&TableName) -> bool) -> Vec<(TableName, Arc<Followed>)> {
        let all = self.definitions.source_tables(name).filter(|(table, own)| !own.is_released && is_chosen(table));
        all.map(|(table, followed)| (table.clone(), followed.clone())).collect()
    }

    fn check_are_known(&self, name: &str, patterns: &[Pattern], is_listed: impl Fn(&Pattern) -> bool) -> Result<()> {
        let statuses = self.context.sources.statuses.borrow();
        let seen = statuses.get(name).into_iter().flat_map(|status| status.tables.keys());
        let known: Vec<&TableName> = self.definitions.source_tables(name).map(|(table, _)| table).chain(seen).collect();
        match patterns.iter().find(|own| !is_listed(own) && !known.iter().any(|table| own.matches(table))) {
            Some(unknown) => Err(Error::not_found(format!(
                "The source {name} has no table {unknown}. Name it as the source does: system.source_tables lists them."
            ))),
            None => Ok(()),
        }
    }

    async fn drop_source(&mut self, name: &str, settings: &Settings, keeps_slot: bool) -> Result<()> {
        let (context, store) = (self.context, self.context.store());
        if !keeps_slot && settings.topic.is_none() && !store.sources().is_held(settings) {
            let release = async {
                let (connector, password) = (context.sources.connector()?, store.sources().password(settings)?);
                let access = Access { settings, password: password.as_deref() };
                connector.reach(access).await?;
                // Its follower could otherwise make the slot again.
                let mut pause = self.sibling()?;
                pause.change_source(
                    name,
                    SourceChange::Set(Arc::new(Settings { is_paused: true, ..settings.clone() })),
                )?;
                pause.commit(false).await?;
                context.until_surveyed(name).await;
                connector.release(access).await
            };
            release.await.map_err(|error| {
                let id = &settings.id;
                let advice = format!(
                    "Its slot asofdb_{id} holds WAL there until it is dropped. DROP SOURCE {name} KEEP SLOT leaves that to you."
                );
                Error::new(error.kind(), format!("Cannot free what the source {name} keeps for us: {error} {advice}"))
            })?;
        }
        store.sources().set_password(settings, None)?;
        self.change_source(name, SourceChange::Drop)
    }
}
