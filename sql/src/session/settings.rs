//! A connection's settings.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::timezone::Tz;
use asofdb_catalog::model::clock::Timestamp;
use asofdb_catalog::model::column::UTC;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::table::{CATALOG, check_catalog, is_reserved};
use asofdb_catalog::store::Store;
use datafusion::common::ScalarValue;

use super::point::{Origin, Point, business_time};
use super::postgres::PostgresSettings;
use super::{Caller, Session};

/// What a connection can set, in the order in which to apply them, since `as_of` may need the time zone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Setting {
    Catalog,
    Schema,
    TimeZone,
    AsOf,
    ValidAsOf,
}

impl Setting {
    pub const ALL: [Self; 5] = [Self::Catalog, Self::Schema, Self::TimeZone, Self::AsOf, Self::ValidAsOf];

    pub fn name(self) -> &'static str {
        match self {
            Self::Catalog => "catalog",
            Self::Schema => "schema",
            Self::TimeZone => "time_zone",
            Self::AsOf => "as_of",
            Self::ValidAsOf => "valid_as_of",
        }
    }

    pub fn named(name: &str) -> Result<Self> {
        let canonical = match name {
            "timezone" => "time_zone",
            "search_path" => "schema",
            other => other,
        };
        Self::ALL.into_iter().find(|setting| setting.name() == canonical).ok_or_else(|| {
            Error::invalid(format!(
                "There is no setting {name}. A connection has as_of, valid_as_of, schema and TIME ZONE."
            ))
        })
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Settings {
    pub schema: Option<String>,
    pub zone: Option<String>,
    pub as_of: Option<Point>,
    /// As it was given, since the time zone may change, and the moment that this meant then.
    pub valid_as_of: Option<(ScalarValue, Timestamp)>,
    pub postgres: Option<Arc<PostgresSettings>>,
}

impl Settings {
    pub(super) fn has_any(&self) -> bool {
        self.schema.is_some() || self.zone.is_some() || self.as_of.is_some() || self.valid_as_of.is_some()
    }

    fn take_from(&mut self, other: &Self, setting: Setting) {
        match setting {
            Setting::Catalog => {}
            Setting::Schema => self.schema.clone_from(&other.schema),
            Setting::TimeZone => self.zone.clone_from(&other.zone),
            Setting::AsOf => self.as_of = other.as_of,
            Setting::ValidAsOf => self.valid_as_of.clone_from(&other.valid_as_of),
        }
    }

    pub(super) fn change_postgres(&mut self, change: impl FnOnce(&mut PostgresSettings)) {
        self.postgres.iter_mut().map(Arc::make_mut).zip([change]).for_each(|(own, change)| change(own));
    }
}

/// A connection's settings, and those that it may return to.
#[derive(Debug, Default)]
pub(super) struct Kept {
    pub now: Settings,
    /// Those that it connected with.
    defaults: Settings,
    /// While a transaction is open: those after `COMMIT`, and those after `ROLLBACK`.
    after: Option<[Settings; 2]>,
}

/// The settings at a savepoint: those in force, and those after `COMMIT`.
#[derive(Clone)]
pub(crate) struct SavedSettings(Settings, Option<[Settings; 2]>);

/// How long a change of a setting holds.
#[derive(Clone, Copy, PartialEq)]
enum Extent {
    /// `SET LOCAL`.
    Transaction,
    /// `SET`.
    UnlessRolledBack,
    /// A client's own option, which knows nothing of transactions.
    Connection,
}

impl Kept {
    fn change(&mut self, extent: Extent, change: impl Fn(&mut Settings)) {
        let later = self.after.iter_mut().flatten().take(extent as usize);
        later.chain([&mut self.now]).for_each(change);
    }
}

impl Session {
    /// What `RESET` returns to from now on.
    pub fn keep_settings_as_defaults(&self) {
        let mut kept = self.settings.lock();
        kept.defaults = kept.now.clone();
    }

    pub fn reset_settings(&self) {
        let mut kept = self.settings.lock();
        let defaults = kept.defaults.clone();
        kept.change(Extent::UnlessRolledBack, |settings| *settings = defaults.clone());
    }

    pub(crate) fn save_settings(&self) {
        let mut kept = self.settings.lock();
        kept.after = Some([kept.now.clone(), kept.now.clone()]);
    }

    pub(crate) fn restore_settings(&self, has_committed: bool) {
        let mut kept = self.settings.lock();
        if let Some([committed, rolled_back]) = kept.after.take() {
            kept.now = if has_committed { committed } else { rolled_back };
        }
    }

    pub(crate) fn settings_at_savepoint(&self) -> SavedSettings {
        let kept = self.settings.lock();
        SavedSettings(kept.now.clone(), kept.after.clone())
    }

    pub(crate) fn return_to_settings(&self, SavedSettings(now, after): SavedSettings) {
        let mut kept = self.settings.lock();
        (kept.now, kept.after) = (now, after);
    }

    /// For one that only shows how the transaction stands.
    pub(crate) fn show_in_transaction(&self, name: &'static str, value: &str) {
        self.settings.lock().now.change_postgres(|own| own.put(name, value));
    }
}

impl Caller {
    pub fn show(&self, setting: Setting) -> Option<String> {
        match setting {
            Setting::Catalog => Some(CATALOG.to_owned()),
            Setting::Schema => Some(self.schema().to_owned()),
            Setting::TimeZone => Some(self.zone().to_owned()),
            Setting::AsOf => self.settings.as_of.map(|point| match point.origin {
                Origin::Time => point.time.to_string(),
                _ => point.commit.to_string(),
            }),
            Setting::ValidAsOf => self.valid_time().map(|time| time.to_string()),
        }
    }

    /// Changes a setting for one request, whatever the connection has.
    pub async fn set_for_request(&mut self, store: &Store, setting: Setting, value: &str) -> Result<()> {
        self.change(store, setting, Some(value.into())).await.map_err(|error| error.context(setting.name()))
    }

    /// Takes a request's header, which holds unless the connection has set the same itself.
    pub async fn default_to(&mut self, store: &Store, setting: Setting, value: &str) -> Result<()> {
        let is_set = match setting {
            Setting::Catalog => false,
            Setting::Schema => self.settings.schema.is_some(),
            Setting::TimeZone => self.settings.zone.is_some(),
            Setting::AsOf => self.settings.as_of.is_some(),
            Setting::ValidAsOf => self.settings.valid_as_of.is_some(),
        };
        if is_set { Ok(()) } else { self.change(store, setting, Some(value.into())).await }
    }

    /// Changes a setting for the connection. No value, or an empty one, resets it.
    pub async fn set_text(&mut self, store: &Store, setting: Setting, value: Option<&str>) -> Result<()> {
        self.set(store, setting, value.filter(|text| !text.is_empty()).map(Into::into), Extent::Connection).await
    }

    async fn set(&mut self, store: &Store, setting: Setting, value: Option<ScalarValue>, extent: Extent) -> Result<()> {
        let is_reset = value.is_none();
        self.change(store, setting, value).await?;
        if !is_reset && setting != Setting::Catalog {
            self.check_has_connection(&format!("send {} as a header of each call", setting.name()))?;
        }
        let mut kept = self.session.settings.lock();
        if is_reset {
            self.settings.take_from(&kept.defaults, setting);
        }
        kept.change(extent, |settings| settings.take_from(&self.settings, setting));
        Ok(())
    }

    pub(crate) fn postgres_settings(&self) -> Option<&Arc<PostgresSettings>> {
        self.settings.postgres.as_ref()
    }

    /// Its name as it is shown, and its value.
    pub fn show_named(&self, name: &str) -> Result<(&'static str, Option<String>)> {
        match self.postgres_settings().zip(PostgresSettings::known(name)) {
            Some((own, name)) => Ok((name, own.get(name).map(str::to_owned))),
            None => Setting::named(name).map(|setting| (setting.name(), self.show(setting))),
        }
    }

    pub fn statement_timeout(&self) -> Option<Duration> {
        self.postgres_settings()?.statement_timeout()
    }

    /// What `SET` does. No values mean the default.
    pub async fn set_named(
        &mut self,
        store: &Store,
        name: &str,
        values: Vec<ScalarValue>,
        is_local: bool,
    ) -> Result<()> {
        let extent = if is_local { Extent::Transaction } else { Extent::UnlessRolledBack };
        if is_local && self.session.transaction.lock().is_none() {
            return Err(Error::invalid("SET LOCAL holds until the transaction ends, and none is open."));
        }
        if name == "all" && values.is_empty() {
            self.session.reset_settings();
            return Ok(());
        }
        let texts: Vec<String> = values.iter().map(ToString::to_string).collect();
        if let Some((own, name)) = self.postgres_settings().zip(PostgresSettings::known(name)) {
            let (mut kept, mut changed) = (self.session.settings.lock(), PostgresSettings::clone(own));
            match (&texts[..], &kept.defaults.postgres) {
                ([], Some(defaults)) => changed = PostgresSettings::clone(defaults),
                _ => changed.set(name, &texts.join(", "))?,
            }
            let value = changed.get(name).unwrap_or_default();
            kept.change(extent, |settings| settings.change_postgres(|own| own.put(name, value)));
            self.settings.postgres.clone_from(&kept.now.postgres);
            return Ok(());
        }
        let (setting, mut values) = (Setting::named(name)?, values.into_iter());
        let value = match (values.next(), values.next()) {
            (Some(_), _) if name == "search_path" => Some(self.first_of_path(store, &texts.join(",")).into()),
            (value, None) => value,
            (_, Some(_)) => return Err(Error::invalid(format!("{name} takes one value."))),
        };
        self.set(store, setting, value, extent).await
    }

    /// A name without a schema is looked for in one only, which is the path's first that exists.
    fn first_of_path<'p>(&self, store: &Store, path: &'p str) -> &'p str {
        let definitions = store.head().definitions;
        let mut names = [path].into_iter().chain(path.split(',').map(|name| name.trim().trim_matches('"')));
        names.find(|name| !is_reserved(name) && definitions.shows_schema(&self.principal, name)).unwrap_or(path)
    }

    async fn change(&mut self, store: &Store, setting: Setting, value: Option<ScalarValue>) -> Result<()> {
        let is_empty = |value: &ScalarValue| value.try_as_str() == Some(Some(""));
        if setting == Setting::AsOf && value.as_ref().is_some_and(is_empty) {
            return Err(Error::invalid(
                "as_of is empty. Give a time, a commit or a tag, or leave it out to read the present.",
            ));
        }
        let value = value.filter(|value| setting == Setting::ValidAsOf || !is_empty(value));
        let text = value.as_ref().map(ToString::to_string);
        if matches!(setting, Setting::Schema | Setting::AsOf) {
            store.sharing().catch_up().await?;
        }
        match (setting, text) {
            (Setting::Catalog, name) => name.as_deref().map_or(Ok(()), check_catalog)?,
            (Setting::Schema, Some(name)) if !store.head().definitions.shows_schema(&self.principal, &name) => {
                return Err(Error::not_found(format!("There is no schema {name}.")));
            }
            (Setting::Schema, name) => self.settings.schema = name,
            (Setting::TimeZone, name) => self.settings.zone = name.map(check_zone).transpose()?,
            (Setting::ValidAsOf, _) => {
                let checked = value.map(|value| business_time(&value, self.zone()).map(|time| (value, time)));
                self.settings.valid_as_of = checked.transpose()?;
            }
            (Setting::AsOf, _) => {
                self.settings.as_of = match value {
                    Some(value) => Some(Point::of_setting(store, &self.principal, &value, self.zone()).await?),
                    None => None,
                };
            }
        }
        Ok(())
    }
}

pub(crate) fn check_zone(name: String) -> Result<String> {
    match name.parse::<Tz>() {
        _ if name.eq_ignore_ascii_case(UTC) => Ok(UTC.to_owned()),
        Ok(_) => Ok(name),
        Err(_) => Err(Error::invalid(format!("'{name}' is not a time zone. Write it like 'Europe/Oslo' or '+02:00'."))),
    }
}
