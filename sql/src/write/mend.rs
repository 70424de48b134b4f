//! Changes that bear on the rows which a register has: a revert, a column's new type, and a new business time.

use std::sync::Arc;

use arrow::array::{RecordBatch, new_empty_array};
use arrow::datatypes::{DataType, Fields, Schema};
use asofdb_catalog::commit::ReadSet;
use asofdb_catalog::definitions::DefinitionChange;
use asofdb_catalog::definitions::reverts::Revert;
use asofdb_catalog::model::batch::relabel;
use asofdb_catalog::model::conform::conform;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::ids::CommitId;
use asofdb_catalog::model::table::Table;
use asofdb_catalog::model::valid_time::VALID_TIME_OPTION;
use asofdb_catalog::register::convert::Conversion;
use datafusion::common::{Column, DFSchema};
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlanBuilder};
use datafusion::sql::sqlparser::ast;

use super::Transaction;
use super::register::check_is_time;
use crate::parse::inspect::has_subquery;

impl Transaction<'_> {
    /// Gives how many rows stop counting.
    pub(crate) async fn revert(&mut self, commit: CommitId, reason: String) -> Result<i64> {
        let (tables, counts): (Vec<_>, Vec<i64>) =
            self.context.store().rows_of_commit(commit).await?.into_iter().unzip();
        tables.iter().try_for_each(|id| self.check_is_seen(self.definitions.live(*id)?))?;
        let revert = Revert { commit, tables, reason };
        self.define(DefinitionChange::Revert(revert.clone()))?;
        self.postponed.mending.revert = Some(revert);
        Ok(counts.iter().sum())
    }

    /// `fields` are the register's columns, with the new type at `place`.
    pub(super) fn convert_column(
        &mut self,
        table: &Arc<Table>,
        place: usize,
        fields: &Fields,
        using: Option<&ast::Expr>,
    ) -> Result<()> {
        // With its name out of the way, the old field is taken for dropped, and the new one gets an id of its own.
        let (old, history) = (&table.columns[place], self.definitions.versions(table.id).map(|(_, earlier)| earlier));
        let mut new = table.evolved(history, fields, &[(vec![old.name.clone()], String::new())])?;
        new.columns[place].nullable = old.nullable;
        let column = new.columns[place].clone();
        if let Some(rules) = new.rules_mut() {
            rules.converted.push((old.id, column.id));
            rules.valid_time = rules.valid_time.map(|time| if time == old.id { column.id } else { time });
        }
        new.valid_time().into_iter().try_for_each(check_is_time)?;

        let in_zone = table.columns.iter().map(|column| match column.query_field() {
            field if matches!(field.data_type(), DataType::Timestamp(_, Some(_))) => {
                field.with_data_type(self.scope.zoned_time())
            }
            field => field,
        });
        let schema = Arc::new(Schema::new(in_zone.collect::<Fields>()));
        let (named, planner) = (DFSchema::try_from(schema.clone())?, self.scope.planner.clone());
        let expr = match using {
            Some(using) if has_subquery(using) => {
                return Err(Error::invalid("USING takes the row's own columns, and no subquery."));
            }
            Some(using) => self.scope.exprs_over(&named, [using.clone()])?.remove(0),
            None => Expr::Column(Column::new_unqualified(&old.name)),
        };
        let way_out = |error: Error| error.context("Give USING an expression that converts each value");
        conform(&new_empty_array(&expr.get_type(&named)?), &column, &planner.zone)
            .map_err(|bad| way_out(bad.into()))?;
        let (own, after) = (column.clone(), new.clone());
        let convert = Arc::new(move |rows: &RecordBatch| {
            let values = planner.evaluate(expr.clone(), &relabel(rows.columns(), &schema, rows.num_rows())?);
            let checked = values.and_then(|values| {
                let values = conform(&values, &own, &planner.zone)?;
                Ok(after.check_has_time(&own, &values).map(|()| values)?)
            });
            checked.map_err(way_out)
        });
        let after = Arc::new(new.clone());
        self.replace_register(table, new)?;
        self.postponed.unbuilt.insert(table.id);
        self.postponed.mending.conversions.entry(table.id).or_default().push(Conversion {
            before: table.clone(),
            after,
            column,
            convert,
        });
        Ok(())
    }

    pub(super) async fn check_events_have_times(&mut self, table: &Arc<Table>) -> Result<()> {
        let Some(column) = table.valid_time().filter(|column| column.nullable) else { return Ok(()) };
        if self.rows_given() > 0 || self.postponed.unbuilt.contains(&table.id) {
            return Err(Error::invalid(format!(
                "This script changes rows. Set the '{VALID_TIME_OPTION}' of {} first, or in another.",
                table.name
            )));
        }
        let (at, mut is_lacking) = (self.scope.point.commit, false);
        let rows = provider_as_source(self.context.store().tables().register_scan(table, at, false));
        let plan = LogicalPlanBuilder::scan("events", rows, None)?
            .filter(Expr::Column(Column::new_unqualified(&column.name)).is_null())?;
        let note = |rows: RecordBatch| {
            is_lacking |= rows.num_rows() > 0;
            Ok(!is_lacking)
        };
        self.context.run(&self.job.principal, &self.scope.planner, &plan.build()?, note).await?;
        if is_lacking {
            return Err(Error::invalid(format!(
                "{0} is NULL in some events of {1}, so it cannot be the '{VALID_TIME_OPTION}'. Fill it by ALTER TABLE {1} ALTER {0} TYPE {2} USING coalesce(…).",
                column.name, table.name, column.kind
            )));
        }
        self.require(ReadSet { at, tables: [table.id].into(), ..ReadSet::default() });
        Ok(())
    }
}
