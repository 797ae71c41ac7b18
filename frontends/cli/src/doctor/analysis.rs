//! Works out from the pairs which hosts are at fault.
//!
//! A bad host makes the pairs of all its partners look bad. So a host is blamed only if it did
//! badly with every partner, and one of those partners did well with a third host. Any other bad
//! pair is blamed on the network between its two hosts.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::compare::Facts;
use super::finding::Finding;
use super::probe::Path;
use super::report::{median, rate};

const UNREACHABLE: &str = "if the message names a rule or transport, allow one that both hosts have; \
    otherwise check the cable, routes and MTU, that NCCL_SOCKET_IFNAME or NCCL_IB_HCA names a port \
    that the others reach, and that a firewall leaves ANYCCL_PORT_RANGE open";
const SLOW_PORT: &str = "check the port's rate, errors and MTU (ethtool, ibstat, tc qdisc), its cable \
    and switch port, other traffic, and that NCCL_SOCKET_IFNAME or NCCL_IB_HCA names the fast port";
const SLOW_INSIDE: &str =
    "check for other load, the GPU's PCIe width (lspci -vv), and NUMA binding";

/// A host is slow if others of its kind are `factor` times as fast.
pub fn findings(facts: &[Facts], paths: &[Path], factor: f64) -> Vec<Finding> {
    let mut findings = failures(facts, paths);
    let good = || paths.iter().filter(|path| path.error.is_none());
    let host = |rank: usize| facts[rank].host.as_str();
    let port_of = |path: &Path| (path.round, host(path.from), path.port.clone());
    let mut users = HashMap::new();
    good().for_each(|path| *users.entry(port_of(path)).or_insert(0.0) += 1.0);
    let sharers = good().map(|path| ((path.from, path.to), users[&port_of(path)]));
    let sharers: HashMap<_, _> = sharers.collect();

    let mut kinds = BTreeMap::<_, Vec<Path>>::new();
    for path in good() {
        let from = &facts[path.from];
        let to = &facts[path.to];
        let mut scaled = path.clone();
        if from.host != to.host {
            // Pairs that ran at once shared the busier of their two ports.
            let at_other_end = sharers.get(&(path.to, path.from)).unwrap_or(&1.0);
            scaled.speed *= f64::max(sharers[&(path.from, path.to)], *at_other_end);
        }
        let devices = BTreeSet::from([&from.plugin, &to.plugin]);
        let kind = (from.host == to.host, &path.transport, devices);
        kinds.entry(kind).or_default().push(scaled);
    }
    for ((is_inside, transport, _), paths) in &kinds {
        // Ranks of a host compete for its cores and memory, so their figures vary more.
        let factor = if *is_inside { 2.0 * factor } else { factor };
        let mut slowest_first: Vec<_> = paths.iter().collect();
        slowest_first.sort_by(|a, b| a.speed.total_cmp(&b.speed));
        let each = || slowest_first.iter().copied();
        let of_hosts: BTreeMap<_, _> = each().map(|path| (host(path.from), path.speed)).collect();
        let kind = Kind {
            facts,
            paths,
            transport,
            is_inside: *is_inside,
            factor,
            best: [0, 1].map(|side| each().map(|path| (ends(path)[side], path)).collect()),
            usual: median(of_hosts.into_values()),
        };
        findings.extend(kind.judge());
    }
    findings
}

fn failures(facts: &[Facts], paths: &[Path]) -> Vec<Finding> {
    let host = |rank: usize| facts[rank].host.as_str();
    let far = paths.iter().filter(|path| host(path.from) != host(path.to));
    let sound = far.filter(|path| path.error.is_none());
    let sound: BTreeSet<_> = sound.flat_map(ends).map(host).collect();
    let mut found = BTreeMap::new();
    for path in paths {
        let Some(error) = &path.error else { continue };
        let from = host(path.from);
        let to = host(path.to);
        let low = path.from.min(path.to);
        let high = path.from.max(path.to);
        // The error is that of the pair's own communicator.
        let cause = format!("with rank {low} as rank 0 and rank {high} as rank 1: {error}");
        let finding = match (sound.contains(from), sound.contains(to)) {
            (true, false) => continue,
            (false, true) => {
                let what = format!("it exchanged data with no other host; {cause}");
                Finding::problem(from, what, UNREACHABLE)
            }
            _ => {
                let what = format!("a pair cannot exchange data; {cause}");
                Finding::problem(from.min(to), what, UNREACHABLE).and(from.max(to))
            }
        };
        found.entry(finding.hosts.clone()).or_insert(finding);
    }
    let is_cut_off = |host: &[String]| found.contains_key(host) && !sound.contains(&*host[0]);
    let is_explained = |hosts: &[String]| hosts.len() > 1 && hosts.chunks(1).any(is_cut_off);
    let findings = found.values().filter(|each| !is_explained(&each.hosts));
    findings.cloned().collect()
}

/// Paths that should be equally fast: of one transport and kind of device.
struct Kind<'a> {
    facts: &'a [Facts],
    paths: &'a [Path],
    transport: &'a str,
    is_inside: bool,
    factor: f64,
    /// Each rank's fastest path as a sender, and as a receiver.
    best: [BTreeMap<usize, &'a Path>; 2],
    /// The median over the hosts of their best speeds.
    usual: f64,
}

impl<'a> Kind<'a> {
    fn judge(&self) -> Vec<Finding> {
        let is_slow = |side: usize, path: &Path| {
            self.best[side][&ends(path)[side]].speed * self.factor < self.usual
        };
        let mut blamed = BTreeMap::<&str, BTreeSet<(usize, usize)>>::new();
        for (path, side) in self.paths.iter().flat_map(|path| [(path, 0), (path, 1)]) {
            if is_slow(side, path) && !is_slow(1 - side, path) {
                let rank = ends(path)[side];
                let of_host = blamed.entry(self.host(rank)).or_default();
                of_host.insert((rank, side));
            }
        }
        let mut findings: Vec<_> = blamed.values().map(|ranks| self.slow_host(ranks)).collect();

        let mut slow_paths = BTreeMap::new();
        for path in self.paths {
            let hosts = ends(path).map(|rank| self.host(rank));
            // One measurement is less reliable than the best of several.
            let is_unexplained = hosts.iter().all(|host| !blamed.contains_key(host));
            if is_unexplained && path.speed * 2.0 * self.factor < self.usual {
                slow_paths.entry(BTreeSet::from(hosts)).or_insert(path);
            }
        }
        findings.extend(slow_paths.into_values().map(|path| self.slow_path(path)));
        if findings.is_empty() && !self.is_inside {
            findings.extend(self.below_the_claims());
        }
        findings
    }

    /// Takes the slow ranks of one host, each with the side on which it is slow.
    fn slow_host(&self, slow: &BTreeSet<(usize, usize)>) -> Finding {
        let ranks: BTreeSet<_> = slow.iter().map(|&(rank, _)| rank).collect();
        let rank = *ranks.first().expect("a host is blamed for a rank");
        let speeds = slow.iter().map(|(rank, side)| self.best[*side][rank].speed);
        let speed = speeds.fold(0.0, f64::max);
        let verb = match [0, 1].map(|side| slow.iter().any(|each| each.1 == side)) {
            [true, true] => "sends and receives",
            [true, false] => "sends",
            _ => "receives",
        };
        let own = self.best[0].get(&rank);
        let (port, claim) = own.map_or(("", 0), |path| (&path.port, path.port_speed));
        let transport = self.transport;
        let host = self.host(rank);
        let what = format!(
            "it is slow: it {verb} {} over {transport} (port {port}, ranks {:?}), where {} is usual",
            rate(speed),
            Vec::from_iter(ranks),
            rate(self.usual),
        );
        if self.is_inside {
            return Finding::warning(host, what, SLOW_INSIDE);
        }
        let fix = format!(
            "{SLOW_PORT}; if it is meant, set ANYCCL_LINK_SPEEDS={transport}={:.0}K there, so that \
             plans spare it",
            (speed / 1024.0).max(1.0)
        );
        let is_meant = self.facts[rank].declares_speeds && speed * self.factor >= claim as f64;
        Finding::problem(host, what, fix).only_warning_if(is_meant)
    }

    fn slow_path(&self, path: &Path) -> Finding {
        let what = format!(
            "the way from rank {} to rank {} is slow: {} over {}, where {} is usual",
            path.from,
            path.to,
            rate(path.speed),
            self.transport,
            rate(self.usual),
        );
        let fix = match self.is_inside {
            true => SLOW_INSIDE.into(),
            false => format!("check the switches between them; on both, {SLOW_PORT}"),
        };
        let finding = Finding::problem(self.host(path.from), what, fix).and(self.host(path.to));
        finding.only_warning_if(self.is_inside || path.speed * 4.0 * self.factor > self.usual)
    }

    /// When all pairs are alike, as those of two hosts are, they are compared with the speed
    /// that their ports report.
    fn below_the_claims(&self) -> Option<Finding> {
        let least = self.paths.iter().min_by_key(|path| path.port_speed)?;
        let claims = self.best[0].values().map(|path| path.port_speed as f64);
        let usual_claim = median(claims);
        let claim = least.port_speed as f64;
        let transport = self.transport;
        let host = self.host(least.from);
        if claim * self.factor < usual_claim {
            let port = &least.port;
            let claim = rate(claim);
            let usual = rate(usual_claim);
            let what = format!("its {transport} port {port} claims {claim}, and others {usual}");
            return Some(Finding::warning(host, what, SLOW_PORT));
        }
        (self.usual * 5.0 * self.factor < claim).then(|| {
            let speed = rate(self.usual);
            let claim = rate(claim);
            let what =
                format!("{transport} carries {speed} between most hosts, on ports of {claim}");
            Finding::warning(host, what, SLOW_PORT).and(self.host(least.to))
        })
    }

    fn host(&self, rank: usize) -> &'a str {
        &self.facts[rank].host
    }
}

fn ends(path: &Path) -> [usize; 2] {
    [path.from, path.to]
}

#[cfg(test)]
mod tests {
    use super::super::rounds::Rounds;
    use super::*;

    /// Ranks are on the hosts that the letters name, with one port each. A speed of zero fails.
    fn blamed(hosts: &str, speed: impl Fn(char, char) -> f64) -> Vec<String> {
        let hosts: Vec<char> = hosts.chars().collect();
        let facts = hosts.iter().map(|host| Facts {
            host: host.to_string(),
            ..Facts::default()
        });
        let facts: Vec<_> = facts.collect();
        let rounds = Rounds::new(facts.iter().map(|each| each.host.as_str()));
        let size = |rank: usize| hosts.iter().filter(|&&host| host == hosts[rank]).count();
        let mut paths = Vec::new();
        for round in 0..rounds.count() {
            for (from, to) in rounds
                .pairs(round)
                .into_iter()
                .flat_map(|(a, b)| [(a, b), (b, a)])
            {
                let speed = match hosts[from] == hosts[to] {
                    true => 1000.0,
                    false => speed(hosts[from], hosts[to]) / size(from).min(size(to)) as f64,
                };
                let error = (speed == 0.0).then(|| "refused".into());
                paths.push(Path {
                    from,
                    to,
                    round,
                    speed,
                    error,
                    ..Path::default()
                });
            }
        }
        let findings = findings(&facts, &paths, 2.0).into_iter();
        findings.map(|finding| finding.hosts.concat()).collect()
    }

    #[test]
    fn only_the_host_or_the_way_at_fault_is_named() {
        for bad in [10.0, 0.0] {
            let unless = |is_bad| if is_bad { bad } else { 100.0 };
            let touching = |hosts: &'static str| move |a, b| unless(hosts.contains([a, b]));
            assert_eq!(blamed("abc", touching("c")), ["c"]);
            assert_eq!(blamed("aaaaaaaabc", touching("a")), ["a"]);
            assert_eq!(blamed("aabbccdd", touching("bd")), ["b", "d"]);
            let way = |a: char, b: char| unless((a.min(b), a.max(b)) == ('b', 'd'));
            assert!(matches!(&blamed("abcd", way)[..], [only] if only == "bd" || only == "db"));
            assert_eq!(blamed("ab", |from, _| unless(from == 'a')), ["ab"]);
        }
        assert_eq!(
            blamed("abc", |_, to| if to == 'b' { 1.0 } else { 9.0 }),
            ["b"]
        );
    }

    #[test]
    fn ranks_that_share_a_port_are_not_slow_for_it() {
        assert_eq!(blamed("aaaaaaaabbbbbbbbcde", |_, _| 100.0), [""; 0]);
    }
}
