//! Puts every pair of ranks in one round, with no rank twice in a round.
//!
//! A host is paired with only one other host in a round, so that a busy link is not taken for a
//! slow one. The first rounds differ most from each other, since the user may not run them all.

use std::collections::HashMap;

pub struct Rounds {
    /// The ranks of each host.
    hosts: Vec<Vec<usize>>,
    within: usize,
    between: usize,
}

impl Rounds {
    /// Takes the host of each rank.
    pub fn new<'a>(names: impl Iterator<Item = &'a str>) -> Self {
        let mut places = HashMap::new();
        let mut hosts = Vec::<Vec<usize>>::new();
        for (rank, name) in names.enumerate() {
            let place = *places.entry(name).or_insert(hosts.len());
            hosts.resize(hosts.len().max(place + 1), Vec::new());
            hosts[place].push(rank);
        }
        let widest = hosts.iter().map(Vec::len).max().unwrap_or(0);
        Self {
            within: turns(widest),
            between: turns(hosts.len()) * widest,
            hosts,
        }
    }

    pub fn count(&self) -> usize {
        self.within + self.between
    }

    /// The two kinds of round alternate while both last.
    pub fn pairs(&self, round: usize) -> Vec<(usize, usize)> {
        let shared = self.within.min(self.between);
        match round.checked_sub(2 * shared) {
            None if round.is_multiple_of(2) => self.between_hosts(round / 2),
            None => self.within_hosts(round / 2),
            Some(rest) if self.between > shared => self.between_hosts(shared + rest),
            Some(rest) => self.within_hosts(shared + rest),
        }
    }

    fn within_hosts(&self, turn: usize) -> Vec<(usize, usize)> {
        let each = self.hosts.iter().flat_map(|ranks| {
            round_robin(ranks.len(), turn).map(move |(a, b)| (ranks[a], ranks[b]))
        });
        each.collect()
    }

    fn between_hosts(&self, number: usize) -> Vec<(usize, usize)> {
        let turns = turns(self.hosts.len());
        let turn = number % turns;
        let lap = number / turns;
        let mut pairs = Vec::new();
        for (a, b) in round_robin(self.hosts.len(), turn) {
            let mut sides = [&self.hosts[a], &self.hosts[b]];
            sides.sort_by_key(|ranks| ranks.len());
            let [few, many] = sides;
            if lap < many.len() {
                let partners = many.iter().cycle().skip((lap + turn) % many.len());
                pairs.extend(few.iter().copied().zip(partners.copied()));
            }
        }
        pairs
    }
}

/// How many rounds a round-robin tournament of so many players has.
fn turns(players: usize) -> usize {
    match players {
        0 | 1 => 0,
        _ => players.next_multiple_of(2) - 1,
    }
}

/// The circle method. With an odd number of players, one sits out.
fn round_robin(players: usize, turn: usize) -> impl Iterator<Item = (usize, usize)> {
    let circle = turns(players);
    let steps = if turn < circle { circle.div_ceil(2) } else { 0 };
    let pairs = (0..steps).map(move |step| match step {
        0 => (turn, circle),
        _ => ((turn + step) % circle, (turn + circle - step) % circle),
    });
    pairs.filter(move |&(_, b)| b < players)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn every_pair_meets_once_in_about_as_many_rounds_as_there_are_ranks() {
        let many = "abcdefghijklmnopq".repeat(8);
        for hosts in ["a", "aa", "aaaaa", "abc", "abab", "abcaaadde", &many] {
            let rounds = Rounds::new((0..hosts.len()).map(|rank| &hosts[rank..=rank]));
            let mut met = HashSet::new();
            for round in 0..rounds.count() {
                let mut busy = HashSet::new();
                for (a, b) in rounds.pairs(round) {
                    assert!(busy.insert(a) && busy.insert(b), "{hosts}");
                    assert!(met.insert((a.min(b), a.max(b))), "{hosts}");
                }
            }
            assert_eq!(met.len(), hosts.len() * (hosts.len() - 1) / 2, "{hosts}");
            assert!(hosts != many || rounds.count() < 136 + 8);
        }
    }
}
