//! anyccl's settings.

pub mod document;
