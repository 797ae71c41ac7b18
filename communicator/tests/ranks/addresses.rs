//! Where ranks listen, whom they let in, and which of them really share a host.

use std::net::TcpListener;
use std::ptr::NonNull;
use std::time::{Duration, Instant};

use anyccl::abi::{Address, Credentials, Greeting, PortProperties};
use anyccl::{Communicator, ErrorKind, Op, Rank, Result};
use anyccl_plugin_api::{Error, Host, Mapping, Net, export_net};
use anyccl_shm::Shm;

use crate::cluster::{Cluster, assert_error, on_threads, runtime};

fn sum(comm: &Communicator) {
    let mut data = vec![comm.rank().0; 100_000];
    comm.all_reduce(&mut data, Op::Sum).unwrap();
    assert_eq!(data, vec![(0..comm.size()).sum::<u32>(); 100_000]);
}

fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .port()
}

/// Ranks that meet at a fixed address, each with its own further settings.
fn meet(settings: Vec<Vec<(&'static str, &'static str)>>) -> Vec<Result<()>> {
    let address = format!("127.0.0.1:{}", free_port());
    let size = settings.len();
    on_threads(size, "fixed address".into(), move |rank| {
        let base = [("NCCL_COMM_ID", &*address), ("ANYCCL_TRANSPORTS", "tcp")];
        let runtime = runtime(&[&base, &settings[rank.index()][..]].concat());
        let device = runtime.device("cpu", 0)?;
        let id = runtime.unique_id()?;
        Communicator::join(&runtime, &device, &id, rank, size as u32).map(|comm| sum(&comm))
    })
}

#[test]
fn ranks_meet_and_talk_over_ipv6() {
    if TcpListener::bind("[::1]:0").is_err() {
        return anyccl_conformance::program::skip("loopback has no IPv6 address");
    }
    let cluster = Cluster::on_cpu(3).with("NCCL_SOCKET_FAMILY", "AF_INET6");
    cluster
        .with("ANYCCL_TRANSPORTS", "tcp")
        .run(|comm| sum(&comm));
}

#[test]
fn every_listener_is_within_the_port_range() {
    // Below the ports that the kernel hands out, so that no other test takes one.
    let is_free = |port| TcpListener::bind(("127.0.0.1", port)).is_ok();
    let first = (20_000..30_000)
        .step_by(10)
        .find(|&first| (first..first + 5).all(is_free))
        .unwrap();
    let range = |count: u16| {
        Cluster::on_cpu(2).with("ANYCCL_TRANSPORTS", "tcp").with(
            "ANYCCL_PORT_RANGE",
            &format!("{first}-{}", first + count - 1),
        )
    };
    // Each rank has one for control and one for tcp. The rendezvous has closed its own.
    let counted = std::sync::Barrier::new(2);
    range(5).run(move |comm| {
        sum(&comm);
        let listening = (first..first + 5)
            .filter(|&port| std::net::TcpStream::connect(("127.0.0.1", port)).is_ok());
        assert_eq!(listening.count(), 4);
        counted.wait();
    });
    for error in range(3).try_join(|joined| joined.unwrap_err().to_string()) {
        assert!(error.contains("widen ANYCCL_PORT_RANGE"), "{error}");
    }
}

#[test]
fn a_fixed_address_lets_in_only_those_with_the_secret() {
    let secret = ("ANYCCL_SECRET", "open sesame");
    let encrypt = ("ANYCCL_ENCRYPT", "1");
    assert_eq!(meet(vec![vec![secret, encrypt]; 2]), [Ok(()), Ok(())]);
    assert_eq!(meet(vec![vec![encrypt]; 2]), [Ok(()), Ok(())]);
    for stranger in [
        vec![],
        vec![("ANYCCL_SECRET", "open barley")],
        vec![secret, encrypt],
    ] {
        let results = meet(vec![vec![secret, ("ANYCCL_TIMEOUT", "2")], stranger]);
        assert_error(&results[0], ErrorKind::Timeout, "absent: rank 1");
        assert_error(&results[1], ErrorKind::Remote, "ANYCCL_SECRET");
    }
    assert_error(
        &meet(vec![vec![encrypt, ("ANYCCL_SECRET", "none")]])[0],
        ErrorKind::InvalidArgument,
        "set ANYCCL_SECRET",
    );
}

#[test]
fn ranks_share_memory_only_if_they_can_attach_whatever_their_hosts_are_called() {
    let cluster = Cluster::on_cpu(5).with("ANYCCL_TRANSPORTS", "clone,tcp");
    let machines = [1, 2, 1, 3, 2];
    cluster
        .with_each("ANYCCL_CLONE_MACHINE", &["1", "2", "1", "3", "2"])
        .run(move |comm| {
            let own = comm.rank();
            for peer in comm.topology().ranks().filter(|&peer| peer != own) {
                let shares = machines[own.index()] == machines[peer.index()];
                let expected = if shares { "clone" } else { "tcp" };
                assert_eq!(comm.topology().route(own, Rank(peer.0)).transport, expected);
            }
            sum(&comm);
        });
}

/// Shared memory on machines that were cloned from one image, and so agree on every name.
/// A call to another machine is refused only after a while.
struct Cloned(Shm, u8);

export_net!("clone", Cloned, mapping);

impl Net for Cloned {
    type Listener = <Shm as Net>::Listener;
    type Connection = Result<<Shm as Net>::Connection, Instant>;

    fn open(host: &Host) -> Result<Self, Error> {
        let machine = host
            .setting("machine")?
            .ok_or(Error::unavailable("it is for one test"))?;
        Ok(Self(Shm::open(host)?, machine))
    }

    fn ports(&self) -> &[PortProperties] {
        self.0.ports()
    }

    fn listen(&self, port: usize, key: &Credentials) -> Result<(Self::Listener, Address), Error> {
        let (listener, mut address) = self.0.listen(port, key)?;
        address.bytes[127] = self.1;
        Ok((listener, address))
    }

    fn connect(
        &self,
        port: usize,
        key: &Credentials,
        to: &Address,
        greeting: &Greeting,
    ) -> Result<Self::Connection, Error> {
        match to.bytes[127] == self.1 {
            true => self.0.connect(port, key, to, greeting).map(Ok),
            false => Ok(Err(Instant::now() + Duration::from_millis(200))),
        }
    }

    fn established(&self, connection: &mut Self::Connection) -> Result<bool, Error> {
        match connection {
            Ok(connection) => self.0.established(connection),
            Err(refusal) if Instant::now() < *refusal => Ok(false),
            Err(_) => Err(Error::peer_lost("no such socket on this machine")),
        }
    }

    fn accept(
        &self,
        listener: &mut Self::Listener,
    ) -> Result<Option<(Self::Connection, Greeting)>, Error> {
        let accepted = self.0.accept(listener)?;
        Ok(accepted.map(|(connection, greeting)| (Ok(connection), greeting)))
    }
}

impl Mapping for Cloned {
    fn map(
        &self,
        connection: &mut Self::Connection,
        bytes: usize,
    ) -> Result<Option<NonNull<u8>>, Error> {
        self.0.map(connection.as_mut().unwrap(), bytes)
    }
}
