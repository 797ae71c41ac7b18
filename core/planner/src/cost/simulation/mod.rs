//! Times the real plans of all ranks, chunk by chunk, on the cost model's view of the hardware.

mod model;
mod run;

pub use model::Model;

impl Model {
    /// The time at which all lanes end, if the call stops after `most_rounds`. Lanes wait for
    /// chunks and free slots as they really do, and queue for all that they share.
    pub fn seconds(&self, most_rounds: u64) -> f64 {
        run::Run::time(self, most_rounds)
    }
}
