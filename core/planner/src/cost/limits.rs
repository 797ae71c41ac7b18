//! The bounds on memory, lanes and chunks that plans keep to.

use anyccl_plugin_api::abi::{ANNEX_BYTES, LINK_SLOTS};

use crate::{Cluster, Executor, Rank, RouteKind};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

/// A rank's links and scratch for the algorithm that is fastest at large all-reduces.
pub const LARGE_MESSAGE_MEMORY: u64 = 66 * MIB;
/// The same for all other algorithms together. They serve smaller messages.
pub const OTHER_MEMORY: u64 = 60 * MIB;
/// Both hold for up to this many ranks. With more they grow in proportion...
pub const RANKS_AT_BASE_MEMORY: u64 = 8;
/// ...up to this many times.
pub const MOST_MEMORY_GROWTH: u64 = 3;
/// A rank's links for messages to and from all others, until slots reach their smallest.
pub const MESSAGE_MEMORY: u64 = 128 * MIB;

/// The numbers of channels that are tried. Ten channels of three roles fit 32 blocks.
const CHANNELS: [u32; 7] = [1, 2, 4, 8, 10, 16, 32];
/// The most lanes of one message.
pub const MESSAGE_LANES: u64 = 8;
/// A message gets no further lane for less than this.
pub const STRIPE_BYTES: u64 = 64 * KIB;
/// A host rank's call gets no further thread for fewer bytes than this on its links.
pub const THREAD_BYTES: u64 = 128 * KIB;
/// What a pipeline's pair gets for one slot of each lane, however many peers there are.
pub const PIPELINE_SHARE: u64 = 512 * KIB;
/// Ranks may be a pipeline's pair if their distance divides the job into no more stages than this.
pub const MOST_PIPELINE_STAGES: u32 = 16;
/// The slots for messages are no smaller on average, however many peers there are.
pub const SMALLEST_MESSAGE_SLOT: u64 = 16 * KIB;
/// Chunks are not made smaller than this for the sake of more channels or a shorter pipeline.
pub const SMALLEST_CHUNK: u64 = KIB;
/// A chunk takes no longer on its wire than this, or than a round trip. Acknowledgements and the
/// chunks of other phases queue behind it.
pub const LONGEST_CHUNK_SECONDS: f64 = 0.004;
/// A wire is slow if that leaves a chunk less than this.
pub const SLOW_CHUNK: u64 = 256 * KIB;
/// An algorithm gets no further channel that would make its slots smaller than this.
pub const SMALLEST_SHARED_SLOT: u64 = 8 * KIB;
/// Every slot takes one unit of 8-bit floats as `f32`.
pub const SMALLEST_SLOT: u64 = 512;
/// The slots of an algorithm for small messages are this many times smaller.
pub const LATENCY_SLOT_DIVISOR: u64 = 4;

/// The all-reduce for which links are sized.
pub const LARGE_MESSAGE: u64 = 256 * MIB;
/// Among many ranks, an algorithm that does not suit all-gather must be this many times faster at
/// it to get the most memory, since long all-gathers and reduce-scatters would go without.
pub const HANDICAP: f64 = 2.0;
/// The simplest way within this factor of the fastest is taken. More channels and smaller chunks
/// have small costs that the model leaves out.
pub const NEAR_ENOUGH: f64 = 1.025;

/// The numbers of channels that are tried on a cluster. Each rail gets equally many.
pub fn channels(cluster: &Cluster) -> impl Iterator<Item = u32> + use<> {
    let rails = cluster.rails.len().max(1) as u32;
    let striped = CHANNELS.into_iter().map(move |each| each * rails);
    let most = CHANNELS[CHANNELS.len() - 1];
    (1..rails.min(2)).chain(striped.filter(move |&each| each <= most))
}

/// The chunk size beyond which these ranks gain nothing. A stream pays driver calls for each
/// step and has a short queue; a kernel and a socket pay a few microseconds; a processor wants
/// the slots to stay in its cache.
pub fn largest_chunk(cluster: &Cluster, ranks: impl Iterator<Item = Rank>, job_size: u32) -> u64 {
    let wanted = |rank| match cluster.executor(rank) {
        Executor::Basic => 4 * MIB,
        Executor::Fused => MIB,
        Executor::Host => {
            let last = Rank(cluster.size() - 1);
            let other = if rank == Rank(0) { last } else { Rank(0) };
            let pumped = rank != other && cluster.route(rank, other).kind == RouteKind::Pumped;
            // A transport may keep copies of what is on its way, to each peer.
            match (pumped, job_size) {
                (true, ..=3) => 512 * KIB,
                (true, _) => 256 * KIB,
                (false, _) => 128 * KIB,
            }
        }
    };
    ranks.map(wanted).fold(SMALLEST_MESSAGE_SLOT, u64::max)
}

/// What each slot between two ranks leaves for the link's annex. Device memory is shared in large
/// blocks, of which an annex should not start another.
pub fn annex_share(cluster: &Cluster, a: Rank, b: Rank) -> u64 {
    u64::from(cluster.has_annex(a, b)) * u64::from(ANNEX_BYTES) / LINK_SLOTS as u64
}
