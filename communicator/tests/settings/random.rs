//! Any text gives settings, or an error that says where it is.

use anyccl::Settings;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use crate::load;

/// JSON that is mostly well formed, and made of words that mean something in the file.
fn json_like() -> impl Strategy<Value = String> {
    let keys = [
        "rules",
        "between",
        "within",
        "transports",
        "plugins",
        "tcp",
        "link_speeds",
    ];
    let keys = [
        &keys[..],
        &["timeout", "lanes", "port_range", "plugin_path", "algo"],
    ]
    .concat();
    let leaves = [
        "null", "true", "-1", "1e999", "2.5", "\"4M\"", "\"*\"", "\"é=\"", "\"\"", "'",
    ];
    let leaf = select(leaves.to_vec()).prop_map(str::to_owned);
    let object = move |inner: BoxedStrategy<String>| {
        let entry =
            (select(keys.clone()), inner).prop_map(|(key, value)| format!("{key:?}:{value}"));
        vec(entry, 0..3).prop_map(|entries| format!("{{{}}}", entries.join(",\n")))
    };
    let nested = object.clone();
    let value = leaf.prop_recursive(3, 12, 3, move |inner| {
        let list = vec(inner.clone(), 0..3).prop_map(|items| format!("[{}]", items.join(",")));
        prop_oneof![list, nested(inner)]
    });
    object(value.boxed())
}

proptest! {
    #[test]
    fn any_json_gives_settings_or_a_mistake_with_its_line(text in json_like()) {
        match load("ANYCCL_CONFIG", text.as_bytes()) {
            Ok(settings) => prop_assert_eq!(settings.policy().check(), Ok(())),
            Err(error) => prop_assert!(error.to_string().contains("line "), "{}", error),
        }
    }

    #[test]
    fn any_value_of_any_setting_is_taken_or_named(
        setting: prop::sample::Index,
        value in "[-+0-9.eEkMGib=,;:^<>*? é]{1,9}|inf|nan|[0-9]{18,22}[KT]?",
    ) {
        let names = Settings::load().unwrap().report();
        let name = &setting.get(&names[1..]).name;
        if let Err(error) = Settings::load_with(&[(name, &value)]) {
            prop_assert!(error.to_string().starts_with(name), "{}", error);
        }
    }

    #[test]
    fn no_value_of_nccls_is_refused(
        setting: prop::sample::Index,
        value in "[-+0-9.xa=,;:^#%\\[\\]\"' é]{1,9}|[0-9]{18,22}",
    ) {
        let report = Settings::load().unwrap().report();
        let names: Vec<_> = report.into_iter().filter_map(|setting| setting.alias).collect();
        let loaded = Settings::load_with(&[(setting.get::<String>(&names), &value)]);
        prop_assert_eq!(loaded.err(), None);
    }

    #[test]
    fn a_size_is_its_number_times_its_unit(
        number in 0..1u64 << 20, power in 1..5usize, tail in "(i?[bB])?", lower: bool,
    ) {
        let text = format!("{number} {}{tail}", ["K", "M", "G", "T"][power - 1]);
        let text = if lower { text.to_lowercase() } else { text };
        prop_assert_eq!(anyccl::parse_bytes(&text), Ok(number * 1024u64.pow(power as u32)));
    }

    #[test]
    fn nccl_conf_gives_its_value_among_any_other_lines(
        noise in vec("(#NCCL_HOSTID=no)?[ -M]{0,12}", 0..4),
        lead in "( |export )?", quote in "[\"']?", host in "[a-z][a-z0-9=#.]{0,9}",
        end in "\n|\r\n|\r", wide: bool,
    ) {
        let line = format!("{lead}NCCL_HOSTID = {quote}{host}{quote}");
        let text = format!("\u{feff}{}{end}{line}{end}{}", noise.join(&end), noise.join(&end));
        let utf16 = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
        let bytes: Vec<u8> = if wide { utf16 } else { text.into_bytes() };
        let settings = load("NCCL_CONF_FILE", &bytes).unwrap();
        prop_assert_eq!(settings.host(), host);
    }
}
