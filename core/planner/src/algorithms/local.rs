//! What every collective comes to on a single rank: a copy, scaled if the call asks for that.

use crate::Cluster;
use crate::algorithm::{Algorithm, Order, Path};
use crate::instance::Instance;
use crate::window::Window;

pub struct Local;

impl Algorithm for Local {
    fn name(&self) -> &'static str {
        "local"
    }

    fn order(&self, _: &Cluster) -> Order {
        Order::AtOnce
    }

    fn path(&self, _: &Instance, _: u64) -> Path {
        Path::chain(0, 1)
    }

    fn describe(&self, w: &mut Window) {
        w.finish(0, w.all, &[w.input()], &[w.output()]);
    }
}
