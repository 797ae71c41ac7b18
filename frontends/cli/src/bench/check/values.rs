//! Inputs whose reduction is exact in their type, in any order and with any accumulator.
//!
//! The arithmetic is on wide integers and the encoding is the conformance suite's, so no code is
//! shared with the library that is being checked.

use anyccl::planner::Reducer;
use anyccl::{DataType, Rank};
use anyccl_conformance::reference::{encode, fraction_bits};

use crate::bench::case::Case;

impl Case {
    /// The bits of `rank`'s input at `position`.
    pub fn input(&self, position: u64, rank: Rank) -> u64 {
        self.encode(self.draw(position, rank), 1)
    }

    /// The bits of the reduction at `position`.
    pub fn result(&self, position: u64) -> u64 {
        let inputs = (0..self.ranks).map(|rank| self.draw(position, Rank(rank)));
        let value = match self.reducer {
            Reducer::Sum => inputs.sum(),
            Reducer::Product => inputs.fold(1, i128::wrapping_mul),
            Reducer::Max => inputs.fold(i128::MIN, i128::max),
            Reducer::Min => inputs.fold(i128::MAX, i128::min),
            Reducer::Average => return self.encode(inputs.sum(), self.ranks),
            Reducer::PreMulSum => (inputs.zip(0..))
                .map(|(input, rank)| input * scale(Rank(rank)))
                .sum(),
        };
        self.encode(value, 1)
    }

    /// The bits of `rank`'s scalar for a pre-multiplied sum.
    pub fn scalar(&self, rank: Rank) -> u64 {
        self.encode(scale(rank), 1)
    }

    fn draw(&self, position: u64, rank: Rank) -> i128 {
        let ranks = u64::from(self.ranks);
        let random = hash(hash(position) ^ u64::from(rank.0));
        let sign = if random >> 63 == 0 { 1 } else { -1 };
        // Where only some ranks can take part, each position picks others.
        let turn = (hash(!position) % ranks + u64::from(rank.0)) % ranks;
        // The magnitudes add up to at most `limit`, so no partial sum is beyond it.
        let share = |limit: u64| match turn < limit {
            true => i128::from(1 + random % (limit / ranks).max(1)),
            false => 0,
        };

        let Some(fraction_bits) = fraction_bits(self.data_type) else {
            let unused = 64 - 8 * self.data_type.bytes();
            let signed = matches!(self.data_type, DataType::I8 | DataType::I32 | DataType::I64);
            let any = match signed {
                true => i128::from(random as i64 >> unused),
                false => i128::from(random >> unused),
            };
            return match self.reducer {
                Reducer::Average if signed => sign * share(u64::MAX >> (unused + 1)),
                Reducer::Average => share(u64::MAX >> unused),
                // Even factors would soon make every product zero.
                Reducer::Product => any | 1,
                _ => any,
            };
        };

        // Every whole number up to this one has an encoding.
        let limit = 2 << fraction_bits;
        let magnitude = match self.reducer {
            Reducer::Sum => share(limit),
            Reducer::PreMulSum => share(limit / 2),
            Reducer::Max | Reducer::Min => i128::from(1 + random % limit),
            Reducer::Product if turn == 0 => i128::from((random % 8) | 1),
            Reducer::Product if turn <= 5 => i128::from(1 + random % 2),
            Reducer::Product => 1,
            Reducer::Average if ranks.is_power_of_two() && ranks <= 512 => share(limit),
            // Scaling by a rounded reciprocal agrees with dividing only for a lone power of two.
            Reducer::Average if turn == 0 => 16 << (random % 5),
            Reducer::Average => 0,
        };
        sign * magnitude
    }

    /// Integers truncate and wrap. Only the type's low bytes count.
    fn encode(&self, value: i128, divisor: u32) -> u64 {
        match fraction_bits(self.data_type) {
            Some(_) => encode(self.data_type, value as f64 / f64::from(divisor)),
            None => (value / i128::from(divisor)) as u64,
        }
    }
}

/// A bijection that makes every bit of the result depend on every bit of `x` (SplitMix64's).
pub fn hash(x: u64) -> u64 {
    let x = x.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

fn scale(rank: Rank) -> i128 {
    2 - i128::from(rank.0 % 2)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::names::{Kind, REDUCERS};

    #[test]
    fn floats_encode_as_their_standards_say() {
        for value in [1.0, -3.0, 1.0 / 3.0, 255.9999999, 16777217.0, -1e-40] {
            assert_eq!(encode(DataType::F64, value), f64::to_bits(value));
            assert_eq!(
                encode(DataType::F32, value),
                u64::from((value as f32).to_bits())
            );
        }
        assert_eq!(encode(DataType::F16, -2.0), 0xc000);
        assert_eq!(encode(DataType::Bf16, 1.0 / 3.0), 0x3eab);
        assert_eq!(encode(DataType::F8E4M3, 448.0), 0x7e);
        assert_eq!(encode(DataType::F8E4M3, 1.0 / 512.0), 0x01);
        assert_eq!(encode(DataType::F8E5M2, 57344.0), 0x7b);
    }

    /// The worst that a library may do: one rank at a time, rounding to the element type after each
    /// operation, and averaging by a reciprocal that is rounded too.
    #[test]
    fn rounding_at_every_step_in_any_order_gives_the_same_bits() {
        for data_type in [DataType::F8E4M3, DataType::F8E5M2] {
            let numbers = (-4096..4096).map(|n| f64::from(n) / 256.0);
            let numbers = numbers.chain((-448..=448).map(f64::from));
            let mut decoded = [f64::NAN; 256];
            for number in numbers.filter(|&number| is_exact(data_type, number)) {
                decoded[encode(data_type, number) as usize] = number;
            }
            let round = |value: f64| decoded[encode(data_type, value) as usize];
            for (reducer, _) in REDUCERS {
                for ranks in [1, 2, 3, 7, 8, 21] {
                    let values = Case {
                        kind: Kind::AllReduce,
                        data_type,
                        reducer,
                        root: Rank(0),
                        ranks,
                        count: 200,
                    };
                    for position in 0..200 {
                        let order = (0..ranks).map(|rank| Rank((rank + position as u32) % ranks));
                        let inputs = order.map(|rank| {
                            let factor = match reducer {
                                Reducer::Average => round(1.0 / f64::from(ranks)),
                                Reducer::PreMulSum => decoded[values.scalar(rank) as usize],
                                _ => 1.0,
                            };
                            round(factor * decoded[values.input(position, rank) as usize])
                        });
                        let result = inputs.reduce(|a, b| match reducer {
                            Reducer::Product => round(a * b),
                            Reducer::Max => a.max(b),
                            Reducer::Min => a.min(b),
                            _ => round(a + b),
                        });
                        let expected = decoded[values.result(position) as usize];
                        assert_eq!(result, Some(expected), "{data_type:?} {reducer:?} {ranks}");
                    }
                }
            }
        }
    }

    fn is_exact(data_type: DataType, number: f64) -> bool {
        let fraction_bits = fraction_bits(data_type).unwrap();
        number.to_bits().trailing_zeros() >= 52 - fraction_bits
    }
}
