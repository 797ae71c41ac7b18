//! Host memory that a plugin is lent, and what it is filled with.

const PERIOD: usize = 251;

/// Whole pages. Once they are dropped, a plugin that still uses them crashes.
pub(crate) struct Pages {
    mapping: anyccl_process::Pages,
    pub bytes: usize,
}

impl Pages {
    pub fn new(bytes: usize) -> Self {
        let bytes = bytes.next_multiple_of(rustix::param::page_size());
        let mapping =
            anyccl_process::Pages::private(bytes as u64).expect("the suite has no memory");
        Self { mapping, bytes }
    }

    pub fn address(&self) -> u64 {
        self.mapping.extent().0
    }

    /// A part that the plugin has no right to use for now.
    pub fn part(&mut self, offset: usize, bytes: usize) -> &mut [u8] {
        assert!(offset + bytes <= self.bytes, "the check is too large");
        // SAFETY: the range lies in the mapping.
        unsafe { std::slice::from_raw_parts_mut((self.address() as *mut u8).add(offset), bytes) }
    }
}

/// Bytes below 251 that repeat at no power of two, and differ with the seed.
pub(crate) fn pattern(bytes: usize, seed: usize) -> Vec<u8> {
    let period = (0..PERIOD.min(bytes)).map(|index| ((index + seed) % PERIOD) as u8);
    let mut data = Vec::from_iter(period).repeat(bytes.div_ceil(PERIOD));
    data.truncate(bytes);
    data
}

/// Writes a `pattern` of any length without a copy of it.
pub(crate) fn fill(memory: &mut [u8], seed: usize) {
    let block = pattern(memory.len().min(PERIOD << 8), seed);
    for part in memory.chunks_mut(PERIOD << 8) {
        part.copy_from_slice(&block[..part.len()]);
    }
}

/// Says where memory first differs from a `pattern`, and how.
pub(crate) fn difference(memory: &[u8], seed: usize) -> Option<String> {
    let block = pattern(memory.len().min(PERIOD << 8), seed);
    let mut parts = memory.chunks(PERIOD << 8).enumerate();
    let (index, part) = parts.find(|(_, part)| **part != block[..part.len()])?;
    let within = part.iter().zip(&block).take_while(|(a, b)| a == b).count();
    let (at, length) = (index * (PERIOD << 8) + within, memory.len());
    let (found, expected) = (part[within], block[within]);
    Some(format!(
        "byte {at} of {length} is {found:#x}, not {expected:#x}"
    ))
}
