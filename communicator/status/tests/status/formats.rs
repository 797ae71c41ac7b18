use anyccl_status::{Counters, Detail, Path, Text, prometheus, to_json};
use prometheus_parse::{Scrape, Value};

use crate::{ranks, stall, status, wait};

const AWKWARD: &str = "a\"} 1\\\nb\r\t\0\x1b[2J\x7f\u{9b}\u{202e}\u{2028}é";

fn awkward_ranks() -> Vec<Counters> {
    let mut all = ranks("a", 2);
    for rank in &mut all {
        let name = Some(AWKWARD.to_owned());
        (rank.name, rank.job, rank.failure) = (name.clone(), name.clone(), name.clone());
        rank.host = AWKWARD.into();
        rank.paths = vec![Path {
            peer: 1 - rank.rank,
            transport: AWKWARD.into(),
            port: name,
            bytes_sent: 1 << 40,
            bytes_per_second: 1.5e9,
            bytes_resent: 7,
        }];
    }
    stall(&mut all[0], 1);
    wait(&mut all[0], 1, 0.5);
    all
}

#[track_caller]
fn assert_is_plain(text: &str) {
    let is_plain = |c: char| matches!(c, ' '..='~' | '\n' | 'é');
    assert!(text.chars().all(is_plain), "{text:?}");
}

#[test]
fn names_cannot_move_the_cursor_or_add_a_line() {
    let text = Text(&status(awkward_ranks()), Detail::Brief).to_string();
    assert_is_plain(&text);
    assert!(!text.lines().any(|line| line.starts_with('b')), "{text}");
    let host = r#"a"} 1\\nb\r\t\u{0}\u{1b}[2J\u{7f}\u{9b}\u{202e}\u{2028}é"#;
    assert!(text.contains(&format!("rank 1 on host {host}:")), "{text}");
}

#[test]
fn json_gives_names_back_as_they_were() {
    let text = to_json(&status(awkward_ranks()));
    assert_is_plain(&text);
    let value: serde_json::Value = serde_json::from_str(&text).unwrap();
    let job = &value["jobs"][0];
    let communicator = &job["communicators"][0];
    assert_eq!(value["version"], 1);
    assert_eq!(job["name"], AWKWARD);
    assert_eq!(communicator["name"], AWKWARD);
    assert_eq!(communicator["ranks"][1]["host"], AWKWARD);
}

#[test]
fn another_parser_reads_every_line_of_the_metrics() {
    let text = prometheus(&awkward_ranks());
    assert_is_plain(&text);
    let scrape = Scrape::parse(text.lines().map(|line| Ok(line.to_owned()))).unwrap();
    let lines = text.lines().filter(|line| !line.starts_with('#'));
    assert_eq!(scrape.samples.len(), lines.count());
    let name = "a\"} 1\\\nb".to_owned() + r"\r\t\u{0}\u{1b}[2J\u{7f}\u{9b}\u{202e}\u{2028}é";
    for sample in &scrape.samples {
        assert_eq!(sample.labels.get("job_name"), Some(&*name));
        assert!(scrape.docs.contains_key(&sample.metric));
    }
    let first = |metric: &str| scrape.samples.iter().find(|s| s.metric == metric).unwrap();
    let sent = first("anyccl_path_sent_bytes_total");
    assert_eq!(sent.value, Value::Counter(1_099_511_627_776.0));
    assert_eq!(sent.labels.get("port"), Some(&*name));
    let waited = first("anyccl_peer_wait_seconds_total");
    assert_eq!(waited.value, Value::Counter(30.0));
    assert_eq!(first("anyccl_still_seconds").value, Value::Gauge(5.0));
}

#[test]
fn a_large_job_fits_a_screen_with_its_straggler_first() {
    let mut all = ranks("a", 4096);
    (all.iter_mut().filter(|rank| rank.rank != 2917)).for_each(|rank| stall(rank, 2917));
    all.remove(3000);
    let status = status(all);
    let text = Text(&status, Detail::Brief).to_string();
    let lines = Vec::from_iter(text.lines().map(str::trim));
    assert!(lines.len() <= 24, "{text}");
    assert!(lines[2].ends_with("4096 ranks (4094 waiting, 1 idle, 1 not answering)"));
    assert!(lines[3].starts_with("Waiting for rank 2917 on host host364"));
    assert!(lines[6].starts_with("2917 ") && lines[7].starts_with("3000 "));
    assert!(text.contains("4084 more ranks"), "{text}");
    assert!(Text(&status, Detail::All).to_string().lines().count() > 4096);
}
