//! An open connection: its paths, and what happens when one of them, or the peer, goes away.
//!
//! When a path fails, only the receiver knows what it delivered, since an acknowledgement may have
//! been lost. So the receiver destroys its queue, which ends all writes, and reports how many
//! stripes it has counted. The sender sends the rest again. A stripe that was counted is never sent
//! twice, and one that was not keeps its buffer posted: no write can land in a buffer given back.

use std::io::ErrorKind;
use std::net::Shutdown;
use std::sync::Arc;
use std::time::Duration;

use anyccl_plugin_api::abi::Completion;
use anyccl_plugin_api::{Error, Result};
use anyccl_socket::{Channel, Instant, Task, Waker};
use rustix::event::PollFlags;
use rustix::net::sockopt;

use crate::context::Context;
use crate::path::{Arrival, Path, PathId};
use crate::receiver::Receiver;
use crate::region::Refusal;
use crate::revival::{self, Revival, Step};
use crate::sender::Sender;
use crate::wire::{Control, violation};

/// How long a sender with no path left waits to hear what did arrive.
const LAST_REPORT_TIMEOUT: Duration = Duration::from_secs(3);
/// How long the channel may be silent. Firewalls forget an idle connection after some minutes.
const KEEPALIVE: Duration = Duration::from_secs(60);
/// For a connection that fails before it has carried anything.
const NEVER_WORKED: &str = ". Nothing ever got through, so RDMA may not pass between these hosts: \
    choose other NICs with NCCL_IB_HCA, or TCP with NCCL_IB_DISABLE=1 or ANYCCL_RULES";

pub(crate) struct Flow {
    pub end: End,
    paths: Vec<Path>,
    revival: Revival,
    /// How many messages had completed at the last attempt to revive a path.
    revived_at: Option<u64>,
    /// Closes when the peer leaves, and carries reports of failed paths, as the surviving paths do.
    channel: Option<Channel>,
    /// The other host, for messages.
    peer: String,
    context: Arc<Context>,
    /// When the sender last asked for a report that has not come.
    asked: Option<Instant>,
    /// Since when no path has been usable.
    stranded: Option<Instant>,
    failure: Option<Error>,
    arrivals: Vec<Arrival>,
}

pub(crate) enum End {
    Sending(Box<Sender>),
    Receiving(Receiver),
}

impl Flow {
    pub fn new(
        end: End,
        paths: Vec<Path>,
        revival: Revival,
        channel: Channel,
        context: Arc<Context>,
    ) -> Self {
        // The connection works without it.
        let _ = sockopt::set_tcp_keepidle(channel.socket(), KEEPALIVE)
            .and_then(|()| sockopt::set_tcp_keepintvl(channel.socket(), KEEPALIVE))
            .and_then(|()| sockopt::set_socket_keepalive(channel.socket(), true));
        Self {
            end,
            paths,
            revival,
            revived_at: None,
            peer: channel.peer().ip().to_string(),
            channel: Some(channel),
            context,
            asked: None,
            stranded: None,
            failure: None,
            arrivals: Vec::new(),
        }
    }

    /// Reports a failure only after all that completed before it.
    pub fn test(&mut self, completions: &mut [Completion]) -> Result<usize> {
        self.attempt(Self::advance);
        let mut count = 0;
        while count < completions.len() {
            let completed = match &mut self.end {
                End::Sending(sender) => sender.complete(),
                End::Receiving(receiver) => receiver.complete(),
            };
            match completed {
                Ok(Some(completion)) => completions[count] = completion,
                Ok(None) if count > 0 => break,
                Ok(None) => return self.failure.clone().map_or(Ok(0), Err),
                Err(error) => {
                    self.close(error.clone());
                    return if count > 0 { Ok(count) } else { Err(error) };
                }
            }
            count += 1;
        }
        Ok(count)
    }

    /// Ends the paths of these ports. If no other is left, it ends none and gives a refusal.
    pub fn leave_out(&mut self, refusals: &[Refusal]) -> Result<()> {
        let Some((_, first)) = refusals.first() else {
            return Ok(());
        };
        let side = usize::from(matches!(self.end, End::Receiving(_)));
        let refusal = |path: &Path| {
            let own = refusals.iter().find(|r| r.0 == path.pairing.ports[side]);
            own.map(|(_, error)| error.message.clone())
        };
        // The other end may be ending the paths of its own far ports just now.
        let is_safe = |path: &Path| path.is_usable() && !path.is_far;
        let far = self
            .paths
            .iter()
            .filter(|path| path.is_far && refusal(path).is_some());
        let far = Vec::from_iter(far.map(|path| path.id));
        if !far.is_empty() && !self.paths.iter().any(is_safe) {
            return Err(Error::invalid(
                "its only paths are beyond NCCL_NET_GDR_LEVEL",
            ));
        }
        if !self.mark_failed(refusal) {
            return Err(first.clone());
        }
        (self.revival.refused).extend(refusals.iter().map(|refusal| refusal.0));
        for path in far {
            self.paths[path.index()].is_withdrawn = true;
            self.tell(Control::Withdrawn { path });
        }
        self.attempt(Self::advance);
        Ok(())
    }

    /// Fails each path in which `judge` finds a problem, unless no path would be left. Returns
    /// whether any is left.
    fn mark_failed(&mut self, judge: impl Fn(&Path) -> Option<String>) -> bool {
        let any_is_left = (self.paths.iter()).any(|p| p.is_usable() && judge(p).is_none());
        for path in (self.paths.iter_mut()).filter(|path| any_is_left && path.is_usable()) {
            path.problem = judge(path);
        }
        any_is_left
    }

    /// Ends all paths, and lets the peer know. The first reason stays.
    fn close(&mut self, reason: Error) {
        self.failure.get_or_insert(reason);
        self.paths.iter_mut().for_each(Path::end);
        self.revival.claim(None);
        let Some(mut channel) = self.channel.take() else {
            return;
        };
        if let End::Receiving(_) = self.end {
            // The acknowledgement of the last message may be lost, and nobody will repeat it.
            for (path, stripes) in self.paths.iter().map(|path| (path.id, path.stripes)) {
                channel.send(&Control::Goodbye { path, stripes }.to_bytes());
            }
        }
        // Closing a socket that has unread bytes would reset it, and a reset does not mean "gone".
        let _ = channel.socket().shutdown(Shutdown::Write);
    }

    fn attempt(&mut self, step: impl FnOnce(&mut Self) -> Result<()>) {
        if self.failure.is_none()
            && let Err(error) = step(self)
        {
            self.close(error);
        }
    }

    fn advance(&mut self) -> Result<()> {
        for path in &mut self.paths {
            path.poll(&mut self.arrivals)?;
        }
        if self.revival.is_running() {
            match self.revival.advance(&mut self.arrivals)? {
                Some(Step::Tell(control)) => self.tell(control),
                Some(Step::Use(path)) => self.replace(Some(*path)),
                None => {}
            }
        }
        self.take_arrivals()?;
        loop {
            match &mut self.end {
                End::Sending(sender) => sender.advance(&mut self.paths),
                End::Receiving(receiver) => receiver.advance(&mut self.paths),
            }
            self.paths.iter_mut().for_each(Path::post);
            let has_failed = |path: &Path| path.problem.is_some() && !path.has_ended();
            let Some(path) = self.paths.iter().position(has_failed) else {
                break;
            };
            self.give_up(path)?;
            self.take_arrivals()?;
        }
        match self.asked.is_some() || !self.paths.iter().any(Path::is_usable) {
            true => self.check_recovery(),
            false => Ok(()),
        }
    }

    /// Handling an arrival may append more.
    fn take_arrivals(&mut self) -> Result<()> {
        let mut next = 0;
        while let Some(&arrival) = self.arrivals.get(next) {
            next += 1;
            match (&mut self.end, arrival) {
                (End::Receiving(receiver), Arrival::Stripe(header, port)) => {
                    receiver.take_stripe(header, port)?;
                }
                (End::Sending(sender), Arrival::Control(Control::Offer(offer))) => {
                    sender.take_offer(offer)?;
                }
                (End::Receiving(_), Arrival::Control(Control::Broken { path })) => {
                    let claimed = self.revival.claim(Some(path));
                    self.replace(claimed);
                    index(&self.paths, path)?.map_or(Ok(()), |path| self.give_up(path))?;
                }
                (End::Sending(_), Arrival::Control(Control::Report { path, stripes })) => {
                    self.revival.claim(Some(path));
                    let Some(path) = index(&self.paths, path)? else {
                        continue;
                    };
                    self.give_up(path)?;
                    if let End::Sending(sender) = &mut self.end {
                        sender.settle(path, stripes)?;
                    }
                }
                (End::Sending(sender), Arrival::Control(Control::Goodbye { path, stripes })) => {
                    if let Some(path) = index(&self.paths, path)? {
                        sender.deliver(path, stripes);
                    }
                }
                (End::Receiving(_), Arrival::Control(Control::Revive { path, address })) => {
                    index(&self.paths, path)?;
                    if self.revival.is_news(path) {
                        let claimed = self.revival.claim(None);
                        self.replace(claimed);
                        self.give_up(path.index())?;
                        let refusal =
                            self.revival
                                .accept(&self.context, &self.paths, path, address);
                        refusal.into_iter().for_each(|control| self.tell(control));
                    }
                }
                (End::Sending(_), Arrival::Control(Control::Revived { path, address })) => {
                    let refusal = self.revival.go_on(&self.context, path, address);
                    refusal.into_iter().for_each(|control| self.tell(control));
                }
                (_, Arrival::Control(Control::Withdrawn { path })) => {
                    index(&self.paths, path)?;
                    self.paths[path.index()].is_withdrawn = true;
                }
                (_, Arrival::Control(Control::Probe)) => {}
                _ => return Err(violation("a message that only this end may send")),
            }
        }
        self.arrivals.clear();
        Ok(())
    }

    /// Ends a path that has failed at either end, and tells the other by every way that is left.
    fn give_up(&mut self, index: usize) -> Result<()> {
        let path = &mut self.paths[index];
        if path.has_ended() {
            return Ok(());
        }
        let problem = path.problem.get_or_insert("the other end lost it".into());
        let (name, peer) = (&path.name, &self.peer);
        let path_name = format!("{name} on {peer}");
        let (problem, id, is_proved) = (problem.clone(), path.id, path.is_proved);
        let control = match &mut self.end {
            End::Sending(_) => {
                path.end();
                self.asked = Some(Instant::now());
                Control::Broken { path: id }
            }
            End::Receiving(receiver) => {
                path.drain_and_end(&mut self.arrivals)?;
                receiver.offer_again();
                let (path, stripes) = (id, path.stripes);
                Control::Report { path, stripes }
            }
        };
        self.tell(control);
        if is_proved && !self.paths[index].is_withdrawn && self.paths.iter().any(Path::is_usable) {
            self.context.warn_of(path_name, &problem);
        }
        Ok(())
    }

    /// Tells the other end by every way that is left.
    fn tell(&mut self, control: Control) {
        if let Some(channel) = &mut self.channel {
            channel.send(&control.to_bytes());
        }
        let usable = self.paths.iter_mut().filter(|path| path.is_usable());
        usable.for_each(|path| path.send_control(control));
    }

    /// Tries a path that has ended. A connection that has carried nothing since its last try does not.
    fn revive(&mut self) {
        let End::Sending(sender) = &self.end else {
            return;
        };
        let is_idle = self.revived_at == Some(sender.completed()) && self.stranded.is_none();
        if is_idle || self.failure.is_some() {
            return;
        }
        let dead = self.context.dead_ports.lock().clone();
        let ended = (0..self.paths.len()).filter(|&index| {
            let path = &self.paths[index];
            let is_candidate = path.is_doubted() || path.has_ended() && self.stranded.is_none();
            is_candidate
                && !path.is_withdrawn
                && !sender.is_in_doubt(index)
                && !dead.contains(&path.port)
        });
        if let Some(request) = self.revival.start(&self.paths, ended) {
            self.revived_at = Some(sender.completed());
            self.tell(request);
        }
    }

    /// Puts a new path in the place of the one that has ended.
    fn replace(&mut self, path: Option<Path>) {
        let Some(path) = path else { return };
        let index = path.id.index();
        if let End::Sending(sender) = &mut self.end {
            sender.restart(index);
            self.revived_at = None;
        }
        if path.is_proved {
            (self.context).note_return(&format!("{} on {}", path.name, self.peer));
        }
        self.paths[index] = path;
        self.stranded = None;
    }

    /// Fails once no path is left, or the receiver does not say what a dead one delivered.
    fn check_recovery(&mut self) -> Result<()> {
        let is_in_doubt = |(index, path): (usize, &Path)| match &self.end {
            End::Sending(sender) => path.has_ended() && sender.is_in_doubt(index),
            End::Receiving(_) => false,
        };
        if !self.paths.iter().enumerate().any(is_in_doubt) {
            self.asked = None;
        }
        let waited = self.asked.map(|asked| asked.elapsed());
        let is_usable = self.paths.iter().any(Path::is_usable);
        if !is_usable {
            // A path between subnets may yet pass its probe.
            let doubted = self.paths.iter().filter(|path| path.is_doubted()).count() as u32;
            let since = self.stranded.get_or_insert_with(Instant::now);
            if since.elapsed() < doubted * 2 * revival::PATIENCE {
                return Ok(());
            }
        }
        match (is_usable, waited) {
            (true, Some(waited)) if waited > self.context.network.patience => {
                Err(self.lost("does not answer"))
            }
            (false, None) => Err(self.lost("is out of reach")),
            (false, Some(waited)) if waited > LAST_REPORT_TIMEOUT => {
                Err(self.lost("is out of reach"))
            }
            _ => Ok(()),
        }
    }

    /// Reads the channel. An orderly close means that the peer has left.
    fn read_channel(&mut self) -> Result<()> {
        let Some(channel) = &mut self.channel else {
            return Ok(());
        };
        // A pipe breaks only after the peer has closed it.
        let error = channel.socket().take_error().ok().flatten();
        let is_cut = error.is_some_and(|error| error.kind() != ErrorKind::BrokenPipe);
        let has_closed = loop {
            match channel.receive() {
                Ok(Some(bytes)) => {
                    (self.arrivals).push(Arrival::Control(Control::from_bytes(&bytes)?))
                }
                end => break end.is_err(),
            }
        };
        self.take_arrivals()?;
        if is_cut {
            // It may have run over the very cable that was pulled, or through a firewall that has
            // forgotten it. The paths do without it, and fail if the peer is really gone.
            self.channel = None;
            self.tell(Control::Probe);
            return Ok(());
        }
        if !has_closed {
            return Ok(());
        }
        // What the peer sent before it left is still delivered.
        let claimed = self.revival.claim(None);
        self.replace(claimed);
        for path in &mut self.paths {
            match self.end {
                End::Sending(_) => path.poll(&mut self.arrivals)?,
                End::Receiving(_) => path.drain_and_end(&mut self.arrivals)?,
            }
        }
        self.take_arrivals()?;
        if let End::Sending(sender) = &mut self.end {
            sender.advance(&mut self.paths);
        }
        Err(self.lost("has closed the connection"))
    }

    fn lost(&self, what: &str) -> Error {
        let each = self.paths.iter().map(|path| match &path.problem {
            Some(problem) => format!("{}: {problem}", path.name),
            None if path.is_doubted() => format!("{}: no probe has passed", path.name),
            None => path.name.clone(),
        });
        let peer = &self.peer;
        let paths = each.collect::<Vec<_>>().join("; ");
        let all_have_failed = self
            .paths
            .iter()
            .all(|path| path.problem.is_some() || path.is_doubted());
        let has_worked = self.paths.iter().any(Path::has_worked);
        let advice = if has_worked { "" } else { NEVER_WORKED };
        Error::peer_lost(match all_have_failed {
            true => format!("every RDMA path to {peer} has failed: {paths}{advice}"),
            false => format!("the peer on {peer} {what} (RDMA paths: {paths})"),
        })
    }
}

impl Task for Flow {
    fn run(&mut self, waker: &Waker, is_woken: bool) -> Option<Instant> {
        if is_woken || self.channel.as_ref().is_some_and(|c| !c.is_flushed()) {
            self.attempt(Self::read_channel);
            self.attempt(|flow| match &flow.channel {
                Some(channel) => waker.watch(channel.socket(), PollFlags::IN),
                None => Ok(()),
            });
        }
        let dead = self.context.dead_ports.lock().clone();
        if !dead.is_empty() {
            self.mark_failed(|path| dead.contains(&path.port).then(|| "its port is down".into()));
        }
        for (nic, event, _) in &*self.context.faults.lock() {
            self.paths
                .iter_mut()
                .for_each(|path| path.suffer(nic, event));
        }
        self.revive();
        self.attempt(Self::advance);
        self.failure.is_none().then(|| self.context.next_tick())
    }
}

impl Drop for Flow {
    fn drop(&mut self) {
        self.close(Error::peer_lost("this end has disconnected"));
    }
}

/// Checks the peer's name for a path. `None` means an earlier or a later one in the same place.
fn index(paths: &[Path], id: PathId) -> Result<Option<usize>> {
    let path = paths.get(id.index());
    let path = path.ok_or_else(|| violation("a path that does not exist"))?;
    Ok((path.id == id).then_some(id.index()))
}
