//! librdkafka's consumer, whose calls block, for one topic.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use rdkafka::config::{ClientConfig, RDKafkaLogLevel};
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::message::OwnedMessage;
use rdkafka::{ClientContext, Message, Offset, TopicPartitionList};
use tokio::task::spawn_blocking;

use super::options::Options;
use super::topic_id::{self, TopicId};

const PATIENCE: Duration = Duration::from_secs(5);
const POLL_TIME: Duration = Duration::from_millis(50);
/// What a record takes beyond its key and value, until it is committed.
const RECORD_BYTES: usize = 256;
const SETTINGS: [(&str, &str); 8] = [
    ("client.id", "asofdb"),
    ("enable.auto.commit", "false"),
    ("auto.offset.reset", "error"),
    ("check.crcs", "true"),
    ("enable.metrics.push", "false"),
    // It holds these beyond `--memory`.
    ("queued.max.messages.kbytes", "8192"),
    ("fetch.max.bytes", "8388608"),
    ("fetch.queue.backoff.ms", "10"),
];
/// It goes on by itself after these, and a survey tells whether the topic can still be reached. No group is ever joined.
const PASSING: [Code; 5] = [
    Code::BrokerTransportFailure,
    Code::AllBrokersDown,
    Code::Resolve,
    Code::OperationTimedOut,
    Code::GroupAuthorizationFailed,
];

/// For each partition, the offsets that can be read.
pub(super) type Offsets = BTreeMap<i32, Range<i64>>;

/// Keeps the last cause of a failure. A call itself only says that its time ran out.
#[derive(Default)]
struct Causes(Mutex<Option<String>>);

impl ClientContext for Causes {
    fn log(&self, _: RDKafkaLogLevel, _: &str, message: &str) {
        tracing::debug!("{message}");
    }

    fn error(&self, error: KafkaError, reason: &str) {
        if error.rdkafka_error_code() != Some(Code::AllBrokersDown) {
            *self.0.lock() = Some(reason.to_owned());
        }
    }
}

impl ConsumerContext for Causes {}

#[derive(Clone)]
pub(super) struct Client {
    consumer: Arc<BaseConsumer<Causes>>,
    topic: Arc<str>,
}

impl Client {
    /// librdkafka reads records only for a client with a `group`.
    pub(super) fn open(options: &Options, password: Option<&str>, group: Option<&str>) -> Result<Self> {
        if options.connection.contains_key("sasl.username") != password.is_some() {
            return Err(Error::invalid(
                "'user' and a password go together. Give that as 'password' or by 'password-env'. An approver gives password => '…'.",
            ));
        }
        let mut config = ClientConfig::new();
        let own = [password.map(|own| ("sasl.password", own)), group.map(|own| ("group.id", own))];
        config.set("isolation.level", if group.is_some() { "read_committed" } else { "read_uncommitted" });
        let given = options.connection.iter().map(|(name, value)| (*name, value.as_str()));
        for (name, value) in SETTINGS.into_iter().chain(given).chain(own.into_iter().flatten()) {
            config.set(name, value);
        }
        let consumer = config.create_with_context(Causes::default()).map_err(|cause| {
            // Another kind of error may quote the password.
            let why = if let KafkaError::ClientCreation(why) = &cause { why } else { "an option cannot be used" };
            Error::invalid(format!("Cannot connect to Kafka: {why}."))
        });
        Ok(Self { consumer: Arc::new(consumer?), topic: options.topic.as_str().into() })
    }

    fn failure(&self, error: KafkaError) -> Error {
        let cause = self.consumer.context().0.lock().take().unwrap_or_else(|| error.to_string());
        Error::new(
            ErrorKind::Unavailable,
            format!("Cannot read the topic {}: {}.", self.topic, cause.trim_end_matches('.')),
        )
    }

    fn list(&self, offsets: impl IntoIterator<Item = (i32, Offset)>) -> Result<TopicPartitionList, KafkaError> {
        let mut list = TopicPartitionList::new();
        offsets
            .into_iter()
            .try_for_each(|(partition, offset)| list.add_partition_offset(&self.topic, partition, offset))?;
        Ok(list)
    }

    fn numbers(list: &TopicPartitionList) -> Result<BTreeMap<i32, i64>, KafkaError> {
        let each = list.elements().into_iter().map(|own| own.error().map(|()| (own.partition(), own.offset())));
        let known =
            |(partition, offset)| if let Offset::Offset(number) = offset { Some((partition, number)) } else { None };
        Ok(each.collect::<Result<Vec<_>, _>>()?.into_iter().filter_map(known).collect())
    }

    fn survey(&self) -> Result<Offsets, KafkaError> {
        let metadata = self.consumer.fetch_metadata(Some(&self.topic), PATIENCE)?;
        let topic = metadata.topics().first().ok_or(KafkaError::MetadataFetch(Code::UnknownTopic))?;
        topic.error().map_or(Ok(()), |error| Err(KafkaError::MetadataFetch(error.into())))?;
        let [firsts, ends] = [Offset::Beginning, Offset::End].map(|wanted| {
            let list = self.list(topic.partitions().iter().map(|own| (own.id(), wanted)))?;
            Self::numbers(&self.consumer.offsets_for_times(list, PATIENCE)?)
        });
        let (firsts, ends) = (firsts?, ends?);
        let each =
            topic.partitions().iter().map(|own| Some((own.id(), *firsts.get(&own.id())?..*ends.get(&own.id())?)));
        each.collect::<Option<_>>().ok_or(KafkaError::MetadataFetch(Code::LeaderNotAvailable))
    }

    /// For a client with no group. The ends lie past open transactions, since those hold back the records that come after them.
    pub(super) async fn offsets(&self) -> Result<(Offsets, TopicId)> {
        let own = self.clone();
        let survey = move || {
            own.consumer.context().0.lock().take();
            let outcome = own
                .survey()
                .and_then(|offsets| Ok((offsets, topic_id::of(own.consumer.client(), &own.topic, PATIENCE)?)));
            // This brings the causes in.
            while own.consumer.poll(if outcome.is_err() { POLL_TIME } else { Duration::ZERO }).is_some() {}
            outcome.map_err(|error| own.failure(error))
        };
        spawn_blocking(survey).await?
    }

    pub(super) fn begin(&self, offsets: impl IntoIterator<Item = (i32, i64)>) -> Result<()> {
        let list = self.list(offsets.into_iter().map(|(partition, offset)| (partition, Offset::Offset(offset))));
        list.and_then(|list| self.consumer.incremental_assign(&list)).map_err(|error| self.failure(error))
    }

    /// The records that have come, after a short wait for the first. Also gives how far each partition has then been read, as
    /// the ends of transactions take offsets too.
    pub(super) async fn next(&self, bytes_max: usize) -> Result<(Vec<OwnedMessage>, BTreeMap<i32, i64>)> {
        let own = self.clone();
        let read = move || {
            let (mut messages, mut bytes) = (Vec::new(), 0);
            while bytes < bytes_max
                && let Some(next) = own.consumer.poll(if messages.is_empty() { POLL_TIME } else { Duration::ZERO })
            {
                match next {
                    Ok(message) => {
                        bytes += RECORD_BYTES + message.key().map_or(0, <[u8]>::len) + message.payload_len();
                        messages.push(message.detach());
                    }
                    Err(error) if error.rdkafka_error_code().is_some_and(|code| PASSING.contains(&code)) => break,
                    Err(error) => return Err(error),
                }
            }
            Ok((messages, Self::numbers(&own.consumer.position()?)?))
        };
        spawn_blocking(read).await?.map_err(|error| self.failure(error))
    }
}
