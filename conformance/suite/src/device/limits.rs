//! Checks of the tables `limits`, `costs` and `context`.

use std::sync::LazyLock;

use anyccl_plugin_api::Device;
use anyccl_plugin_api::abi::{
    ContextTable, CostTable, DEVICE_IS_HOST, DataType, DeviceCosts, DeviceLimits, LIMIT_NO_MAPPING,
    LimitTable, STATUS_INVALID, STATUS_UNSUPPORTED, Status,
};

use super::case::sum;
use super::rig::{DEFAULT, Rig};
use super::{PluginFile, open, tables};
use crate::options::options;
use crate::outcome::skip;
use crate::pages::Pages;
use crate::plugin::{host, require_table, subject, with_host};
use crate::rule::rules;

rules! { Limits;
    1 Device(states_limits_that_the_core_can_work_round) "With `limits`, a device lacks only floats, and none if it is the host or has a fused executor. Two streams or more can wait.";
    2 Rig(refuses_what_it_lacks) "With `limits`, a reduction or mapping that the device lacks gives `STATUS_UNSUPPORTED`, and the device works on.";
    3 Plain(states_the_same_costs_each_time) "With `costs`, each is below a second, and every context gives the same.";
    4 Plain(refuses_a_null_context) "With `context`, a null handle gives `STATUS_INVALID`.";
}

/// What the device under test says that it lacks. The first call opens it.
pub(crate) fn limits() -> DeviceLimits {
    static LIMITS: LazyLock<DeviceLimits> = LazyLock::new(|| {
        let table = subject().extension::<LimitTable>();
        table.map_or_else(Default::default, |table| {
            let device = open();
            // SAFETY: the context is open, and `out` is writable.
            let ask = |out| unsafe { (table.describe)(device.context(), out) };
            subject().get("describe", ask).expect("the table `limits`")
        })
    });
    *LIMITS
}

/// The types that it reduces.
pub(crate) fn data_types() -> impl Iterator<Item = DataType> + Clone {
    (DataType::ALL.into_iter()).filter(|&each| limits().reduces(each))
}

/// Skips the rule unless it maps host memory.
pub(crate) fn require_mapping() {
    if !limits().maps_host() {
        skip("its `limits` say that it maps no host memory");
    }
}

fn lacking_types() -> impl Iterator<Item = DataType> {
    (DataType::ALL.into_iter()).filter(|&each| !limits().reduces(each))
}

fn states_limits_that_the_core_can_work_round(device: &PluginFile) {
    require_table::<LimitTable>();
    let limits = limits();
    let is_known = limits.lacking_types >> DataType::ALL.len() == 0;
    assert!(
        is_known && limits.flags & !LIMIT_NO_MAPPING == 0,
        "it sets bits that mean nothing"
    );
    let is_host = device.properties().unwrap().flags & DEVICE_IS_HOST != 0;
    for lacking in lacking_types() {
        let is_float = matches!(lacking.accumulator(), DataType::F32 | DataType::F64);
        let name = lacking.name();
        assert!(is_float, "it lacks {name}, which is no float");
        assert!(
            !is_host && tables().fused.is_null(),
            "it lacks {name}, but is the host or has a fused executor"
        );
    }
    assert!(limits.waiting_streams != 1, "only one stream can wait");
}

fn refuses_what_it_lacks(device: &PluginFile, rig: &Rig) {
    require_table::<LimitTable>();
    let assert_refused = |what: &str, status: Option<Status>| {
        let is_refused = status == Some(STATUS_UNSUPPORTED);
        assert!(
            is_refused,
            "it lacks {what}, but gives no STATUS_UNSUPPORTED"
        );
    };
    let word = rig.word();
    let mut double = sum(1, &[word.address; 2], word.address);
    word.set(21);
    for lacking in lacking_types() {
        double.arithmetic.data_type = lacking;
        // SAFETY: the rig owns the word, which holds an element of any type.
        let outcome = unsafe { device.reduce(DEFAULT, &double) };
        assert_refused(lacking.name(), outcome.err().map(|error| error.status));
    }
    if !limits().maps_host() {
        let pages = Pages::new(1 << 16);
        // SAFETY: no work uses the pages.
        let outcome = unsafe { device.map_host(pages.address() as _, pages.bytes as u64) };
        assert_refused("mapping", outcome.err().map(|error| error.status));
    }
    double.arithmetic.data_type = DataType::U64;
    // SAFETY: the rig owns the word, and the default stream always exists.
    unsafe {
        device.reduce(DEFAULT, &double).expect("a later reduction");
        device.stream_synchronize(DEFAULT).expect("synchronize");
    }
    let found = word.get();
    assert!(found == 42, "a later sum is {found}, not 42");
}

fn states_the_same_costs_each_time() {
    let table = require_table::<CostTable>();
    let ask = |()| {
        let device = open();
        // SAFETY: the context is open, and `out` is writable.
        let ask = |out| unsafe { (table.describe)(device.context(), out) };
        let costs: DeviceCosts = subject().get("describe", ask).expect("the table `costs`");
        [
            ("launch_ns", costs.launch_ns),
            ("work_ns", costs.work_ns),
            ("flags_ns", costs.flags_ns),
            ("fused_step_ns", costs.fused_step_ns),
            ("switch_ns", costs.switch_ns),
        ]
    };
    let [first, second] = [(); 2].map(ask);
    for ((name, one), (_, other)) in first.into_iter().zip(second) {
        assert!(one < 1_000_000_000, "`{name}` is {one}, a second or more");
        assert!(one == other, "`{name}` was {one}, and then {other}");
    }
}

fn refuses_a_null_context() {
    let table = require_table::<ContextTable>();
    let opened = with_host(&host(), |host| {
        // SAFETY: the table outlives the call, the handle may be null, and `out` is writable.
        let open = |out| unsafe { (table.open)(host, options().device, std::ptr::null_mut(), out) };
        subject().get("open", open)
    });
    let is_refused = opened.is_err_and(|error| error.status == STATUS_INVALID);
    assert!(is_refused, "a null context gives no STATUS_INVALID");
}
