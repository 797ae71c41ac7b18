//! Turns `--devices` into a device for each rank.

use anyccl::{Rank, Runtime};
use anyhow::{Context, Result, ensure};

/// What the user asked for: one entry for each rank, or one for all.
pub struct Placement<'a> {
    runtime: &'a Runtime,
    entries: Vec<(String, Option<u32>)>,
}

/// A device that exists, and is not open yet.
pub struct Choice {
    pub plugin: String,
    pub ordinal: u32,
}

impl<'a> Placement<'a> {
    pub fn new(runtime: &'a Runtime, devices: &[String], ranks: u32) -> Result<Self> {
        ensure!(
            devices.len() <= 1 || devices.len() == ranks as usize,
            "--devices names {} devices for {ranks} ranks; name one for each, or one for all",
            devices.len()
        );
        let parse = |device: &String| {
            let Some((plugin, ordinal)) = device.split_once(':') else {
                return Ok((device.clone(), None));
            };
            let ordinal = ordinal.parse().ok();
            let ordinal = ordinal.with_context(|| format!("`{device}` is not like cuda:1"))?;
            Ok((plugin.to_owned(), Some(ordinal)))
        };
        let entries = match devices {
            [] => {
                let ordinal = runtime.settings().chosen_device().and_then(|each| each.1);
                vec![(runtime.device_plugin()?, ordinal)]
            }
            _ => devices.iter().map(parse).collect::<Result<_>>()?,
        };
        Ok(Self { runtime, entries })
    }

    /// Without an ordinal, the ranks of a host that use one plugin take its devices in turn.
    pub fn choose(&self, rank: Rank, local_rank: u32) -> Result<Choice> {
        let entry = |rank: u32| &self.entries[rank as usize % self.entries.len()];
        let (plugin, ordinal) = entry(rank.0).clone();
        let count = self.runtime.device_count(&plugin)?;
        let earlier = rank.0.saturating_sub(local_rank)..rank.0;
        let turn = earlier.filter(|&other| entry(other).0 == plugin).count() as u32;
        let ordinal = ordinal.unwrap_or(turn % count.max(1));
        ensure!(
            ordinal < count,
            "there is no device {plugin}:{ordinal}; `anyccl info` lists the devices"
        );
        Ok(Choice { plugin, ordinal })
    }
}
