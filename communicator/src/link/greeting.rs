//! How a producer names its link to the consumer, and proves that it belongs to the job.

use anyccl_planner::{LinkClass, LinkKey, Rank};
use anyccl_plugin_api::abi::Greeting;

use anyccl_socket::Key;

/// A greeting is this many bytes that name the link, then a proof.
const NAME_BYTES: usize = 16;

pub(crate) fn write(secret: &Key, from: Rank, link: LinkKey) -> Greeting {
    let mut bytes = [0; _];
    let (name, proof) = bytes.split_at_mut(NAME_BYTES);
    postcard::to_slice(&(from, link.class.0, link.channel), name)
        .expect("it needs at most 9 bytes");
    proof.copy_from_slice(&secret.derive("link", &[name, &link.peer.0.to_le_bytes()]).0);
    Greeting { bytes }
}

pub(crate) fn read(secret: &Key, to: Rank, greeting: &Greeting) -> Option<LinkKey> {
    let (name, proof) = greeting.bytes.split_at(NAME_BYTES);
    if !secret.verifies("link", &[name, &to.0.to_le_bytes()], proof) {
        return None;
    }
    let (peer, class, channel) = postcard::from_bytes(name).ok()?;
    let class = LinkClass(class);
    Some(LinkKey {
        peer,
        class,
        channel,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_greeting_holds_only_for_its_job_and_its_rank() {
        let (ours, theirs) = (Key([1; _]), Key([2; _]));
        let link = |peer| LinkKey {
            peer: Rank(peer),
            class: LinkClass(255),
            channel: u16::MAX,
        };
        let greeting = write(&ours, Rank(u32::MAX), link(3));
        assert_eq!(read(&ours, Rank(3), &greeting), Some(link(u32::MAX)));
        assert_eq!(read(&ours, Rank(4), &greeting), None);
        assert_eq!(read(&theirs, Rank(3), &greeting), None);
    }
}
