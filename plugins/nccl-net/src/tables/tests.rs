//! The tables against NCCL's own headers, which no small package ships.

use std::mem::offset_of;
use std::process::Command;

use super::*;

/// Pairs the offset of each of our fields with the name of NCCL's.
macro_rules! offsets {
    ($type:ty: $($($ours:ident).+ = $theirs:ident),*) => {
        vec![$((offset_of!($type, $($ours).+), stringify!($theirs))),*]
    };
}

macro_rules! table {
    ($type:ty) => {
        offsets!($type: name = name, init = init, devices = devices,
            get_properties = getProperties, listen = listen, connect = connect, accept = accept,
            reg_mr = regMr, reg_mr_dma_buf = regMrDmaBuf, dereg_mr = deregMr, isend = isend,
            irecv = irecv, iflush = iflush, test = test, close_send = closeSend,
            close_recv = closeRecv, close_listen = closeListen, irecv_consumed = irecvConsumed)
    };
}

macro_rules! properties {
    ($type:ty $(, $tail:ident)?) => {(
        size_of::<$type>(),
        offsets!($type: name = name, pci_path = pciPath, ptr_support = ptrSupport, speed = speed,
            latency = latency, net_device_type = netDeviceType
            $(, $tail.max_p2p_bytes = maxP2pBytes)?),
    )};
}

#[test]
#[ignore = "needs TEST_NCCL_HEADERS, the folder plugins/net/example/nccl of NCCL's source"]
fn sizes_offsets_and_constants_are_those_of_nccls_headers() {
    let versions = [
        (7, table!(V7), properties!(Properties7)),
        (8, table!(V8), properties!(Properties8)),
        (9, table!(V9), properties!(Properties9, tail)),
        (10, table!(V10), properties!(Properties9, tail)),
        (11, table!(V11), properties!(Properties11, tail)),
        (12, table!(V11), properties!(Properties12, tail)),
    ];
    let mut facts = vec![
        format!("NCCL_NET_HANDLE_MAXSIZE == {HANDLE_BYTES}"),
        format!("NCCL_NET_MAX_REQUESTS == {MAX_REQUESTS}"),
        format!("NCCL_PTR_HOST == {PTR_HOST} && NCCL_PTR_CUDA == {PTR_CUDA}"),
        format!("NCCL_PTR_DMABUF == {PTR_DMABUF} && NCCL_NET_DEVICE_HOST == {DEVICE_HOST}"),
    ];
    for (version, table, (size, properties)) in versions {
        for (name, fields) in [("ncclNet", table), ("ncclNetProperties", properties)] {
            let fact = |(at, field)| format!("offsetof({name}_v{version}_t, {field}) == {at}");
            facts.extend(fields.into_iter().map(fact));
        }
        facts.push(format!("sizeof(ncclNetProperties_v{version}_t) == {size}"));
        let config = size_of::<Config>();
        let fact = format!("sizeof(ncclNetCommConfig_v{version}_t) == {config}");
        facts.extend((version >= 10).then_some(fact));
    }
    let mut source = "#include <stddef.h>\n#include \"net.h\"\n".to_owned();
    source.extend(facts.iter().map(|fact| format!("static_assert({fact});\n")));
    let file = tempfile::NamedTempFile::with_suffix(".cpp").unwrap();
    std::fs::write(&file, source).unwrap();
    let mut compiler = Command::new("c++");
    compiler.args(["-std=c++17", "-fsyntax-only", "-I"]);
    compiler.arg(std::env::var("TEST_NCCL_HEADERS").unwrap());
    assert!(compiler.arg(file.path()).status().unwrap().success());
}
