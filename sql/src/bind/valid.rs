//! Tables by business time: a register is filtered, a state table merged again, and a materialized view read as its query.

use std::sync::Arc;

use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::rights::Privilege;
use asofdb_catalog::model::table::{BoundQuery, Table};
use asofdb_catalog::model::valid_time::{ADDED_TIME_COLUMN, VALID_TIME_OPTION, ValidTime};
use datafusion::common::TableReference;
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use datafusion::sql::sqlparser::ast::{Expr, Query};

use super::Binder;
use super::plans::{Read, Wanted, as_planned, in_zone, only_state, scan, with_columns_of, without};
use super::references::Form;
use super::ties::settle_ties;
use crate::optimize::barrier::Barrier;
use crate::parse::inspect::reads_clock;
use crate::parse::{ValidClause, stored_query};
use crate::session::point::business_time;
use crate::translate::scope::{Purpose, Scope};

pub(super) fn no_valid_time(what: &str) -> Error {
    Error::invalid(format!(
        "{what}. A register gets one by ALTER TABLE … SET ('{VALID_TIME_OPTION}' = 'column'), from that commit on."
    ))
}

impl Binder<'_> {
    fn valid_time_of(&mut self, time: &Expr, scope: &Scope) -> Result<ValidTime> {
        let (value, zone) = (self.point_value(time, &scope.zoned_time(), scope)?, scope.planner.zone.clone());
        Ok(ValidTime { time: value.map_or(Ok(scope.point.time), |value| business_time(&value, &zone))?, zone })
    }

    /// Plans a client's query at the business time that stands in front of it, or else at its connection's.
    pub(super) async fn at_valid_time(
        &mut self,
        query: &Query,
        scope: &Scope,
        stated: Option<&Expr>,
    ) -> Result<LogicalPlan> {
        let of_connection = scope.valid_time.map(|time| ValidTime { time, zone: scope.planner.zone.clone() });
        self.valid_time = stated.map(|time| self.valid_time_of(time, scope)).transpose()?.or(of_connection);
        self.footprint.reads_clock |= stated.is_some_and(reads_clock);
        let plan = self.query(query.clone(), scope, Purpose::Read).await?;
        // Tools ask for the catalog on the same connection.
        let reads_tables = self.footprint.named.iter().any(|(_, id)| !id.is_trail());
        match self.valid_time.take() {
            Some(_) if self.timed_reads > 0 => {
                self.footprint.valid_as_of = scope.valid_time.filter(|_| stated.is_none())
            }
            Some(_) if stated.is_some() => return Err(no_valid_time("No table under VALID AS OF has a business time")),
            Some(_) if reads_tables => {
                return Err(no_valid_time("valid_as_of is set, and no table of this query has a business time"));
            }
            _ => {}
        }
        Ok(plan)
    }

    /// The caller puts the earlier business time back.
    pub(super) fn take_valid_clause(
        &mut self,
        clause: &ValidClause,
        wanted: &mut Wanted,
        scope: &Scope,
        purpose: Purpose,
    ) -> Result<()> {
        match clause {
            _ if purpose.follows() => return Err(purpose.cannot_have("FOR VALID_TIME")),
            _ if !matches!(wanted.form, Form::Plain) => return Err(only_system_time(&wanted.name.to_string())),
            ValidClause::AsOf(time) if clause.lookup_time().is_none() => {
                self.valid_time = Some(self.valid_time_of(time, scope)?)
            }
            _ => wanted.form = Form::Valid,
        }
        Ok(())
    }

    pub(super) fn register_rows(&mut self, read: Read, written: TableReference, scope: &Scope) -> Result<LogicalPlan> {
        let (tables, has_reverted) = (self.context.store().tables(), self.takes_what_is_there);
        let rows =
            |table: &Arc<Table>| provider_as_source(tables.register_scan(table, read.point.commit, has_reverted));
        let timed = self.valid_time.as_ref().and_then(|time| Some((time, read.table.with_valid_time_of(read.then)?)));
        let Some((time, (table, column))) = timed else { return scan(written, rows(read.table), scope) };
        let plan = LogicalPlanBuilder::scan(written, rows(&Arc::new(table)), None)?.filter(time.admits(&column)?)?;
        self.timed_reads += 1;
        in_zone(without(&[ADDED_TIME_COLUMN], plan.build()?)?, scope)
    }

    /// The rows of a state table, if business time bears on them. It refuses any table in a form that has none.
    pub(super) async fn by_valid_time(
        &mut self,
        read @ Read { definitions, then, point, .. }: Read<'_>,
        (written, form): (&TableReference, &Form),
        scope: &Scope,
    ) -> Result<Option<LogicalPlan>> {
        let history = match form {
            Form::Valid if then.history().is_none() || then.materialized().is_some() => {
                return Err(only_state(&then.name, then.noun(), form));
            }
            Form::Valid => self.history_of(then, point.commit)?,
            _ if self.valid_time.is_none() || then.is_view() => return Ok(None),
            Form::Changes(_) if then.valid_time().is_some() => return Err(only_system_time(&then.name.to_string())),
            Form::AsOf(_) if self.keeps_lookups => return Ok(None),
            _ if then.is_register() => return Ok(None),
            _ => self.history_of(then, point.commit)?,
        };
        match form {
            Form::Valid if !history.has_valid_time(definitions, point.commit) => {
                return Err(no_valid_time(&format!("{} has no business time", then.name)));
            }
            _ if !history.has_valid_time(definitions, point.commit) => return Ok(None),
            Form::Plain | Form::Valid => read.log.iter().for_each(|log| log.note(then, None)),
            _ => return Err(only_system_time(&then.name.to_string())),
        }
        self.timed_reads += 1;
        let plan = match then.query().filter(|_| then.materialized().is_some()) {
            Some(query) => self.as_its_query(read, query).await?,
            None => {
                let mut sources = then.sources().filter_map(|id| definitions.version(id, point.commit));
                self.hidden_reads +=
                    usize::from(sources.any(|(_, own)| !definitions.allows(&self.caller, Privilege::Select, own)));
                let zone = self.valid_time.as_ref().map_or(&scope.planner.zone, |time| &time.zone);
                let time = (self.valid_time.clone(), matches!(form, Form::Valid));
                let rows = self.context.store().tables().valid_scan(history, point.commit, time, zone)?;
                LogicalPlanBuilder::scan(written.clone(), provider_as_source(Arc::new(rows)), None)?.build()?
            }
        };
        in_zone(as_planned(read, plan)?, scope).map(Some)
    }

    /// A materialized view needs no right of its reader's to its tables, here as anywhere.
    async fn as_its_query(
        &mut self,
        Read { definitions, then: view, point, .. }: Read<'_>,
        query: &BoundQuery,
    ) -> Result<LogicalPlan> {
        if definitions.has_base(view) {
            let message = format!("{} cannot be read by business time, as some of its events are retired.", view.name);
            return Err(Error::invalid(message));
        }
        let mut scope = self.context.stored_scope(query, self.context.store().logins().admin()?, point)?;
        scope.caller = self.subject.as_ref().unwrap_or(&self.caller).clone();
        let (mut text, hidden_before) = (stored_query(&query.sql)?, self.hidden_reads);
        let outer = (self.views_at, self.is_at_stored_point, self.keeps_lookups, self.depth);
        (self.views_at, self.is_at_stored_point, self.keeps_lookups, self.depth) =
            (Some(query.bound_at), true, true, self.depth + 1);
        let translator = self.translator(&mut text, &scope, Purpose::Read).await;
        (self.views_at, self.is_at_stored_point, self.keeps_lookups, self.depth) = outer;
        let rows = translator.and_then(|translator| translator.view(&text, &[])?.into_rows());
        match rows.and_then(|rows| with_columns_of(view, settle_ties(rows, &scope.planner)?)) {
            plan if self.hidden_reads == hidden_before => plan,
            Ok(plan) => Ok(Barrier::over_view(plan, &view.name)),
            // The cause may name a table that the caller cannot read.
            Err(_) => {
                Err(Error::invalid(format!("{} cannot be read by business time. An admin is told why.", view.name)))
            }
        }
    }
}

fn only_system_time(name: &str) -> Error {
    Error::invalid(format!(
        "The changes and versions of {name} in system time have no business time. Read it plainly, or look it up FOR VALID_TIME AS OF each row's own."
    ))
}
