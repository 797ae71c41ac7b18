//! anyccl's scheduler: from a group of calls to work on each device.
//!
//! One call takes this path:
//!
//! 1. The caller splits it into [`Part`]s, which join the [`Batch`] of their communicator. No part
//!    of a group may write what another uses.
//! 2. [`submit()`] locks each batch's [`Queue`], gets each [`Transfer`]'s plan from the cache or the
//!    planner, has missing links made, and binds the plan to the call's buffers.
//! 3. The batches of one device form a submission, and one of three executors runs it: on the
//!    calling thread, as one fused launch, or as basic stream operations. All follow one link
//!    protocol, so each rank chooses its own, call by call.
//!    A plan with a pipeline goes there round by round, between the calls of a vendor's library.
//! 4. A [`Pump`] moves the chunks of each link that crosses a network.
//!
//! A host device's small call can skip most of that, with [`run_small_call`].
//!
//! The scheduler does no I/O, keeps no threads and allocates no device memory of its own. Whoever
//! owns a queue implements [`Client`], [`Pump`] and [`Allocator`].

mod arrays;
mod batch;
mod bind;
mod cache;
mod client;
mod device;
mod dispatch;
mod executor;
mod label;
mod link;
mod loan;
mod memory;
mod part;
mod pipeline;
mod queue;
mod scratch;
mod state;
mod streams;
mod submission;
mod submit;

pub use batch::{Batch, Batches, HostCalls};
pub use client::{Client, Connector, Counter, Observer, fail_all};
pub use device::Device;
pub use dispatch::enqueue_in_order;
pub use executor::run_small_call;
pub use label::{Label, Origin, opened_by_capture};
pub use link::{
    Chunks, Direction, End, EndKey, HEADER_BYTES, Landing, Links, Poll, Pump, SLOTS, protocol,
    sleep,
};
pub use loan::Lender;
pub use memory::{Allocator, Block};
pub use part::{Part, Parts, Transfer, overlap};
pub use queue::{Queue, QueueOptions, Target};
pub use state::State;
pub use submit::{connect, is_connected, submit};
