//! Either end of a connection, as the core sees it.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyccl_plugin_api::{Error, Result};
use anyccl_socket::{Shared, Spawned};

use crate::adapter::{Access, Memory};
use crate::context::Context;
use crate::flow::{End, Flow};
use crate::flush::Flush;
use crate::handshake::Connecting;
use crate::port::Port;
use crate::region::Region;

/// Either end of a one-way connection. A send completes only once it lies in the receiver's
/// buffer, so dropping the connection loses none that has completed.
pub struct Connection {
    /// Tells its regions from those of other connections.
    id: u64,
    context: Arc<Context>,
    ports: Vec<Port>,
    is_sender: bool,
    /// The spare ports that have refused its first device memory, once it has any.
    left_out: Option<Vec<usize>>,
    stage: Stage,
    /// Made with the first region on a device.
    flush: Option<Flush>,
    /// What flushes write and read, if the device needs that. Dropped after them.
    fence: Option<(u64, Region)>,
}

pub(crate) enum Stage {
    Connecting(Box<Connecting>),
    /// Shared with the reactor.
    Open(Spawned<Flow>),
    Failed(Error),
}

impl Connection {
    /// The end that starts by connecting sends.
    pub(crate) fn new(context: Arc<Context>, ports: Vec<Port>, stage: Stage) -> Self {
        static CONNECTIONS: AtomicU64 = AtomicU64::new(0);
        let mut connection = Self {
            id: CONNECTIONS.fetch_add(1, Relaxed),
            context,
            ports,
            is_sender: matches!(stage, Stage::Connecting(_)),
            stage,
            flush: None,
            fence: None,
            left_out: None,
        };
        // Starts the handshake, so that those of many connections overlap. A failure is kept.
        let _ = connection.flow();
        connection
    }

    /// # Safety
    ///
    /// The memory must stay valid as long as the region lives.
    pub(crate) unsafe fn register(&mut self, memory: Memory, is_on_device: bool) -> Result<Region> {
        // SAFETY: the contracts are the same.
        unsafe { self.add_region(memory, is_on_device, self.left_out.is_none()) }
    }

    /// Unless it `may_leave_out` another spare port, that one's refusal is an error: a buffer is not
    /// worth the connection's failover.
    ///
    /// # Safety
    ///
    /// As for `register`.
    unsafe fn add_region(
        &mut self,
        memory: Memory,
        is_on_device: bool,
        may_leave_out: bool,
    ) -> Result<Region> {
        let access = match (self.is_sender, is_on_device) {
            (true, _) => Access::Source,
            (false, false) => Access::Target,
            (false, true) => Access::DeviceTarget,
        };
        let ports = &self.ports;
        let mut refusals = Vec::new();
        // SAFETY: the memory stays valid for as long as the region that is returned.
        let region =
            unsafe { Region::new(self.id, ports, memory, access, is_on_device, &mut refusals) }?;
        let is_known = |port| self.left_out.iter().flatten().any(|known| known == port);
        if let Some((_, refusal)) = refusals
            .iter()
            .find(|(port, _)| !may_leave_out && !is_known(port))
        {
            return Err(refusal.clone());
        }
        let needs_a_flush = access == Access::DeviceTarget && self.flush.is_none();
        let flush = needs_a_flush.then(|| Flush::new(ports, &self.context.options, &mut refusals));
        let flush = flush.transpose()?;
        if let Stage::Open(flow) = &self.stage {
            flow.task.lock().leave_out(&refusals)?;
        }
        if is_on_device {
            (self.left_out.get_or_insert_default())
                .extend(refusals.iter().map(|refusal| refusal.0));
        }
        self.flush = self.flush.take().or(flush);
        if let Some(flush) = &mut self.flush {
            refusals.iter().for_each(|&(port, _)| flush.leave_out(port));
        }
        if let Stage::Connecting(connecting) = &mut self.stage {
            connecting.refusals.extend(refusals);
        }
        Ok(region)
    }

    /// # Safety
    ///
    /// The memory must stay valid as long as the connection.
    pub(crate) unsafe fn lend(&mut self, memory: Memory) -> Result<()> {
        // SAFETY: the connection keeps the region.
        self.fence = Some((memory.address, unsafe {
            self.add_region(memory, true, true)
        }?));
        Ok(())
    }

    /// Posts a message if there is a tag, and otherwise a buffer. `test` sets them going, with one
    /// doorbell for all.
    ///
    /// # Safety
    ///
    /// The memory must stay valid until the operation completes or the connection is dropped.
    pub(crate) unsafe fn post(
        &mut self,
        memory: NonNull<[u8]>,
        region: Option<&Region>,
        tag: Option<u64>,
    ) -> Result<bool> {
        let address = memory.addr().get() as u64;
        let bytes = memory.len() as u64;
        let keys = Region::keys(region, self.id, address, bytes)?;
        let Some(flow) = self.flow()? else {
            return Ok(false);
        };
        match (&mut flow.lock().end, tag) {
            // SAFETY: the message stays valid until it completes or the connection is dropped,
            // which ends all paths.
            (End::Sending(end), Some(tag)) => Ok(unsafe { end.post(address, bytes, keys, tag) }),
            (End::Receiving(end), None) => Ok(end.post(address, bytes, keys)),
            (End::Sending(_), None) => Err(Error::invalid("the end that connected cannot receive")),
            (End::Receiving(_), _) => Err(Error::invalid("the end that accepted cannot send")),
        }
    }

    /// It works after the connection has failed too, for the messages that came before.
    pub(crate) fn flush(&mut self, message: NonNull<[u8]>, region: &Region) -> Result<bool> {
        let address = message.addr().get() as u64;
        let keys = Region::keys(Some(region), self.id, address, 1)?;
        let (Some(flush), Stage::Open(flow), true) =
            (&mut self.flush, &self.stage, keys.is_on_device)
        else {
            return Err(Error::invalid("only what a device received can be flushed"));
        };
        if flush.is_idle()
            && let End::Receiving(receiver) = &mut flow.task.lock().end
        {
            flush.begin(std::mem::take(&mut receiver.unflushed));
        }
        match &self.fence {
            Some((at, fence)) => {
                flush.advance(*at, &Region::keys(Some(fence), self.id, *at, 1)?, true)
            }
            None => flush.advance(address, &keys, false),
        }
    }

    /// Advances the handshake, and gives the flow once there is one.
    pub(crate) fn flow(&mut self) -> Result<Option<&Shared<Flow>>> {
        if let Stage::Connecting(connecting) = &mut self.stage {
            match connecting.advance(&self.context, &self.ports) {
                Ok(None) => {}
                Ok(Some(flow)) => self.stage = Stage::Open(flow),
                Err(error) => self.stage = Stage::Failed(error),
            }
        }
        match &self.stage {
            Stage::Connecting(_) => Ok(None),
            Stage::Open(flow) => Ok(Some(&flow.task)),
            Stage::Failed(error) => Err(error.clone()),
        }
    }
}
