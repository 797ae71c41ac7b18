//! Submissions that are translated once, and launched for several calls.

use std::sync::atomic::Ordering::SeqCst;

use anyccl_plugin_api::abi::{LaunchArguments, MemoryKind, NO_BUFFER, PreparedTable, tag};

use super::work::{Arena, Work, local, pattern, sum};
use crate::compare::assert_bits;
use crate::device::Rig;
use crate::plugin::{require_table, subject};
use crate::rule::rules;

rules! { Fused;
    24 Arena(each_launch_has_its_own_arguments) "With `prepared`, each launch has its own buffers and signature, though the next launch or the release follows at once.";
}

const COUNT: usize = 32;
/// With this many lanes, a program is too long for a kernel's arguments.
const MANY: usize = 100;

fn each_launch_has_its_own_arguments(arena: &Arena) {
    let table: &PreparedTable = require_table();
    for lanes in [1, MANY] {
        let inputs = [1, 2, 3].map(|seed| arena.buffer(&pattern(seed, COUNT), seed));
        let outputs = [0; 3].map(|_| arena.buffer(&vec![0; lanes * COUNT], 0));
        let fixed = local(arena.buffer(&pattern(4, COUNT), 0), 0);
        let (health, link) = (arena.health(), arena.link(MemoryKind::Device, 128));
        let mut work = Work::default();
        let mut buffers = Vec::new();
        for lane in 0..lanes {
            work.lane(health, 1);
            let output = local(outputs[1] + (4 * lane * COUNT) as u64, 0);
            work.step(COUNT, &[local(inputs[1], 0), fixed], &[output]);
            buffers.extend([0, NO_BUFFER, 1]);
        }
        work.send(COUNT, fixed, link);
        buffers.extend([NO_BUFFER; 2]);

        let (context, submission) = (arena.device.context(), work.submission(1));
        // SAFETY: the arrays outlive the call, and there is a byte for each operand.
        let prepare = |out| unsafe { (table.prepare)(context, &submission, buffers.as_ptr(), out) };
        let prepared = subject().get("prepare", prepare).unwrap();
        let rig = Rig::new(arena.device);
        let stream = rig.stream();
        for call in 0..3 {
            let arguments = LaunchArguments {
                shifts: [inputs, outputs].map(|all| all[call].wrapping_sub(all[1])),
                signature: 7 + call as u32,
            };
            // SAFETY: the rig waits for its stream when it is dropped, and the arena outlives that.
            let launch =
                |_: *mut ()| unsafe { (table.launch)(context, stream, prepared, &arguments) };
            subject().get("launch", launch).unwrap();
        }
        // SAFETY: it is not used again.
        unsafe { (table.release)(prepared) };
        drop(rig);
        for (call, output) in outputs.into_iter().enumerate() {
            let expected = sum(&pattern(call + 1, COUNT), &pattern(4, COUNT)).repeat(lanes);
            let launch = format!("launch {call} of {lanes} lanes");
            let what = format_args!("{launch} has not written its own output from its own input");
            arena.assert_holds(what, output, &expected);
            assert_bits(
                format_args!("{launch} has not its own signature: its tag"),
                link.control.slots[call].tag.load(SeqCst),
                tag(7 + call as u32, 4 * COUNT as u32),
            );
        }
    }
}
