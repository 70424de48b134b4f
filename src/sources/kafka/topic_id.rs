//! The id that Kafka gives each new topic. The `rdkafka` crate has no call for it.

use std::ffi::CString;
use std::ptr::null;
use std::time::Duration;

use rdkafka::bindings as native;
use rdkafka::client::{Client, ClientContext};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};

/// It is zero where the broker is older than 2.8.
pub(super) type TopicId = [i64; 2];

pub(super) fn of(client: &Client<impl ClientContext>, topic: &str, patience: Duration) -> Result<TopicId, KafkaError> {
    let name = CString::new(topic)?;
    // SAFETY: The client outlives the calls. The request copies the name, and the id is read before its event is freed.
    unsafe {
        let queue = native::rd_kafka_queue_new(client.native_ptr());
        let topics = native::rd_kafka_TopicCollection_of_topic_names([name.as_ptr()].as_mut_ptr(), 1);
        native::rd_kafka_DescribeTopics(client.native_ptr(), topics, null(), queue);
        native::rd_kafka_TopicCollection_destroy(topics);
        let (event, mut id) = (native::rd_kafka_queue_poll(queue, patience.as_millis() as i32), None);
        if !event.is_null() {
            let (result, mut count) = (native::rd_kafka_event_DescribeTopics_result(event), 0);
            if !result.is_null() && Code::from(native::rd_kafka_event_error(event)) == Code::NoError {
                let all = native::rd_kafka_DescribeTopics_result_topics(result, &raw mut count);
                if count == 1 && native::rd_kafka_TopicDescription_error(*all).is_null() {
                    let own = native::rd_kafka_TopicDescription_topic_id(*all);
                    id = Some([
                        native::rd_kafka_Uuid_most_significant_bits(own),
                        native::rd_kafka_Uuid_least_significant_bits(own),
                    ]);
                }
            }
            native::rd_kafka_event_destroy(event);
        }
        native::rd_kafka_queue_destroy(queue);
        id.ok_or(KafkaError::MetadataFetch(Code::LeaderNotAvailable))
    }
}
