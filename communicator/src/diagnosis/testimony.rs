//! What ranks tell each other of their recent calls, and how two accounts differ, in words.

use std::collections::HashMap;

use anyccl_planner::Rank;
use anyccl_plugin_api::abi::{tag, tags_match};
use serde::{Deserialize, Serialize};

use super::journal::Series;
use crate::communicator::Condition;

/// A rank's recent collectives, and its messages with one peer.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Testimony {
    /// For each `Series`.
    pub(super) collectives: [Vec<Collective>; 2],
    pub(super) sends: Vec<Message>,
    pub(super) receives: Vec<Message>,
    /// The `Collective::call` of every call that a graph has captured.
    pub(super) captured: Vec<u64>,
    /// Whether the rank's device has long been in a call, and waiting for a peer.
    pub(super) is_stuck: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Collective {
    pub number: u64,
    /// Covers every call of its series up to this one.
    pub hash: u64,
    /// Covers this call alone.
    pub call: u64,
    pub text: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Message {
    pub number: u64,
    pub bytes: u64,
    pub signature: u32,
    /// Names the collective that it is a part of, if any.
    pub context: String,
}

/// Several ranks' testimonies, in the order of the ranks.
pub(super) type Accounts<'a> = [(Rank, &'a Testimony)];

/// A collective at which ranks differ.
#[derive(Clone, Copy)]
pub(super) struct Difference {
    series: Series,
    number: u64,
}

impl Testimony {
    pub(super) fn has_reached(&self, difference: Difference) -> bool {
        let last = self.collectives[difference.series as usize].last();
        last.is_some_and(|last| last.number >= difference.number)
    }

    fn call_at(&self, difference: Difference) -> Option<&Collective> {
        let mut calls = self.collectives[difference.series as usize].iter();
        calls.find(|call| call.number == difference.number)
    }
}

impl Difference {
    /// The first collective at which any two of the ranks differ.
    pub fn first(all: &Accounts<'_>) -> Option<Self> {
        Series::EACH.into_iter().find_map(|series| {
            let mut hashes = HashMap::new();
            let calls = (all.iter()).flat_map(|(_, each)| &each.collectives[series as usize]);
            let differing =
                calls.filter(|call| *hashes.entry(call.number).or_insert(call.hash) != call.hash);
            let number = differing.map(|call| call.number).min()?;
            Some(Self { series, number })
        })
    }

    /// Whether two ranks made different calls here, of which neither is in a graph of either. If
    /// one is, a replay may have stood in for it.
    pub fn is_beyond_replays(self, all: &Accounts<'_>) -> bool {
        // Ranks that differed before the calls that they remember may number these differently.
        let number = self.number - 1;
        let is_aligned =
            |each: &Testimony| number == 0 || each.call_at(Self { number, ..self }).is_some();
        let aligned = all.iter().filter(|(_, each)| is_aligned(each));
        let calls = aligned.filter_map(|(_, each)| each.call_at(self));
        let is_captured = |call: &u64| all.iter().any(|(_, each)| each.captured.contains(call));
        let mut eager = calls.map(|each| each.call).filter(|c| !is_captured(c));
        let first = eager.next();
        eager.any(|call| Some(call) != first)
    }

    /// Names the ranks that are in the minority, and both calls.
    pub fn describe(self, all: &Accounts<'_>, condition: &Condition) -> String {
        let mut camps: Vec<(&Collective, Vec<Rank>)> = Vec::new();
        for (rank, testimony) in all {
            let Some(call) = testimony.call_at(self) else {
                continue;
            };
            match camps.iter_mut().find(|camp| camp.0.hash == call.hash) {
                Some(camp) => camp.1.push(*rank),
                None => camps.push((call, vec![*rank])),
            }
        }
        camps.sort_by_key(|camp| std::cmp::Reverse(camp.1.len()));
        let ((usual, many), (odd, few)) = (&camps[0], &camps[camps.len() - 1]);
        let few: Vec<_> = few.iter().map(|&rank| condition.describe(rank)).collect();
        let many = match &many[..] {
            &[only] => condition.describe(only),
            many => format!(
                "ranks {:?}",
                Vec::from_iter(many.iter().map(|&rank| condition.name_of(rank).0))
            ),
        };
        let (number, odd, usual) = (
            format!("collective {}", self.number),
            &odd.text,
            &usual.text,
        );
        let calls = match odd == usual {
            true => format!("it came before {number}, and is no longer known"),
            false => format!("as {number} it called {odd}, and not {usual}"),
        };
        let few = few.join(" and ");
        format!("{few} made another call than {many}: {calls}")
    }
}

/// The first message that does not match its receive.
pub(super) fn odd_message(
    (sender, sent): (Rank, &Testimony),
    (receiver, received): (Rank, &Testimony),
    condition: &Condition,
) -> Option<String> {
    let wanted: HashMap<_, _> = received.receives.iter().map(|m| (m.number, m)).collect();
    let mut pairs = (sent.sends.iter()).filter_map(|send| Some((send, wanted.get(&send.number)?)));
    let (send, receive) = pairs.find(|(send, receive)| {
        send.bytes != receive.bytes
            || !tags_match(tag(send.signature, 0), tag(receive.signature, 0))
    })?;
    let place = match send.bytes == receive.bytes && send.context == receive.context {
        true => ", and the two come after different collectives",
        false => "",
    };
    Some(format!(
        "{} made another call than {}: as message {} between them it called send of {} bytes{}, \
         for a receive of {} bytes{}{place}",
        condition.describe(sender),
        condition.describe(receiver),
        send.number,
        send.bytes,
        send.context,
        receive.bytes,
        receive.context,
    ))
}

/// The sender's first call that the receiver, which has made its last, has nothing for.
pub(super) fn unmatched_call(sent: &Testimony, received: &Testimony) -> Option<String> {
    let last = received.receives.last().map(|last| last.number);
    let message = match last {
        Some(last) => sent.sends.iter().find(|send| send.number > last),
        None => sent.sends.last(),
    };
    let message = message.map(|send| format!("send of {} bytes{}", send.bytes, send.context));
    let [sent, received] = [sent, received].map(|each| &each.collectives[Series::Counted as usize]);
    let last = received.last().map_or(0, |last| last.number);
    let collective = sent.iter().find(|call| call.number > last);
    message.or(collective.map(|call| call.text.clone()))
}
