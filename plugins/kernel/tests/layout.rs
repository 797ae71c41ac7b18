//! The kernel's idea of each structure and constant, compared with the host's by the C++ compiler.

use std::io::Write;
use std::mem::offset_of;
use std::process::{self, Stdio};

use anyccl_kernel::layout::*;
use anyccl_plugin_api::abi::{
    self, Command, DataType, Forwarding, Health, LinkControl, Mailbox, Operand, Operator, Slot,
};

macro_rules! structures {
    ($($name:ident { $($field:ident)* })*) => {[$(
        (format!("sizeof({})", stringify!($name)), size_of::<$name>() as u64),
        $(offset(stringify!($name), stringify!($field), offset_of!($name, $field)),)*
    )*]};
}

macro_rules! variants {
    ($($name:ident { $($variant:ident)* })*) => {[$($(
        (format!("k{}", stringify!($variant)), $name::$variant as u64),
    )*)*]};
}

#[test]
fn the_kernel_and_the_host_agree_on_every_layout() {
    let structures = structures! {
        Recipe {
            count scale scale_address divisor wide scaled data_type operation method element_bytes
            unit sources destinations loans has_lent
        }
        ReduceArguments { recipe addresses flags }
        ServeArguments { mailbox health ticket }
        Changes { shifts signature starts }
        Patch { word buffer }
        Segment { lane_count end_count watch_count movables }
        MovableOperand { forwarding key word offset }
        Forwarding { key address payload }
        Lane { round r#loop step watch waits finished }
        Watch { health stopped }
        End { control payload position limit lent slot_bytes produces flags watch }
        Loop { rounds next first_step }
        Step { recipe next signature }
        Operand { address stride end flags }
        Slot { stamp tag complement lent tiny }
        LinkControl { slots posted freed consumed producer_wants consumer_wants intact }
        Health { abort mismatch wrong_link expected_tag }
        Command { destination source bytes }
        Mailbox { posted commands ticket started done }
    };
    let header = [
        ("staged", offset_of!(Header, staged)),
        ("workspace", offset_of!(Header, workspace)),
        ("starts", offset_of!(Header, starts)),
        ("words", size_of::<Header>()),
    ];
    let variants = variants! {
        DataType { I8 U8 I32 U32 I64 U64 F16 F32 F64 Bf16 F8E4M3 F8E5M2 }
        Operator { Sum Product Max Min }
        Method { Copy Integer32 Integer64 Float32 Float64 Halves BrainHalves }
    };
    let constants = [
        ("sizeof(ExecuteArguments)", 4096),
        ("kSignature", SIGNATURE.into()),
        ("kFnuz", FNUZ.into()),
        ("kMaxThreads", MAX_THREADS.into()),
        ("kMaxBlocks", MAX_BLOCKS as u64),
        ("kSharedWords", SHARED_WORDS as u64),
        ("kArgumentWords", ARGUMENT_WORDS as u64),
        ("kReceiptBytes", RECEIPT_BYTES as u64),
        ("kMaxOperands", abi::MAX_OPERANDS as u64),
        ("kLinkSlots", abi::LINK_SLOTS as u64),
        ("kMailboxCommands", abi::MAILBOX_COMMANDS as u64),
        ("kInlineBytes", abi::INLINE_BYTES as u64),
        ("kNoLink", abi::NO_LINK.into()),
        ("kEndGuarded", abi::END_GUARDED.into()),
        ("kEndHasAnnex", abi::END_HAS_ANNEX.into()),
        ("kOperandLent", abi::OPERAND_LENT.into()),
        ("kEndOpenPlaces", abi::END_OPEN_PLACES.into()),
        ("kEndHolds", abi::END_HOLDS.into()),
        ("kOperandWeight", abi::OPERAND_WEIGHT.into()),
        ("kAverageHeadroom", abi::AVERAGE_HEADROOM),
        ("kWeighted", WEIGHTED.into()),
        ("kFlagReleased", abi::FLAG_RELEASED),
    ];
    let facts = structures
        .into_iter()
        .chain(header.map(|(field, at)| offset("ExecuteArguments", field, at)))
        .chain(variants)
        .chain(constants.map(|(name, value)| (name.to_owned(), value)));

    let mut compiler = process::Command::new("c++")
        .args(["-std=c++17", "-fsyntax-only", "-xc++", "-"])
        .stdin(Stdio::piped())
        .spawn()
        .expect("this test needs a C++ compiler");
    let mut source = compiler.stdin.take().unwrap();
    writeln!(source, "{}", include_str!("../device/layout.h")).unwrap();
    for (expression, value) in facts {
        writeln!(
            source,
            "static_assert({expression} == {value}, \"{expression}\");"
        )
        .unwrap();
    }
    drop(source);
    assert!(
        compiler.wait().unwrap().success(),
        "see the compiler's messages"
    );
}

fn offset(structure: &str, field: &str, offset: usize) -> (String, u64) {
    let field = field.trim_start_matches("r#");
    (
        format!("__builtin_offsetof({structure}, {field})"),
        offset as u64,
    )
}
