/* The ABI between anyccl and its plugins. SPDX-License-Identifier: MIT OR Apache-2.0
 * Generated; to update it, run: ANYCCL_REGENERATE=1 cargo test -p anyccl-plugin-api */

#ifndef ANYCCL_PLUGIN_H
#define ANYCCL_PLUGIN_H

#include <stddef.h>
#include <stdint.h>

// `reduce`, and `launch` if there is one, take sources with an `OPERAND_WEIGHT`. Without this, the
// core makes about 25 other reductions of each weighted one, with the same result.
#define ANYCCL_FEATURE_WEIGHTS 8

// A source's flags hold its weight, times this. Only given with `FEATURE_WEIGHTS`.
//
// A reduction is weighted if its last source has a weight. It is then a `Sum` of two or more
// floats, none of them scaled. A source of weight `w` holds the sum of `w` inputs divided by
// `up(w)`, which is the least power of two not below `w`. The first weight is a power of two, or
// else zero in the first of three sources. The total `W` is below 2^24, and the divisor `D` is `W`
// or `up(W)`. These replace steps 2 and 3 of `Arithmetic`, with `x` for the first source:
//
// 1. If every other source has the bits that `w` copies of `x` would give, the result is
//    `x * (W / D)`. Those are the bits of `x` if `w` is a power of two. Otherwise they are those
//    of `x * (w / up(w))`, rounded to the data type unless some operand is `OPERAND_WIDE`.
// 2. Otherwise each source that has a weight is multiplied by its `up(w)`, and the products are
//    added in the fixed tree. If that sum is finite, the result is the sum divided by `D`.
// 3. Otherwise the factors are `up(w) / AVERAGE_HEADROOM` instead. The result is that sum divided
//    by `D`, and then multiplied by `AVERAGE_HEADROOM`.
#define ANYCCL_OPERAND_WEIGHT 256

// What a weighted sum that is not finite is scaled down by, for a second try: 2^32.
#define ANYCCL_AVERAGE_HEADROOM 4294967296

// The most flags in one call of `write_flags` or `wait_flags`.
#define ANYCCL_MAX_FLAGS 48

// The most streams that a communicator makes. The core makes one more for each context.
#define ANYCCL_MAX_STREAMS 67

// The most streams that wait at once for one call of a communicator, the caller's among them. Each
// must advance, whatever the others wait for. A device with a fused executor needs only two, and
// one with a `LimitTable` only as many as that says.
#define ANYCCL_MAX_WAITING_STREAMS 65

// The most events that a communicator makes. Each is recorded again while waits for it are pending.
#define ANYCCL_MAX_EVENTS 4

// How many operations a stream takes, while it waits, before a call may block. Each flag counts as
// one, as does each copy, reduction, `event_record` and `event_wait`. Past this, a call may block
// until earlier work in that stream has run, but must not fail.
#define ANYCCL_STREAM_DEPTH 256

// How many allocations of each kind, and how many ranges from `map_host`, a device's context keeps
// at once, if memory lasts. Past this, it may return a failure, which fails the application's call.
#define ANYCCL_CONTEXT_ALLOCATIONS 2048

// The longest message of a net.
#define ANYCCL_MAX_MESSAGE_BYTES (1 << 30)

// How many connections a listener takes, all of which may start before it accepts any. Past this, a
// net may return a failure, which fails the application's call.
#define ANYCCL_LISTENER_CONNECTIONS 256

// The device cannot use the other's memory.
#define ANYCCL_PEER_LINK_NONE 0

// It can, over PCIe. The core does so only within `NCCL_P2P_LEVEL`.
#define ANYCCL_PEER_LINK_PCI 1

// It can, over a link of their own, such as NVLink or xGMI.
#define ANYCCL_PEER_LINK_FABRIC 2

// The device has a coherent link to its processor, whose NICs are as good as those of a PCIe switch.
#define ANYCCL_BUS_COHERENT 1

// A read does not flush what a NIC has written with relaxed ordering. It takes a strictly ordered write.
#define ANYCCL_BUS_FLUSHES_BY_WRITE 2

// The size of the range that `FenceTable::lend` gets.
#define ANYCCL_FENCE_BYTES 4096

// Device memory is host memory, and `copy` and `reduce` on stream zero run at once, on the calling
// thread.
#define ANYCCL_DEVICE_IS_HOST 1

// Processes that share the device take turns, so a kernel that spins delays the others.
#define ANYCCL_DEVICE_IS_TIME_SLICED 2

// The application has nothing to do with the plugin's runtime.
#define ANYCCL_RUNTIME_UNUSED -1

// The application has loaded the plugin's runtime, but has chosen no device, and may never.
#define ANYCCL_RUNTIME_LOADED -2

// The size of an `IpcHandle`.
#define ANYCCL_IPC_HANDLE_BYTES 128

// The formats of level 1.
#define ANYCCL_FLOAT8_OCP 0

// The exponents' biases are 8 and 16. There is no infinity and no negative zero, whose bits are
// the only NaN. A result that rounds to zero is stored as zero, whatever its sign.
#define ANYCCL_FLOAT8_FNUZ 1

// The fused executor keeps the contract of `END_OPEN_PLACES`.
#define ANYCCL_FEATURE_OPEN_PLACES 1

// The fused executor keeps the contract of `END_HOLDS`.
#define ANYCCL_FEATURE_HOLDS 2

// With a `GraphTable`, `wait_flags` can be captured too.
#define ANYCCL_FEATURE_CAPTURES_WAITS 4

// A signature ends in its call's place in the communicator's sequence, which may be open. If its
// low 16 bits are all ones those are open, and else its low 15 bits if those are. A consumer
// compares tags without the bits that are open in either. A producer takes the `complement` of its
// tag with the open bits cleared. Only given with `FEATURE_OPEN_PLACES`.
#define ANYCCL_END_OPEN_PLACES 8

// After a wrong tag or a poisoned link at this end, the executor reports `mismatch` but does not
// set `abort`, and the launch does not end until the core has. So later work in the stream never
// sees the failed call's output. Only given with `FEATURE_HOLDS`.
#define ANYCCL_END_HOLDS 16

// `map_host` refuses with `STATUS_UNSUPPORTED`. The core takes all host memory from `alloc`, and
// uses no transport that maps its links. Its threads read that memory until the process is gone, so
// no exit handler may unmap it.
#define ANYCCL_LIMIT_NO_MAPPING 1

// The number of slots in a link's ring.
#define ANYCCL_LINK_SLOTS 4

// A payload of at most this many bytes travels inside its slot.
#define ANYCCL_INLINE_BYTES 96

// The value that releases every wait on a flag. No counter or tag reaches it, and it is not so
// high that a cyclic comparison takes it for a low one.
#define ANYCCL_FLAG_RELEASED (UINT64_C(1) << 62)

// The port reaches only ranks on its own host.
#define ANYCCL_PORT_IS_LOCAL 1

// The port obeys `CREDENTIALS_ENCRYPT`.
#define ANYCCL_PORT_ENCRYPTS 2

// The port may reach device memory, through `DirectTable`.
#define ANYCCL_PORT_IS_DIRECT 4

// The size of an `Address`.
#define ANYCCL_ADDRESS_BYTES 128

// The size of a `Greeting`.
#define ANYCCL_GREETING_BYTES 48

// The size of the key in `Credentials`.
#define ANYCCL_KEY_BYTES 32

// Payloads must cross the network encrypted. Set only for a port with `PORT_ENCRYPTS`.
#define ANYCCL_CREDENTIALS_ENCRYPT 1

// The most sources, and the most destinations, of one reduction.
#define ANYCCL_MAX_OPERANDS 8

// The operand holds accumulators (`f32` for a narrow float) instead of elements.
#define ANYCCL_OPERAND_WIDE 1

// The source is multiplied by the scale before it is combined.
#define ANYCCL_OPERAND_SCALED 2

// A hint: the destination is part of a buffer that is too large to stay in the cache.
#define ANYCCL_OPERAND_UNCACHED 4

// A hint: another core wrote the source and will write there again, and nobody needs it after this
// reduction. The device may overwrite it. It overlaps no other operand.
#define ANYCCL_OPERAND_SPENT 8

// The number of commands in a mailbox's ring.
#define ANYCCL_MAILBOX_COMMANDS 4

// Any text.
#define ANYCCL_OPTION_TEXT 0

// A whole number. `open` must refuse other text with `STATUS_INVALID`. A value from `variable` is
// read as NCCL reads numbers, and arrives in decimal.
#define ANYCCL_OPTION_INTEGER 1

// One of `choices`, which arrives spelt as it is declared. `open` must refuse other text with
// `STATUS_INVALID`.
#define ANYCCL_OPTION_CHOICE 2

// Items separated by commas. In the settings file it may be an array.
#define ANYCCL_OPTION_LIST 3

// A file or folder, which arrives as an absolute path.
#define ANYCCL_OPTION_PATH 4

// A library's name or path. A path from a settings file arrives absolute.
#define ANYCCL_OPTION_LIBRARY 5

// This device plugin serves ranks that use no GPU runtime. Its device has `DEVICE_IS_HOST`.
#define ANYCCL_ROLE_DEFAULT_DEVICE 1

// This net plugin uses RDMA hardware. `NCCL_IB_DISABLE` rules it out.
#define ANYCCL_ROLE_RDMA 2

// This net plugin works between any hosts, but slowly. Hosts with RDMA hardware get a warning when
// they fall back to it.
#define ANYCCL_ROLE_LAST_RESORT 4

// This net plugin runs NCCL's network plugins, so `NCCL_NET` selects it by any unknown name.
#define ANYCCL_ROLE_NCCL_ADAPTER 8

// Connections to the address take no other way, and no relay.
#define ANYCCL_PATH_ONLY 1

// A connection leaves by none of the ports, as when it is relayed.
#define ANYCCL_NO_PORT 4294967295

// The highest level of the ABI that this interface describes.
#define ANYCCL_ABI_LEVEL 1

// Something the user should see even when all goes on.
#define ANYCCL_LOG_WARN 1

// A choice made at start-up.
#define ANYCCL_LOG_INFO 2

// Detail for a developer.
#define ANYCCL_LOG_TRACE 3

// Marks an operand that is the same in every launch.
#define ANYCCL_NO_BUFFER 2

// The link's chunk need not pass through its ring. Only given with `RegistrationTable`, only for a
// chunk above `INLINE_BYTES`, and for a destination only in an eager, unprepared launch.
//
// - **A destination** is not written. `address` and `stride` say where the consumer finds the same
//   bytes once the step has run, and the producer stores that address in the slot's `lent` before
//   it publishes. Such destinations are their step's last operands. The launch does not end until
//   the consumer has freed these chunks, or the core has set `abort`.
// - **A source** lies at the slot's `lent`, unless that is zero. The consumer does not write there.
//   The address may be exactly that of a destination.
//
// On a link with `END_HAS_ANNEX`, a source has this flag whether or not its chunk is lent, and the
// executor tells its other end which chunks are, in any way. An abort ends its loans. The consumer
// then treats a chunk that it has not wholly read as that of a poisoned link, and has stopped reading
// before the producer's launch ends. On other links, the core clears `lent`, and sees to an abort.
#define ANYCCL_OPERAND_LENT 16

// A running kernel shares the memory with other devices and with NICs as it does memory from
// `IpcTable::share`. Without this, only kernels of its own device use it directly.
#define ANYCCL_MEMORY_IS_COHERENT 1

// The value of `Operand::end` for local memory.
#define ANYCCL_NO_LINK 4294967295

// It is the producer's end, and not the consumer's.
#define ANYCCL_END_PRODUCES 1

// The consumer must check `intact` after it has read a payload, and before it passes anything on.
#define ANYCCL_END_GUARDED 2

// This plugin's fused executor runs both ends for the link's whole life, and the ring lies in device
// memory, from `share` if the plugin has `ipc`. `ANNEX_BYTES` of undefined content follow the ring,
// and are the executor's to use. It may hand chunks over there, sooner than through host memory. The
// stamps and counters of the `LinkControl` must still follow, but its tags and tiny payloads need not.
#define ANYCCL_END_HAS_ANNEX 4

// The size of a link's annex: as much as its slots.
#define ANYCCL_ANNEX_BYTES 512

// The size of a `Text`, its terminator included.
#define ANYCCL_TEXT_BYTES 128

// The size of a `VendorId`.
#define ANYCCL_VENDOR_ID_BYTES 128

// Where memory lies.
enum AnycclMemoryKind
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
  // On the device.
  AnycclMemoryKind_Device = 0,
  // On the host, pinned, and coherent between the host and running device work.
  AnycclMemoryKind_Host = 1,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum AnycclMemoryKind AnycclMemoryKind;
#else
typedef uint32_t AnycclMemoryKind;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

// The type of an element. The values are NCCL's.
enum AnycclDataType
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
  // Signed 8-bit integer.
  AnycclDataType_I8 = 0,
  // Unsigned 8-bit integer.
  AnycclDataType_U8 = 1,
  // Signed 32-bit integer.
  AnycclDataType_I32 = 2,
  // Unsigned 32-bit integer.
  AnycclDataType_U32 = 3,
  // Signed 64-bit integer.
  AnycclDataType_I64 = 4,
  // Unsigned 64-bit integer.
  AnycclDataType_U64 = 5,
  // IEEE 754 binary16. A narrow float.
  AnycclDataType_F16 = 6,
  // IEEE 754 binary32.
  AnycclDataType_F32 = 7,
  // IEEE 754 binary64.
  AnycclDataType_F64 = 8,
  // bfloat16. A narrow float.
  AnycclDataType_Bf16 = 9,
  // OCP 8-bit float with 4 exponent bits and no infinity. A narrow float.
  AnycclDataType_F8E4M3 = 10,
  // OCP 8-bit float with 5 exponent bits. A narrow float.
  AnycclDataType_F8E5M2 = 11,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum AnycclDataType AnycclDataType;
#else
typedef uint32_t AnycclDataType;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

// How two values combine.
enum AnycclOperator
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
  // Addition. Integers wrap.
  AnycclOperator_Sum = 0,
  // Multiplication. Integers wrap.
  AnycclOperator_Product = 1,
  // The larger. A NaN loses to a number, and +0 is larger than -0.
  AnycclOperator_Max = 2,
  // The smaller. A NaN loses to a number, and -0 is smaller than +0.
  AnycclOperator_Min = 3,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum AnycclOperator AnycclOperator;
#else
typedef uint32_t AnycclOperator;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

// What a `VendorCall` does, with the meaning and the in-place forms that NCCL gives it.
enum AnycclVendorOperation
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
  // Every rank gets the reduction of all inputs, with the same bits.
  AnycclVendorOperation_AllReduce = 0,
  // The root gets the reduction of all inputs.
  AnycclVendorOperation_Reduce = 1,
  // Rank `r` gets the reduction of block `r` of all inputs.
  AnycclVendorOperation_ReduceScatter = 2,
  // Block `r` of every output is the input of rank `r`.
  AnycclVendorOperation_AllGather = 3,
  // Every rank gets the root's input.
  AnycclVendorOperation_Broadcast = 4,
  // The input goes to the peer, which may be this rank.
  AnycclVendorOperation_Send = 5,
  // The output comes from the peer.
  AnycclVendorOperation_Receive = 6,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum AnycclVendorOperation AnycclVendorOperation;
#else
typedef uint32_t AnycclVendorOperation;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

// What a `VendorCall` computes. The order of the operands and the rounding are the library's.
enum AnycclVendorReducer
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
  // The sum.
  AnycclVendorReducer_Sum = 0,
  // The product.
  AnycclVendorReducer_Product = 1,
  // The largest.
  AnycclVendorReducer_Max = 2,
  // The smallest.
  AnycclVendorReducer_Min = 3,
  // The sum divided by the number of ranks.
  AnycclVendorReducer_Average = 4,
  // The sum of each rank's input times that rank's own scale.
  AnycclVendorReducer_PreMulSum = 5,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum AnycclVendorReducer AnycclVendorReducer;
#else
typedef uint32_t AnycclVendorReducer;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

// The outcome of a call. A code that the caller does not know is a failure.
typedef int32_t AnycclStatus;

// One option of a plugin, as the user set it.
typedef struct AnycclSetting {
  // The name, in lower case.
  const char *name;
  // The value, as text.
  const char *value;
} AnycclSetting;

// What the core offers a plugin. The settings are valid only during the call that gets them.
//
// Besides the user's options, every net plugin gets these, and ignores names that it does not know:
//
// - `interfaces`: the IP interfaces that the user allows, best first, as
//   `NAME=ADDRESS,NAME=ADDRESS`.
// - `port_range`, if the user set one: the ports to listen on, as `FIRST-LAST`.
// - `patience`: the seconds for which a connection may be cut before it counts as lost.
// - `stop_patience`: the seconds for which a peer's process may be stopped while its host answers.
// - `relay`, between hosts: where a TCP dial with no path may go, for the crate `anyccl-socket`.
typedef struct AnycclHostTable {
  // Writes one line to the log, from any thread. Valid for the life of the process.
  void (*log)(uint32_t level, const char *message);
  // This plugin's options.
  const struct AnycclSetting *settings;
  // How many `settings` there are.
  size_t setting_count;
} AnycclHostTable;

// Short UTF-8 text, terminated by a zero byte.
typedef struct AnycclText {
  // The text, then zeros.
  uint8_t bytes[ANYCCL_TEXT_BYTES];
} AnycclText;

// What the planner and the user need to know about a device. Speeds are estimates.
typedef struct AnycclDeviceProperties {
  // The model, for people. Not empty.
  struct AnycclText name;
  // The same in every process that opens this device, and different for the host's others.
  // Not empty.
  struct AnycclText id;
  // The PCI address, such as `0000:3b:00.0`, or empty.
  struct AnycclText pci_address;
  // `DEVICE_*` bits.
  uint32_t flags;
  // How many lanes it runs side by side. Not zero.
  uint32_t lanes;
  // Bytes a second that one lane moves within the device's own memory. Not zero.
  uint64_t lane_speed;
  // Bytes a second that the whole device moves to host memory, and as many back. Not zero.
  uint64_t host_speed;
  // Bytes a second that the whole device reads from a peer's memory. Zero without `IpcTable`.
  uint64_t peer_speed;
} AnycclDeviceProperties;

// Memory from `alloc`, aligned to 256 bytes or more. Its contents are undefined.
typedef struct AnycclAllocation {
  // Its address on the device.
  uint64_t device;
  // Its address on the host. Zero if the host cannot reach it.
  uint64_t host;
  // Its size.
  uint64_t bytes;
} AnycclAllocation;

// An ordered queue of device work: the runtime's own handle, such as a `cudaStream_t`, so that an
// application's streams can be used. Zero is the runtime's default stream.
typedef size_t AnycclStream;

// A point in a stream that can be waited for: the runtime's own handle, like a `Stream`.
typedef size_t AnycclEvent;

// The arithmetic of a reduction. Every device must give the same bits:
//
// 1. Each source becomes the accumulator type (`f32` for a narrow float, else the data type), and
//    is multiplied by the scale if it is `OPERAND_SCALED`.
// 2. The sources combine in a fixed tree: neighbours in pairs, level by level, with an odd last
//    one carried up. Five sources give `((a b) (c d)) e`.
// 3. The result is divided by the divisor, if there is one, even if that is 1 or is beyond the
//    range of the data type. Integers truncate towards zero.
// 4. It is stored in each destination, rounded to nearest even. A value beyond an 8-bit float's
//    range, infinity too, becomes its largest finite value. A NaN is stored with the sign bit
//    clear and every other bit set.
//
// Each operation rounds once: no fused multiply-add, and no flush to zero. One source with no
// scale, no divisor and the width of all its destinations is copied bit for bit instead.
typedef struct AnycclArithmetic {
  // The type of the elements.
  AnycclDataType data_type;
  // How they combine.
  AnycclOperator operator_;
  // The scale: an accumulator's bits, in the low bytes.
  uint64_t scale;
  // If not zero, the device address of an element of the data type. It is read when the
  // reduction runs, and replaces `scale`.
  uint64_t scale_address;
} AnycclArithmetic;

// A source or destination of a `Reduction`.
typedef struct AnycclSpan {
  // A device address, of any alignment.
  uint64_t address;
  // `OPERAND_*` bits.
  uint32_t flags;
} AnycclSpan;

// One reduction, as `Arithmetic` defines it. A destination either is exactly a source, or
// overlaps none.
typedef struct AnycclReduction {
  // How the sources combine.
  struct AnycclArithmetic arithmetic;
  // The number of elements.
  uint64_t count;
  // The divisor, or zero for none.
  uint32_t divisor;
  // How many of `sources` are used. At least one.
  uint32_t source_count;
  // How many of `destinations` are used. At least one.
  uint32_t destination_count;
  // What is read.
  struct AnycclSpan sources[ANYCCL_MAX_OPERANDS];
  // What is written.
  struct AnycclSpan destinations[ANYCCL_MAX_OPERANDS];
} AnycclReduction;

// An aligned 64-bit word in host memory, and a value for it.
typedef struct AnycclFlag {
  // The word's device address.
  uint64_t address;
  // At most `FLAG_RELEASED`.
  uint64_t value;
} AnycclFlag;

// Names a vendor communicator to the ranks that are to join it.
typedef struct AnycclVendorId {
  // The library's own format.
  uint8_t bytes[ANYCCL_VENDOR_ID_BYTES];
} AnycclVendorId;

// One call of a vendor communicator.
typedef struct AnycclVendorCall {
  // What `join` gave.
  void *communicator;
  // Where it is enqueued. The stream may be capturing, if the device has a `GraphTable`.
  AnycclStream stream;
  // What it does.
  AnycclVendorOperation operation;
  // What it computes, if it reduces.
  AnycclVendorReducer reducer;
  // The type of the elements. Never an 8-bit float, on whose format vendors differ.
  AnycclDataType data_type;
  // The root or the peer, if it has one.
  uint32_t rank;
  // The number of elements in a block. Not zero.
  uint64_t count;
  // A device address, or anything if this rank reads nothing.
  uint64_t input;
  // A device address, or anything if this rank writes nothing.
  uint64_t output;
  // As in `Arithmetic`, but always the value of an element.
  uint64_t scale;
  // As in `Arithmetic`.
  uint64_t scale_address;
} AnycclVendorCall;

// The vendor's own collective library, for ranks of one host that all use this plugin.
typedef struct AnycclVendorTable {
  // The host that the library was told it is on, or empty. Ranks can share both a device and a
  // communicator only if these differ. It is cheap, and does not load the library.
  AnycclStatus (*alias)(void *context, struct AnycclText *alias);
  // Loads the library, and gives its name and version, which the ranks of a communicator must
  // have in common. `STATUS_UNAVAILABLE` says why there is none.
  AnycclStatus (*load)(void *context, struct AnycclText *version);
  // Makes the id of a new communicator. The calling thread's current device is this one.
  AnycclStatus (*unique_id)(void *context, struct AnycclVendorId *id);
  // Waits until all `size` ranks have joined, on a thread whose current device is this one. It
  // fails soon after another thread atomically makes `cancel` other than zero.
  AnycclStatus (*join)(void *context,
                       const struct AnycclVendorId *id,
                       uint32_t rank,
                       uint32_t size,
                       const uint32_t *cancel,
                       void **communicator);
  // Enqueues one or more calls as a group, on communicators of any of the plugin's devices. A
  // communicator's calls have one stream. It may wait for the peers to submit theirs.
  AnycclStatus (*submit)(const struct AnycclVendorCall *calls, size_t count);
  // The communicator's asynchronous failure. It neither waits nor calls the device's runtime.
  AnycclStatus (*check)(void *communicator);
  // Has the communicator's enqueued work, and any `submit` that waits, end soon. Later calls
  // fail. It neither waits nor calls the device's runtime on this thread.
  AnycclStatus (*abort)(void *communicator);
  // Frees a communicator that was aborted, or whose work is done.
  void (*leave)(void *communicator);
} AnycclVendorTable;

// Loops that run one after another. A lane that waits must never hold up another lane.
typedef struct AnycclLane {
  // The address of its communicator's `Health`.
  uint64_t health;
  // The index of its first loop.
  uint32_t first_loop;
  // How many loops it has. At least one.
  uint32_t loop_count;
  // The index of its first link end. No other lane of the submission uses these ends.
  uint32_t first_end;
  // How many link ends it has.
  uint32_t end_count;
} AnycclLane;

// Steps that run in order, again and again, each round on the next chunk of their buffers.
typedef struct AnycclLoop {
  // The arithmetic of its steps.
  struct AnycclArithmetic arithmetic;
  // How often the steps run. At least once.
  uint64_t rounds;
  // The index of its first step.
  uint32_t first_step;
  // How many steps it has. At least one.
  uint32_t step_count;
  // The call's signature, for the tags of its slots.
  uint32_t signature;
} AnycclLoop;

// One reduction. It waits until every link among its sources has a chunk and every link among its
// destinations has a free slot, reduces, and then publishes and frees those slots. Later steps of
// the lane see what it wrote.
typedef struct AnycclStep {
  // The number of elements in each round. At least one.
  uint64_t count;
  // The index of its first source. The destinations follow the sources.
  uint32_t first_operand;
  // The divisor, or zero for none.
  uint32_t divisor;
  // How many sources it has: 1 to `MAX_OPERANDS`. No link end occurs twice.
  uint32_t source_count;
  // How many destinations it has: 1 to `MAX_OPERANDS`.
  uint32_t destination_count;
} AnycclStep;

// A source or destination of a step: local memory, or the next slot of a link.
typedef struct AnycclOperand {
  // Local memory: the address in the first round. It may have any alignment. A destination
  // either is exactly a source, or overlaps none.
  uint64_t address;
  // Local memory: the bytes that the address advances by in each round.
  uint64_t stride;
  // The index of the link end in the submission, or `NO_LINK`.
  uint32_t end;
  // `OPERAND_*` bits.
  uint32_t flags;
} AnycclOperand;

// One end of a link.
typedef struct AnycclLinkEnd {
  // The address of the `LinkControl`, a multiple of 128.
  uint64_t control;
  // The address of the payload ring, a multiple of 128.
  uint64_t payload;
  // The distance between the payloads of neighbouring slots, a multiple of 128.
  uint32_t slot_bytes;
  // `END_*` bits.
  uint32_t flags;
} AnycclLinkEnd;

// All the work of one group on one device, as flat arrays that refer to each other by index.
// Every address in it is a device address.
typedef struct AnycclSubmission {
  // The lanes.
  const struct AnycclLane *lanes;
  // How many lanes there are. At least one.
  size_t lane_count;
  // The loops of all lanes.
  const struct AnycclLoop *loops;
  // How many loops there are.
  size_t loop_count;
  // The steps of all loops.
  const struct AnycclStep *steps;
  // How many steps there are.
  size_t step_count;
  // The operands of all steps.
  const struct AnycclOperand *operands;
  // How many operands there are.
  size_t operand_count;
  // The link ends of all lanes.
  const struct AnycclLinkEnd *ends;
  // How many link ends there are.
  size_t end_count;
  // How many ranks may each have a submission on the device, waiting for one another. All of
  // them must fit on it at once. At least one.
  uint32_t sharers;
} AnycclSubmission;

// An executor that runs a whole submission in one launch.
typedef struct AnycclFusedTable {
  // Enqueues the submission, whose arrays are valid only during the call. Once it starts, every
  // lane must be able to advance, whatever the others wait for.
  AnycclStatus (*launch)(void *context,
                         AnycclStream stream,
                         const struct AnycclSubmission *submission);
} AnycclFusedTable;

// Names shared device memory to another rank on the host.
typedef struct AnycclIpcHandle {
  // The plugin's own format.
  uint8_t bytes[ANYCCL_IPC_HANDLE_BYTES];
} AnycclIpcHandle;

// Device memory that other devices of the same plugin and host can read and write.
typedef struct AnycclIpcTable {
  // Sets `reaches` to one if this device can attach memory of the device with that `id`.
  AnycclStatus (*reaches)(void *context, const struct AnycclText *id, uint32_t *reaches);
  // Allocates memory on this device for others to attach.
  AnycclStatus (*share)(void *context,
                        uint64_t bytes,
                        uint64_t *address,
                        struct AnycclIpcHandle *handle);
  // Attaches memory that a rank in this process or another has shared, and not yet released.
  AnycclStatus (*attach)(void *context, const struct AnycclIpcHandle *handle, uint64_t *address);
  // Undoes one `share` or `attach`, and may wait for device work. The memory stays valid for
  // whoever in this process still has it attached. Other processes have finished with it, unless
  // their communicator has failed.
  AnycclStatus (*release)(void *context, uint64_t address);
} AnycclIpcTable;

// Device memory that other drivers, such as a network card's, can reach.
typedef struct AnycclDmaBufTable {
  // Exports a range within one allocation of device memory, which may be the application's. It
  // starts `offset` bytes into the dma-buf. The caller closes `descriptor`.
  AnycclStatus (*export_range)(void *context,
                               uint64_t address,
                               uint64_t bytes,
                               int32_t *descriptor,
                               uint64_t *offset);
} AnycclDmaBufTable;

// A function of the core's to call once, on any thread. It does not call the plugin.
typedef struct AnycclCallback {
  // The function.
  void (*function)(void *data);
  // Its argument.
  void *data;
} AnycclCallback;

// Support for streams whose work is being captured into a graph, to be replayed later.
//
// With this table, `launch`, `event_record` and `event_wait` can be captured, and no function of
// the plugin disturbs a capture on another stream or thread.
typedef struct AnycclGraphTable {
  // A number that identifies the capture that `stream` is in, or zero.
  AnycclStatus (*capture_id)(void *context, AnycclStream stream, uint64_t *id);
  // Has `release` called once the graph that `stream` is captured into can never run again.
  // On failure it is never called.
  AnycclStatus (*retain)(void *context, AnycclStream stream, struct AnycclCallback release);
  // Captures an `event_record` that takes effect, for work outside the graph, at each replay.
  AnycclStatus (*record_on_replay)(void *context, AnycclEvent event, AnycclStream stream);
  // Captures an `event_wait` for the event as it is recorded when a replay is launched.
  AnycclStatus (*wait_on_replay)(void *context, AnycclEvent event, AnycclStream stream);
} AnycclGraphTable;

// What every device plugin provides.
//
// Any thread may call any function, several at once. Calls leave the thread's current device as
// it was. The four operations only enqueue: they run in stream order, each seeing all that the
// earlier ones wrote. Only `close`, `free`, `unmap_host` and `stream_synchronize` may wait for
// device work, since other streams may be waiting for a peer.
typedef struct AnycclDeviceTable {
  // Counts the devices. `STATUS_UNAVAILABLE` says why there are none.
  AnycclStatus (*count)(uint32_t *count);
  // The calling thread's device, if the application uses this plugin's runtime, else
  // `RUNTIME_LOADED` or `RUNTIME_UNUSED`. It must not load or start the runtime.
  AnycclStatus (*current)(int32_t *ordinal);
  // Opens a device, and loads every kernel that will be needed.
  AnycclStatus (*open)(const struct AnycclHostTable *host, uint32_t ordinal, void **context);
  // Closes a device whose work is done and whose memory, streams and events are released.
  void (*close)(void *context);
  // Describes the device.
  AnycclStatus (*properties)(void *context, struct AnycclDeviceProperties *properties);
  // Makes this the calling thread's current device, as the runtime understands it.
  AnycclStatus (*make_current)(void *context);
  // Allocates `bytes`, which is not zero.
  AnycclStatus (*alloc)(void *context,
                        AnycclMemoryKind kind,
                        uint64_t bytes,
                        struct AnycclAllocation *allocation);
  // Frees an allocation that no work uses.
  AnycclStatus (*free)(void *context,
                       AnycclMemoryKind kind,
                       const struct AnycclAllocation *allocation);
  // Makes whole pages of host memory as reachable as `MemoryKind::Host`.
  AnycclStatus (*map_host)(void *context, void *host, uint64_t bytes, uint64_t *device);
  // Undoes `map_host`.
  AnycclStatus (*unmap_host)(void *context, void *host);
  // Makes a stream that is not ordered against any other, the default stream included.
  AnycclStatus (*stream_create)(void *context, AnycclStream *stream);
  // Destroys a stream whose work is done.
  AnycclStatus (*stream_destroy)(void *context, AnycclStream stream);
  // Waits for all work in a stream.
  AnycclStatus (*stream_synchronize)(void *context, AnycclStream stream);
  // Makes an event, which counts as reached until it is recorded.
  AnycclStatus (*event_create)(void *context, AnycclEvent *event);
  // Destroys an event. Waits for it that are already enqueued still hold.
  AnycclStatus (*event_destroy)(void *context, AnycclEvent event);
  // Moves the event to the present end of a stream.
  AnycclStatus (*event_record)(void *context, AnycclEvent event, AnycclStream stream);
  // `STATUS_OK` once the event is reached, and `STATUS_WOULD_BLOCK` before.
  AnycclStatus (*event_query)(void *context, AnycclEvent event);
  // Makes later work in a stream wait for the event as it is now recorded.
  AnycclStatus (*event_wait)(void *context, AnycclEvent event, AnycclStream stream);
  // Copies between ranges that do not overlap. Either may also be ordinary host memory, which
  // the caller keeps until the stream has passed the copy; the call may then wait.
  AnycclStatus (*copy)(void *context,
                       AnycclStream stream,
                       uint64_t destination,
                       uint64_t source,
                       uint64_t bytes);
  // Reduces.
  AnycclStatus (*reduce)(void *context, AnycclStream stream, const struct AnycclReduction *reduction);
  // Stores flags in order. Whoever sees one also sees all that the stream wrote before it.
  AnycclStatus (*write_flags)(void *context,
                              AnycclStream stream,
                              const struct AnycclFlag *flags,
                              size_t count);
  // Holds the stream until each flag in turn is at least its value. Later work sees all that
  // was written before those flags.
  AnycclStatus (*wait_flags)(void *context,
                             AnycclStream stream,
                             const struct AnycclFlag *flags,
                             size_t count);
  // Optional.
  const struct AnycclVendorTable *vendor;
  // Optional.
  const struct AnycclFusedTable *fused;
  // Optional.
  const struct AnycclIpcTable *ipc;
  // Optional.
  const struct AnycclDmaBufTable *dma_buf;
  // Optional, and only with `fused`.
  const struct AnycclGraphTable *graphs;
} AnycclDeviceTable;

// One way into a network, such as a NIC. Speeds are estimates.
//
// `name` must not be empty, and `streams` and `speed` must not be zero. The rest may be.
typedef struct AnycclPortProperties {
  // The name, for people.
  struct AnycclText name;
  // The PCI address, such as `0000:3b:00.0`, or empty.
  struct AnycclText pci_address;
  // Two ports can connect only if their domains are equal.
  struct AnycclText domain;
  // `PORT_*` bits.
  uint32_t flags;
  // How many busy connections it takes to reach `speed` in one direction.
  uint32_t streams;
  // How many threads are worth driving this host's connections, over all of its ranks.
  uint32_t threads;
  // Nanoseconds that a small message takes one way.
  uint32_t latency_ns;
  // Bytes a second in each direction.
  uint64_t speed;
} AnycclPortProperties;

// What the ranks of one communicator, and nobody else, give to `listen` and `connect`.
//
// A plugin may ignore the key. The core still refuses a stranger's greeting, but only a plugin
// that proves the key by a challenge can refuse a copy of a real one.
typedef struct AnycclCredentials {
  // A secret that must never be sent or logged.
  uint8_t key[ANYCCL_KEY_BYTES];
  // `CREDENTIALS_*` bits.
  uint32_t flags;
} AnycclCredentials;

// Where a listener can be reached. The core hands it to the other ranks.
typedef struct AnycclAddress {
  // The plugin's own format.
  uint8_t bytes[ANYCCL_ADDRESS_BYTES];
} AnycclAddress;

// What the connecting end tells the accepting end. The core authenticates it.
typedef struct AnycclGreeting {
  // The core's own format.
  uint8_t bytes[ANYCCL_GREETING_BYTES];
} AnycclGreeting;

// A finished send or receive.
typedef struct AnycclCompletion {
  // The tag that the sender gave.
  uint64_t tag;
  // The length of the message.
  uint64_t bytes;
} AnycclCompletion;

// Something to sleep on, as `poll` takes it.
typedef struct AnycclWakeup {
  // A file descriptor that the connection owns, or -1 if the connection must be polled.
  int32_t descriptor;
  // The `POLL*` events after which `test` may find more to do.
  int16_t events;
} AnycclWakeup;

// Reliable, ordered messages. Sends and receives match, and complete, in the order of posting.
//
// A connection takes at least `LINK_SLOTS` pending operations; past its limit `isend` and `irecv`
// return `STATUS_WOULD_BLOCK`. The work may be done inside `test`, by the calling thread.
typedef struct AnycclMessageTable {
  // One if `isend` and `irecv` take any host memory with a null region, else zero.
  uint32_t takes_unregistered;
  // Prepares host memory for the connection's transfers.
  AnycclStatus (*register_memory)(void *context,
                                  void *connection,
                                  void *data,
                                  uint64_t bytes,
                                  void **region);
  // Frees a region, after its connection is disconnected or has nothing pending.
  void (*deregister_memory)(void *context, void *region);
  // Posts a message. Completion means that the buffer may be reused.
  AnycclStatus (*isend)(void *context,
                        void *connection,
                        const void *data,
                        uint64_t bytes,
                        void *region,
                        uint64_t tag);
  // Posts a buffer for the next message. A longer message fails the connection with
  // `STATUS_INVALID`. Bytes of the buffer past the message's length are undefined afterwards.
  AnycclStatus (*irecv)(void *context, void *connection, void *data, uint64_t capacity, void *region);
  // Advances the connection, and reports up to `capacity` completions, oldest first. A failure
  // is reported after all that completed before it, and is final. Completions that come with a
  // failure are discarded, so return them with `STATUS_OK`, and fail in the next call. With
  // nothing to report, set `count` to zero and return `STATUS_OK` or `STATUS_WOULD_BLOCK`.
  AnycclStatus (*test)(void *context,
                       void *connection,
                       struct AnycclCompletion *completions,
                       size_t capacity,
                       size_t *count);
  // `STATUS_WOULD_BLOCK` while completed sends are still on this host, where a `disconnect`
  // might lose them.
  AnycclStatus (*drained)(void *context, void *connection);
  // Says what to sleep on after a `test` that completed nothing.
  AnycclStatus (*wakeup)(void *context, void *connection, struct AnycclWakeup *wakeup);
} AnycclMessageTable;

// Memory that both ends of a connection see.
typedef struct AnycclMappingTable {
  // Gives the connection's one mapping: `bytes` of zeroed, page-aligned memory, the same size
  // at both ends. The connecting end does not wait for the other; the accepting end gets
  // `STATUS_WOULD_BLOCK` until it can have it, even if the connecting end has gone since.
  AnycclStatus (*map)(void *context, void *connection, uint64_t bytes, void **memory);
} AnycclMappingTable;

// A range of a device's memory, which the host cannot read or write.
typedef struct AnycclDeviceRange {
  // Its address on the device, which `isend` and `irecv` are then given.
  uint64_t address;
  // Its size.
  uint64_t bytes;
  // How far into the dma-buf it starts.
  uint64_t offset;
  // A dma-buf that holds it, which the caller closes after the call. With -1 the plugin
  // registers the address itself, which takes a peer-memory driver.
  int32_t dma_buf;
} AnycclDeviceRange;

// Messages that leave from, and arrive in, a device's memory.
//
// Each end decides for itself: the other end's buffers may be host memory.
typedef struct AnycclDirectTable {
  // Like `register_memory`. A failure leaves the connection usable, and the core tries the next
  // way: a dma-buf first, then the address alone, and then host memory. It offers the
  // port no more device memory then, unless the last refusal was `STATUS_INVALID`.
  AnycclStatus (*register_device)(void *context,
                                  void *connection,
                                  const struct AnycclDeviceRange *range,
                                  void **region);
  // Makes the receives that had completed before its first call visible to the device. `data`
  // and `bytes`, which is not zero, are the last such message in device memory. While it returns
  // `STATUS_WOULD_BLOCK` the core repeats the call, and may use the connection in between.
  AnycclStatus (*flush)(void *context, void *connection, void *data, uint64_t bytes, void *region);
} AnycclDirectTable;

// What every net plugin provides: connections. It must also have `messages` or `mapping`.
//
// A connection carries data one way, from the end that connected to the end that accepted. The
// life cycle is `open`, `listen`, then `connect` and `established` at one end and `accept` at the
// other, then data, `disconnect`, `unlisten` and `close`.
//
// No function blocks, and none calls a GPU runtime. Any thread may call any function, but only one
// at a time uses a given listener or connection. Structures that a function is lent, such as an
// address or credentials, are valid only during the call.
//
// A plugin raises no `SIGPIPE`, which would end the program: send with `MSG_NOSIGNAL`.
typedef struct AnycclNetTable {
  // Finds the ports. `STATUS_UNAVAILABLE` says why there are none.
  AnycclStatus (*open)(const struct AnycclHostTable *host, void **context);
  // Closes a context that has no listeners or connections left.
  void (*close)(void *context);
  // Counts the ports, which are numbered best first.
  AnycclStatus (*port_count)(void *context, uint32_t *count);
  // Describes a port.
  AnycclStatus (*port_properties)(void *context,
                                  uint32_t port,
                                  struct AnycclPortProperties *properties);
  // Starts to listen, for any number of connections.
  AnycclStatus (*listen)(void *context,
                         uint32_t port,
                         const struct AnycclCredentials *credentials,
                         struct AnycclAddress *address,
                         void **listener);
  // Stops listening. Accepted connections live on.
  void (*unlisten)(void *context, void *listener);
  // Starts to connect.
  AnycclStatus (*connect)(void *context,
                          uint32_t port,
                          const struct AnycclCredentials *credentials,
                          const struct AnycclAddress *address,
                          const struct AnycclGreeting *greeting,
                          void **connection);
  // Advances a `connect`: `STATUS_WOULD_BLOCK` until the connection can be used. If the network
  // allows, that is before the other end accepts.
  AnycclStatus (*established)(void *context, void *connection);
  // Takes a connection whose greeting has arrived, or returns `STATUS_WOULD_BLOCK`. One that
  // stays silent or breaks off does not hold up the others, and is not an error.
  AnycclStatus (*accept)(void *context,
                         void *listener,
                         struct AnycclGreeting *greeting,
                         void **connection);
  // Cancels what is pending and frees the connection. On return the plugin touches none of its
  // buffers, and its mapping is gone. Sends that have `drained` are still delivered.
  void (*disconnect)(void *context, void *connection);
  // Optional.
  const struct AnycclMessageTable *messages;
  // Optional. The core prefers it to `messages`.
  const struct AnycclMappingTable *mapping;
  // Optional, and only with `messages`.
  const struct AnycclDirectTable *direct;
} AnycclNetTable;

// What a plugin file provides.
//
// `libanyccl_NAME.so` exports `const AnycclPlugin *anyccl_plugin_NAME(uint32_t level)`, with any
// `-` in the symbol written as `_`. It gets the core's highest level, and returns static tables of
// the highest level that both know, or null if there is none. It must not touch any hardware.
typedef struct AnycclPlugin {
  // The level of these tables.
  uint32_t level;
  // The plugin's own version, for people.
  const char *version;
  // Why this thread's last failed call failed. Valid until the thread next calls the plugin.
  const char *(*last_error)(void);
  // Null unless this is a device plugin.
  const struct AnycclDeviceTable *device;
  // Null unless this is a net plugin.
  const struct AnycclNetTable *net;
} AnycclPlugin;

// The descriptor of one chunk in a link. It fills two cache lines.
typedef struct AnycclSlot {
  // The chunk's position in the link, plus one. Storing it publishes the slot and its payload.
  uint64_t stamp;
  // The call's signature (30 bits) times 2^32, plus the payload's length in bytes.
  uint64_t tag;
  // `FLAG_RELEASED - 1 - tag`. With it, two waits for "at least" test the tag for equality.
  uint64_t complement;
  // Zero, unless the payload lies at this address instead. A device is lent one only as
  // `OPERAND_LENT` says.
  uint64_t lent;
  // The payload, if it has at most `INLINE_BYTES`.
  uint8_t tiny[ANYCCL_INLINE_BYTES];
} AnycclSlot;

// The host-visible part of a link: a one-way ring of slots between a producer and a consumer.
//
// Chunk `n`, counted from zero over the link's life, uses slot `n % LINK_SLOTS`. Its payload lies
// in the slot if it is tiny, and otherwise at `payload + (n % LINK_SLOTS) * slot_bytes`.
//
// - The producer waits for `freed + LINK_SLOTS > n`, writes the payload, `tag` and `complement`,
//   and then stores `stamp = n + 1` with release ordering at system scope.
// - The consumer waits for `stamp >= n + 1` with acquire ordering, checks `tag`, reads the
//   payload, which it may overwrite, and then stores `freed = n + 1` with release ordering.
//
// An executor takes its first position from `posted` or `consumed`, and leaves them up to date, so
// that any executor can follow it, and a replayed graph needs no host call.
typedef struct AnycclLinkControl {
  // The ring.
  struct AnycclSlot slots[ANYCCL_LINK_SLOTS];
  // How many chunks the producer has published. Only the producer reads it, so it may lag
  // until the end of the lane.
  uint64_t posted;
  // Gives `posted` cache lines of its own.
  uint64_t after_posted[15];
  // How many chunks the consumer has finished with.
  uint64_t freed;
  // The same as `freed`, but read only by the consumer, since an abort raises `freed`.
  uint64_t consumed;
  // Gives those two cache lines of their own.
  uint64_t after_consumed[14];
  // For diagnosis: a fused producer that has waited long for chunk `n`'s slot stores `n + 1`.
  uint64_t producer_wants;
  // For diagnosis: a fused consumer that has waited long for chunk `n` stores `n + 1`.
  uint64_t consumer_wants;
  // Not zero while the producer's chunks can be trusted. A stream whose waits are released runs
  // on and publishes garbage, so the core clears this first.
  uint64_t intact;
  // Pads the structure to whole pairs of cache lines.
  uint64_t after_intact[13];
} AnycclLinkControl;

// The host-visible words through which a communicator's lanes are stopped, and report a fault.
typedef struct AnycclHealth {
  // Not zero: every lane of the communicator must end at once, and publish nothing more.
  // A waiting lane polls it.
  uint32_t abort;
  // Set to one by an executor that found a tag other than the one it expected, or a guarded
  // link that is not intact. It leaves that slot as it is, publishes nothing from it,
  // stores `wrong_link` and `expected_tag`, then this, and then sets `abort`.
  uint32_t mismatch;
  // The `control` address of the link that holds the wrong tag.
  uint64_t wrong_link;
  // The tag that the executor expected.
  uint64_t expected_tag;
} AnycclHealth;

// Gives an optional table that no level has, or null.
//
// A plugin may export it as `anyccl_extension_NAME`. The core asks for each table by its name and
// version, and does without one that it does not get. A table is static, starts with its own size
// in bytes, and never changes once its version is released. It must not touch any hardware.
typedef const void *(*AnycclExtensionEntry)(const char *name, uint32_t version);

// The extension `addresses`, version 1: lets a rank on the host refuse a device's memory.
typedef struct AnycclAddressTable {
  // The size of this table.
  size_t bytes;
  // Gives one if the address is in the memory of any of the plugin's devices, whoever allocated
  // it, and the host is not meant to use it. Else zero. It must not load or start the runtime.
  uint32_t (*is_device_memory)(uint64_t address);
} AnycclAddressTable;

// The extension `float8`, version 1: the 8-bit floats of the device's vendor.
typedef struct AnycclFloat8Table {
  // The size of this table.
  size_t bytes;
  // Has `F8E4M3` and `F8E5M2` mean, for this context alone, what they do in the vendor's own
  // collective library, and gives that `FLOAT8_*` format. It is called before any work.
  AnycclStatus (*use_native)(void *context, uint32_t *format);
} AnycclFloat8Table;

// The extension `features`, version 1: what a device does beyond level 1.
typedef struct AnycclFeatureTable {
  // The size of this table.
  size_t bytes;
  // `FEATURE_*` bits. The core ignores those that it does not know.
  uint64_t flags;
} AnycclFeatureTable;

// One option that a plugin reads from `HostTable::settings`.
typedef struct AnycclOptionEntry {
  // Its name, of lower-case letters, digits and `_`.
  const char *name;
  // An `OPTION_*` kind. One that anyccl does not know counts as text.
  uint32_t kind;
  // What it does, and what happens if it is unset, on one line.
  const char *description;
  // The values of an `OPTION_CHOICE`, separated by commas. Null for the other kinds.
  const char *choices;
  // The variable `NCCL_*` that gives its value if the user has not set the option. May be null.
  const char *variable;
} AnycclOptionEntry;

// The extension `options`, version 1: what users can set for a plugin, and when anyccl picks it.
//
// anyccl puts the options in the schema of the settings file, warns of options that are not among
// them, and fills them in from NCCL's variables. A plugin without this table gets whatever options
// the user gives it, unchecked, and has no alias and no role. All text is static and in UTF-8.
typedef struct AnycclOptionTable {
  // The size of this table.
  size_t bytes;
  // The options, but for those that `HostTable` gives every net plugin. May be null if empty.
  const struct AnycclOptionEntry *options;
  // How many `options` there are.
  size_t option_count;
  // Other names by which `NCCL_NET` selects this net plugin, separated by commas. May be null.
  const char *aliases;
  // `ROLE_*` bits. anyccl ignores those that it does not know.
  uint32_t roles;
} AnycclOptionTable;

// What a NIC's access to a device's memory takes.
typedef struct AnycclBusProperties {
  // `BUS_*` bits. The core ignores those that it does not know.
  uint32_t flags;
  // Zero, or the host address of a 32-bit register that lives as long as the context. Any thread
  // stores one to it before a NIC reads what the device has written, and after a NIC has written.
  uint64_t flush_register;
} AnycclBusProperties;

// The extension `bus`, version 1: how a device is joined to other devices and to NICs. Without it,
// `IpcTable::reaches` alone says which peers it uses, at any distance.
typedef struct AnycclBusTable {
  // The size of this table.
  size_t bytes;
  // Gives the `PEER_LINK_*` to another device of this plugin and host, by its `id`. That device
  // may be hidden from this process. The core tries to attach its memory before relying on it.
  AnycclStatus (*peer_link)(void *context, const struct AnycclText *id, uint32_t *link);
  // Describes the device's side of the bus.
  AnycclStatus (*describe)(void *context, struct AnycclBusProperties *properties);
} AnycclBusTable;

// The extension `fence`, version 1: a net plugin with `direct` can flush for a device that has
// `BUS_FLUSHES_BY_WRITE`.
typedef struct AnycclFenceTable {
  // The size of this table.
  size_t bytes;
  // Lends the accepting end some memory of its device, until it disconnects. Each `flush` then
  // writes there with strict ordering, and reads that back. It is called once, after a
  // `register_device`, and a failure leaves the connection usable.
  AnycclStatus (*lend)(void *context, void *connection, const struct AnycclDeviceRange *range);
} AnycclFenceTable;

// The way that a connection takes.
typedef struct AnycclPathProperties {
  // The port by which it leaves this host, or `NO_PORT`.
  uint32_t port;
  // Nanoseconds there and back, or zero if that is not known.
  uint32_t round_trip_ns;
  // The bytes a second that it can carry, as far as its traffic shows, or zero if that is not known. The core asks
  // about once for each MiB, to decide on compression.
  uint64_t speed;
} AnycclPathProperties;

// The extension `paths`, version 1: a listener of a net plugin with `messages` can be reached at
// every port of its host, and the core chooses for each connection.
//
// With it the core finds out which ports reach which, measures them, and stripes over them. It also
// takes the plugin to reach a host through the relay where no port does.
typedef struct AnycclPathTable {
  // The size of this table.
  size_t bytes;
  // Gives an address that leads to the listener through `port`, with these `PATH_*` flags.
  AnycclStatus (*address_at)(void *context,
                             void *listener,
                             uint32_t port,
                             uint32_t flags,
                             struct AnycclAddress *address);
  // Has the connecting end move to another address of the same listener, as soon as it can and
  // with no message lost or repeated.
  AnycclStatus (*steer)(void *context, void *connection, const struct AnycclAddress *address);
  // Describes the connecting end, once it is established.
  AnycclStatus (*describe)(void *context, void *connection, struct AnycclPathProperties *properties);
} AnycclPathTable;

// How one launch differs from the submission that was prepared.
typedef struct AnycclLaunchArguments {
  // What is added to the addresses in each buffer, modulo 2 to the 64. Two operands then overlap
  // only as they did in the submission.
  uint64_t shifts[2];
  // The signature of every loop.
  uint32_t signature;
} AnycclLaunchArguments;

// The extension `prepared`, version 1: a submission that the plugin translates once, and then
// launches for many calls with other buffers.
typedef struct AnycclPreparedTable {
  // The size of this table.
  size_t bytes;
  // Translates a submission, and enqueues nothing. `buffers` has a byte for each operand: the
  // index in `LaunchArguments::shifts` of the buffer that it lies in, or `NO_BUFFER`.
  AnycclStatus (*prepare)(void *context,
                          const struct AnycclSubmission *submission,
                          const uint8_t *buffers,
                          void **prepared);
  // Like `FusedTable::launch`, in a stream that is not being captured. One thread at a time uses
  // `prepared`, and may launch it again or release it as soon as this returns.
  AnycclStatus (*launch)(void *context,
                         AnycclStream stream,
                         void *prepared,
                         const struct AnycclLaunchArguments *arguments);
  // Frees what `prepare` gave, perhaps after its context has closed. It must not call the
  // runtime, since a graph's release may call it.
  void (*release)(void *prepared);
} AnycclPreparedTable;

// The extension `regions`, version 1: the application's registered buffers may be a connection's
// regions.
//
// It promises that a region can be registered and deregistered while the connection has operations
// pending in others.
typedef struct AnycclRegionTable {
  // The size of this table.
  size_t bytes;
} AnycclRegionTable;

// What a runtime knows of a range of the application's memory.
typedef struct AnycclMemoryProperties {
  // The same for as long as the allocation lives, and another for a later one at its address.
  uint64_t allocation;
  // `MEMORY_*` bits. The core ignores those that it does not know.
  uint32_t flags;
} AnycclMemoryProperties;

// The extension `registration`, version 1: calls use the application's registered buffers in place
// of a link's ring. It promises that the fused executor keeps the contracts of `OPERAND_LENT` and
// `FEATURE_HOLDS`. Neither function waits for the device, or leaves anything to release.
typedef struct AnycclRegistrationTable {
  // The size of this table.
  size_t bytes;
  // Describes a range that is not empty. It fails unless that lies within one allocation in this
  // device's own memory.
  AnycclStatus (*identify)(void *context,
                           uint64_t address,
                           uint64_t bytes,
                           struct AnycclMemoryProperties *properties);
  // Names the allocation that holds an identified address, for `IpcTable::attach` in another
  // process. The address lies `offset` bytes into what that gives. Success also means that a
  // device of this process can read it, once that has attached any memory of this one.
  AnycclStatus (*export_memory)(void *context,
                                uint64_t address,
                                struct AnycclIpcHandle *handle,
                                uint64_t *offset);
} AnycclRegistrationTable;

// Memory that may move between the runs of a launch. It applies to each link end whose `control`
// is `address`, and to each local operand whose `address` is in the range. No two ranges overlap.
typedef struct AnycclRelocation {
  // Where the range starts.
  uint64_t address;
  // Its size.
  uint64_t bytes;
  // The address of its `Forwarding`, in device memory. A multiple of 8.
  uint64_t forwarding;
  // The range has moved only if the `Forwarding` holds this key. Until then, that may hold anything.
  uint64_t key;
} AnycclRelocation;

// The extension `relocation`, version 1: launches that find links and scratch memory again after
// these have moved. With it, a graph outlasts the suspension of its communicator.
typedef struct AnycclRelocationTable {
  // The size of this table.
  size_t bytes;
  // Like `FusedTable::launch`. Each run first reads the `Forwarding` of every relocation that
  // applies to it. There are `count` relocations, in the order of their addresses.
  AnycclStatus (*launch)(void *context,
                         AnycclStream stream,
                         const struct AnycclSubmission *submission,
                         const struct AnycclRelocation *relocations,
                         size_t count);
} AnycclRelocationTable;

// Says where memory has moved. It changes only while no launch that reads it runs.
typedef struct AnycclForwarding {
  // See `Relocation::key`.
  uint64_t key;
  // Where the range starts now. Zero means that it is gone: the lanes that need it then take no
  // step, and report a fault as with `END_HOLDS`, with a `wrong_link` of zero. Other lanes of the
  // launch may do the same.
  uint64_t address;
  // For a link end, its `payload` now.
  uint64_t payload;
} AnycclForwarding;

// The extension `vendor_suspension`, version 1: has the vendor's library give its memory back.
//
// Both functions take what `VendorTable::join` gave. All of its ranks call them, with no work
// enqueued, on a thread whose current device is theirs. `abort` ends their wait for a peer.
typedef struct AnycclVendorSuspensionTable {
  // The size of this table.
  size_t bytes;
  // Frees what the communicator can do without until `resume`. `STATUS_UNSUPPORTED` means that
  // the library cannot, and that nothing has changed.
  AnycclStatus (*suspend)(void *communicator);
  // Undoes a `suspend` that has succeeded. Graphs that were captured before work again.
  AnycclStatus (*resume)(void *communicator);
} AnycclVendorSuspensionTable;

// The extension `one_sided`, version 1: a stream makes copies that the core chooses only when the
// stream has reached them. A host device needs none.
typedef struct AnycclOneSidedTable {
  // The size of this table.
  size_t bytes;
  // Enqueues a call that serves the `Mailbox` at `mailbox`, and that can be captured. It polls
  // `abort` in the `Health` at `health` before each command and while it waits. Once that is
  // set, it ends and runs no further command.
  AnycclStatus (*serve)(void *context,
                        AnycclStream stream,
                        uint64_t mailbox,
                        uint64_t health,
                        uint64_t ticket);
} AnycclOneSidedTable;

// A copy between ranges that do not overlap, of any alignment. One of no bytes ends the call.
typedef struct AnycclCommand {
  // A device address.
  uint64_t destination;
  // A device address.
  uint64_t source;
  // The length.
  uint64_t bytes;
} AnycclCommand;

// Host memory through which the core tells a running call what to copy. Only one call at a time
// uses it. Command `n`, counted from zero over its life, is `commands[n % MAILBOX_COMMANDS]`.
//
// - A call begins at `n = done`. It stores `ticket`, and then `started = n + 1`.
// - It waits for `posted > n`, runs the command, stores `done = n + 1`, and goes on with the next.
//
// Counters are stored with release and loaded with acquire ordering, at system scope. They are all
// of its state, so a replayed graph needs no host call.
typedef struct AnycclMailbox {
  // How many commands the core has published.
  uint64_t posted;
  // The ring.
  struct AnycclCommand commands[ANYCCL_MAILBOX_COMMANDS];
  // Gives the device's words cache lines of their own.
  uint64_t after_commands[3];
  // Names the call that has begun last.
  uint64_t ticket;
  // The position of that call's first command, plus one.
  uint64_t started;
  // How many commands have run.
  uint64_t done;
} AnycclMailbox;

// The extension `resends`, version 1: a net plugin with `messages` tells how much it has had to
// send again. The core only shows that to users.
typedef struct AnycclResendTable {
  // The size of this table.
  size_t bytes;
  // Gives the bytes that the connecting end has sent again since it was established, as far as
  // the plugin knows. The number never falls. The core asks about once a second.
  AnycclStatus (*resent_bytes)(void *context, void *connection, uint64_t *bytes);
} AnycclResendTable;

// What a device lacks. All zeros mean nothing.
typedef struct AnycclDeviceLimits {
  // The bit `1 << t` is set for each float `DataType` `t` that `reduce` refuses with
  // `STATUS_UNSUPPORTED`. The core has the processor do those reductions. It must be zero with
  // `DEVICE_IS_HOST` or a `FusedTable`.
  uint64_t lacking_types;
  // `LIMIT_*` bits.
  uint32_t flags;
  // How many streams can have unfinished work at once, each going on whatever the others wait
  // for. The core keeps each group of calls within it. It is two or more, or zero for no limit.
  uint32_t waiting_streams;
} AnycclDeviceLimits;

// The extension `limits`, version 1: what a device lacks of level 1. The core works round it.
typedef struct AnycclLimitTable {
  // The size of this table.
  size_t bytes;
  // Describes an open device. The answer never changes.
  AnycclStatus (*describe)(void *context, struct AnycclDeviceLimits *limits);
} AnycclLimitTable;

// Estimates in nanoseconds, each below a second. For a zero the core takes that of a data-centre
// GPU.
typedef struct AnycclDeviceCosts {
  // From a call until an idle stream starts its work.
  uint32_t launch_ns;
  // A `copy` or `reduce` of a few bytes, among many in a stream.
  uint32_t work_ns;
  // A `write_flags`, or a `wait_flags` whose flags are set, among many in a stream.
  uint32_t flags_ns;
  // A step of a few bytes in the fused executor.
  uint32_t fused_step_ns;
  // With `DEVICE_IS_TIME_SLICED`, a switch from one process to another.
  uint32_t switch_ns;
} AnycclDeviceCosts;

// The extension `costs`, version 1: what a device's operations take, from which the planner
// chooses algorithms and sizes chunks.
typedef struct AnycclCostTable {
  // The size of this table.
  size_t bytes;
  // Describes an open device. Like devices must give like answers on every run, since a plan
  // decides the bits of a sum. So look the numbers up, and do not measure them.
  AnycclStatus (*describe)(void *context, struct AnycclDeviceCosts *costs);
} AnycclCostTable;

// The extension `context`, version 1: for a runtime whose memory and streams belong to a context
// that the application has made, and that no thread has as its current one.
typedef struct AnycclContextTable {
  // The size of this table.
  size_t bytes;
  // Like `DeviceTable::open`, within `native`: the runtime's own handle, such as a `cl_context`
  // or a pointer to a `sycl::context`. The plugin takes its own reference, and gives
  // `STATUS_INVALID` if the device is not in that context, or if the handle is null.
  AnycclStatus (*open)(const struct AnycclHostTable *host,
                       uint32_t ordinal,
                       void *native,
                       void **context);
} AnycclContextTable;

// The call did its work.
#define ANYCCL_STATUS_OK 0

// Nothing is wrong, but the work is not done yet. Call again.
#define ANYCCL_STATUS_WOULD_BLOCK 1

// An argument or option is wrong.
#define ANYCCL_STATUS_INVALID 2

// The plugin does not do this.
#define ANYCCL_STATUS_UNSUPPORTED 3

// The driver, library or hardware is absent.
#define ANYCCL_STATUS_UNAVAILABLE 4

// The other end closed the connection, or cannot be reached.
#define ANYCCL_STATUS_PEER_LOST 5

// The operating system or the device's runtime reported an error.
#define ANYCCL_STATUS_FAILED 6

// The plugin found a fault in itself.
#define ANYCCL_STATUS_INTERNAL 7

#endif  /* ANYCCL_PLUGIN_H */
