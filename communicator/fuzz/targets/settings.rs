//! Any bytes as the JSON file and as `nccl.conf`, which also reaches the syntax of every value.

#![no_main]

use anyccl::{ErrorKind, Settings};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let path = file.path().to_str().unwrap();
    // The second variable keeps an input from naming another file.
    let empty = concat!(env!("CARGO_MANIFEST_DIR"), "/empty.json");
    let as_conf = [("NCCL_CONF_FILE", path), ("ANYCCL_CONFIG", empty)];
    for variables in [&[("ANYCCL_CONFIG", path)][..], &as_conf] {
        match Settings::load_with(variables) {
            Ok(settings) => check(&settings),
            Err(error) => assert_eq!(error.kind(), ErrorKind::InvalidArgument),
        }
    }
});

fn check(settings: &Settings) {
    for rule in settings.policy().rules {
        assert_eq!(anyccl_settings::parse_rule(&rule.to_string()), Ok(rule));
    }
    let mut report = settings.report().into_iter();
    let secret = report.find(|each| each.name == "ANYCCL_SECRET").unwrap();
    assert!(["", "(hidden)"].contains(&secret.value.as_str()));
    let options = settings.option_report("tcp");
    assert!(options.iter().all(|option| !option.value.is_empty()));
}
