use std::collections::{BTreeSet, VecDeque};

use anyccl_status::{Answer, Flood, Question};

/// Ranks that are connected as the control plane's are.
struct Network {
    floods: Vec<Flood>,
    /// The sender, the receiver and the payload.
    under_way: VecDeque<(u32, u32, Vec<u8>)>,
    stopped: BTreeSet<u32>,
    answers_given: usize,
}

impl Network {
    fn of(size: u32) -> Self {
        Self {
            floods: (0..size).map(Flood::new).collect(),
            under_way: VecDeque::new(),
            stopped: BTreeSet::new(),
            answers_given: 0,
        }
    }

    fn neighbours(&self, rank: u32) -> Vec<u32> {
        let size = self.floods.len() as u32;
        let distances = (0..).map(|n| 1 << n).take_while(|&d| d < size);
        let both = distances.flat_map(|d| [(rank + d) % size, (rank + size - d) % size]);
        BTreeSet::from_iter(both).into_iter().collect()
    }

    /// Gives the running ranks turns until all is quiet. Returns each answer after its asker.
    fn run(&mut self) -> Vec<(u32, Answer)> {
        let mut answers = Vec::new();
        loop {
            let mut is_quiet = true;
            for rank in (0..self.floods.len() as u32).rev() {
                if self.stopped.contains(&rank) {
                    continue;
                }
                let neighbours = self.neighbours(rank);
                let flood = &mut self.floods[rank as usize];
                self.under_way.retain(|(from, to, payload)| {
                    if *to == rank {
                        answers.extend(flood.handle(*from, payload).map(|answer| (rank, answer)));
                    }
                    *to != rank
                });
                let answer = |_| {
                    self.answers_given += 1;
                    vec![rank as u8]
                };
                for (to, payload) in flood.advance(&neighbours, answer) {
                    assert!(neighbours.contains(&to), "it would open a connection");
                    self.under_way.push_back((rank, to, payload));
                    is_quiet = false;
                }
            }
            if is_quiet {
                return answers;
            }
        }
    }
}

fn answerers(answers: &[(u32, Answer)], asker: u32, question: Question, serial: u64) -> Vec<u32> {
    let own = answers.iter().filter(|(to, _)| *to == asker);
    let own = own.filter(|(_, answer)| answer.serves(question, serial));
    let mut ranks = Vec::from_iter(own.map(|(_, answer)| u32::from(answer.body[0])));
    ranks.sort();
    ranks
}

#[test]
fn every_running_rank_answers_once_though_two_hosts_are_stopped() {
    let mut network = Network::of(100);
    network.stopped.extend((1..9).chain(92..100));
    let serial = network.floods[0].ask(Question::Counters);
    let found = answerers(&network.run(), 0, Question::Counters, serial);
    assert_eq!(found, Vec::from_iter(9..92));
}

#[test]
fn questions_of_several_askers_and_kinds_do_not_disturb_each_other() {
    let mut network = Network::of(5);
    let counters = Question::Counters;
    let asked = [
        (0, counters),
        (0, counters),
        (0, Question::Trace(9)),
        (4, counters),
    ];
    let serials = asked.map(|(asker, question)| network.floods[asker as usize].ask(question));
    let answers = network.run();
    for ((asker, question), serial) in asked.into_iter().zip(serials) {
        let others = Vec::from_iter((0..5).filter(|&rank| rank != asker));
        assert_eq!(answerers(&answers, asker, question, serial), others);
    }
}

#[test]
fn a_rank_that_was_stopped_answers_only_the_last_question() {
    let mut network = Network::of(8);
    network.stopped.insert(3);
    for _ in 0..50 {
        network.floods[0].ask(Question::Counters);
        network.run();
    }
    network.stopped.clear();
    network.answers_given = 0;
    let late = network.run();
    assert_eq!((late.len(), network.answers_given), (1, 1));
    let next = network.floods[0].ask(Question::Counters);
    assert!(!late[0].1.serves(Question::Counters, next));
}

#[test]
fn damaged_bytes_are_dropped() {
    let mut flood = Flood::new(0);
    for payload in [&[][..], &[9], &[0, 7], &[1, 1, 255, 255, 255, 255, 15]] {
        assert_eq!(flood.handle(1, payload), None);
    }
    assert_eq!(flood.advance(&[1], |_| unreachable!()), []);
}
