//! Our own plan nodes on the wire, and a trial of whether a plan would arrive as it was sent.

use std::fmt;
use std::sync::Arc;

use arrow::datatypes::Schema;
use asofdb_catalog::model::error::Error;
use asofdb_catalog::scan::register::exec::RegisterScanExec;
use asofdb_catalog::scan::register::share::WorkerFiles;
use datafusion::common::{internal_datafusion_err, not_impl_err};
use datafusion::error::Result;
use datafusion::execution::TaskContext;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::displayable;
use datafusion_proto::physical_plan::from_proto::parse_physical_expr;
use datafusion_proto::physical_plan::to_proto::serialize_physical_expr;
use datafusion_proto::physical_plan::{AsExecutionPlan, DefaultPhysicalExtensionCodec, PhysicalExtensionCodec};
use datafusion_proto::protobuf::{PhysicalExprNode, PhysicalPlanNode};
use parking_lot::Mutex;
use prost::Message;

use crate::optimize::Plan;
use crate::optimize::barrier::BarrierExec;
use crate::optimize::opaque::OpaqueExec;

/// A register's scan on the wire. Our other nodes have no state beside their input, and are sent by name alone.
#[derive(Message)]
struct Scan {
    #[prost(bytes, tag = "1")]
    share: Vec<u8>,
    #[prost(message, repeated, tag = "2")]
    conditions: Vec<PhysicalExprNode>,
}

fn encode_conditions(scan: &RegisterScanExec) -> Result<Vec<PhysicalExprNode>> {
    scan.conditions().0.map(|condition| serialize_physical_expr(condition, &DefaultPhysicalExtensionCodec {})).collect()
}

fn decode_conditions(
    all: &[PhysicalExprNode],
    schema: &Schema,
    context: &TaskContext,
) -> Result<Vec<Arc<dyn PhysicalExpr>>> {
    all.iter()
        .map(|condition| parse_physical_expr(condition, context, schema, &DefaultPhysicalExtensionCodec {}))
        .collect()
}

/// Encodes and decodes our plan nodes. Only a worker decodes, so only its codec has the files.
pub(super) struct Codec(pub Option<Arc<WorkerFiles>>);

impl fmt::Debug for Codec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Codec")
    }
}

impl PhysicalExtensionCodec for Codec {
    fn try_encode(&self, node: Plan, output: &mut Vec<u8>) -> Result<()> {
        match node.downcast_ref::<RegisterScanExec>() {
            Some(scan) => {
                let mut message = Scan { share: Vec::new(), conditions: encode_conditions(scan)? };
                scan.pack(&mut message.share)?;
                output.extend(message.encode_to_vec());
                Ok(())
            }
            None if node.is::<BarrierExec>() || node.is::<OpaqueExec>() => {
                let view = node.downcast_ref::<BarrierExec>().and_then(|barrier| barrier.view.as_deref());
                output.extend(node.name().bytes().chain(view.unwrap_or_default().bytes()));
                Ok(())
            }
            None => not_impl_err!("{} cannot go to a worker", node.name()),
        }
    }

    fn try_decode(&self, bytes: &[u8], inputs: &[Plan], context: &TaskContext) -> Result<Plan> {
        if let [input] = inputs {
            return Ok(match String::from_utf8_lossy(bytes).strip_prefix("BarrierExec") {
                Some(view) => {
                    Arc::new(BarrierExec { input: input.clone(), view: (!view.is_empty()).then(|| view.into()) })
                }
                None => Arc::new(OpaqueExec::new(input.clone())),
            });
        }
        let (files, message) =
            (self.0.as_ref().ok_or_else(|| Error::internal("This is no worker."))?, Scan::decode(bytes));
        let Scan { share, conditions } = message.map_err(|cause| internal_datafusion_err!("{cause}"))?;
        Ok(Arc::new(files.unpack(&share, |schema| Ok(decode_conditions(&conditions, schema, context)?))?))
    }
}

/// The codec for a trial run. It keeps our nodes in a list and does not encode them, since packing a scan's tail is slow.
#[derive(Debug, Default)]
struct Trial(Mutex<Vec<Plan>>);

impl PhysicalExtensionCodec for Trial {
    fn try_encode(&self, node: Plan, output: &mut Vec<u8>) -> Result<()> {
        let mut nodes = self.0.lock();
        output.extend(nodes.len().to_le_bytes());
        nodes.push(node);
        Ok(())
    }

    fn try_decode(&self, bytes: &[u8], inputs: &[Plan], context: &TaskContext) -> Result<Plan> {
        let node = bytes.try_into().ok().and_then(|place| self.0.lock().get(usize::from_le_bytes(place)).cloned());
        let node = node.ok_or_else(|| internal_datafusion_err!("A trial has lost a node"))?;
        if let Some(scan) = node.downcast_ref::<RegisterScanExec>() {
            let (sent, schema) = scan.conditions();
            let arrived = decode_conditions(&encode_conditions(scan)?, schema, context)?;
            if !sent.map(ToString::to_string).eq(arrived.iter().map(ToString::to_string)) {
                return not_impl_err!("a condition would change on its way");
            }
        }
        node.with_new_children(inputs.to_vec())
    }
}

/// A copy that shares no state with `plan`. It fails if a worker would get anything else, since DataFusion leaves some
/// things out without a word.
pub(super) fn as_it_would_arrive(plan: &Plan, context: &TaskContext) -> Result<Plan> {
    let trial = Trial::default();
    let copy =
        PhysicalPlanNode::try_from_physical_plan(plan.clone(), &trial)?.try_into_physical_plan(context, &trial)?;
    let [sent, arrived] =
        [plan, &copy].map(|plan| displayable(plan.as_ref()).set_show_schema(true).indent(true).to_string());
    if sent == arrived { Ok(copy) } else { not_impl_err!("the plan would change on its way") }
}
