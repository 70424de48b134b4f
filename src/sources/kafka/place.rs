//! How far each partition has been read, and whether the topic still goes on from there.

use std::collections::BTreeMap;
use std::ops::Range;

use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::ids::CommitId;
use rdkafka::Message;
use serde::{Deserialize, Serialize};

use super::client::Offsets;
use super::topic_id::TopicId;

#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Place {
    topic: TopicId,
    partitions: BTreeMap<i32, Mark>,
    /// That of the settings, when they were last applied.
    gaps_accepted_at: CommitId,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Mark {
    next: i64,
    /// The offset and time of the last record. Reading begins with it again, to tell a partition that was cut back.
    last: Option<(i64, Option<i64>)>,
}

fn replaced(source: &str, partition: i32) -> Error {
    let message = format!(
        "Partition {partition} no longer has the records that were read, as if the topic had been made anew. DROP SOURCE {source} and create it again to read from the start."
    );
    Error::new(ErrorKind::Precondition, message)
}

impl Place {
    pub(super) fn parse(position: &str) -> Result<Self> {
        Ok(if position.is_empty() { Self::default() } else { serde_json::from_str(position)? })
    }

    pub(super) fn text(&self) -> Result<String> {
        Ok(serde_json::to_string(self)?)
    }

    pub(super) fn check_topic(&mut self, id: TopicId, source: &str) -> Result<()> {
        if self.topic == TopicId::default() {
            self.topic = id;
        }
        if self.topic == id { Ok(()) } else { Err(replaced(source, 0)) }
    }

    pub(super) fn begin_at(&mut self, offsets: &Offsets, is_at_end: bool) {
        let mark = |range: &Range<i64>| Mark { next: if is_at_end { range.end } else { range.start }, last: None };
        self.partitions = offsets.iter().map(|(partition, range)| (*partition, mark(range))).collect();
    }

    /// Fails unless every partition goes on from here. Gives the offsets that are given up, if that has been accepted.
    pub(super) fn meet(&mut self, offsets: &Offsets, source: &str, accepted_at: CommitId) -> Result<Offsets> {
        if let Some(gone) = self.partitions.keys().find(|own| !offsets.contains_key(own)) {
            return Err(replaced(source, *gone));
        }
        let (is_accepted, mut gaps) =
            (std::mem::replace(&mut self.gaps_accepted_at, accepted_at) != accepted_at, Offsets::new());
        for (partition, range) in offsets {
            let mark = self.partitions.entry(*partition).or_default();
            if mark.next > range.end {
                return Err(replaced(source, *partition));
            } else if mark.next < range.start && is_accepted {
                gaps.insert(*partition, std::mem::replace(&mut mark.next, range.start)..range.start);
            } else if mark.next < range.start {
                let message = format!(
                    "Offsets {} to {} of partition {partition} were deleted before they were read. ALTER SOURCE {source} COPY AGAIN notes that in system.rejected, and goes on.",
                    mark.next,
                    range.start - 1
                );
                return Err(Error::new(ErrorKind::Precondition, message));
            }
        }
        Ok(gaps)
    }

    pub(super) fn first_to_read(&self, partition: i32, kept: &Range<i64>) -> i64 {
        let first =
            |mark: &Mark| mark.last.map(|(offset, _)| offset).filter(|own| kept.contains(own)).unwrap_or(mark.next);
        self.partitions.get(&partition).map_or(0, first)
    }

    /// Whether a record has yet to be taken. It fails if one that has is not as it was.
    pub(super) fn is_new(&self, message: &impl Message, source: &str) -> Result<bool> {
        match self.partitions.get(&message.partition()).filter(|mark| message.offset() < mark.next) {
            None => Ok(true),
            Some(mark) if mark.last == Some((message.offset(), message.timestamp().to_millis())) => Ok(false),
            Some(_) => Err(replaced(source, message.partition())),
        }
    }

    pub(super) fn pass(&mut self, message: &impl Message) {
        let last = Some((message.offset(), message.timestamp().to_millis()));
        self.partitions.insert(message.partition(), Mark { next: message.offset() + 1, last });
    }

    pub(super) fn skip_to(&mut self, offsets: &BTreeMap<i32, i64>) {
        for (partition, mark) in &mut self.partitions {
            mark.next = mark.next.max(offsets.get(partition).copied().unwrap_or_default());
        }
    }

    pub(super) fn has_reached(&self, offsets: &Offsets) -> bool {
        offsets
            .iter()
            .all(|(partition, range)| self.partitions.get(partition).is_some_and(|mark| mark.next >= range.end))
    }
}
