/// The process that made something. A forked child shares the parent's device files, so it must
/// leave such things alone: freeing its copy of a queue pair would destroy the parent's.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Owner(u32);

impl Owner {
    pub fn this_process() -> Self {
        Self(std::process::id())
    }

    pub fn is_this_process(self) -> bool {
        self.0 == std::process::id()
    }
}
