//! What the server notes of an agent's read, from the rows that it really sends.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BinaryArray, Int64Array, RecordBatch, StringArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, FieldRef, Fields, Schema, SchemaRef};
use arrow::ipc::MetadataVersion;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::{IpcWriteOptions, StreamWriter};
use arrow::util::display::array_value_to_string;
use asofdb_catalog::model::batch::relabel;
use asofdb_catalog::model::clock::Timestamp;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::ids::{CommitId, TableId};
use asofdb_catalog::model::limits::Limits;
use asofdb_catalog::model::rights::Principal;
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize};

use super::digest::Digest;
use super::reads::Reads;
use crate::bind::Footprint;
use crate::context::Context;
use crate::session::Caller;
use crate::translate::scope::Scope;

/// A row of `system.reads`, and what it takes to run the read again.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Receipt {
    pub read_id: i64,
    pub actor: String,
    pub actor_id: CommitId,
    /// The statement's text. It is empty once the read is erased.
    #[serde(default, skip_serializing_if = "str::is_empty")]
    pub sql: Arc<str>,
    /// The parameters as a JSON list of texts, for people to read.
    pub parameters: Option<String>,
    pub at_commit: CommitId,
    pub read_at: Timestamp,
    pub row_count: usize,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub digest: String,
    /// The answer had more rows than were sent.
    pub is_cut: bool,
    /// The tables that were read, with all that they are derived from.
    pub table_ids: Vec<TableId>,

    pub is_kept: bool,
    /// The parameters in their own types, as Arrow IPC in base64.
    pub bound: Option<String>,
    pub default_schema: String,
    pub time_zone: String,
    /// The commit that the statement began with, before any `AS OF` in front of it applied.
    pub pinned: CommitId,
    pub now: Timestamp,
    /// The head at the time of the read. The read had the rights and the tags of that commit.
    pub head: CommitId,
    pub last_read_id: Option<i64>,
    /// The tables that its own text names.
    pub named: Vec<TableId>,
    /// It read something that no grant covers, such as `system.commits`.
    pub is_private: bool,
    /// A later commit could change its answer.
    pub is_live: bool,
    /// Its `AS OF` showed its tables as they then stood, so it counts as a read of the present.
    #[serde(default)]
    pub is_point_current: bool,
    /// The proposal that keeps it named it as evidence, which opens it to those who decide.
    #[serde(default)]
    pub is_named: bool,
    /// It read a view whose past is closed, so its rows are not for all who can read that view.
    #[serde(default)]
    pub has_closed_past: bool,
    /// An erasure has taken some of its rows or its text, or has changed what it gives.
    #[serde(default)]
    pub has_gap: bool,
    /// How many of the rows that were sent are no longer kept.
    #[serde(default)]
    pub erased_rows: usize,
    /// An erased text is gone from its SQL or its parameters, and its rows have yet to be checked against what is left.
    #[serde(default)]
    pub awaits_trimming: bool,
    /// For a delivery of a subscription, the commit after which it began.
    pub after: Option<CommitId>,
    /// Set in the copy that a decision keeps, with the rows that the read gave at this time and at `at_commit`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub judged_at: Option<Timestamp>,
    /// One whose policies hold too when it is run again.
    #[serde(skip)]
    pub viewer: Option<Arc<Principal>>,
}

pub(super) fn writer(schema: &Schema) -> Result<StreamWriter<Vec<u8>>> {
    Ok(StreamWriter::try_new_with_options(
        Vec::new(),
        schema,
        IpcWriteOptions::try_new(8, false, MetadataVersion::V5)?,
    )?)
}

pub(super) fn from_ipc(bytes: &[u8]) -> Result<(SchemaRef, Vec<RecordBatch>)> {
    let read = || {
        let reader = StreamReader::try_new(bytes, None)?;
        Ok::<_, Error>((reader.schema(), reader.collect::<Result<_, _>>()?))
    };
    read().map_err(|cause| Error::internal(format!("Kept rows are damaged: {cause}")))
}

/// Replaces views of text with plain text, since a stored view would bring along the whole buffer that it points into.
pub(super) fn without_views(schema: &Schema) -> SchemaRef {
    let plain = |field: &FieldRef| {
        let kind = match field.data_type() {
            DataType::Utf8View => DataType::LargeUtf8,
            other => other.clone(),
        };
        field.as_ref().clone().with_data_type(kind).with_nullable(true)
    };
    Arc::new(Schema::new(schema.fields().iter().map(plain).collect::<Fields>()))
}

pub(super) fn write(writer: &mut StreamWriter<Vec<u8>>, schema: &SchemaRef, batch: &RecordBatch) -> Result<()> {
    let columns =
        batch.columns().iter().zip(schema.fields()).map(|(column, field)| match column.as_binary_view_opt() {
            Some(documents) => Ok(Arc::new(documents.gc()) as ArrayRef),
            None => cast(column, field.data_type()),
        });
    Ok(writer.write(&relabel(&columns.collect::<Result<Vec<_>, _>>()?, schema, batch.num_rows())?)?)
}

pub(crate) fn to_ipc(schema: &SchemaRef, batches: &[RecordBatch]) -> Result<Vec<u8>> {
    let mut writer = writer(schema)?;
    batches.iter().try_for_each(|batch| writer.write(batch))?;
    Ok(writer.into_inner()?)
}

/// The values of a receipt's `parameters` and `bound`.
pub(crate) fn encode_parameters(values: &RecordBatch) -> Result<(String, String)> {
    let text =
        |column: &ArrayRef| (column.logical_null_count() == 0).then(|| array_value_to_string(column, 0)).transpose();
    let texts = values.columns().iter().map(text).collect::<Result<Vec<_>, _>>()?;
    Ok((serde_json::to_string(&texts)?, STANDARD.encode(to_ipc(values.schema_ref(), std::slice::from_ref(values))?)))
}

/// Whether any of the users' `tables` has had a commit after `commit`.
pub(super) fn has_later_commit<'t>(
    context: &Context,
    tables: impl IntoIterator<Item = &'t TableId>,
    commit: CommitId,
) -> bool {
    tables.into_iter().any(|table| !table.is_trail() && context.store().tables().has_changed_since(*table, commit))
}

impl Receipt {
    pub(crate) fn is_erased(&self) -> bool {
        self.sql.is_empty()
    }

    /// The last commit that its rows can be from.
    pub(crate) fn last_commit(&self) -> CommitId {
        self.head.max(self.at_commit)
    }

    pub(super) fn shown_to(&self, viewer: &Principal) -> Self {
        Self { viewer: Some(Arc::new(viewer.clone())), ..self.clone() }
    }

    /// The receipt without its SQL, parameters and digest. It still shows who read which tables, and when.
    pub(crate) fn blanked(self) -> Self {
        Self { sql: "".into(), parameters: None, bound: None, digest: String::new(), is_kept: false, ..self }
    }

    /// Its row of `system.kept_reads`, with rows as Arrow IPC.
    pub(super) fn kept_row(&self, rows: &[u8]) -> Result<Vec<ArrayRef>> {
        let (id, receipt) =
            (Int64Array::from(vec![self.read_id]), StringArray::from(vec![serde_json::to_string(self)?]));
        Ok(vec![Arc::new(id), Arc::new(receipt), Arc::new(BinaryArray::from_vec(vec![rows]))])
    }

    /// Its row of `system.reads`.
    pub(super) fn row(&self) -> impl Serialize {
        #[derive(Serialize)]
        struct Row<'a> {
            #[serde(flatten)]
            receipt: &'a Receipt,
            after_commit: Option<CommitId>,
        }
        Row { receipt: self, after_commit: self.after }
    }

    /// They are text if the receipt was made from a row of `system.reads`, which does not keep their types.
    pub(crate) fn bound_parameters(&self) -> Result<Option<RecordBatch>> {
        let Some(text) = &self.bound else {
            let Some(json) = &self.parameters else { return Ok(None) };
            let texts = serde_json::from_str::<Vec<Option<String>>>(json)?.into_iter();
            let columns = texts.map(|text| ("", Arc::new(StringArray::from(vec![text])) as ArrayRef, true));
            return Ok(Some(RecordBatch::try_from_iter_with_nullable(columns)?));
        };
        let bytes = STANDARD.decode(text).map_err(|cause| Error::internal(format!("A receipt is damaged: {cause}")))?;
        Ok(from_ipc(&bytes)?.1.pop())
    }
}

/// Follows one result, or each delivery of a subscription. Dropping it records what was sent until then.
pub(crate) struct Recorder {
    reads: Arc<Reads>,
    caller: Caller,
    receipt: Receipt,
    schema: SchemaRef,
    digest: Digest,
    /// The rows so far, as Arrow IPC. `None` once there are too many to keep.
    kept: Option<StreamWriter<Vec<u8>>>,
    /// Whether there is something that no receipt covers yet.
    is_open: bool,
    /// The last erasure when the read was planned.
    erasure: CommitId,
}

impl Recorder {
    /// `None` unless an agent reads a table, or anyone reads one that records all reads.
    pub(crate) async fn new(
        (reads, caller): (&Arc<Reads>, &Caller),
        sql: &Arc<str>,
        (scope, footprint): (&Scope, &Footprint),
        schema: &Schema,
        after: Option<CommitId>,
    ) -> Result<Option<Self>> {
        let store = reads.context.store();
        if store.head().definitions.records_reads(footprint.shown()) {
            store.logins().check_can_record("reads of a table with 'record-reads'")?;
        } else if !caller.is_recorded || (footprint.tables.is_empty() && !footprint.is_private) {
            return Ok(None);
        }
        let (mut parameters, mut bound) = (None, None);
        if let Some(values) = scope.parameters.as_ref().map(|all| &all.0).filter(|values| values.num_columns() > 0) {
            (parameters, bound) = Some(encode_parameters(values)?).unzip();
        }
        let context = &reads.context;
        let at_commit = footprint.commit.unwrap_or(scope.point.commit);
        let is_fixed = footprint.commit.map_or(caller.is_set_to_the_past(), |_| footprint.has_fixed_point);
        let is_point_current = is_fixed && !has_later_commit(context, &footprint.tables, at_commit);
        let receipt = Receipt {
            read_id: reads.next_id().await?,
            actor: caller.principal.name().to_owned(),
            actor_id: caller.principal.identity.since,
            // With the connection's business time in front, the text alone gives the same rows again.
            sql: footprint
                .valid_as_of
                .map_or_else(|| sql.clone(), |time| format!("VALID AS OF '{time}'\n{sql}").into()),
            parameters,
            at_commit,
            read_at: context.store().now(),
            row_count: 0,
            digest: String::new(),
            is_cut: false,
            table_ids: footprint.shown().copied().collect::<BTreeSet<_>>().into_iter().collect(),
            is_kept: false,
            bound,
            default_schema: scope.schema.clone(),
            time_zone: scope.planner.zone.clone(),
            pinned: scope.point.commit,
            now: scope.point.time,
            head: context.store().head().commit,
            last_read_id: scope.last_read_id,
            named: footprint.named.iter().map(|(_, id)| *id).collect(),
            is_private: footprint.is_private,
            is_live: footprint.is_live && after.is_none() && (!is_fixed || is_point_current),
            is_point_current,
            is_named: false,
            has_closed_past: footprint.has_closed_past,
            has_gap: false,
            erased_rows: 0,
            awaits_trimming: false,
            after,
            judged_at: None,
            viewer: None,
        };
        let (reads, caller, schema) = (reads.clone(), caller.clone(), without_views(schema));
        let (kept, erasure) = (
            caller.is_recorded.then(|| writer(&schema)).transpose()?,
            context.store().head().definitions.last_erasure(),
        );
        Ok(Some(Self { reads, caller, receipt, schema, digest: Digest::default(), kept, is_open: false, erasure }))
    }

    pub(crate) fn read_id(&self) -> i64 {
        self.receipt.read_id
    }

    /// From here on even a failure leaves a receipt, as an error can quote a value.
    pub(crate) fn begin(&mut self) {
        self.is_open = true;
    }

    pub(crate) fn add(&mut self, rows: &RecordBatch) -> Result<()> {
        if rows.num_rows() == 0 {
            return Ok(());
        }
        self.is_open = true;
        self.digest.add(rows)?;
        self.kept.as_mut().map_or(Ok(()), |kept| write(kept, &self.schema, rows))?;
        self.kept.take_if(|kept| kept.get_ref().len() > Limits::KEPT_BYTES_MAX);
        Ok(())
    }

    /// Must come before any rows leave that `finish` does not cover yet.
    pub(crate) fn note_so_far(&self) -> Result<()> {
        let receipt =
            Receipt { row_count: self.digest.rows, digest: self.digest.text(), is_cut: true, ..self.receipt.clone() };
        self.reads.record_so_far(&self.caller.principal, (receipt, self.erasure))
    }

    pub(crate) fn finish(&mut self, is_cut: bool) -> Result<()> {
        self.record(is_cut, true)
    }

    /// Notes that a subscription's rows now run up to `commit`.
    pub(crate) fn reach(&mut self, commit: CommitId) {
        (self.receipt.at_commit, self.receipt.pinned) = (commit, commit);
        (self.receipt.head, self.receipt.read_at) =
            (self.reads.context.store().head().commit, self.reads.context.store().now());
    }

    /// Ends a delivery of a subscription, and gives its id if it had rows.
    pub(crate) async fn deliver(&mut self, through: CommitId, is_cut: bool) -> Result<Option<i64>> {
        let delivered = self.is_open.then_some(self.receipt.read_id);
        if delivered.is_some() {
            let next_id = self.reads.next_id().await?;
            self.reach(through);
            self.finish(is_cut)?;
            (self.receipt.read_id, self.digest, self.kept) = (next_id, Digest::default(), Some(writer(&self.schema)?));
        }
        self.receipt.after = Some(through);
        Ok(delivered)
    }

    fn record(&mut self, is_cut: bool, can_be_cited: bool) -> Result<()> {
        self.is_open = false;
        let can_be_cited = can_be_cited && self.caller.is_recorded;
        let rows = self.kept.take().map(StreamWriter::into_inner).transpose()?;
        let (row_count, digest, is_kept) = (self.digest.rows, self.digest.text(), rows.is_some());
        let receipt = Receipt { row_count, digest, is_cut, is_kept, ..self.receipt.clone() };
        let (read_id, rows) = (receipt.read_id, can_be_cited.then(|| rows.unwrap_or_default()));
        self.reads.record(&self.caller.principal, (receipt, self.erasure), rows)?;
        if can_be_cited {
            self.caller.note_read(read_id);
        }
        Ok(())
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        if self.is_open {
            self.record(true, self.digest.rows > 0).unwrap_or_else(|error| tracing::error!("{error}"));
        }
    }
}
