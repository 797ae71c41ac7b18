//! Every exported symbol. Both libraries export them all, so that no call falls through to the
//! real library with one of our handles.

use std::ffi::{c_char, c_int, c_uint};

use anyccl::Collective::{AllGather, AllToAll, Broadcast, Gather, Receive, Scatter, Send};
use anyccl::{Error, ErrorKind, Result, Stream};

use crate::argument::{Address, Id, In, Out};
use crate::collective::{Blocks, Config, Request};
use crate::config::{Encryption, Properties, Simulation, Versioned};
use crate::handle::Handle;
use crate::one_sided::{Awaited, Data};
use crate::parameter::Parameter;
use crate::query::Team;
use crate::status::{self, Code};
use crate::{group, life, memory, one_sided, operator, parameter, query, regroup, runtime};

/// The release of NCCL whose interface this is: 2.32.7. Bindings refuse a library that is older
/// than they are.
const VERSION: c_int = 23207;

/// Exports a function under its name and under its profiling twin's. Neither calls an exported
/// name, so a profiler or another libnccl in the process cannot come between.
macro_rules! twins {
    ($name:ident($($argument:tt: $type:ty),*) -> $result:ty $body:block) => {
        twins!(@one stringify!($name), ($($argument: $type),*) -> $result $body);
        twins!(@one concat!("p", stringify!($name)), ($($argument: $type),*) -> $result $body);
    };
    (@one $symbol:expr, ($($argument:tt: $type:ty),*) -> $result:ty $body:block) => {
        const _: () = {
            #[unsafe(export_name = $symbol)]
            extern "C" fn export($($argument: $type),*) -> $result $body
        };
    };
}

/// Exports functions that return an `ncclResult_t`.
macro_rules! calls {
    ($($name:ident($($argument:tt: $type:ty),*) => $body:expr;)*) => {$(
        twins!($name($($argument: $type),*) -> Code {
            status::guard(stringify!($name), || $body)
        });
    )*};
}

/// Exports each collective in its plain form and in the one that takes a config. The method of
/// `Request` gets the config after its own arguments.
macro_rules! collectives {
    ($(
        $plain:ident, $configured:ident($($argument:ident),*) => $method:ident($($own:expr),*);
    )*) => {
        calls! {$(
            $plain(input: Address, output: Address, count: usize, data_type: c_int,
                $($argument: c_int,)* comm: Handle, stream: Stream)
                => Request(input, output, count, data_type, comm, stream)
                    .$method($($own,)* &Config::NULL);
            $configured(input: Address, output: Address, count: usize, data_type: c_int,
                $($argument: c_int,)* comm: Handle, stream: Stream, config: Config)
                => Request(input, output, count, data_type, comm, stream)
                    .$method($($own,)* &config);
        )*}
    };
}

/// Exports functions that say why they do nothing. They declare no arguments, which in C's
/// calling convention is safe whatever the caller passes.
macro_rules! unsupported {
    ($what:literal -> $result:ty = $value:expr; $($name:ident),*) => {$(
        twins!($name() -> $result { $value(refuse(stringify!($name), $what)) });
    )*};
    ($what:literal; $($name:ident),*) => {
        unsupported!($what -> Code = std::convert::identity; $($name),*);
    };
}

calls! {
    ncclGetVersion(out: Out<c_int>) => out.set("version", VERSION);
    ncclGetUniqueId(out: Out<Id>) => life::unique_id(&out);
    ncclCommInitRank(out: Out<Handle>, size: c_int, id: Id, rank: c_int)
        => life::init_rank(&out, size, || Ok(vec![id]), rank, &life::Config::NULL);
    ncclCommInitRankConfig(out: Out<Handle>, size: c_int, id: Id, rank: c_int, config: life::Config)
        => life::init_rank(&out, size, || Ok(vec![id]), rank, &config);
    ncclCommInitRankScalable(out: Out<Handle>, size: c_int, rank: c_int, count: c_int, ids: In<Id>,
        config: life::Config)
        => life::init_rank(&out, size, || life::listed_ids(count, ids), rank, &config);
    ncclCommInitAll(out: Out<Handle>, count: c_int, devices: In<c_int>)
        => life::init_all(&out, count, devices);
    ncclCommSplit(comm: Handle, color: c_int, key: c_int, out: Out<Handle>, config: life::Config)
        => regroup::split(comm, color, key, &out, &config);
    ncclCommRevoke(comm: Handle, flags: c_int) => regroup::revoke(comm, flags);
    ncclCommSuspend(comm: Handle, flags: c_int) => life::suspend(comm, flags);
    ncclCommResume(comm: Handle) => life::resume(comm);
    ncclCommShrink(comm: Handle, excluded: In<c_int>, count: c_int, out: Out<Handle>,
        config: life::Config, flags: c_int)
        => regroup::shrink(comm, (excluded, count), &out, &config, flags);
    ncclCommGetUniqueId(comm: Handle, out: Out<Id>) => regroup::id_for_growth(comm, &out);
    ncclCommGrow(comm: Handle, size: c_int, id: In<Id>, rank: c_int, out: Out<Handle>,
        config: life::Config)
        => regroup::grow(comm, (size, rank), id, &out, &config);
    ncclSetEncryption(config: Versioned<Encryption>) => runtime::set_encryption(&config);
    ncclCommFinalize(comm: Handle) => life::finalize(comm);
    ncclCommDestroy(comm: Handle) => life::destroy(comm);
    ncclCommAbort(comm: Handle) => life::abort(comm);

    ncclCommGetAsyncError(comm: Handle, out: Out<Code>) => query::async_error(comm, &out);
    ncclCommCount(comm: Handle, out: Out<c_int>) => out.set("count", query::properties(comm)?.size);
    ncclCommUserRank(comm: Handle, out: Out<c_int>)
        => out.set("rank", query::properties(comm)?.rank);
    ncclCommCuDevice(comm: Handle, out: Out<c_int>)
        => out.set("device", query::properties(comm)?.device);
    ncclCommQueryProperties(comm: Handle, out: Versioned<Properties>)
        => out.write(&query::properties(comm)?);
    ncclCommMemStats(comm: Handle, statistic: c_int, out: Out<u64>)
        => out.set("value", query::memory(comm, statistic)?);

    ncclGroupStart() => {
        group::start();
        Ok(())
    };
    ncclGroupEnd() => group::end();
    ncclGroupSimulateEnd(out: Versioned<Simulation>) => group::simulate_end(&out);

    ncclRedOpCreatePreMulSum(out: Out<c_int>, scalar: In<u8>, data_type: c_int, residence: c_int,
        comm: Handle)
        => operator::create_pre_mul_sum(&out, scalar, data_type, residence, comm);
    ncclRedOpDestroy(op: c_int, comm: Handle) => comm.find()?.operators.destroy(op);

    ncclMemAlloc(out: Out<Address>, bytes: usize) => memory::alloc(&out, bytes);
    ncclMemFree(address: Address) => memory::free(address);
    ncclCommRegister(comm: Handle, buffer: Address, bytes: usize, out: Out<Address>)
        => memory::register(comm, buffer, bytes, &out);
    ncclCommWindowRegister(comm: Handle, buffer: Address, bytes: usize, out: Out<Address>, _: c_int)
        => memory::register_window(comm, buffer, bytes, &out);
    ncclCommDeregister(comm: Handle, handle: Address) => memory::deregister(comm, handle);
    ncclCommWindowDeregister(comm: Handle, window: Address) => memory::deregister(comm, window);
    ncclWinGetUserPtr(comm: Handle, window: Address, out: Out<Address>)
        => memory::user_pointer(comm, window, &out);

    ncclPutSignal(source: Address, count: usize, data_type: c_int, peer: c_int, window: Address,
        offset: usize, index: c_int, context: c_int, flags: c_uint, comm: Handle, stream: Stream)
        => {
            let data = Data(source, count, data_type, window, offset);
            one_sided::signal(Some(data), [peer, index, context], flags, comm, stream)
        };
    ncclSignal(peer: c_int, index: c_int, context: c_int, flags: c_uint, comm: Handle,
        stream: Stream)
        => one_sided::signal(None, [peer, index, context], flags, comm, stream);
    ncclWaitSignal(count: c_int, all: In<Awaited>, comm: Handle, stream: Stream)
        => one_sided::wait(count, all, comm, stream);

    ncclSend(input: Address, count: usize, data_type: c_int, peer: c_int, comm: Handle,
        stream: Stream)
        => Request(input, 0, count, data_type, comm, stream).with_rank(Send, peer, &Config::NULL);
    ncclRecv(output: Address, count: usize, data_type: c_int, peer: c_int, comm: Handle,
        stream: Stream)
        => Request(0, output, count, data_type, comm, stream)
            .with_rank(Receive, peer, &Config::NULL);
    ncclBcast(buffer: Address, count: usize, data_type: c_int, root: c_int, comm: Handle,
        stream: Stream)
        => Request(buffer, buffer, count, data_type, comm, stream)
            .with_rank(Broadcast, root, &Config::NULL);
    ncclAllToAll(input: Address, output: Address, count: usize, data_type: c_int, comm: Handle,
        stream: Stream)
        => Request(input, output, count, data_type, comm, stream).exchange(AllToAll, &Config::NULL);
}

calls! {
    ncclParamBind(out: Out<Parameter>, key: In<c_char>) => parameter::bind(&out, key);
    ncclParamGetI8(handle: Parameter, out: Out<i8>) => parameter::get_integer(handle, &out);
    ncclParamGetI16(handle: Parameter, out: Out<i16>) => parameter::get_integer(handle, &out);
    ncclParamGetI32(handle: Parameter, out: Out<i32>) => parameter::get_integer(handle, &out);
    ncclParamGetI64(handle: Parameter, out: Out<i64>) => parameter::get_integer(handle, &out);
    ncclParamGetU8(handle: Parameter, out: Out<u8>) => parameter::get_integer(handle, &out);
    ncclParamGetU16(handle: Parameter, out: Out<u16>) => parameter::get_integer(handle, &out);
    ncclParamGetU32(handle: Parameter, out: Out<u32>) => parameter::get_integer(handle, &out);
    ncclParamGetU64(handle: Parameter, out: Out<u64>) => parameter::get_integer(handle, &out);
    ncclParamGetStr(handle: Parameter, out: Out<*const c_char>)
        => parameter::get_text(handle, &out);
    ncclParamGet(handle: Parameter, out: Out<u8>, room: c_int, used: Out<c_int>)
        => parameter::get_bytes(handle, &out, room, &used);
    ncclParamGetParameter(key: In<c_char>, out: Out<*const c_char>, length: Out<c_int>)
        => parameter::get_by_key(key, &out, &length);
    ncclParamGetAllParameterKeys(out: Out<*const *const c_char>, length: Out<c_int>)
        => parameter::list_keys(&out, &length);
}

collectives! {
    ncclAllReduce, ncclAllReduceConfig(op) => all_reduce(op);
    ncclReduceScatter, ncclReduceScatterConfig(op) => reduce_scatter(op);
    ncclReduce, ncclReduceConfig(op, root) => reduce(op, root);
    ncclAllGather, ncclAllGatherConfig() => exchange(AllGather);
    ncclAlltoAll, ncclAlltoAllConfig() => exchange(AllToAll);
    ncclBroadcast, ncclBroadcastConfig(root) => with_rank(Broadcast, root);
    ncclGather, ncclGatherConfig(root) => with_rank(Gather, root);
    ncclScatter, ncclScatterConfig(root) => with_rank(Scatter, root);
}

/// RCCL has spelled this call in two ways.
macro_rules! all_to_all_v {
    ($($name:ident),*) => {$(
        calls! {
            $name(input: Address, send_counts: In<usize>, send_offsets: In<usize>, output: Address,
                counts: In<usize>, offsets: In<usize>, data_type: c_int, comm: Handle,
                stream: Stream) => {
                let sends = Blocks { counts: send_counts, offsets: send_offsets };
                let receives = Blocks { counts, offsets };
                Request(input, output, 0, data_type, comm, stream).all_to_all_v(sends, receives)
            };
        }
    )*};
}
all_to_all_v!(ncclAllToAllv, ncclAlltoAllv);

twins!(ncclGetErrorString(code: Code) -> *const c_char { code.text().as_ptr() });
twins!(ncclGetLastError(_: Handle) -> *const c_char { status::last_error() });
twins!(ncclParamDumpAll() -> () {
    status::guard("ncclParamDumpAll", parameter::dump);
});
twins!(ncclTeamWorld(comm: Handle) -> Team {
    value_of("ncclTeamWorld", || query::world(comm)).unwrap_or_default()
});
twins!(ncclTeamRankToWorld(comm: Handle, team: Team, rank: c_int) -> c_int {
    value_of("ncclTeamRankToWorld", || query::rank_in_world(comm, &team, rank)).unwrap_or(-1)
});

unsupported!("NCCL's device-side interface";
    ncclDevCommCreate, ncclDevCommDestroy, ncclGetPeerDevicePointer, ncclGetLsaDevicePointer,
    ncclGetMultimemDevicePointer, ncclGetLsaMultimemDevicePointer, ncclGetPeerDeviceLeInfo,
    ncclGetCftDeviceLeInfo, ncclGetMultimemDeviceLeInfo, ncclLsaBarrierCreateRequirement,
    ncclGinBarrierCreateRequirement, ncclGinInboxA2ACreateRequirement,
    ncclGinOutboxCreateRequirement, ncclLLA2ACreateRequirement);
unsupported!("NCCL's device-side interface" -> Team = |_| Team::default();
    ncclTeamLsa, ncclTeamRail, ncclTeamCft, ncclTeamCftMultimem);
unsupported!("NCCL's device-side interface" -> c_int = |_| -1;
    ncclTeamRankToLsa, ncclLLA2ACalcSlots);
unsupported!("changing the log's settings while it runs";
    ncclResetDebugInit, ncclResetDebugInitInternal);
unsupported!("a bias; add it after ncclAllReduce"; ncclAllReduceWithBias);
unsupported!("MSCCL's algorithm files"; mscclLoadAlgo, mscclRunAlgo, mscclUnloadAlgo);

/// RCCL's `ncclCommDump(ncclComm_t, std::unordered_map<std::string, std::string>&)`, which adds
/// the state of its proxy threads to the map. anyccl has no such state to add. PyTorch's flight
/// recorder calls it, and would lose its whole dump to an error.
#[unsafe(export_name = concat!(
    "_Z12ncclCommDumpP8ncclCommRSt13unordered_mapINSt7__cxx1112basic_stringIcSt11char_traitsIcESa",
    "IcEEES7_St4hashIS7_ESt8equal_toIS7_ESaISt4pairIKS7_S7_EEE"
))]
extern "C" fn comm_dump() -> Code {
    Code::SUCCESS
}

/// Runs the body of a function that has no result code to return.
fn value_of<T>(name: &str, body: impl FnOnce() -> Result<T>) -> Option<T> {
    let mut value = None;
    status::guard(name, || body().map(|found| value = Some(found)));
    value
}

fn refuse(name: &str, what: &str) -> Code {
    let text = format!("anyccl does not support {what}");
    status::guard::<()>(name, || Err(Error::new(ErrorKind::Unsupported, text)))
}

#[unsafe(export_name = "anycclSetDeviceContext")]
extern "C" fn set_device_context(context: *mut std::ffi::c_void) {
    crate::device::set_context(context);
}
