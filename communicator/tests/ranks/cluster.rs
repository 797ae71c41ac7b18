//! Starts ranks as threads, each with its own settings.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyccl::{Communicator, Device, Error, ErrorKind, Rank, Result, Runtime, Settings};

#[derive(Clone, Debug)]
pub struct Cluster {
    variables: Vec<Vec<(String, String)>>,
    devices: Vec<String>,
}

impl Cluster {
    /// Ranks on the devices under test.
    pub fn of(size: usize) -> Self {
        let devices = std::env::var("TEST_DEVICES").unwrap_or("cpu".into());
        Self {
            variables: vec![Vec::new(); size],
            devices: devices
                .split(',')
                .cycle()
                .take(size)
                .map(Into::into)
                .collect(),
        }
    }

    /// Ranks whose calls can take slices.
    pub fn on_cpu(size: usize) -> Self {
        Self::on(vec!["cpu"; size])
    }

    /// Ranks that all share the first device under test.
    pub fn on_first_device(size: usize) -> Self {
        Self::on(vec![&*Self::of(1).devices[0]; size])
    }

    /// A rank on each of these devices.
    pub fn on<'a>(devices: impl IntoIterator<Item = &'a str>) -> Self {
        let devices: Vec<_> = devices.into_iter().map(Into::into).collect();
        Self {
            variables: vec![Vec::new(); devices.len()],
            devices,
        }
    }

    /// One rank for each entry of the devices under test, and at least two.
    pub fn of_each_device() -> Self {
        let entries = std::env::var("TEST_DEVICES").map_or(0, |all| all.split(',').count());
        Self::of(entries.max(2))
    }

    pub fn size(&self) -> usize {
        self.devices.len()
    }

    pub fn starts_with_a_gpu(&self) -> bool {
        self.devices[0] != "cpu"
    }

    pub fn with(self, name: &str, value: &str) -> Self {
        self.with_each(name, &[value])
    }

    /// Deals the values out to the ranks.
    pub fn with_each(mut self, name: &str, values: &[&str]) -> Self {
        for (variables, value) in self.variables.iter_mut().zip(values.iter().cycle()) {
            variables.push((name.into(), value.to_string()));
        }
        self
    }

    /// Runs `body` on every rank, and gives what each returned.
    pub fn run<T: Send + 'static>(
        &self,
        body: impl Fn(Communicator) -> T + Send + Sync + 'static,
    ) -> Vec<T> {
        self.try_join(move |joined| body(joined.unwrap()))
    }

    pub fn try_join<T: Send + 'static>(
        &self,
        body: impl Fn(Result<Communicator>) -> T + Send + Sync + 'static,
    ) -> Vec<T> {
        let size = self.size();
        // Ranks with the same settings share a runtime, as the threads of a program would.
        let mut runtimes: Vec<Runtime> = Vec::new();
        for variables in &self.variables {
            let same = self.variables.iter().position(|other| other == variables);
            let shared = runtimes.get(same.unwrap()).cloned();
            let variables: Vec<_> = variables.iter().map(|(n, v)| (&**n, &**v)).collect();
            runtimes.push(shared.unwrap_or_else(|| runtime(&variables)));
        }
        let open = |(runtime, name): (&Runtime, &String)| runtime.device(name, 0).unwrap();
        let devices: Vec<Device> = runtimes.iter().zip(&self.devices).map(open).collect();
        let id = runtimes[0].unique_id().unwrap();
        on_threads(size, format!("{self:?}"), move |rank| {
            let runtime = &runtimes[rank.index()];
            let device = &devices[rank.index()];
            body(Communicator::join(runtime, device, &id, rank, size as u32))
        })
    }
}

pub fn runtime(variables: &[(&str, &str)]) -> Runtime {
    let base = [
        ("NCCL_SOCKET_IFNAME", "lo"),
        ("ANYCCL_HOSTID", "here"),
        ("HOME", env!("CARGO_TARGET_TMPDIR")),
    ];
    Runtime::new(Settings::load_with(&[&base, variables].concat()).unwrap()).unwrap()
}

/// Fails, instead of hanging, if a rank panics or never ends.
pub fn on_threads<T: Send + 'static>(
    size: usize,
    name: String,
    body: impl Fn(Rank) -> T + Send + Sync + 'static,
) -> Vec<T> {
    let (body, (sender, results)) = (Arc::new(body), mpsc::channel());
    let spawn = |rank| {
        let body = body.clone();
        let sender = sender.clone();
        std::thread::spawn(move || {
            let body = std::panic::AssertUnwindSafe(|| body(Rank(rank as u32)));
            let _ = sender.send((rank, std::panic::catch_unwind(body).ok()));
        })
    };
    let threads: Vec<_> = (0..size).map(spawn).collect();
    let mut values = Vec::new();
    for _ in 0..size {
        match results.recv_timeout(Duration::from_secs(if cfg!(debug_assertions) {
            180
        } else {
            40
        })) {
            Ok((rank, Some(value))) => values.push((rank, value)),
            Ok((rank, None)) => panic!("rank {rank} failed in {name}"),
            Err(_) => panic!("a rank hangs in {name}"),
        }
    }
    threads
        .into_iter()
        .for_each(|thread| thread.join().unwrap());
    values.sort_by_key(|&(rank, _)| rank);
    values.into_iter().map(|(_, value)| value).collect()
}

#[track_caller]
pub fn assert_error<T>(result: &Result<T>, kind: ErrorKind, words: &str) {
    let error: &Error = result.as_ref().err().expect("an error");
    assert!(
        error.kind() == kind && error.to_string().contains(words),
        "{error:?}"
    );
}
