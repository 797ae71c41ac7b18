/// `reduce`, and `launch` if there is one, take sources with an `OPERAND_WEIGHT`. Without this, the
/// core makes about 25 other reductions of each weighted one, with the same result.
pub const FEATURE_WEIGHTS: u64 = 8;

/// A source's flags hold its weight, times this. Only given with `FEATURE_WEIGHTS`.
///
/// A reduction is weighted if its last source has a weight. It is then a `Sum` of two or more
/// floats, none of them scaled. A source of weight `w` holds the sum of `w` inputs divided by
/// `up(w)`, which is the least power of two not below `w`. The first weight is a power of two, or
/// else zero in the first of three sources. The total `W` is below 2^24, and the divisor `D` is `W`
/// or `up(W)`. These replace steps 2 and 3 of `Arithmetic`, with `x` for the first source:
///
/// 1. If every other source has the bits that `w` copies of `x` would give, the result is
///    `x * (W / D)`. Those are the bits of `x` if `w` is a power of two. Otherwise they are those
///    of `x * (w / up(w))`, rounded to the data type unless some operand is `OPERAND_WIDE`.
/// 2. Otherwise each source that has a weight is multiplied by its `up(w)`, and the products are
///    added in the fixed tree. If that sum is finite, the result is the sum divided by `D`.
/// 3. Otherwise the factors are `up(w) / AVERAGE_HEADROOM` instead. The result is that sum divided
///    by `D`, and then multiplied by `AVERAGE_HEADROOM`.
pub const OPERAND_WEIGHT: u32 = 256;

/// What a weighted sum that is not finite is scaled down by, for a second try: 2^32.
pub const AVERAGE_HEADROOM: u64 = 0x1_0000_0000;
