//! Hands calls to vendors' libraries.

use anyccl_host::{DeviceContext, LiveStream, Result};
use anyccl_planner::Operation;
use anyccl_plugin_api::abi::{VendorCall, VendorOperation, VendorReducer};
use smallvec::{SmallVec, smallvec};

use crate::client::{Client, Counter};
use crate::part::Transfer;

/// Calls that start together, as one group for each device plugin.
#[derive(Default)]
pub(super) struct LibraryGroup<'a>(SmallVec<[(&'a DeviceContext, Calls); 1]>);

type Calls = SmallVec<[VendorCall; 1]>;

impl<'a> LibraryGroup<'a> {
    /// `transfer` must be a call whose plan has it for the library, or a subcall of such a plan.
    pub fn add(&mut self, comm: &'a impl Client, stream: LiveStream, transfer: &Transfer) {
        let operation = transfer.shape.operation;
        let library = comm
            .library()
            .expect("only its ranks have calls for a library");
        let call = VendorCall {
            communicator: library.handle,
            stream: stream.raw(),
            operation: match operation {
                Operation::AllReduce(_) => VendorOperation::AllReduce,
                Operation::Reduce(..) => VendorOperation::Reduce,
                Operation::ReduceScatter(_) => VendorOperation::ReduceScatter,
                Operation::AllGather => VendorOperation::AllGather,
                Operation::Broadcast(_) => VendorOperation::Broadcast,
                Operation::Send(_) => VendorOperation::Send,
                Operation::Receive(_) => VendorOperation::Receive,
            },
            reducer: operation.reducer().map_or(VendorReducer::Sum, Into::into),
            data_type: transfer.shape.data_type,
            rank: operation.root().or(operation.peer()).map_or(0, |r| r.0),
            count: transfer.shape.count,
            input: transfer.input.address(),
            output: transfer.output.address(),
            scale: transfer.scale,
            scale_address: transfer.scale_on_device.address(),
        };
        comm.count(Counter::LibraryCalls, 1);
        let context = &*comm.queue().device.context;
        match (self.0.iter_mut()).find(|group| group.0.plugin.name == context.plugin.name) {
            Some(group) => group.1.push(call),
            None => self.0.push((context, smallvec![call])),
        }
    }

    pub fn submit(&self) -> Result<()> {
        self.0.iter().try_for_each(|(context, calls)| {
            // SAFETY: the streams are live, each client keeps its library for as long as `'a`, and
            // the plan checker proves that subcalls stay within the buffers of their calls.
            unsafe { context.submit_to_vendor(calls) }
        })
    }
}
