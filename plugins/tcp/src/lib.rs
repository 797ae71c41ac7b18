//! The `tcp` net plugin: messages over authenticated TCP connections that resume after a break,
//! and send again what arrives damaged.
//!
//! Bytes move inside `test`, so that messages posted together share a system call. To fill a fast
//! link the core runs several connections side by side, as many as the port's `streams` says. One
//! thread answers handshakes and restores broken connections. `docs/cluster/tcp.md` has the
//! options.

mod accept_queue;
mod backlog;
mod estimate;
mod fault;
mod frame;
mod inbox;
mod incoming;
mod interface;
mod messages;
mod meter;
mod paths;
mod receiver;
mod records;
mod sender;
mod socket;
mod wire;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyccl_plugin_api::abi::{Address, Credentials, Greeting, PortProperties};
use anyccl_plugin_api::{Error, Host, Net, Options, PluginOption, Result, abi, export_net};
use anyccl_process::PerProcess;
use anyccl_socket::{Endpoint, Network, Ports, PreSharedKey, Reactor, Shared, Spawned, Task};

use accept_queue::AcceptQueue;
use estimate::Resources;
use interface::Interface;
use paths::Destination;
use receiver::Receiver;
use sender::{Dialer, Paths, Sender, Target};
use wire::PROTOCOL_ID;

export_net!("tcp", Tcp, messages; options, paths, regions, resends);

impl anyccl_plugin_api::Regions for Tcp {}

impl anyccl_plugin_api::Resends for Tcp {
    fn resent_bytes(&self, connection: &mut Connection) -> Result<u64> {
        Ok(match &connection.0 {
            End::Sending(sender) => sender.task.lock().resent_bytes(),
            End::Receiving { .. } => 0,
        })
    }
}

impl Options for Tcp {
    const OPTIONS: &[PluginOption] = &[
        PluginOption::integer(
            c"streams",
            c"Sockets side by side for one direction of a pair, up to 32. Unset: by the link's \
              speed and the cores",
        ),
        PluginOption::integer(
            c"threads",
            c"Progress threads for all of a host's ranks together. Unset: by the link's speed and \
              the cores",
        ),
        PluginOption::integer(
            c"idle_connections",
            c"How many of a process's outgoing connections keep their sockets while they are idle. \
              Unset: 32",
        ),
    ];
    const ALIASES: &std::ffi::CStr = c"Socket";
    const ROLES: u32 = abi::ROLE_LAST_RESORT;
}

/// The TCP network, with a port for each allowed interface.
#[derive(Debug)]
pub struct Tcp {
    host: Host,
    /// For each port, all addresses with its own first.
    networks: Vec<Network>,
    ports: Vec<PortProperties>,
    stop_patience: Duration,
    most_idle: usize,
    /// Started when first needed, and again in a forked child.
    reactor: PerProcess<Option<(Arc<Reactor>, Arc<Paths>)>>,
    listening: PerProcess<Ports>,
}

/// A listening port. It stays open for as long as an accepted connection may need to resume.
#[derive(Debug)]
pub struct Listener {
    queue: Arc<Spawned<AcceptQueue>>,
    endpoint: Endpoint,
}

/// Either end of a one-way connection. Dropping it leaves the kernel to deliver what was sent.
#[derive(Debug)]
pub struct Connection(End);

#[derive(Debug)]
enum End {
    Sending(Spawned<Sender>),
    Receiving {
        receiver: Shared<Receiver>,
        /// Where its sender redials.
        _accept_queue: Arc<Spawned<AcceptQueue>>,
    },
}

impl Tcp {
    fn spawn<T: Task>(&self, make: impl FnOnce(Arc<Paths>) -> Result<T>) -> Result<Spawned<T>> {
        let (reactor, paths) = self.running()?;
        Ok(reactor.spawner().spawn(make(paths)?))
    }

    fn running(&self) -> Result<(Arc<Reactor>, Arc<Paths>)> {
        let mut running = self.reactor.lock();
        let running = match &mut *running {
            Some(running) => running,
            none => {
                let paths = Arc::new(Paths::new(self.most_idle));
                none.insert((Arc::new(Reactor::start("anyccl-tcp")?), paths))
            }
        };
        Ok(running.clone())
    }
}

impl Net for Tcp {
    type Listener = Listener;
    type Connection = Connection;

    fn open(host: &Host) -> Result<Self> {
        let network = Network::of(host)?;
        let resources = Resources::of(host)?;
        let seconds = host.setting("stop_patience")?.unwrap_or(600.0);
        let stop_patience = Duration::try_from_secs_f64(seconds).map_err(|error| {
            Error::invalid(format!("option stop_patience is {seconds}: {error}"))
        })?;
        let interfaces = Interface::list(&network, Path::new("/sys/class/net"));
        let networks = interfaces.iter().map(|each| network.preferring(&each.name));
        Ok(Self {
            host: host.clone(),
            networks: networks.collect(),
            ports: interfaces.iter().map(|each| resources.port(each)).collect(),
            stop_patience,
            most_idle: host.setting("idle_connections")?.unwrap_or(32),
            reactor: PerProcess::new(),
            listening: PerProcess::new(),
        })
    }

    fn ports(&self) -> &[PortProperties] {
        &self.ports
    }

    fn listen(&self, port: usize, credentials: &Credentials) -> Result<(Listener, Address)> {
        let network = &self.networks[port];
        let psk = PreSharedKey::of(PROTOCOL_ID, credentials);
        let reactor = || Ok(self.running()?.0);
        let (socket, endpoint) = (self.listening.lock()).listen(network, &psk, reactor, |_| ())?;
        let accept_queue = self.spawn(|_| Ok(AcceptQueue::new(socket, network.patience)))?;
        accept_queue
            .task
            .lock()
            .wake_with(accept_queue.waker.clone());
        let address = Destination::anywhere(endpoint.clone()).address();
        let queue = Arc::new(accept_queue);
        Ok((Listener { queue, endpoint }, address))
    }

    /// The routing table picks the source address: forcing the port's own would get packets
    /// dropped wherever the route to the peer leaves by another interface.
    fn connect(
        &self,
        port: usize,
        credentials: &Credentials,
        address: &Address,
        greeting: &Greeting,
    ) -> Result<Connection> {
        let sender = self.spawn(|paths| {
            let target = Target {
                network: self.networks[port].clone(),
                psk: PreSharedKey::of(PROTOCOL_ID, credentials),
                destination: Destination::read(address)?,
                paths,
                stop_patience: self.stop_patience,
            };
            Dialer::new(self.host.clone(), target, *greeting).map(Sender::new)
        })?;
        Ok(Connection(End::Sending(sender)))
    }

    /// Once true it stays so, however soon the other end leaves. Sending then reports that.
    fn established(&self, connection: &mut Connection) -> Result<bool> {
        let End::Sending(sender) = &connection.0 else {
            return Ok(true);
        };
        let sender = sender.task.lock();
        match &sender.failure {
            Some(error) if !sender.is_established() => Err(error.clone()),
            _ => Ok(sender.is_established()),
        }
    }

    fn accept(&self, listener: &mut Listener) -> Result<Option<(Connection, Greeting)>> {
        let Some((receiver, greeting)) = listener.queue.task.lock().pop()? else {
            return Ok(None);
        };
        let end = End::Receiving {
            receiver,
            _accept_queue: listener.queue.clone(),
        };
        Ok(Some((Connection(end), greeting)))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if !self.queue.task.is_inherited() {
            self.queue.task.lock().refuse_new();
        }
    }
}
