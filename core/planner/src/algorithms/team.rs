//! The members of an exchange: all ranks, or one leader of each island.

use std::ops::Range;

use crate::Rank;
use crate::islands::Islands;
use crate::window::{Role, Window};

/// Members are numbered from zero, and each stands for a run of ranks.
pub(super) struct Team<'a> {
    pub size: u32,
    /// This rank's number.
    pub me: u32,
    /// The lane in which each member takes part.
    pub role: Role,
    /// The islands and the channel, if the members are its leaders.
    leaders: Option<(&'a Islands, u32)>,
}

impl<'a> Team<'a> {
    pub fn of_all(w: &Window) -> Self {
        Self {
            size: w.cluster.size(),
            me: w.rank.0,
            role: Role(0),
            leaders: None,
        }
    }

    pub fn of_leaders(w: &Window<'a>, role: Role) -> Self {
        let islands = w.cluster.islands.merged();
        Self {
            size: islands.count(),
            me: islands.island_of(w.rank),
            role,
            leaders: Some((islands, w.channel)),
        }
    }

    pub fn rank(&self, member: u32) -> Rank {
        let leader = |(islands, channel): (&Islands, u32)| islands.leader(member, channel);
        self.leaders.map_or(Rank(member), leader)
    }

    /// The blocks that some members are in charge of: one for each rank that they stand for.
    pub fn blocks(&self, members: Range<u32>) -> Range<u32> {
        match self.leaders {
            Some((islands, _)) => islands.positions_in(members),
            None => members,
        }
    }

    /// How many ranks' inputs some members bring.
    pub fn inputs(&self, members: Range<u32>) -> u32 {
        self.blocks(members).len() as u32
    }
}
