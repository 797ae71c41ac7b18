//! Which of the sender's ports talks to which of the receiver's. Both ends work it out alike.

use crate::port::PortAddress;

/// A queue pair to make.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Pairing {
    /// The sender's port, and the receiver's.
    pub ports: [usize; 2],
    /// Its share of a large message, in megabytes a second.
    pub weight: u64,
    /// Whether it carries data only once all others have died.
    pub is_spare: bool,
}

/// Pairs the working ports so that each carries a share in proportion to its speed, and then gives
/// every other port a path too. There are no more paths than ports, and none if no fabric is
/// shared.
pub(crate) fn pair(ends: [&[PortAddress]; 2]) -> Vec<Pairing> {
    let mut free = ends.map(|ports| -> Vec<_> {
        let indices = 0..ports.len();
        indices.filter(|&port| !ports[port].is_spare).collect()
    });
    let mut pairings = Vec::new();
    type Alike = fn(&PortAddress, &PortAddress) -> bool;
    let kinds: [Alike; 2] = [|a, b| a.subnet() == b.subnet(), |a, b| a.fabric == b.fabric];
    for alike in kinds {
        for model in ends[0] {
            let fits = |end: usize, port: &usize| alike(model, &ends[end][*port]);
            let kind = [0, 1].map(|end| -> Vec<_> {
                let ports = free[end].iter().copied();
                ports.filter(|port| fits(end, port)).collect()
            });
            if kind.iter().all(|ports| !ports.is_empty()) {
                pairings.extend(spread(ends, &kind));
                (0..2).for_each(|end| free[end].retain(|port| !fits(end, port)));
            }
        }
    }

    let spare = |ports @ [from, to]: [usize; 2]| Pairing {
        ports,
        weight: ends[0][from].speed.min(ends[1][to].speed).into(),
        is_spare: true,
    };
    // Spares within a subnet are made first, and so are used first.
    for (alike, end) in kinds.into_iter().flat_map(|alike| [(alike, 0), (alike, 1)]) {
        let other = 1 - end;
        for (index, port) in ends[end].iter().enumerate() {
            let uses = |end: usize, port| pairings.iter().filter(|p| p.ports[end] == port).count();
            let partners = ends[other].iter().enumerate();
            let partner = partners
                .filter(|(_, partner)| alike(partner, port) && uses(end, index) == 0)
                .min_by_key(|(at, _)| uses(other, *at));
            if let Some((at, _)) = partner {
                pairings.push(spare(if end == 0 { [index, at] } else { [at, index] }));
            }
        }
    }

    // Of two paths side by side, one dead port at each end could take both.
    if let [Pairing { ports: [a, b], .. }, Pairing { ports: [c, d], .. }] = pairings[..]
        && (a != c && b != d)
    {
        let can_meet = |&[from, to]: &[usize; 2]| ends[0][from].subnet() == ends[1][to].subnet();
        pairings.extend([[a, d], [c, b]].into_iter().filter(can_meet).map(spare));
    }
    pairings
}

/// Lays each end's ports along one line, each as long as its share of that end's speed. Ports that
/// overlap get a path, and the overlap is its weight.
fn spread(ends: [&[PortAddress]; 2], kind: &[Vec<usize>; 2]) -> Vec<Pairing> {
    let speed = |end: usize, at: usize| u128::from(ends[end][kind[end][at]].speed);
    let totals = [0, 1].map(|end| (0..kind[end].len()).map(|at| speed(end, at)).sum::<u128>());
    let mut at = [0; 2];
    let mut passed = [0; 2];
    let mut position = 0;
    let mut pairings = Vec::new();
    while at[0] < kind[0].len() && at[1] < kind[1].len() {
        let stops = [0, 1].map(|end| passed[end] + speed(end, at[end]) * totals[1 - end]);
        let stop = stops[0].min(stops[1]);
        pairings.push(Pairing {
            ports: [0, 1].map(|end| kind[end][at[end]]),
            weight: (stop - position).div_ceil(totals[0].max(totals[1])) as u64,
            is_spare: false,
        });
        position = stop;
        for end in (0..2).filter(|&end| stops[end] == stop) {
            (at[end], passed[end]) = (at[end] + 1, stop);
        }
    }
    pairings
}
