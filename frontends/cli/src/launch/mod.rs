//! Which ranks this process runs, on which devices, and how they find the others.

pub mod children;
mod placement;

pub use placement::{Choice, Placement};
