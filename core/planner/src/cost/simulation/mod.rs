//! Times the real plans of all ranks, chunk by chunk, on the cost model's view of the hardware.

mod model;
mod run;

pub use model::Model;
