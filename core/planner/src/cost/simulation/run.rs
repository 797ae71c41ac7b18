use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, VecDeque};

use super::model::{Job, Model, StepModel};

/// One pass through the model.
pub struct Run<'a> {
    model: &'a Model,
    most_rounds: u64,
    lanes: Vec<LaneState<'a>>,
    links: Vec<LinkState>,
    /// When each resource has served all that is queued.
    busy_until: Vec<f64>,
    /// The lanes that next start or end a step at each time, of which like hosts have few. The bits
    /// of positive floats sort as they do.
    events: BTreeMap<u64, BinaryHeap<Reverse<usize>>>,
}

#[derive(Clone, Default)]
struct LaneState<'a> {
    /// Its next step, unless it has ended.
    next: Option<&'a StepModel>,
    loop_index: usize,
    round: u64,
    step: usize,
    activity: Activity,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Activity {
    #[default]
    Blocked,
    Starting,
    Working,
}

#[derive(Clone, Default)]
struct LinkState {
    /// When each chunk that is sent and not yet consumed arrives.
    arrivals: VecDeque<f64>,
    busy_until: f64,
}

impl<'a> Run<'a> {
    /// The time at which all lanes end, if the call stops after `most_rounds`.
    pub fn time(model: &'a Model, most_rounds: u64) -> f64 {
        let resources = model.charges.iter().map(|(resource, _)| resource.0 + 1);
        let mut run = Self {
            model,
            most_rounds,
            lanes: vec![LaneState::default(); model.lanes.len()],
            links: vec![LinkState::default(); model.links.len()],
            busy_until: vec![0.0; resources.fold(0, usize::max)],
            events: BTreeMap::new(),
        };
        for (index, lane) in model.lanes.iter().enumerate() {
            run.lanes[index].next = run.step_of(index);
            run.wake(index, lane.start);
        }
        let mut now = 0.0;
        while let Some(mut due) = run.events.first_entry() {
            now = f64::from_bits(*due.key());
            let Some(Reverse(lane)) = due.get_mut().pop() else {
                due.remove();
                continue;
            };
            let Some(step) = run.lanes[lane].next else {
                continue;
            };
            if run.lanes[lane].activity == Activity::Starting {
                let end = run.serve(&step.work, now, now);
                run.schedule(lane, Activity::Working, end);
            } else {
                run.complete(lane, step, now);
            }
        }
        now
    }

    /// Schedules a blocked lane's step, if its chunks are on the way and its slots are free.
    fn wake(&mut self, lane: usize, now: f64) {
        if self.lanes[lane].activity != Activity::Blocked {
            return;
        }
        let Some(step) = self.lanes[lane].next else {
            return;
        };
        let mut start = now.max(self.model.lanes[lane].start);
        for end in &self.model.ends[step.ends.clone()] {
            let arrivals = &self.links[end.link].arrivals;
            match (&end.transfer, arrivals.front()) {
                (None, Some(&arrival)) => start = start.max(arrival),
                (Some(_), _) if arrivals.len() < self.model.links[end.link].slots => {}
                _ => return,
            }
        }
        self.schedule(lane, Activity::Starting, start);
    }

    fn complete(&mut self, lane: usize, step: &StepModel, now: f64) {
        for end in &self.model.ends[step.ends.clone()] {
            let link = &self.model.links[end.link];
            if let Some(transfer) = &end.transfer {
                let done = self.serve(transfer, now, self.links[end.link].busy_until.max(now));
                self.links[end.link].busy_until = done;
                self.links[end.link].arrivals.push_back(done + link.latency);
            } else {
                self.links[end.link].arrivals.pop_front();
            }
            self.wake(link.lanes[usize::from(end.transfer.is_none())], now);
        }
        let state = &mut self.lanes[lane];
        let (rounds, steps) = &self.model.lanes[lane].loops[state.loop_index];
        state.step += 1;
        if state.step == steps.len() {
            (state.step, state.round) = (0, state.round + 1);
        }
        if rounds.start + state.round == rounds.end {
            (state.round, state.loop_index) = (0, state.loop_index + 1);
        }
        state.activity = Activity::Blocked;
        self.lanes[lane].next = self.step_of(lane);
        self.wake(lane, now);
    }

    /// Queues a job at its resources `now`, and returns when it ends if it can begin at `start`.
    fn serve(&mut self, job: &Job, now: f64, start: f64) -> f64 {
        let mut end = start + job.seconds;
        for &(resource, seconds) in &self.model.charges[job.charges.clone()] {
            let until = &mut self.busy_until[resource.0];
            *until = until.max(now) + seconds;
            end = end.max(*until);
        }
        end
    }

    fn schedule(&mut self, lane: usize, activity: Activity, time: f64) {
        self.lanes[lane].activity = activity;
        self.events
            .entry(time.to_bits())
            .or_default()
            .push(Reverse(lane));
    }

    fn step_of(&self, lane: usize) -> Option<&'a StepModel> {
        let state = &self.lanes[lane];
        let (rounds, steps) = self.model.lanes[lane].loops.get(state.loop_index)?;
        let step = &self.model.steps[steps.start + state.step];
        (rounds.start + state.round < self.most_rounds).then_some(step)
    }
}
