/// Text from UTF-8, or from UTF-16 of either byte order, with or without a byte order mark. Every
/// kind of line end becomes `\n`, and bytes that are not text become U+FFFD.
pub fn decode(bytes: &[u8]) -> String {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let (pairs, odd) = bytes.as_chunks();
        let units = pairs.iter().map(|&pair| unit(pair));
        // A shell's `>>` adds a line end of one byte.
        let odd = odd.iter().map(|&byte| byte.into());
        String::from_utf16_lossy(&units.chain(odd).collect::<Vec<_>>())
    };
    // Without a mark the first character tells, since it is ASCII in every file that we read.
    let text = match bytes {
        [0xff, 0xfe, ..] | [1..=255, 0, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=255, ..] => utf16(u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into_owned(),
    };
    let text = text.trim_start_matches('\u{feff}');
    text.replace("\r\n", "\n").replace('\r', "\n")
}
