//! Picks the number of channels and the chunk size for one algorithm.

use super::profile::Profile;
use super::{hardware, limits};
use crate::cluster::FULL_WEIGHT;
use crate::expand::Tuning;
use crate::instance::{Instance, UNIT_BYTES};

/// The most channels that an algorithm may use, and the size of their slots.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Budget {
    pub channels: u32,
    pub slot_bytes: u64,
}

/// The best number of channels and chunk size within `budget`.
pub(super) fn tune(instance: &Instance, profile: &Profile, budget: Budget) -> Tuning {
    let constraints = instance.cluster.constraints();
    let span = instance.span();
    let units = span.units();
    let exact_units = (span.count * instance.shape.data_type.bytes()) as f64 / UNIT_BYTES as f64;
    let path = |windows| instance.algorithm().path(instance, windows);
    // It can take long to find, and depends on the windows only where they differ.
    let usual_path = path(1);
    let largest =
        (constraints.chunk_bytes.unwrap_or(budget.slot_bytes) / instance.unit_in_slot()).max(1);
    let (smallest, largest) = match constraints.chunk_bytes {
        Some(_) => (largest, largest),
        None => {
            let smallest = limits::SMALLEST_CHUNK / UNIT_BYTES;
            (smallest, largest.min(profile.longest_chunk().max(smallest)))
        }
    };
    let is_slow = profile.longest_chunk() < limits::SLOW_CHUNK / UNIT_BYTES;
    let competes = is_slow && profile.lanes > 1;
    let rivalry = if competes { hardware::RIVALRY } else { 1.0 };
    let most = budget.channels << u32::from(instance.is_pruned());
    let mut tunings = Vec::new();
    let mut tried = 0;
    for channels in limits::channels(instance.cluster).take_while(|&each| each <= most) {
        let channels = constraints.lanes.unwrap_or(channels).min(most);
        let channels = u64::from(channels).min(units) as u32;
        if std::mem::replace(&mut tried, channels) == channels {
            break;
        }
        // The first channel has the largest share.
        let weights = instance.cluster.channel_weights(channels);
        let share = weights as f64 / FULL_WEIGHT as f64;
        let first = (u128::from(units) * u128::from(FULL_WEIGHT)).div_ceil(weights.into()) as u64;
        let mut chunk = largest;
        let mut earlier_rounds = 0;
        while chunk == largest || chunk >= smallest {
            let rounds = first.div_ceil(instance.window(chunk));
            if std::mem::replace(&mut earlier_rounds, rounds) != rounds {
                let window = exact_units / (share * rounds as f64);
                let path = match instance.joins_blocks() {
                    true => path(rounds * u64::from(channels)),
                    false => usual_path,
                };
                let seconds = profile.seconds(&path, channels, window, rounds) * rivalry;
                tunings.push(Tuning {
                    channels,
                    chunk,
                    seconds,
                });
            }
            chunk /= 2;
        }
    }
    first_near_fastest(tunings, |tuning| tuning.seconds)
        .expect("one channel with the largest chunk is always tried")
}

/// The first of `ways` that is nearly as fast as the fastest. Callers list the simplest first.
pub(super) fn first_near_fastest<T>(ways: Vec<T>, seconds: impl Fn(&T) -> f64) -> Option<T> {
    let shortest = ways.iter().map(&seconds).fold(f64::INFINITY, f64::min);
    ways.into_iter()
        .find(|way| seconds(way) <= shortest * limits::NEAR_ENOUGH)
}
