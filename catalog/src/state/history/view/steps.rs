//! Puts a view's steps together. Each method adds one, and gives its number. A key is always the first columns of an input.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::SortOptions;
use arrow::datatypes::{DataType, Field, FieldRef, Fields, Schema, SchemaRef};
use datafusion::physical_expr::expressions;

use super::base::Keeping;
use super::codec::{Codec, sample};
use super::join::Join;
pub use super::reduce::Function;
use super::reduce::{Copies, Recompute, Reduce};
use super::rows::{Conforming, Transform};
use super::table::Settle;
use super::totals::{Total, Totals};
use super::{Explained, Flow, Keyed, Operator, Step, Work};
use crate::model::column::Column;
use crate::model::error::Result;
use crate::state::history::feed::{Derivation, Feed, FeedStep};

#[derive(Default)]
pub struct Steps {
    steps: Vec<Step>,
    feeds: Vec<Feed>,
    index_count: usize,
    /// The steps of running totals, each with what it keeps.
    totals: Vec<(usize, String)>,
}

fn field(name: &str, kind: DataType) -> FieldRef {
    Arc::new(Field::new(name, kind, true))
}

fn schema_of(fields: impl IntoIterator<Item = FieldRef>) -> SchemaRef {
    Arc::new(Schema::new(fields.into_iter().map(|own| field(own.name(), own.data_type().clone())).collect::<Fields>()))
}

/// Ascending for the key, and then `order`.
fn after_key(keys: usize, order: &[SortOptions]) -> Vec<SortOptions> {
    [&vec![SortOptions::default(); keys][..], order].concat()
}

impl Steps {
    pub fn schema(&self, step: usize) -> SchemaRef {
        self.steps[step].schema.clone()
    }

    fn fields(&self, step: usize) -> Vec<FieldRef> {
        self.steps[step].schema.fields().to_vec()
    }

    /// Whether no row that it gives is ever taken back.
    pub fn only_grows(&self, step: usize) -> bool {
        self.steps[step].only_grows
    }

    /// `keeps_rows` says that it takes a row back only if an input does.
    fn add(&mut self, inputs: &[usize], fields: Vec<FieldRef>, work: Work, keeps_rows: bool) -> usize {
        let only_grows = keeps_rows && inputs.iter().all(|input| self.only_grows(*input));
        self.steps.push(Step { inputs: inputs.to_vec(), schema: schema_of(fields), work, only_grows });
        self.steps.len() - 1
    }

    /// The feed has no steps. With `is_state`, its source's changes stand for the table's rows.
    pub fn source(&mut self, feed: Feed, is_state: bool) -> Result<usize> {
        let fields = feed.source.schema.project(&feed.columns)?.fields().to_vec();
        let read = self.add(&[], fields.clone(), Work::Source { feed: self.feeds.len(), is_state }, !is_state);
        self.feeds.push(feed.clone());
        Ok(self.add(&[read], fields, Work::Transform(Transform::Fit(feed)), true))
    }

    pub fn constant(&mut self, rows: RecordBatch) -> usize {
        self.add(&[], rows.schema().fields().to_vec(), Work::Constant(rows), true)
    }

    pub fn map(&mut self, input: usize, step: FeedStep) -> usize {
        let fields = match &step {
            FeedStep::Project(_, schema) | FeedStep::Unnest(_, schema) => schema.fields().to_vec(),
            FeedStep::Lookup(lookup) => [&self.fields(input), lookup.fields()].concat(),
            FeedStep::Filter(_) | FeedStep::Stall(_) => self.fields(input),
        };
        self.add(&[input], fields, Work::Transform(Transform::Feed(step)), true)
    }

    pub fn union(&mut self, inputs: &[usize]) -> usize {
        self.add(inputs, self.fields(inputs[0]), Work::Transform(Transform::Union), true)
    }

    /// The rows of `whole`, less those of a part of it.
    pub fn without(&mut self, whole: usize, part: usize) -> usize {
        let negated = self.add(&[part], self.fields(part), Work::Transform(Transform::Negate), false);
        self.union(&[whole, negated])
    }

    /// Each row of `messages`, a single text, is an error.
    pub fn fail(&mut self, messages: usize) {
        self.add(&[messages], Vec::new(), Work::Fail, true);
    }

    /// `orders` are for the input's columns after the key, and for those of the output.
    fn keyed(
        &mut self,
        (inputs, keys): (&[Vec<FieldRef>], usize),
        gives: &[FieldRef],
        orders: [&[SortOptions]; 2],
        operator: impl Operator + 'static,
    ) -> Result<Work> {
        let first = self.index_count;
        self.index_count += operator.index_count();
        Ok(Work::Keyed(Keyed {
            key: Codec::new(&inputs[0][..keys], &[])?,
            rest: inputs.iter().map(|fields| Codec::new(&fields[keys..], orders[0])).collect::<Result<_>>()?,
            output: Codec::new(gives, &after_key(keys, orders[1]))?,
            operator: Box::new(operator),
            indexes: first..self.index_count,
        }))
    }

    /// Gives the key, and then the other columns of each side. Here NULL equals NULL.
    pub fn join(&mut self, sides: [usize; 2], keys: usize) -> Result<usize> {
        let inputs = sides.map(|side| self.fields(side));
        let gives = [&inputs[0], &inputs[1][keys..]].concat();
        let work = self.keyed((&inputs, keys), &gives, [&[], &[]], Join)?;
        Ok(self.add(&sides, gives, work, true))
    }

    /// Gives the key, and then a column for each that the totals take.
    pub fn totals(&mut self, input: usize, keys: usize, totals: &[Total]) -> Result<usize> {
        let (fields, mut order) = (self.fields(input), Vec::new());
        let mut gives = fields.clone();
        for total in totals {
            let kind = match total {
                Total::First(own) => {
                    order.extend(own);
                    continue;
                }
                Total::Count => DataType::Int64,
                Total::Sum(kind) => kind.clone(),
                Total::Variance { .. } => DataType::Float64,
            };
            gives[keys + order.len()] = field("", kind);
            order.push(SortOptions::default());
        }
        let kinds: Vec<String> = fields.iter().map(|own| own.data_type().to_string()).collect();
        self.totals.push((self.steps.len(), format!("{keys} {kinds:?} {totals:?}")));
        let operator = Totals::new(totals, &fields[keys..])?;
        let work = self.keyed((&[fields], keys), &gives, [&[], &order], operator)?;
        Ok(self.add(&[input], gives, work, totals.is_empty()))
    }

    /// For each key, the rows at `places` when the columns after the key are sorted by `order`. The other columns break ties.
    pub fn top(&mut self, input: usize, keys: usize, order: &[SortOptions], places: Range<i64>) -> Result<usize> {
        let (fields, only_grows) = (self.fields(input), self.only_grows(input));
        let work = self.keyed(
            (std::slice::from_ref(&fields), keys),
            &fields,
            [order, order],
            Reduce::Top { places, only_grows },
        )?;
        Ok(self.add(&[input], fields, work, false))
    }

    /// For each key, what a function makes of its rows, sorted as for `top`. `result` are the columns that follow the key.
    pub fn recompute(
        &mut self,
        (input, keys, order): (usize, usize, &[SortOptions]),
        name: String,
        result: &[FieldRef],
        function: Function,
    ) -> Result<usize> {
        let fields = self.fields(input);
        let (gives, whole) =
            ([&fields[..keys], result].concat(), (Codec::new(&fields, &after_key(keys, order))?, self.schema(input)));
        let operator =
            Reduce::Recompute(Box::new(Recompute { name, function, input: whole, result: Codec::new(result, &[])? }));
        let work = self.keyed((&[fields], keys), &gives, [order, &[]], operator)?;
        Ok(self.add(&[input], gives, work, false))
    }

    /// Adds a column that tells equal rows apart.
    pub fn number_copies(&mut self, input: usize) -> Result<usize> {
        let fields = self.fields(input);
        let (gives, keys) = ([&fields[..], &[field("copy", DataType::Int64)]].concat(), fields.len());
        let work = self.keyed((&[fields], keys), &gives, [&[], &[]], Copies)?;
        Ok(self.add(&[input], gives, work, true))
    }

    /// The one step with memory, if that keeps totals of registers by just the columns `key` of `last`.
    fn keeping(&self, last: usize, key: &[usize]) -> Option<Keeping> {
        let has_state = self.feeds.iter().any(|feed| feed.source.is_changes());
        let [(totals, signature)] = &self.totals[..] else { return None };
        let (mut step, mut places) = (last, key.to_vec());
        while step != *totals {
            match &self.steps[step].work {
                Work::Transform(Transform::Feed(FeedStep::Project(exprs, _))) => {
                    let source = |place: &usize| Some(exprs[*place].downcast_ref::<expressions::Column>()?.index());
                    places = places.iter().map(source).collect::<Option<_>>()?;
                }
                Work::Transform(Transform::Feed(FeedStep::Filter(_))) => {}
                _ => return None,
            }
            step = self.steps[step].inputs[0];
        }
        let Work::Keyed(own) = &self.steps[step].work else { return None };
        let is_its_key = BTreeSet::from_iter(places.iter().copied()).into_iter().eq(0..own.key.kinds.len());
        (is_its_key && self.index_count == 1 && !has_state).then(|| Keeping {
            step,
            key: places,
            signature: signature.clone(),
        })
    }

    /// Ends the flow in a table. `columns` are its own, in the order of the input's. `key` are the places of its key in the
    /// input. If `columns` end with a hidden key, that is the hash of those.
    pub fn finish(mut self, input: usize, columns: &[Column], key: &[usize], zone: &str) -> Result<Derivation> {
        let (hidden, fields) = (columns.last().filter(|last| last.is_hidden_key()), self.fields(input));
        let (shown_key, width) = (if hidden.is_some() { &[] } else { key }, columns.len() - hidden.iter().len());
        let base = self.keeping(input, key).filter(|_| shown_key == key);
        let places = shown_key.iter().copied().chain((0..width).filter(|place| !shown_key.contains(place)));
        let own: Vec<(usize, Column)> = places.map(|place| (place, columns[place].clone())).collect();
        let typed: Vec<FieldRef> = hidden
            .into_iter()
            .chain(own.iter().map(|(_, column)| column))
            .map(|column| Arc::new(column.field()))
            .collect();
        let hashed =
            hidden.map(|_| Codec::new(&key.iter().map(|place| fields[*place].clone()).collect::<Vec<_>>(), &[]));
        let conforming = Conforming {
            columns: own,
            zone: zone.to_owned(),
            hashed: hashed.transpose()?.map(|codec| (key.to_vec(), codec)),
        };
        let conformed = self.add(&[input], typed.clone(), Work::Transform(Transform::Conform(conforming)), true);

        let message = vec![field("error", DataType::Utf8View)];
        let first_error = Reduce::Top { places: 0..1, only_grows: false };
        let work = self.keyed((std::slice::from_ref(&message), 0), &message, [&[], &[]], first_error)?;
        self.add(&[], message, work, false);
        let keys = if hidden.is_some() { 1 } else { key.len() };
        let work = self.keyed((std::slice::from_ref(&typed), keys), &typed, [&[], &[]], Settle)?;
        self.add(&[conformed], typed, work, false);

        let mut readers = vec![Vec::new(); self.steps.len()];
        for (reader, step) in self.steps.iter().enumerate() {
            step.inputs.iter().enumerate().for_each(|(side, input)| readers[*input].push((reader, side)));
        }
        let flow =
            Flow { signature: self.signature()?, steps: self.steps, readers, base, progress: Default::default() };
        Ok(Derivation { feeds: self.feeds, flow: Some(Arc::new(flow)) })
    }

    fn signature(&self) -> Result<String> {
        let mut text = format!("{:?} {:?}", sample()?, self.totals);
        for Step { inputs, schema, work, .. } in &self.steps {
            let kinds: Vec<String> = schema.fields().iter().map(|own| own.data_type().to_string()).collect();
            let does = match work {
                Work::Source { feed, .. } => {
                    format!("{:?}", (self.feeds[*feed].source.table.id, &self.feeds[*feed].columns))
                }
                Work::Transform(Transform::Feed(FeedStep::Filter(predicate))) => predicate.to_string(),
                Work::Transform(Transform::Feed(FeedStep::Project(exprs, _))) => {
                    exprs.iter().map(ToString::to_string).collect()
                }
                Work::Keyed(keyed) => format!("{} {}", keyed.key.kinds.len(), keyed.operator.describe().concat()),
                _ => String::new(),
            };
            _ = write!(text, "{inputs:?} {kinds:?} {does};");
        }
        Ok(blake3::hash(text.as_bytes()).to_hex()[..32].to_owned())
    }
}

impl Derivation {
    /// The steps that read a table or keep something.
    pub fn explain(&self) -> Vec<Explained> {
        let (steps, mut listed, mut numbers) =
            (self.flow.iter().flat_map(|flow| &flow.steps), Vec::new(), Vec::<Vec<usize>>::new());
        for step in steps {
            let inputs =
                Vec::from_iter(step.inputs.iter().flat_map(|input| numbers[*input].clone()).collect::<BTreeSet<_>>());
            let [does, keeps] = match &step.work {
                Work::Source { feed, .. } => {
                    [format!("read {}", self.feeds[*feed].source.table.name), "nothing".to_owned()]
                }
                Work::Transform(Transform::Feed(FeedStep::Lookup(lookup))) => {
                    [format!("look up {}", lookup.target().1.name), "nothing".to_owned()]
                }
                Work::Keyed(keyed) if !step.inputs.is_empty() => {
                    let key = step.schema.fields()[..keyed.key.kinds.len()].iter();
                    let names: Vec<&str> = key.filter_map(|own| own.name().split('#').next()).collect();
                    let [does, keeps] = keyed.operator.describe();
                    [if names.is_empty() { does } else { format!("{does}, by {}", names.join(", ")) }, keeps]
                }
                _ => {
                    numbers.push(inputs);
                    continue;
                }
            };
            listed.push(Explained { inputs, does, keeps });
            numbers.push(vec![listed.len()]);
        }
        listed
    }
}
