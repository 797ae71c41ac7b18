//! How the histories of ranks differ, in words.

use std::collections::HashMap;

use anyccl_control::Members;
use anyccl_plugin_api::abi::{tag, tags_match};

use crate::Rank;
use crate::journal::{Collective, History, Series};

/// Several ranks' histories, in the order of the ranks.
type Histories<'a> = [(Rank, &'a History)];

/// A collective at which ranks differ.
#[derive(Clone, Copy)]
pub(super) struct Difference {
    series: Series,
    number: u64,
}

impl Difference {
    /// The first collective at which any two of the ranks differ.
    pub fn first(all: &Histories<'_>) -> Option<Self> {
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
    pub fn is_beyond_replays(self, all: &Histories<'_>) -> bool {
        // Ranks that differed before the calls that they remember may number these differently.
        let number = self.number - 1;
        let is_aligned =
            |each: &History| number == 0 || Self { number, ..self }.call_in(each).is_some();
        let aligned = all.iter().filter(|(_, each)| is_aligned(each));
        let calls = aligned.filter_map(|(_, each)| self.call_in(each));
        let is_captured = |call: &u64| all.iter().any(|(_, each)| each.captured.contains(call));
        let mut eager = calls.map(|each| each.call).filter(|c| !is_captured(c));
        let first = eager.next();
        eager.any(|call| Some(call) != first)
    }

    /// Whether a rank has yet to make this collective.
    pub fn is_after(self, history: &History) -> bool {
        let last = history.collectives[self.series as usize].last();
        last.is_none_or(|last| last.number < self.number)
    }

    /// Names the ranks that are in the minority, and both calls.
    pub fn describe(self, all: &Histories<'_>, members: &Members) -> String {
        let mut sides: Vec<(&Collective, Vec<Rank>)> = Vec::new();
        for (rank, history) in all {
            let Some(call) = self.call_in(history) else {
                continue;
            };
            match sides.iter_mut().find(|side| side.0.hash == call.hash) {
                Some(side) => side.1.push(*rank),
                None => sides.push((call, vec![*rank])),
            }
        }
        sides.sort_by_key(|side| std::cmp::Reverse(side.1.len()));
        let (usual, many) = &sides[0];
        let (odd, few) = &sides[sides.len() - 1];
        let few: Vec<_> = few.iter().map(|&rank| members.describe(rank)).collect();
        let many = match &many[..] {
            &[only] => members.describe(only),
            many => format!(
                "ranks {:?}",
                Vec::from_iter(many.iter().map(|&rank| members.name_of(rank).0))
            ),
        };
        let number = self.number;
        let calls = match odd.text == usual.text {
            true => format!("it came before collective {number}, and is no longer known"),
            false => format!(
                "as collective {number} it called {}, and not {}",
                odd.text, usual.text
            ),
        };
        let few = few.join(" and ");
        format!("{few} made another call than {many}: {calls}")
    }

    fn call_in(self, history: &History) -> Option<&Collective> {
        let mut calls = history.collectives[self.series as usize].iter();
        calls.find(|call| call.number == self.number)
    }
}

/// The first message that does not match its receive.
pub(super) fn odd_message(
    (sender, sent): (Rank, &History),
    (receiver, received): (Rank, &History),
    members: &Members,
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
        members.describe(sender),
        members.describe(receiver),
        send.number,
        send.bytes,
        send.context,
        receive.bytes,
        receive.context,
    ))
}

/// The sender's first call that the receiver, which has made its last, has nothing for.
pub(super) fn unmatched_call(sent: &History, received: &History) -> Option<String> {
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
