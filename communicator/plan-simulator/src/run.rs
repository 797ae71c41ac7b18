//! One pass through the model.

use std::ops::Range;

use anyccl_plugin_api::abi::LINK_SLOTS;

use crate::events::Events;
use crate::model::{Job, LinkModel, Model, slice};

const MOST_SLOTS: usize = 2 * LINK_SLOTS;

pub(crate) struct Run<'a> {
    model: &'a Model,
    most_rounds: u64,
    lanes: Vec<LaneState>,
    links: Vec<LinkState>,
    /// When each resource has served all that is queued.
    busy_until: Vec<f64>,
    events: Events,
}

#[derive(Default)]
struct LaneState {
    start: f64,
    /// The loops after this one.
    loops: Range<u32>,
    /// The rounds of this loop that have not ended.
    rounds: u64,
    steps: Range<u32>,
    step: u32,
    activity: Activity,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Activity {
    #[default]
    Blocked,
    Starting,
    Working,
    Ended,
}

struct LinkState {
    model: LinkModel,
    busy_until: f64,
    /// The chunks that are sent and not yet consumed: the place of the oldest, and their number.
    oldest: u8,
    chunks: u8,
    /// When each arrives.
    arrivals: [f64; MOST_SLOTS],
}

impl<'a> Run<'a> {
    /// The time at which all lanes end, if the call stops after `most_rounds`.
    pub fn time(model: &'a Model, most_rounds: u64) -> f64 {
        let lanes = model.lanes.iter().map(|lane| LaneState {
            start: lane.start,
            loops: lane.loops.clone(),
            ..LaneState::default()
        });
        let links = model.links.iter().map(|&model| LinkState {
            model,
            busy_until: 0.0,
            oldest: 0,
            chunks: 0,
            arrivals: [0.0; MOST_SLOTS],
        });
        let mut run = Self {
            model,
            most_rounds,
            lanes: lanes.collect(),
            links: links.collect(),
            busy_until: vec![0.0; model.resources],
            events: Events::default(),
        };
        for lane in 0..model.lanes.len() as u32 {
            run.enter_loop(lane);
            run.wake(lane, 0.0);
        }
        let mut last = 0.0;
        while let Some((now, lane)) = run.events.pop() {
            last = now;
            let state = &run.lanes[lane as usize];
            if state.activity == Activity::Starting {
                let end = run.serve(&model.steps[state.step as usize].work, now, now);
                run.schedule(lane, Activity::Working, end);
            } else {
                run.complete(lane, now);
            }
        }
        last
    }

    /// Schedules a blocked lane's step, if its chunks are on the way and its slots are free.
    fn wake(&mut self, lane: u32, now: f64) {
        let state = &self.lanes[lane as usize];
        if state.activity != Activity::Blocked {
            return;
        }
        let mut start = now.max(state.start);
        for end in slice(
            &self.model.ends,
            &self.model.steps[state.step as usize].ends,
        ) {
            let link = &self.links[end.link as usize];
            match end.sends {
                true if link.chunks < link.model.slots => {}
                false if link.chunks > 0 => start = start.max(link.arrivals[link.oldest as usize]),
                _ => return,
            }
        }
        self.schedule(lane, Activity::Starting, start);
    }

    fn complete(&mut self, lane: u32, now: f64) {
        let step = &self.model.steps[self.lanes[lane as usize].step as usize];
        for end in slice(&self.model.ends, &step.ends) {
            let index = end.link as usize;
            if end.sends {
                let done = self.serve(&end.transfer, now, self.links[index].busy_until.max(now));
                let link = &mut self.links[index];
                let place = usize::from(link.oldest + link.chunks) % MOST_SLOTS;
                link.arrivals[place] = done + link.model.latency;
                link.busy_until = done;
                link.chunks += 1;
            } else {
                let link = &mut self.links[index];
                link.oldest = (link.oldest + 1) % MOST_SLOTS as u8;
                link.chunks -= 1;
            }
            self.wake(self.links[index].model.lanes[usize::from(!end.sends)], now);
        }
        let state = &mut self.lanes[lane as usize];
        state.activity = Activity::Blocked;
        state.step += 1;
        if state.step == state.steps.end {
            (state.step, state.rounds) = (state.steps.start, state.rounds - 1);
        }
        if state.rounds == 0 {
            self.enter_loop(lane);
        }
        self.wake(lane, now);
    }

    /// Moves a lane on to its next loop, or ends it.
    fn enter_loop(&mut self, lane: u32) {
        let state = &mut self.lanes[lane as usize];
        let next = state.loops.next().map(|at| &self.model.loops[at as usize]);
        let Some(next) = next.filter(|each| each.rounds.start < self.most_rounds) else {
            state.activity = Activity::Ended;
            return;
        };
        state.rounds = next.rounds.end.min(self.most_rounds) - next.rounds.start;
        state.steps = next.steps.clone();
        state.step = next.steps.start;
    }

    /// Queues a job at its resources `now`, and returns when it ends if it can begin at `start`.
    fn serve(&mut self, job: &Job, now: f64, start: f64) -> f64 {
        let mut end = start + job.seconds;
        for &(resource, seconds) in slice(&self.model.charges, &job.charges) {
            let until = &mut self.busy_until[resource.0];
            *until = until.max(now) + seconds;
            end = end.max(*until);
        }
        end
    }

    fn schedule(&mut self, lane: u32, activity: Activity, time: f64) {
        self.lanes[lane as usize].activity = activity;
        self.events.push(time, lane);
    }
}
