//! Which ranks this process runs, on which devices, and how they find the others.

pub mod children;
mod launcher;
mod placement;

pub use launcher::Launcher;
pub use placement::{Choice, Placement};
