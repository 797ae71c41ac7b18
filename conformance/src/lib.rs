//! The arithmetic that results are compared with, and stand-ins for tests. The rules that every
//! plugin must keep are in `anyccl-suite`.

pub mod graph;
pub mod hip;
pub mod manual;
pub mod program;
pub mod reference;
