//! Any number of hosts on one switch, as network namespaces.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::process::Command;

use crate::hosts::{enter, new_namespace, shell};

/// The switch is a bridge in the caller's own namespace.
pub struct Network(Vec<File>);

impl Network {
    /// The calling process must be under [`UNSHARE`](crate::hosts::UNSHARE).
    pub fn new(hosts: usize) -> Self {
        let network = Self(Vec::from_iter((0..hosts).map(|_| new_namespace())));
        run(shell("ip link add switch up type bridge"));
        for (host, namespace) in network.0.iter().enumerate() {
            let path = format!("/proc/{}/fd/{}", std::process::id(), namespace.as_raw_fd());
            run(shell(&format!(
                "ip link add port{host} up master switch type veth peer name wire netns {path}"
            )));
            let script = format!(
                "printf '%s\\n' 'link set wire addrgenmode none' 'link set lo up' \
                 'address add dev wire {}/24' 'link set wire up' | ip -batch -",
                address(host)
            );
            network.run_on(host, &script);
        }
        // An interface counts only once the kernel has noticed its carrier.
        let script = "until ip link show wire | grep -q 'state UP'; do sleep 0.05; done";
        (0..hosts).for_each(|host| network.run_on(host, script));
        network
    }

    /// Makes a rank's command run on a host.
    pub fn place(&self, command: &mut Command, host: usize) {
        command.env("NCCL_SOCKET_IFNAME", "wire");
        command.env("ANYCCL_HOSTID", format!("h{host}"));
        enter(command, &self.0[host]);
    }

    /// Drops all that goes to or from a host, without a word.
    pub fn set_cut(&self, host: usize, is_cut: bool) {
        let change = ["master switch", "nomaster"][usize::from(is_cut)];
        run(shell(&format!("ip link set port{host} {change}")));
    }

    /// Answers every packet between a host and the others with a reset, as a firewall can. Each
    /// side's own kernel does that, once it takes the other's address for one of its own.
    pub fn set_rejected(&self, host: usize, is_rejected: bool) {
        let change = ["delete", "add"][usize::from(is_rejected)];
        for other in (0..self.0.len()).filter(|&other| other != host) {
            for (near, far) in [(host, other), (other, host)] {
                let far = address(far);
                self.run_on(near, &format!("ip route {change} local {far} dev lo"));
            }
        }
    }

    /// Limits how fast a host sends.
    pub fn set_rate(&self, host: usize, rate: &str) {
        let script =
            format!("tc qdisc replace dev wire root tbf rate {rate} burst 16k latency 50ms");
        self.run_on(host, &script);
    }

    fn run_on(&self, host: usize, script: &str) {
        let mut command = shell(script);
        enter(&mut command, &self.0[host]);
        run(command);
    }
}

fn address(host: usize) -> String {
    format!("192.0.2.{}", host + 1)
}

fn run(mut command: Command) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {output:?}");
}
