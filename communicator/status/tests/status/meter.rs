use std::time::Duration;

use anyccl_status::Meter;

const TICK: Duration = Duration::from_millis(40);

fn assert_near(found: f64, expected: f64) {
    let error = (found - expected).abs();
    assert!(error <= 0.01 * expected, "{found} is not {expected}");
}

#[test]
fn shares_and_rates_are_recent_and_totals_are_for_ever() {
    let mut meter = Meter::default();
    let path = || (1, "tcp".into(), None);
    // For 40 s it only waits for rank 2. For 20 s it then sends, and waits a quarter of the time.
    for tick in 1..=1500 {
        let awaited: &[u32] = match tick {
            ..=1000 => &[2],
            _ if tick % 4 == 0 => &[1, 3],
            _ => &[],
        };
        if tick > 1000 {
            meter.add_sent(path(), 4000, 1);
        }
        meter.sample(TICK * tick, awaited);
    }
    let counters = meter.counters(TICK * 1500);
    assert_near(counters.wait_seconds, 45.0);
    assert_near(counters.wait_share, 0.25);
    assert_near(counters.bytes_per_second, 100_000.0);
    assert_eq!(
        (counters.bytes_sent, counters.bytes_resent),
        (2_000_000, 500)
    );
    let waits = counters.waits.iter().map(|wait| (wait.peer, wait.seconds));
    assert_eq!(Vec::from_iter(waits), [(1, 5.0), (3, 5.0), (2, 40.0)]);
    assert_eq!(counters.waits[2].share, 0.0);
}

#[test]
fn a_rank_is_still_from_when_its_activity_last_changed() {
    let mut meter = Meter::default();
    for (seconds, activity) in [(1, 7), (2, 8), (3, 8), (4, 8)] {
        meter.note_activity(Duration::from_secs(seconds), activity);
    }
    assert_eq!(meter.counters(Duration::from_secs(5)).still_seconds, 3.0);
}

#[test]
fn a_rank_that_was_never_sampled_has_only_zeros() {
    let counters = Meter::default().counters(Duration::ZERO);
    assert_eq!(counters, Default::default());
}
