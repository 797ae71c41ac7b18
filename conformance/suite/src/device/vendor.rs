//! The vendor's own collective library.

use std::ffi::c_void;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use anyccl_conformance::reference::encode;
use anyccl_plugin_api::abi::VendorOperation::*;
use anyccl_plugin_api::abi::VendorReducer::*;
use anyccl_plugin_api::abi::*;
use anyccl_plugin_api::{Device, Result};

use super::life::next_device;
use super::{PluginFile, Rig, open, tables};
use crate::calling::calling;
use crate::compare::{assert_elements, assert_is, list};
use crate::outcome::skip;
use crate::peer::Peer;
use crate::plugin::{read_text, require_table, subject, table};
use crate::rule::rules;
use crate::usage::libraries;
use crate::wait::{A_WHILE, eventually};

rules! { Vendor;
    1 Device(only_load_loads) "`alias` does not load the library, and `load` gives its version, or `STATUS_UNAVAILABLE` says why not.";
    2 Device(two_ranks_make_every_call) "Two ranks join, and every operation, type and reducer gives the right result.";
    3 Device(an_abort_ends_waiting_work) "`abort` ends work that waits for a peer, and later calls fail.";
    4 Device(a_join_can_be_cancelled) "A `join` that waits for a peer fails once it is cancelled.";
    5 Device(calls_work_after_a_suspension) "With `vendor_suspension`, calls work after `suspend` and `resume`, or after a `suspend` that is unsupported.";
}

const COUNT: usize = 1001;

type OnCommunicator = unsafe extern "C" fn(*mut c_void) -> Status;

/// One rank of a communicator of two.
struct Member<'a> {
    device: &'a PluginFile,
    communicator: usize,
    rank: u32,
    rig: Rig<'a>,
    stream: Stream,
    input: u64,
    output: u64,
}

fn vendor() -> &'static VendorTable {
    table(tables().vendor)
}

/// Calls a function that takes the context, and stores a value through its last argument.
macro_rules! get {
    ($device:expr, $name:ident($($argument:expr),*)) => {{
        let function = vendor().$name;
        let context = $device.context();
        // SAFETY: the context is open, the arguments outlive the call, and `out` is writable.
        subject().get(stringify!($name), |out| unsafe { function(context, $($argument,)* out) })
    }};
}

fn load(device: &PluginFile) -> String {
    match get!(device, load()) {
        Err(error) if error.status == STATUS_UNAVAILABLE => skip(error),
        loaded => read_text("its version", &loaded.unwrap()),
    }
}

fn join(device: &PluginFile, id: &VendorId, rank: u32, cancel: &AtomicU32) -> Result<*mut c_void> {
    device.make_current()?;
    get!(device, join(id, rank, 2, cancel.as_ptr()))
}

fn unique_id(device: &PluginFile) -> VendorId {
    device.make_current().unwrap();
    get!(device, unique_id()).unwrap()
}

fn submit(calls: &[VendorCall]) -> Result<()> {
    // SAFETY: the members' streams and memory outlive their work.
    subject().get("submit", |_| unsafe {
        (vendor().submit)(calls.as_ptr(), calls.len())
    })
}

/// Runs `body` on rank 0 here, and on rank 1 in a second process: on the next device, or else on
/// this one under another alias.
fn on_two_ranks(device: &PluginFile, body: impl Fn(&Member, &mut Peer)) {
    let identity = |device: &PluginFile| {
        let alias = read_text("its alias", &get!(device, alias()).unwrap());
        format!("{} {alias}", device.properties().unwrap().id).into_bytes()
    };
    load(device);
    let alias = [("NCCL_HOSTID", "the-second-process")];
    let is_alone = PluginFile::count() == Ok(1);
    let mut peer = Peer::start_with(if is_alone { &alias } else { &[] }, |first| {
        let device = next_device().unwrap_or_else(open);
        load(&device);
        first.send(&identity(&device));
        let bytes = first.receive_array();
        body(&Member::join(&device, &VendorId { bytes }, 1), first);
    });
    if peer.receive() == identity(device) {
        skip("there is one device, and NCCL_HOSTID gives it no other alias");
    }
    let id = unique_id(device);
    peer.send(&id.bytes);
    body(&Member::join(device, &id, 0), &mut peer);
}

impl<'a> Member<'a> {
    fn join(device: &'a PluginFile, id: &VendorId, rank: u32) -> Self {
        let rig = Rig::new(device);
        let [input, output] = [(); 2].map(|()| rig.memory(16 * COUNT));
        Self {
            stream: rig.stream(),
            communicator: join(device, id, rank, &AtomicU32::new(0)).unwrap() as usize,
            device,
            rank,
            rig,
            input,
            output,
        }
    }

    /// Calls a function that takes only the communicator.
    fn invoke(&self, name: &'static str, function: OnCommunicator) -> Result<()> {
        // SAFETY: the communicator is live, and the rules call each function when the ABI allows.
        subject().get(name, |_| unsafe { function(self.communicator as _) })
    }

    /// Rank 1 is the root.
    fn call(
        &self,
        operation: VendorOperation,
        reducer: VendorReducer,
        data_type: DataType,
    ) -> VendorCall {
        VendorCall {
            communicator: self.communicator as _,
            stream: self.stream,
            operation,
            reducer,
            data_type,
            rank: match operation {
                Send | Receive => 1 - self.rank,
                _ => 1,
            },
            count: COUNT as u64,
            input: self.input,
            output: self.output,
            scale: encode(data_type.accumulator(), f64::from(self.rank + 1)),
            scale_address: 0,
        }
    }

    /// The input's two blocks hold 2 and 3 on rank 0, and 4 and 5 on rank 1.
    fn expect(&self, calls: &[VendorCall], output: &[f64]) {
        let data_type = calls[0].data_type;
        let blocks = |values: &[f64]| {
            let element = |value| encode(data_type, value).to_le_bytes();
            let block = |&value: &f64| element(value)[..data_type.bytes() as usize].repeat(COUNT);
            values.iter().flat_map(block).collect::<Vec<u8>>()
        };
        let first = f64::from(2 + 2 * self.rank);
        self.rig.upload(self.input, &blocks(&[first, first + 1.0]));
        self.rig.upload(self.output, &blocks(&[0.0; 2]));
        submit(calls).unwrap();
        // SAFETY: the rig owns the stream.
        unsafe { self.device.stream_synchronize(self.stream) }.unwrap();
        self.invoke("check", vendor().check).unwrap();
        let expected = blocks(output);
        if !expected.is_empty() {
            let found = self.rig.download(self.output, expected.len());
            let calls = list(calls.iter().map(describe));
            let what = format_args!("rank {}'s output of {calls}", self.rank);
            assert_elements(what, &found, &expected);
        }
    }
}

fn describe(call: &VendorCall) -> String {
    let operations = [
        "all-reduce",
        "reduce",
        "reduce-scatter",
        "all-gather",
        "broadcast",
        "send",
        "receive",
    ];
    let reducers = [
        "sum",
        "product",
        "maximum",
        "minimum",
        "average",
        "scaled sum",
    ];
    let (operation, name) = (operations[call.operation as usize], call.data_type.name());
    match call.operation {
        AllReduce | Reduce | ReduceScatter => format!(
            "{operation} ({}) of {name}",
            reducers[call.reducer as usize]
        ),
        _ => format!("{operation} of {name}"),
    }
}

impl Drop for Member<'_> {
    fn drop(&mut self) {
        // SAFETY: the communicator was aborted or its work is done, and it is not used again.
        calling("leave", || unsafe {
            (vendor().leave)(self.communicator as _)
        });
    }
}

fn only_load_loads(device: &PluginFile) {
    let before = libraries();
    read_text("its alias", &get!(device, alias()).unwrap());
    let loaded = &libraries() - &before;
    assert!(loaded.is_empty(), "`alias` has loaded {}", list(&loaded));
    let version = load(device);
    assert!(!version.is_empty(), "its version is empty");
    assert_is("the second time, its version", load(device), version);
}

fn two_ranks_make_every_call(device: &PluginFile) {
    on_two_ranks(device, |member, peer| {
        for data_type in DataType::ALL.into_iter().take(DataType::F8E4M3 as usize) {
            member.expect(&[member.call(AllReduce, Sum, data_type)], &[6.0, 0.0]);
        }
        let call = |operation, reducer| member.call(operation, reducer, DataType::F32);
        for (reducer, result) in [
            (Product, 8.0),
            (Max, 4.0),
            (Min, 2.0),
            (Average, 3.0),
            (PreMulSum, 10.0),
        ] {
            member.expect(&[call(AllReduce, reducer)], &[result, 0.0]);
        }
        let rank = member.rank as usize;
        member.expect(&[call(Reduce, Sum)], &[6.0][..rank]);
        member.expect(&[call(ReduceScatter, Sum)], &[[6.0, 8.0][rank], 0.0]);
        member.expect(&[call(AllGather, Sum)], &[2.0, 4.0]);
        member.expect(&[call(Broadcast, Sum)], &[4.0, 0.0]);
        member.expect(
            &[call(Send, Sum), call(Receive, Sum)],
            &[[4.0, 2.0][rank], 0.0],
        );
        peer.send(&[]);
        peer.receive();
    });
}

fn an_abort_ends_waiting_work(device: &PluginFile) {
    on_two_ranks(device, |member, peer| {
        let call = member.call(AllReduce, Sum, DataType::F32);
        member.expect(&[call], &[6.0]);
        if member.rank == 1 {
            peer.send(&[]);
            // It makes no second call, and is killed at the end.
            loop {
                std::thread::park();
            }
        }
        peer.receive();
        let done = member.rig.event();
        // `submit` may itself wait for the peer, and then fail.
        std::thread::scope(|scope| {
            scope.spawn(|| {
                std::thread::sleep(5 * A_WHILE);
                member.invoke("abort", vendor().abort).unwrap();
            });
            drop(submit(&[call]));
        });
        // SAFETY: the rig owns the stream and the event.
        unsafe {
            device.event_record(done, member.stream).unwrap();
            eventually("the aborted work ends", || {
                device.event_query(done).unwrap()
            });
        }
        assert!(submit(&[call]).is_err(), "a call succeeded after `abort`");
    });
}

fn a_join_can_be_cancelled(device: &PluginFile) {
    load(device);
    let id = unique_id(device);
    let cancel = AtomicU32::new(0);
    std::thread::scope(|scope| {
        let joiner = scope.spawn(|| join(device, &id, 0, &cancel).is_ok());
        std::thread::sleep(10 * A_WHILE);
        cancel.store(1, SeqCst);
        eventually("the cancelled `join` returns", || joiner.is_finished());
        assert!(!joiner.join().unwrap(), "it joined a peer that never came");
    });
}

fn calls_work_after_a_suspension(device: &PluginFile) {
    let table = require_table::<VendorSuspensionTable>();
    on_two_ranks(device, |member, peer| {
        let call = member.call(AllReduce, Sum, DataType::F32);
        member.expect(&[call], &[6.0]);
        match member.invoke("suspend", table.suspend) {
            Ok(()) => member.invoke("resume", table.resume).unwrap(),
            Err(error) => assert!(
                error.status == STATUS_UNSUPPORTED,
                "{error} ({})",
                error.status
            ),
        }
        member.expect(&[call], &[6.0]);
        peer.send(&[]);
        peer.receive();
    });
}
