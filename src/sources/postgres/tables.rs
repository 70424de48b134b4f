//! Keeps our tables in line with the source's: new ones, changed ones, and those that are gone.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use asofdb_catalog::definitions::source::{Followed, SourceChange};
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::table::TableName;
use asofdb_sql::context::sources::TableStatus;

use super::follower::Follower;
use super::pgoutput::Relation;
use super::route::Route;
use super::shape::{Doubt, Shape};
use super::slot;
use super::survey::{Found, Survey};

const VISIBLE_WITHIN: Duration = Duration::from_secs(5);

/// What a survey shows of a followed table.
pub(super) enum Finding {
    /// It is described otherwise. With a doubt, its rows have changed too.
    Changed(Shape, Option<Doubt>),
    /// It cannot be followed any more. This ends a sentence that begins with "it".
    Ended(String),
}

/// Whether it is one table's trouble, and not the connection's or the store's.
pub(super) fn is_of_one_table(error: &Error) -> bool {
    error.is_about_the_request() || matches!(error.kind(), ErrorKind::Stalled | ErrorKind::Exhausted)
}

impl Follower {
    pub(super) fn followed(&self) -> Vec<(TableName, Arc<Followed>)> {
        let definitions = self.target.definitions();
        let all = definitions.source_tables(&self.target.name).filter(|(_, followed)| !followed.is_released);
        all.map(|(name, followed)| (name.clone(), followed.clone())).collect()
    }

    pub(super) fn route(&self, name: &TableName) -> Result<Route> {
        let definitions = self.target.definitions();
        let followed = definitions.source_table(&self.target.name, name);
        Route::new(&definitions, name, followed.ok_or_else(|| Error::internal("A followed table is not known."))?)
    }

    /// Surveys the source, with just the tables that can be followed in our publications, and makes those that are new.
    pub(super) async fn survey(&mut self) -> Result<Survey> {
        let settings = self.target.settings.clone();
        let (mut survey, mut troubles) = (Survey::of(&mut self.control, &settings, None).await?, BTreeMap::new());
        let corrections = slot::corrections(&survey, &settings);
        for (sql, added) in &corrections {
            match self.control.run(sql).await {
                Err(error) if is_of_one_table(&error) => {
                    troubles.extend(added.map(|found| (found.name.clone(), error)))
                }
                outcome => outcome?,
            }
        }
        if !corrections.is_empty() {
            survey = Survey::of(&mut self.control, &settings, None).await?;
        }

        let (definitions, mut layouts) = (self.target.definitions(), Vec::new());
        for found in survey.tables.iter().filter(|found| self.can_follow(&survey, found)) {
            let (known, is_register_only) =
                (definitions.source_table(&self.target.name, &found.name), settings.is_register_only(&found.name));
            if known.is_none_or(|own| own.is_released || own.is_register_only != is_register_only) {
                let shape = Shape::found(&survey, found, known.map(|own| Shape::of(own)).transpose()?.as_ref());
                layouts.push(shape.layout(&found.name, known.map(AsRef::as_ref), is_register_only)?);
            }
        }
        let (changes, refused) = self.target.engine.lay_out(&self.target.name, &layouts)?;
        troubles.extend(refused);
        self.target.define(changes).await?;
        let mut changes = Vec::new();
        for (name, _) in self.followed().iter().filter(|(_, own)| own.state.is_none() && !own.is_register_only) {
            match self.target.engine.derive_followed(&self.target.name, name).await {
                Err(error) if is_of_one_table(&error) => drop(troubles.insert(name.clone(), error)),
                derived => changes.extend(derived?),
            }
        }
        self.target.define(changes).await?;

        self.target.report(|status| {
            let each = survey.tables.iter().map(|found| {
                let trouble = troubles.get(&found.name).or(self.troubles.get(&found.name).map(|(error, _)| error));
                let is_due = |own: &Arc<Followed>| definitions.awaits_copy(own.register);
                let waits = self.copy_waits_for.is_some()
                    && definitions.source_table(&self.target.name, &found.name).is_some_and(is_due);
                let wait = waits.then(|| "Its copy waits for a transaction that is open at the source.".to_owned());
                let own = TableStatus {
                    note: survey.objection_to(found, &settings).or(wait).or_else(|| survey.note_on(found)),
                    trouble: trouble.map(ToString::to_string),
                    estimated_rows: Some(found.row_count),
                    ..status.tables.remove(&found.name).unwrap_or_default()
                };
                (found.name.clone(), own)
            });
            (status.tables, status.is_surveyed) = (each.collect(), true);
        });
        Ok(survey)
    }

    pub(super) fn can_follow(&self, survey: &Survey, found: &Found) -> bool {
        survey.objection_to(found, &self.target.settings).is_none()
            && slot::is_published(survey, found, &self.target.settings)
    }

    /// `None` if the table is as we knew it.
    pub(super) async fn finding(
        &mut self,
        survey: &Survey,
        name: &TableName,
        followed: &Followed,
    ) -> Result<Option<Finding>> {
        let Some(found) = survey.tables.iter().find(|found| found.name == *name) else {
            return Ok(Some(Finding::Ended("was dropped or renamed at the source".to_owned())));
        };
        if !self.can_follow(survey, found) {
            return Ok(Some(Finding::Ended("could no longer be published".to_owned())));
        }
        let known = Shape::of(followed)?;
        let shape = Shape::found(survey, found, Some(&known));
        if shape == known {
            return Ok(None);
        }
        let (mut doubt, new_parts) = (shape.doubt(&known, found, followed.is_register_only), shape.new_parts(&known));
        if doubt.as_ref().is_none_or(|doubt| doubt.is_announced) && !new_parts.is_empty() {
            // One that has its first file, with nothing in it, never had rows.
            let sizes: Vec<String> = new_parts.iter().map(|(oid, _)| format!("pg_relation_size({oid})")).collect();
            let bytes =
                self.control.value(&format!("SET LOCAL lock_timeout = '500ms'; SELECT {}", sizes.join(" + "))).await;
            if new_parts.iter().any(|(oid, file)| oid != file) || !bytes.is_ok_and(|bytes| bytes == "0") {
                doubt = Some(Doubt { why: "gained a partition with rows".to_owned(), is_announced: false });
            }
        }
        Ok(Some(Finding::Changed(shape, doubt)))
    }

    /// The stream must have come as far as the change.
    pub(super) async fn act_on(&mut self, name: &TableName, followed: &Followed, finding: Finding) -> Result<()> {
        match finding {
            Finding::Ended(why) => {
                let unseen = self.unseen(followed, Doubt { why, is_announced: false }).await?;
                let released =
                    SourceChange::Follow(name.clone(), Arc::new(Followed { is_released: true, ..followed.clone() }));
                self.troubles.remove(name);
                self.target.define(vec![self.target.change(unseen), self.target.change(released)]).await
            }
            Finding::Changed(shape, doubt) => {
                if let Some(doubt) = doubt {
                    self.doubt(followed, doubt).await?;
                }
                match self.lay_out(name, followed, &shape).await {
                    Err(error) if is_of_one_table(&error) => {
                        self.doubt(followed, Doubt { why: "changed its columns".to_owned(), is_announced: true })
                            .await?;
                        self.note_trouble(name, error);
                        Ok(())
                    }
                    Err(error) => Err(error),
                    Ok(()) => self.derive(name).await,
                }
            }
        }
    }

    async fn unseen(&mut self, followed: &Followed, Doubt { why, is_announced }: Doubt) -> Result<SourceChange> {
        self.target.drain().await?;
        let (store, register) = (self.target.store(), followed.register);
        let sent = is_announced.then(|| store.tables().last_commit(register, &store.head()));
        let after = store.sources().progress(&self.target.name).checked.max(sent.unwrap_or_default());
        Ok(SourceChange::Unseen { register, after, why, missing: None })
    }

    /// Marks a table as not known from the last commit at which it surely was, until its next copy.
    pub(super) async fn doubt(&mut self, followed: &Followed, doubt: Doubt) -> Result<()> {
        if self.target.definitions().awaits_copy(followed.register) {
            return Ok(());
        }
        tracing::info!("a table of the source {} will be copied again: it {}", self.target.name, doubt.why);
        let unseen = self.unseen(followed, doubt).await?;
        self.target.define(vec![self.target.change(unseen)]).await
    }

    async fn lay_out(&mut self, name: &TableName, followed: &Followed, shape: &Shape) -> Result<()> {
        self.target.drain().await?;
        let mut layout = shape.layout(name, Some(followed), followed.is_register_only)?;
        layout.has_rows_under_way = self.under_way.contains(&followed.register);
        let (changes, refused) = self.target.engine.lay_out(&self.target.name, &[layout])?;
        refused.into_iter().try_for_each(|(_, error)| Err(error))?;
        self.target.define(changes).await
    }

    /// Gives columns the types that their values need.
    pub(super) async fn widen(&mut self, route: &Route, wider: &Shape) -> Result<Route> {
        tracing::info!("{} takes a wider type for a value that did not fit", route.register.name);
        self.lay_out(&route.name, &route.followed, wider).await.and_then(|()| self.route(&route.name))
    }

    /// Gives the state table the register's columns, or else leaves that to a copy.
    pub(super) async fn derive(&mut self, name: &TableName) -> Result<()> {
        let (definitions, route) = (self.target.definitions(), self.route(name)?);
        if definitions.awaits_copy(route.register.id) {
            return Ok(());
        }
        // Where events were retired, only a copy gives a new state table all its rows.
        match self.target.engine.derive_followed(&self.target.name, name).await {
            Ok(changes) if changes.is_empty() || definitions.horizon(&route.register).0 == 0 => {
                self.target.define(changes).await
            }
            Err(error) if !is_of_one_table(&error) => Err(error),
            _ => self.doubt(&route.followed, Doubt { why: "changed its columns".to_owned(), is_announced: true }).await,
        }
    }

    /// A transaction is sent once it is in the log, which is before others at the source can see it. The wait has an end, since
    /// the transaction may be waiting for us as its synchronous standby.
    async fn until_visible(&mut self, transaction: u32) -> Result<()> {
        let sql = format!("SELECT count(*) FROM pg_locks WHERE transactionid = '{transaction}' AND granted");
        let began = Instant::now();
        while began.elapsed() < VISIBLE_WITHIN && self.control.value(&sql).await? != "0" {
            tokio::time::sleep(VISIBLE_WITHIN / 200).await;
        }
        Ok(())
    }

    /// Where rows go that replication describes so, if they are wanted. A table that awaits its copy needs none, unless it only
    /// grows: its rows may be gone again by then.
    pub(super) async fn route_for(&mut self, relation: &Relation, transaction: u32) -> Result<Option<Route>> {
        let definitions = self.target.definitions();
        let is_same = |own: &Arc<Followed>| !own.is_released && Shape::has_oid(own, relation.oid);
        if !definitions.source_table(&self.target.name, &relation.name).is_some_and(is_same)
            && let Some((_, renamed)) = self.followed().iter().find(|(_, own)| is_same(own))
        {
            // It may have its name back before we look.
            self.doubt(renamed, Doubt { why: "was written under another name".to_owned(), is_announced: true }).await?;
        }
        let is_taken = |own: &Followed| own.is_register_only || !definitions.awaits_copy(own.register);
        let known =
            definitions.source_table(&self.target.name, &relation.name).filter(|own| !own.is_released && is_taken(own));
        let Some(followed) = known else { return Ok(None) };
        let (name, route) = (&relation.name, Route::new(&definitions, &relation.name, followed)?);
        let is_keyed_alike =
            |shape: &Shape| followed.is_register_only || (shape.oid == relation.oid && shape.has_key_of(relation));
        let fits = |shape: &Shape| shape.has_columns_of(relation) && is_keyed_alike(shape);
        if fits(&route.shape) {
            return Ok(Some(route));
        }
        self.until_visible(transaction).await?;
        let survey = Survey::of(&mut self.control, &self.target.settings, Some(name)).await?;
        let finding = match self.finding(&survey, name, followed).await? {
            Some(Finding::Changed(shape, doubt)) if fits(&shape) => Finding::Changed(shape, doubt),
            _ if followed.is_register_only => Finding::Changed(route.shape.as_described(&survey, relation), None),
            later => {
                let doubt = if let Some(Finding::Changed(_, doubt)) = later { doubt } else { None };
                let doubt = doubt.unwrap_or(Doubt { why: "changed more than once".to_owned(), is_announced: true });
                return self.doubt(followed, doubt).await.map(|()| None);
            }
        };
        self.act_on(name, followed, finding).await?;
        let route = self.route(name)?;
        if let (true, false, Some((error, _))) =
            (followed.is_register_only, fits(&route.shape), self.troubles.get(name))
        {
            // A later copy might not find these rows any more.
            return Err(error.clone());
        }
        let is_taken = followed.is_register_only || !self.target.definitions().awaits_copy(followed.register);
        Ok((is_taken && fits(&route.shape)).then_some(route))
    }
}
