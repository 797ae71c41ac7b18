//! Comparisons whose failures a plugin's author can read without knowing Rust.

use std::fmt::{Display, LowerHex};

/// Fails unless the value that `what` names is the expected one.
#[track_caller]
pub(crate) fn assert_is<T: PartialEq + Display>(what: impl Display, found: T, expected: T) {
    assert!(found == expected, "{what} is {found}, not {expected}");
}

/// Like `assert_is`, for an address, a tag or other bits.
#[track_caller]
pub(crate) fn assert_bits<T: PartialEq + LowerHex>(what: impl Display, found: T, expected: T) {
    assert!(found == expected, "{what} is {found:#x}, not {expected:#x}");
}

/// Fails at the first element that is not the expected one, with its index.
#[track_caller]
pub(crate) fn assert_elements<T: PartialEq + LowerHex>(
    what: impl Display,
    found: &[T],
    expected: &[T],
) {
    let length = expected.len();
    assert_is(format_args!("the length of {what}"), found.len(), length);
    let Some(index) = first_difference(found, expected) else {
        return;
    };
    let unit = if size_of::<T>() == 1 {
        "byte"
    } else {
        "element"
    };
    let (found, expected) = (&found[index], &expected[index]);
    panic!("{what}: {unit} {index} of {length} is {found:#x}, not {expected:#x}");
}

/// Whole blocks are compared first, which is quick even in a build that is not optimised.
pub(crate) fn first_difference<T: PartialEq>(one: &[T], other: &[T]) -> Option<usize> {
    const BLOCK: usize = 1 << 14;
    let mut blocks = one.chunks(BLOCK).zip(other.chunks(BLOCK));
    let start = BLOCK * blocks.position(|(one, other)| one != other)?;
    let mut pairs = one[start..].iter().zip(&other[start..]);
    Some(start + pairs.position(|(one, other)| one != other)?)
}

/// The items, with commas between them.
pub(crate) fn list(items: impl IntoIterator<Item = impl ToString>) -> String {
    Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(", ")
}
