//! What a running job shows of itself: each rank's counters, and whom the ranks wait for.
//!
//! | Module | Does |
//! |---|---|
//! | `meter` | Turns samples of a rank into its [`Counters`] |
//! | `flood` | Carries a question to all ranks of a communicator, and their answers back |
//! | `jobs` | Puts the [`Report`]s of processes together into a [`Status`] |
//! | `stragglers` | Finds the ranks that the others wait for |
//! | `text`, `prometheus`, `escape` | The formats, in which a user's names stay text |
//!
//! Nothing here does I/O or reads a clock.

#![forbid(unsafe_code)]

mod counters;
mod escape;
mod flood;
mod jobs;
mod meter;
mod prometheus;
mod status;
mod stragglers;
mod text;

pub use counters::{Counters, Joining, Member, Path, PeerWait, Report, State};
pub use escape::{printable, to_json};
pub use flood::{Answer, Flood, Question};
pub use meter::{Meter, PathKey};
pub use prometheus::prometheus;
pub use status::{Communicator, Evidence, Job, RankStatus, Status, Straggler, VERSION};
pub use text::{Detail, Text};
