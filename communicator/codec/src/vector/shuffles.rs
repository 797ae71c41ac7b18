//! For instruction sets that can shuffle bytes, but not gather them by a mask.

/// For each mask of eight bytes: the shuffle that gathers them, and the one that spreads them again.
pub(super) static SHUFFLES: [[[u8; 8]; 256]; 2] = {
    // A shuffle gives zero for an index with the top bit.
    let mut tables = [[[0x80; 8]; 256]; 2];
    let mut index = 0;
    while index < 256 * 8 {
        let (mask, place) = (index / 8, index % 8);
        if mask >> place & 1 == 1 {
            let before = (mask & ((1usize << place) - 1)).count_ones();
            tables[0][mask][before as usize] = place as u8;
            tables[1][mask][place] = before as u8;
        }
        index += 1;
    }
    tables
};
