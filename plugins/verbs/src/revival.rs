//! Replaces a path that has ended by a new queue pair, which carries data only once a probe has passed.
//!
//! | From | Message | Then |
//! |---|---|---|
//! | Sender | `Revive`, with its end | The receiver connects its own |
//! | Receiver | `Revived`, with its end | The sender connects |
//! | Sender | `Probe`, on the new path | Each end uses the path when it sees the probe pass |
//!
//! Either end calls an attempt off as it would a failed path, with `Broken` or `Report`.

use std::time::Duration;

use anyccl_plugin_api::Result;
use anyccl_socket::Instant;

use crate::context::Context;
use crate::ends::Ends;
use crate::path::{Arrival, Path, PathAddress, PathId};
use crate::routing::Routing;
use crate::wire::Control;

/// How long a sender waits for an answer, or for its probe.
pub(crate) const PATIENCE: Duration = Duration::from_secs(3);
/// The pause after the first attempt that fails. It doubles, up to the second.
const PAUSES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(32)];

/// One end's attempts, of which one runs at a time.
pub(crate) struct Revival {
    ends: Ends,
    /// The ports that lack some of the connection's memory, and so must stay unused.
    pub refused: Vec<usize>,
    /// That of the last attempt.
    generation: u64,
    attempt: Option<Attempt>,
    /// For each path: when it may be tried, and the pause after that.
    due: Vec<(Instant, Duration)>,
}

struct Attempt {
    id: PathId,
    stage: Stage,
    since: Instant,
}

enum Stage {
    Asked(Path),
    /// With whether it is still wanted. Dropping it would wait for its thread.
    Routing(Routing, bool),
    Probing(Path),
}

/// What the connection must do for an attempt.
pub(crate) enum Step {
    Tell(Control),
    /// It takes the place of the ended one.
    Use(Box<Path>),
}

impl Revival {
    pub fn new(ends: Ends, paths: usize) -> Self {
        Self {
            ends,
            refused: Vec::new(),
            generation: 0,
            attempt: None,
            due: vec![(Instant::now(), PAUSES[0]); paths],
        }
    }

    pub fn is_running(&self) -> bool {
        self.attempt.is_some()
    }

    /// For a sender: starts on the one of the `ended` paths that has been due for longest.
    pub fn start(&mut self, paths: &[Path], ended: impl Iterator<Item = usize>) -> Option<Control> {
        let now = Instant::now();
        let ended =
            ended.filter(|&index| self.due[index].0 <= now && !self.is_refused(&paths[index]));
        let index = ended
            .min_by_key(|&index| self.due[index].0)
            .filter(|_| !self.is_running())?;
        let pause = self.due[index].1;
        self.due[index] = (now + pause, PAUSES[1].min(2 * pause));
        self.generation += 1;
        let id = PathId::new(index, self.generation);
        let path = self.make(paths, id)?;
        let address = path.address();
        self.enter(id, Stage::Asked(path));
        Some(Control::Revive { path: id, address })
    }

    /// For a receiver, which must first have [claimed](Self::claim) the last attempt.
    pub fn accept(
        &mut self,
        context: &Context,
        paths: &[Path],
        id: PathId,
        address: PathAddress,
    ) -> Option<Control> {
        self.generation = id.generation();
        let is_possible = !self.is_running() && !self.is_refused(&paths[id.index()]);
        let path = is_possible.then(|| self.make(paths, id)).flatten();
        let is_started = path.is_some_and(|path| self.route(context, path, address));
        (!is_started).then(|| self.call_off(id))
    }

    /// Whether a receiver has heard nothing of this attempt, or of a later one.
    pub fn is_news(&self, id: PathId) -> bool {
        id.generation() > self.generation
    }

    /// For a sender whose receiver has made its end.
    pub fn go_on(
        &mut self,
        context: &Context,
        id: PathId,
        address: PathAddress,
    ) -> Option<Control> {
        let is_it =
            |attempt: &mut Attempt| attempt.id == id && matches!(attempt.stage, Stage::Asked(_));
        let Stage::Asked(path) = self.attempt.take_if(is_it)?.stage else {
            return None;
        };
        (!self.route(context, path, address)).then(|| self.call_off(id))
    }

    /// Ends the attempt `id`, or any. A receiver gets the path if the sender may have used it.
    pub fn claim(&mut self, id: Option<PathId>) -> Option<Path> {
        self.generation = self.generation.max(id.map_or(0, PathId::generation));
        let attempt = self
            .attempt
            .as_mut()
            .filter(|each| id.is_none_or(|id| each.id == id))?;
        if let Stage::Routing(_, is_wanted) = &mut attempt.stage {
            *is_wanted = false;
            return None;
        }
        match self.attempt.take()?.stage {
            Stage::Probing(path) if !self.ends.is_sender => Some(self.checked(path)),
            _ => None,
        }
    }

    /// Appends what has come on the new path.
    pub fn advance(&mut self, arrivals: &mut Vec<Arrival>) -> Result<Option<Step>> {
        let Some(Attempt { id, stage, since }) = self.attempt.take() else {
            return Ok(None);
        };
        let call_off = Step::Tell(self.call_off(id));
        let is_late = self.ends.is_sender && since.elapsed() > PATIENCE;
        let stage = match stage {
            Stage::Asked(_) if is_late => return Ok(Some(call_off)),
            Stage::Routing(mut routing, is_wanted) => {
                match routing.finish()?.and_then(|mut all| all.pop()) {
                    None => Stage::Routing(routing, is_wanted),
                    Some(mut path) if is_wanted && path.is_usable() => {
                        let address = path.address();
                        if self.ends.is_sender {
                            path.send_control(Control::Probe);
                            path.post();
                        }
                        self.enter(id, Stage::Probing(path));
                        let answer = Step::Tell(Control::Revived { path: id, address });
                        return Ok((!self.ends.is_sender).then_some(answer));
                    }
                    Some(_) => return Ok(Some(call_off)),
                }
            }
            Stage::Probing(mut path) => {
                let before = arrivals.len();
                path.poll(arrivals)?;
                path.is_proved = path.has_worked() || arrivals.len() > before;
                if path.is_proved || !self.ends.is_sender && !path.is_usable() {
                    self.due[id.index()].1 = PAUSES[0];
                    return Ok(Some(Step::Use(Box::new(self.checked(path)))));
                } else if is_late || !path.is_usable() {
                    return Ok(Some(call_off));
                }
                Stage::Probing(path)
            }
            asked => asked,
        };
        self.attempt = Some(Attempt { id, stage, since });
        Ok(None)
    }

    fn call_off(&self, path: PathId) -> Control {
        match self.ends.is_sender {
            true => Control::Broken { path },
            false => Control::Report { path, stripes: 0 },
        }
    }

    fn make(&self, paths: &[Path], id: PathId) -> Option<Path> {
        let ended = &paths[id.index()];
        let (port, peer) = self.ends.ports_of(ended.pairing);
        let mut path = Path::new(id, port, peer, ended.pairing, paths.len()).ok()?;
        path.is_proved = false;
        Some(path)
    }

    fn route(&mut self, context: &Context, path: Path, address: PathAddress) -> bool {
        let id = path.id;
        let route = self.ends.route(&path, address, &context.options);
        let routing = Routing::start(vec![path], vec![route], Duration::ZERO, None);
        routing
            .map(|routing| self.enter(id, Stage::Routing(routing, true)))
            .is_ok()
    }

    fn enter(&mut self, id: PathId, stage: Stage) {
        let since = Instant::now();
        self.attempt = Some(Attempt { id, stage, since });
    }

    /// Memory may have been refused since the attempt began.
    fn checked(&self, mut path: Path) -> Path {
        if self.is_refused(&path) {
            path.problem = Some("its port lacks the connection's memory".into());
        }
        path
    }

    fn is_refused(&self, path: &Path) -> bool {
        let [own, _] = self.ends.own_first(path.pairing.ports);
        self.refused.contains(&own)
    }
}
