//! What the ranks tell each other first. It is the same in all communicators that are split or
//! shrunk from one, so those inherit it.

use std::iter::zip;
use std::sync::Arc;

use anyccl_control::{Contact, Control};
use anyccl_host::Float8;
use anyccl_planner::Rank;
use anyccl_plugin_api::abi::FEATURE_OPEN_PLACES;
use anyccl_settings::shared_settings;
use anyccl_topology::Policy;
use serde::{Deserialize, Serialize};

use super::offer::Offer;
use super::peers::Sharer;
use super::{Condition, member};
use crate::runtime::Cores;
use crate::{Cancel, Device, Error, Result, Runtime};

/// What a rank needs of the others before it can describe itself.
#[derive(Serialize, Deserialize)]
pub(super) struct Identity {
    pub host: String,
    pub plugin: String,
    pub sharer: Option<Sharer>,
    pub float8: Float8,
    pub cores: Cores,
    /// Whether all of its executors can compare tags with open places.
    pub knows_places: bool,
    pub has_one_sided: bool,
    pub offer: Option<Offer>,
}

/// What a communicator passes on to those that are made of its ranks.
pub(super) struct Inheritance {
    /// By rank.
    pub identities: Vec<Arc<Identity>>,
    /// Whether all ranks that claim to share a host have been found to.
    pub are_hosts_proved: bool,
}

impl Inheritance {
    /// That of a communicator of these `ranks`, in this order.
    pub fn of(&self, ranks: &[Rank]) -> Self {
        let identity = |rank: &Rank| self.identities[rank.index()].clone();
        Self {
            identities: ranks.iter().map(identity).collect(),
            are_hosts_proved: self.are_hosts_proved,
        }
    }

    /// Has ranks that know nothing of each other meet, and checks that they agree on their settings.
    pub fn gather(
        runtime: &Runtime,
        device: &Device,
        control: &Control,
        condition: &Condition,
        cancel: &Cancel,
    ) -> Result<Self> {
        let settings = runtime.settings();
        let identity = Identity {
            host: settings.host.clone(),
            plugin: device.plugin().to_owned(),
            sharer: Sharer::of(settings, device, member::process()),
            float8: device.float8(),
            cores: Cores::own(settings.host()),
            knows_places: !device.context().has_fused()
                || device.context().has_feature(FEATURE_OPEN_PLACES),
            has_one_sided: device.is_host() || device.context().serves_mailboxes(),
            offer: Offer::of(runtime, device),
        };
        let own = (identity, control.contact.clone(), settings.policy());
        let all = condition.all_gather(control, &own, Some(settings.start_up_timeout()), cancel)?;
        let (identities, contacts, policies): (Vec<_>, Vec<_>, Vec<_>) = all.into_iter().collect();
        compare(&policies, &contacts, condition)?;
        control.meet(contacts);
        Ok(Self {
            identities: identities.into_iter().map(Arc::new).collect(),
            are_hosts_proved: false,
        })
    }
}

fn compare(policies: &[Policy], contacts: &[Contact], condition: &Condition) -> Result<()> {
    let Some(odd) = policies.iter().position(|other| *other != policies[0]) else {
        return Ok(());
    };
    let [first, other] = [0, odd].map(|index| {
        let name = condition.members.name_of(Rank(index as u32));
        format!("{name} on host {}", contacts[index].host)
    });
    let pairs = zip(
        shared_settings(&policies[0]),
        shared_settings(&policies[odd]),
    );
    let differences: Vec<_> = pairs
        .filter(|(one, another)| one != another)
        .map(|((name, one), (_, another))| {
            format!("{name}, but {first} has {one:?} and {other} has {another:?}")
        })
        .collect();
    Err(Error::usage(format_args!(
        "ranks must agree on {}",
        differences.join("; and on ")
    )))
}
