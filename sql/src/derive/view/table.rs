//! The table that a view's steps end in: its columns and its key.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Fields};
use asofdb_catalog::definitions::merge_options::{KIND_COLUMN, MergeOptions};
use asofdb_catalog::model::column::{Column, ColumnType, HIDDEN_KEY};
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::state::history::feed::Derivation;
use asofdb_catalog::state::history::view::steps::Steps;
use asofdb_catalog::state::history::view::totals::Total;
use datafusion::logical_expr::{LogicalPlan, Operator};
use datafusion::physical_expr::expressions::{BinaryExpr, case, cast, is_null, lit};

use super::compile;
use super::node::{Key, Node, Physical, column, columns};
use crate::optimize::planner::Planner;

/// A view's query as steps, which have yet to be given their table.
pub(crate) struct Compiled {
    steps: Steps,
    node: Node,
    fields: Fields,
    zone: String,
}

/// Whether a materialized view can have the option. The others are about merging.
pub(crate) fn is_option_of_views(name: &str) -> bool {
    ["bucket", "expose", "from-horizon"].contains(&name) || name.starts_with("snapshot.")
}

impl Compiled {
    pub(crate) async fn of(plan: LogicalPlan, planner: &Planner) -> Result<Self> {
        let fields = plan.schema().fields().clone();
        let (steps, node) = compile(plan, planner).await?;
        Ok(Self { steps, node, fields, zone: planner.zone.clone() })
    }

    /// The table's columns and its key. With no `stated` key, it has the first that follows from the query, or a hidden one.
    pub(crate) fn table(
        &self,
        stated: &[String],
        options: &BTreeMap<String, String>,
    ) -> Result<(Vec<Column>, Vec<String>)> {
        if let Some(other) = options.keys().find(|name| !is_option_of_views(name)) {
            return Err(Error::invalid(format!(
                "'{other}' is not an option of a materialized view, whose rows are those of its query."
            )));
        } else if let Some(name) = [KIND_COLUMN, HIDDEN_KEY].into_iter().find(|name| self.fields.find(name).is_some()) {
            return Err(Error::invalid(format!(
                "The column name {name} belongs to the server. Give the column another name."
            )));
        } else if !stated.is_empty() {
            return Ok((MergeOptions::columns(&self.fields, stated, options)?, stated.to_vec()));
        }
        let can_be_key =
            |place: &usize| ColumnType::nearest(self.fields[*place].data_type()).is_some_and(|kind| kind.can_be_key());
        let Some(places) = self.node.keys.iter().find(|key| !key.is_empty() && key.iter().all(can_be_key)) else {
            let (hidden, key) =
                (Arc::new(Field::new(HIDDEN_KEY, DataType::Binary, false)), vec![HIDDEN_KEY.to_owned()]);
            return Ok((
                MergeOptions::columns(&self.fields.iter().cloned().chain([hidden]).collect(), &key, options)?,
                key,
            ));
        };
        let key: Vec<String> = places.iter().map(|place| self.fields[*place].name().clone()).collect();
        let mut columns = MergeOptions::columns(&self.fields, &key, options)?;
        places.iter().for_each(|place| columns[*place].nullable = self.fields[*place].is_nullable());
        Ok((columns, key))
    }

    pub(crate) fn finish(mut self, own: &[Column], key: &[String]) -> Result<Derivation> {
        let (width, is_hidden) = (self.fields.len(), key == [HIDDEN_KEY]);
        if !self
            .fields
            .iter()
            .map(|field| field.name())
            .eq(own[..own.len() - usize::from(is_hidden)].iter().map(|own| &own.name))
        {
            return Err(Error::invalid("It gives other columns than the table has."));
        }
        let places: Vec<usize> = key.iter().filter_map(|name| Some(self.fields.find(name)?.0)).collect();
        let (step, places) = match self.node.keys.first() {
            Some(known) if is_hidden => (self.node.step, known.iter().copied().collect()),
            None if is_hidden => (self.steps.number_copies(self.node.step)?, (0..=width).collect()),
            _ if self.node.is_unique_by(&Key::from_iter(places.clone())) => (self.node.step, places),
            _ => self.check_key(&places, key).map(|()| (self.node.step, places))?,
        };
        self.steps.finish(step, own, &places, &self.zone)
    }

    /// Adds the steps that fail while any key has several rows.
    fn check_key(&mut self, places: &[usize], names: &[String]) -> Result<()> {
        let (steps, keys) = (&mut self.steps, places.len());
        let ones = self.node.project(steps, [columns(places.iter().copied()), vec![lit(true)]].concat())?;
        let counts = Node::unkeyed(steps.totals(ones.step, keys, &[Total::Count])?);
        let broken = counts.filter(steps, Arc::new(BinaryExpr::new(column(keys), Operator::Gt, lit(1_i64))));
        let schema = steps.schema(broken.step);
        let mut message: Physical = lit(format!("Several rows have the same key ({}):", names.join(", ")));
        for place in 0..keys {
            let text = match schema.field(place).data_type() {
                DataType::Binary => lit("…"),
                _ => case(
                    None,
                    vec![(is_null(column(place))?, lit("NULL"))],
                    Some(cast(column(place), &schema, DataType::Utf8)?),
                )?,
            };
            for part in [lit(if place == 0 { " " } else { ", " }), text] {
                message = Arc::new(BinaryExpr::new(message, Operator::StringConcat, part));
            }
        }
        let messages = broken.project(steps, vec![cast(message, &schema, DataType::Utf8View)?])?;
        steps.fail(messages.step);
        Ok(())
    }
}
