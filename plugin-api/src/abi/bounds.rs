//! How much the core may ask of a plugin.
//!
//! The core never goes past a `MAX_*` bound. The others bound what a plugin must take of something
//! whose amount the application decides, and each says what the plugin may do past it.

/// The most flags in one call of `write_flags` or `wait_flags`.
pub const MAX_FLAGS: usize = 48;

/// The most streams that a communicator makes. The core makes one more for each context.
pub const MAX_STREAMS: usize = 67;

/// The most streams that wait at once for one call of a communicator, the caller's among them. Each
/// must advance, whatever the others wait for. A device with a fused executor needs only two, and
/// one with a `LimitTable` only as many as that says.
pub const MAX_WAITING_STREAMS: usize = 65;

/// The most events that a communicator makes. Each is recorded again while waits for it are pending.
pub const MAX_EVENTS: usize = 4;

/// How many operations a stream takes, while it waits, before a call may block. Each flag counts as
/// one, as does each copy, reduction, `event_record` and `event_wait`. Past this, a call may block
/// until earlier work in that stream has run, but must not fail.
pub const STREAM_DEPTH: usize = 256;

/// How many allocations of each kind, and how many ranges from `map_host`, a device's context keeps
/// at once, if memory lasts. Past this, it may return a failure, which fails the application's call.
pub const CONTEXT_ALLOCATIONS: usize = 2048;

/// The longest message of a net.
pub const MAX_MESSAGE_BYTES: u64 = 1 << 30;

/// How many connections a listener takes, all of which may start before it accepts any. Past this, a
/// net may return a failure, which fails the application's call.
pub const LISTENER_CONNECTIONS: usize = 256;
