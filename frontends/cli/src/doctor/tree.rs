//! Shares values over a binomial tree. Its edges are among those that start-up has just made, so it
//! does not depend on the pairs that are yet to be tried.

use anyccl::{Communicator, Rank};
use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub struct Tree(pub Communicator);

impl Tree {
    /// Gives every rank all ranks' values, in order.
    pub fn share<T: Serialize + DeserializeOwned>(&self, own: T) -> Result<Vec<T>> {
        self.broadcast(self.gather(own)?)
    }

    /// Gives rank 0 all ranks' values, in order.
    pub fn gather<T: Serialize + DeserializeOwned>(&self, own: T) -> Result<Option<Vec<T>>> {
        let mut values = vec![own];
        for child in self.children() {
            values.extend(self.receive::<Vec<T>>(child)?);
        }
        match self.parent() {
            Some(parent) => self.send(&values, parent).map(|()| None),
            None => Ok(Some(values)),
        }
    }

    /// Gives every rank the value of rank 0.
    pub fn broadcast<T: Serialize + DeserializeOwned>(&self, value: Option<T>) -> Result<T> {
        let value = match self.parent() {
            Some(parent) => self.receive(parent)?,
            None => value.context("rank 0 has nothing to share")?,
        };
        for child in self.children().into_iter().rev() {
            self.send(&value, child)?;
        }
        Ok(value)
    }

    fn parent(&self) -> Option<Rank> {
        let rank = self.0.rank().0;
        Some(Rank(rank & rank.checked_sub(1)?))
    }

    fn children(&self) -> Vec<Rank> {
        let rank = self.0.rank().0;
        let children = (0..rank.trailing_zeros()).map(|bit| rank | 1 << bit);
        let children = children.filter(|&child| child < self.0.size());
        children.map(Rank).collect()
    }

    fn send(&self, value: &impl Serialize, peer: Rank) -> Result<()> {
        let bytes = serde_json::to_vec(value)?;
        self.0.send(&[bytes.len() as u64][..], peer)?;
        Ok(self.0.send(&bytes[..], peer)?)
    }

    fn receive<T: DeserializeOwned>(&self, peer: Rank) -> Result<T> {
        let mut length = [0u64];
        self.0.receive(&mut length[..], peer)?;
        let mut bytes = vec![0u8; length[0] as usize];
        self.0.receive(&mut bytes[..], peer)?;
        serde_json::from_slice(&bytes).context("a rank runs another release of anyccl")
    }
}
