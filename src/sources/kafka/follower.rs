//! Follows one topic, until something fails. Each round asks for its offsets, and then takes records for a while.

use std::collections::{BTreeSet, HashMap};
use std::convert::Infallible;
use std::time::{Duration, Instant};

use asofdb_catalog::definitions::source::Topic;
use asofdb_catalog::model::clock::Timestamp;
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_sql::write::records::{Record, Rejected, Taking};
use rdkafka::message::OwnedMessage;
use tokio::task::block_in_place;

use super::client::{Client, Offsets};
use super::message::{record, rejected, schema_id};
use super::options::Options;
use super::place::Place;
use super::registry::Registry;
use crate::sources::target::Target;

const ROUND_EVERY: Duration = Duration::from_secs(1);
/// Parsed JSON takes this many times the room of its text.
const GROWTH: usize = 4;

/// What the topic had at one moment.
struct Goal {
    offsets: Offsets,
    asked: Instant,
    asked_at: Timestamp,
}

struct Follower<'a> {
    target: Target,
    topic: &'a Topic,
    options: Options,
    registry: Option<Registry>,
    place: Place,
}

pub(crate) async fn follow(target: Target, topic: &Topic) -> Result<Infallible> {
    let (options, password) =
        (Options::of(&target.settings.url, topic)?, target.store().sources().password(&target.settings)?);
    // A survey would wait behind the reader's requests.
    let surveyor = Client::open(&options, password.as_deref(), None)?;
    let reader = Client::open(&options, password.as_deref(), Some(&format!("asofdb_{}", target.settings.id)))?;
    let (registry, place) = (Registry::of(&options)?, Place::parse(&target.position)?);
    let pause = ROUND_EVERY.min(target.settings.freshness.duration() / 4);
    let (mut follower, mut begun, mut goal) =
        (Follower { target, topic, options, registry, place }, BTreeSet::new(), None);
    loop {
        let (asked, asked_at) = (Instant::now(), follower.target.store().now());
        let (offsets, id) = surveyor.offsets().await?;
        follower.place.check_topic(id, &follower.target.name)?;
        follower.meet(&offsets).await?;
        let new = offsets.iter().filter(|(partition, _)| begun.insert(**partition));
        let new: Vec<_> =
            new.map(|(partition, kept)| (*partition, follower.place.first_to_read(*partition, kept))).collect();
        if !new.is_empty() {
            reader.begin(new)?;
        }
        follower.target.report(|status| status.is_surveyed = true);
        goal.get_or_insert(Goal { offsets, asked, asked_at });
        loop {
            let (messages, reached) = reader.next(follower.target.store().limits().source_chunk_bytes / GROWTH).await?;
            follower.take(messages).await?;
            follower.place.skip_to(&reached);
            follower.store_place(Vec::new()).await?;
            if let Some(Goal { asked, asked_at, .. }) = goal.take_if(|goal| follower.place.has_reached(&goal.offsets)) {
                follower.target.current_at = asked_at;
                follower.target.report(|status| {
                    (status.current_at, status.settled_at, status.failure) = (asked_at, Some(asked), None)
                });
            }
            if asked.elapsed() > pause || (goal.is_none() && follower.is_awaited()) {
                break;
            }
        }
    }
}

impl Follower<'_> {
    fn is_awaited(&self) -> bool {
        let statuses = self.target.engine.sources().statuses.borrow();
        statuses.get(&self.target.name).is_some_and(|own| own.awaited_at > own.settled_at)
    }

    async fn meet(&mut self, offsets: &Offsets) -> Result<()> {
        if self.target.position.is_empty() {
            self.place.begin_at(offsets, self.options.starts_at_end);
        }
        let gaps = self.place.meet(offsets, &self.target.name, self.topic.gaps_accepted_at)?;
        let notes = gaps.into_iter().map(|(partition, gap)| Rejected {
            source: self.target.name.clone(),
            cause: format!("Offsets {} to {} were deleted before they were read.", gap.start, gap.end - 1),
            topic: self.topic.name.clone(),
            partition,
            offset: gap.start,
            ..Rejected::default()
        });
        self.store_place(notes.collect()).await
    }

    fn taking(&self) -> Taking {
        let schemas = self.registry.as_ref().map(|registry| registry.known.clone());
        Taking { register: self.topic.register, ignores_unknown_fields: self.options.ignores_unknown_fields, schemas }
    }

    async fn store_place(&mut self, notes: Vec<Rejected>) -> Result<()> {
        let position = self.place.text()?;
        if position == self.target.position {
            return Ok(());
        }
        let changes = self.target.engine.take_records((&[], &self.taking()), || notes).await?;
        self.target.submit((changes, 0), position).await?;
        self.target.drain().await
    }

    async fn read(&mut self, messages: &[OwnedMessage]) -> Result<Vec<Result<Option<Record>>>> {
        let (register, mut schemas) = (self.target.definitions().live(self.topic.register)?.clone(), HashMap::new());
        if let Some(registry) = &mut self.registry {
            for id in messages.iter().filter_map(schema_id).collect::<BTreeSet<_>>() {
                schemas.insert(id, registry.learn(id).await?);
            }
        }
        let read = |message| {
            schema_id(message).and_then(|id| schemas.get(&id)).cloned().transpose()?;
            record(message, self.options.format, &register)
        };
        Ok(block_in_place(|| messages.iter().map(read).collect()))
    }

    /// Records that cannot go in together are tried in halves, until those to blame stand alone.
    async fn take(&mut self, arrived: Vec<OwnedMessage>) -> Result<()> {
        let (source, mut messages) = (self.target.name.clone(), Vec::new());
        for message in arrived {
            if self.place.is_new(&message, &source)? {
                messages.push(message);
            }
        }
        if messages.is_empty() {
            return Ok(());
        }
        let (mut read, taking) = (self.read(&messages).await?, self.taking());
        // Those before `done` are committed, and those before `tried` hold no other good record.
        let (mut done, mut tried, mut ends) = (0, 0, vec![messages.len()]);
        while let Some(&end) = ends.last() {
            let records: Vec<&Record> = read[tried..end].iter().flatten().flatten().collect();
            if records.is_empty() && end < messages.len() {
                tried = end;
                ends.pop();
                continue;
            }
            let rejects = || {
                let each = messages[done..end].iter().zip(&read[done..end]);
                each.filter_map(|(message, own)| Some(rejected(message, &source, own.as_ref().err()?))).collect()
            };
            match self.target.engine.take_records((&records, &taking), rejects).await {
                Err(error) if is_of_a_record(&error) && !records.is_empty() => match end - tried {
                    1 => read[tried] = Err(error),
                    count => ends.push(tried + count / 2),
                },
                changes => {
                    messages[done..end].iter().for_each(|message| self.place.pass(message));
                    self.target.submit((changes?, 0), self.place.text()?).await?;
                    self.target.drain().await?;
                    (done, tried) = (end, end);
                    ends.pop();
                }
            }
        }
        self.target.report(|status| status.failure = None);
        if let count @ 1.. = read.iter().filter(|own| own.is_err()).count() {
            tracing::warn!("{count} records of the source {source} could not be read: system.rejected has them");
        }
        Ok(())
    }
}

/// An event id that comes again with other values is one too.
fn is_of_a_record(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Invalid | ErrorKind::AlreadyExists)
}
