//! Files as people save them give the same result, or a message with the line and cause.

use anyccl_plans::read_members;
use anyccl_settings::json;
use proptest::collection::vec;
use proptest::prelude::*;

const PLAIN: &str = r#"{"hosts": [{
  "name": "né", "count": 2,
  "devices": [{"plugin": "cpu"}],
  "ports": [{"transport": "tcp", "speed": 12.5, "local": false}]
}]}"#;

const LOOSE: &str = r#"// Two hosts.
{"Hosts": [{
  # The first group.
  "NAME": "né", count: "2", "cores": null, /* all */
  "devices": {'plugin': " CPU ", "ranks": 1.0},
  "ports": [{"transport": "TCP", "speed": "100 Gbit/s", "local": "No",},],
}]}"#;

fn refusal(bytes: impl AsRef<[u8]>) -> String {
    read_members(bytes.as_ref()).unwrap_err().to_string()
}

fn encodings(text: &str) -> Vec<Vec<u8>> {
    let mut all = Vec::new();
    for end in ["\n", "\r\n", "\r"] {
        let bare = text.replace('\n', end);
        let marked = format!("\u{feff}{bare}");
        all.push(marked.encode_utf16().flat_map(u16::to_le_bytes).collect());
        all.push(marked.encode_utf16().flat_map(u16::to_be_bytes).collect());
        all.extend([marked, bare].map(String::into_bytes));
    }
    all
}

#[test]
fn every_spelling_and_encoding_gives_the_same_ranks() {
    let expected = read_members(PLAIN.as_bytes()).unwrap();
    let last = &expected[1];
    let port = &expected[1].ports[0];
    assert_eq!((last.host.as_str(), port.speed), ("né-1", 12_500_000_000));
    let units = ["\"12500 MB/s\"", "\"100Gbps\"", "\"12.5\""].map(|u| PLAIN.replace("12.5", u));
    let latin_comment = [b"// caf\xe9\n", PLAIN.as_bytes()].concat();
    let others = units
        .map(String::into_bytes)
        .into_iter()
        .chain([latin_comment]);
    for bytes in encodings(LOOSE).into_iter().chain(others) {
        assert_eq!(read_members(&bytes).as_ref(), Ok(&expected));
    }
}

#[test]
fn an_error_has_its_line_in_every_encoding() {
    let cases = [
        (
            "\"speed\"",
            "\"sped\"",
            "line 4: hosts[0]: ports[0]: unknown key \"sped\"; the nearest known one is \"speed\"",
        ),
        (
            "\"count\": 2",
            "\"count\": 0",
            "line 2: hosts[0]: \"count\" is 0, but must be",
        ),
        (
            "\"count\": 2",
            "\"count\": \"1.000\"",
            "line 2: hosts[0]: \"count\" is 1.000, but must be a whole number",
        ),
        (
            "\"count\": 2",
            "\"Name\": 2",
            "line 2: the key \"Name\" is given twice",
        ),
        ("\"count\": 2,", "\"count\": 2", "line 2: expected comma"),
        (
            "\"plugin\": \"cpu\"",
            "",
            "line 3: hosts[0]: devices[0]: the key \"plugin\" is missing",
        ),
        (
            "\"cpu\"",
            "“cpu”",
            "line 3: unexpected token at column 26; use straight quotes",
        ),
        (
            "12.5",
            "\"100G\"",
            "line 4: hosts[0]: ports[0]: \"speed\" is 100G, but must be gigabytes",
        ),
        (
            "{\"hosts",
            "```\n{\"hosts",
            "line 1: unexpected token at column 1; remove the Markdown",
        ),
        ("12.5", "-1", "line 4: hosts[0]: ports[0]: \"speed\" is -1"),
    ];
    for (right, wrong, message) in cases {
        for bytes in encodings(&PLAIN.replace(right, wrong)) {
            let error = refusal(bytes);
            assert!(error.starts_with(message), "{error}");
        }
    }
    let error = refusal(b"{\n\"hosts\": \"caf\xe9\"}");
    assert!(error.starts_with("line 2: it has bytes that"), "{error}");
}

#[test]
fn utf16_without_a_byte_order_mark_is_refused_with_the_cure() {
    for order in [u16::to_le_bytes, u16::to_be_bytes] {
        for text in [PLAIN, LOOSE] {
            let error = refusal(Vec::from_iter(text.encode_utf16().flat_map(order)));
            assert!(error.contains("save the file as UTF-8"), "{error}");
        }
    }
}

#[test]
fn size_and_depth_have_exact_limits() {
    let nested = |levels| "[".repeat(levels) + "\"[[\"" + &"]".repeat(levels);
    assert!(json::read(nested(32).as_bytes(), |_| Ok(())).is_ok());
    for levels in [33, 400_000] {
        assert!(refusal(nested(levels)).contains("more than 32 levels"));
    }
    let mut bytes = PLAIN.as_bytes().to_vec();
    bytes.resize(1 << 20, b' ');
    assert!(read_members(&bytes).is_ok());
    bytes.push(b' ');
    assert!(refusal(bytes).contains("larger than 1 MiB"));
}

proptest! {
    #[test]
    fn a_damaged_file_gives_ranks_or_a_line_within_it(
        edits in vec((any::<prop::sample::Index>(), any::<u8>()), 1..4),
        encoding: prop::sample::Index,
    ) {
        let mut bytes = encoding.get(&encodings(LOOSE)).clone();
        for (place, byte) in edits {
            *place.get_mut(&mut bytes) = byte;
        }
        match read_members(&bytes) {
            Ok(members) => prop_assert!(!members.is_empty()),
            Err(error) => {
                let whole = error.cause.contains("empty");
                prop_assert!(error.line.map_or(whole, |line| line <= 10), "{}", error);
            }
        }
    }

    #[test]
    fn any_name_that_json_can_hold_is_read_back(name in "[^\\x00\u{fffd}]{0,12}") {
        let text = serde_json::json!({ "name": name }).to_string();
        for bytes in encodings(&text) {
            let read = json::read(&bytes, |top| Ok(top.require("name")?.scalar()?.to_owned()));
            prop_assert_eq!(read.as_deref(), Ok(name.trim()));
        }
    }
}
