//! What the rest of the server asks of the log.

use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::{mpsc, oneshot};

use super::Commit;
use super::following::Following;
use crate::log::{Record, RecordLog};
use crate::model::clock::Timestamp;
use crate::model::error::{Error, ErrorKind, Result};
use crate::model::ids::CommitId;
use crate::register::publish::{Publication, PublicationLog};
use crate::register::rewrite::Locks;

/// One piece of work for the writer task.
pub(crate) enum Request {
    Commit(Commit, Locks),
    Record(Record),
    Publish(Box<Publication>),
    CloseTime(Timestamp),
    Scrub,
    Stop,
}

/// Answered with the request's own commit, or else with the newest.
pub(crate) type Reply = oneshot::Sender<Result<CommitId>>;

/// The writer task's answer to a request, still to come. Dropping it does not cancel the request.
pub(crate) struct Answer(oneshot::Receiver<Result<CommitId>>);

impl Answer {
    pub(crate) async fn wait(self) -> Result<CommitId> {
        self.0.await.map_err(|_| Error::stopping())?
    }
}

/// The way to the writer task.
#[derive(Clone)]
pub(crate) enum Log {
    Own(mpsc::Sender<(Request, Reply)>),
    /// Another server writes it.
    Followed(Arc<Following>),
}

impl Log {
    pub(crate) fn following(&self) -> Option<&Arc<Following>> {
        if let Self::Followed(following) = self { Some(following) } else { None }
    }

    async fn enqueue(&self, request: Request) -> Result<Answer> {
        let (reply, answer) = oneshot::channel();
        match self {
            Self::Own(requests) => {
                requests.send((request, reply)).await.map(|()| Answer(answer)).map_err(|_| Error::stopping())
            }
            Self::Followed(following) => Err(following.refusal(ErrorKind::Precondition, "")),
        }
    }

    async fn send(&self, request: Request) -> Result<()> {
        self.enqueue(request).await?.wait().await.map(drop)
    }

    /// The answer comes once the commit is durable and visible.
    pub(crate) async fn submit(&self, commit: Commit, locks: Locks) -> Result<Answer> {
        self.enqueue(Request::Commit(commit, locks)).await
    }

    /// Returns once every commit stamped at or before `time` is visible, and no other ever will be.
    pub(crate) async fn close_time(&self, time: Timestamp) -> Result<()> {
        match self {
            Self::Own(_) => self.send(Request::CloseTime(time)).await,
            Self::Followed(following) => following.wait_until_closed(time).await,
        }
    }

    /// Leaves nothing that was deleted in the catalog's files. Writers wait meanwhile.
    pub(crate) async fn scrub(&self) -> Result<()> {
        self.send(Request::Scrub).await
    }

    pub(crate) async fn stop(&self) -> Result<()> {
        if self.following().is_some() { Ok(()) } else { self.send(Request::Stop).await }
    }
}

#[async_trait]
impl RecordLog for Log {
    async fn record(&self, record: Record) -> Result<()> {
        match (self, record) {
            // A replica need not record skipped events, since the writer's own feeds skip and record the same ones.
            (Self::Followed(_), Record::Skipped(_) | Record::Unskipped(..)) => Ok(()),
            (_, record) => self.send(Request::Record(record)).await,
        }
    }

    async fn settle(&self) -> Result<()> {
        match self {
            Self::Own(_) => self.close_time(Timestamp(0)).await,
            Self::Followed(following) => following.catch_up().await,
        }
    }

    fn is_followed(&self) -> bool {
        self.following().is_some()
    }
}

#[async_trait]
impl PublicationLog for Log {
    async fn publish(&self, publication: Publication) -> Result<()> {
        self.send(Request::Publish(Box::new(publication))).await
    }
}
