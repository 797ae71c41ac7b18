//! Network namespaces that stand in for hosts, and the faults of the network between them.

use std::fs::File;
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{env, io, thread};

use crate::round::{Fault, Round};

/// Runs a command in a network of its own, where it is root.
pub const UNSHARE: [&str; 3] = ["unshare", "--map-root-user", "--net"];
const RESET: &str = "ss --kill --tcp --numeric state connected";

/// What this machine allows.
pub struct Tools {
    pub has_namespaces: bool,
}

impl Tools {
    pub fn find() -> Self {
        let probe = format!(
            "{} sh -ec 'ip link add near type veth; ss -t'",
            UNSHARE.join(" ")
        );
        let output = shell(&probe).output();
        Self {
            has_namespaces: output.is_ok_and(|output| output.status.success()),
        }
    }

    pub fn allow(&self, fault: Fault) -> bool {
        let needs = matches!(fault, Fault::Reset | Fault::Cut | Fault::Partition);
        if needs && !self.has_namespaces {
            assert!(env::var_os("CI").is_none(), "CI cannot make namespaces");
            eprintln!(
                "skipped {}: it needs user namespaces, veth and iproute2",
                fault.name()
            );
        }
        self.has_namespaces || !needs
    }
}

/// The referee's own namespace, and the victim's if that is apart. A veth pair joins them.
pub struct Hosts {
    far: Option<File>,
    /// The near end's and the far end's.
    addresses: [&'static str; 2],
    pulls_cable: bool,
}

impl Hosts {
    /// The calling process must be under [`UNSHARE`].
    pub fn new(round: &Round) -> Self {
        let has_ipv6 = std::fs::exists("/proc/net/if_inet6").unwrap();
        let (addresses, prefix) = match round.is_ipv6 && has_ipv6 {
            true => (["fd00::1", "fd00::2"], "64 nodad"),
            false => (["192.0.2.1", "192.0.2.2"], "24"),
        };
        let hosts = Self {
            far: round.is_apart.then(new_namespace),
            addresses,
            // A rank rightly refuses to start on an interface that is down.
            pulls_cable: round.pulls_cable && round.stage > 0,
        };
        hosts.run(false, "ip link set lo up");
        if let Some(far) = &hosts.far {
            let far = format!("/proc/{}/fd/{}", std::process::id(), far.as_raw_fd());
            hosts.run(
                false,
                &format!("ip link add wire type veth peer name wire netns {far}"),
            );
            for (is_far, address) in [false, true].into_iter().zip(addresses) {
                let script = format!(
                    "printf '%s\\n' 'link set wire addrgenmode none' 'link set lo up' \
                     'address add dev wire {address}/{prefix}' 'link set wire up' | ip -batch -"
                );
                hosts.run(is_far, &script);
            }
            // An interface counts only once the kernel has noticed its carrier.
            let script = "until ip link show wire | grep -q 'state UP'; do sleep 0.05; done";
            hosts.run(false, script);
            hosts.run(true, script);
        }
        if round.fault == Fault::Reset {
            hosts.check_that_resets_work();
        }
        hosts
    }

    /// Makes a rank's command run on its host.
    pub fn place(&self, command: &mut Command, is_victim: bool) {
        if self.far.is_some() {
            command.env("NCCL_SOCKET_IFNAME", "wire");
            command.env("ANYCCL_HOSTID", if is_victim { "far" } else { "near" });
            self.enter(command, is_victim);
        }
    }

    /// Resets every connection of the victim's host, for data and for control.
    pub fn reset(&self) {
        self.run(true, RESET);
    }

    pub fn set_cut(&self, is_cut: bool) {
        if self.pulls_cable {
            return self.run(
                true,
                ["ip link set wire up", "ip link set wire down"][usize::from(is_cut)],
            );
        }
        // Frames for a hardware address that nobody has are dropped without a word.
        for (is_far, peer) in [true, false].into_iter().zip(self.addresses) {
            let script = match is_cut {
                true => format!("ip neighbor replace {peer} dev wire lladdr 02:00:00:00:00:01"),
                false => format!("ip neighbor delete {peer} dev wire"),
            };
            self.run(is_far, &script);
        }
    }

    /// `ss` succeeds even where the kernel cannot do it.
    fn check_that_resets_work(&self) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        self.run(false, RESET);
        let advice = "this kernel lacks CONFIG_INET_DIAG_DESTROY; leave reset out of FAULT_KINDS";
        assert!(stream.peer_addr().is_err(), "{advice}");
    }

    fn run(&self, is_far: bool, script: &str) {
        let mut command = shell(script);
        self.enter(&mut command, is_far);
        let output = command.output().unwrap();
        assert!(output.status.success(), "{script}: {output:?}");
    }

    fn enter(&self, command: &mut Command, is_far: bool) {
        if let Some(far) = self.far.as_ref().filter(|_| is_far) {
            enter(command, far);
        }
    }
}

/// Makes a command run in a namespace, which must stay open until it has started.
pub fn enter(command: &mut Command, namespace: &File) {
    let namespace = namespace.as_raw_fd();
    // SAFETY: the child makes one system call, on a descriptor that the hosts keep open.
    unsafe {
        command.pre_exec(move || match libc::setns(namespace, libc::CLONE_NEWNET) {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        })
    };
}

pub fn new_namespace() -> File {
    let made = thread::spawn(|| {
        // SAFETY: this changes only the network of this thread, which then ends.
        assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNET) }, 0);
        File::open("/proc/thread-self/ns/net").unwrap()
    });
    made.join().unwrap()
}

pub fn shell(script: &str) -> Command {
    let mut command = Command::new("sh");
    let path = format!("{}:/usr/sbin:/sbin", env::var("PATH").unwrap_or_default());
    command.args(["-ec", script]).env("PATH", path);
    command
}
