//! Spells out a weighted step in the arithmetic of level 1, for a device that lacks
//! `FEATURE_WEIGHTS`. It takes about 25 steps and gives the same bits, so the device's peers need
//! not know.
//!
//! Level 1 cannot compare or choose. Both are done on the bits of the accumulators, as unsigned
//! integers.

use anyccl_planner::{DataType, Operand, Place, Plan, Step, UNIT_BYTES};
use anyccl_plugin_api::abi::{AVERAGE_HEADROOM, Arithmetic, Operator};

/// The same plan with no weights, for a call on `data_type` among `size` ranks.
pub(crate) fn without_weights(mut plan: Plan, data_type: DataType, size: u32) -> Plan {
    for lane in &mut plan.lanes {
        let free = lane.scratch_bytes.next_multiple_of(UNIT_BYTES);
        for each in &mut lane.loops {
            for step in std::mem::take(&mut each.steps) {
                if step.weight() == 0 {
                    each.steps.push(step);
                    continue;
                }
                let mut writer = Writer {
                    data_type,
                    original: &step,
                    steps: &mut each.steps,
                    free,
                };
                writer.average(step.divisor(size));
                lane.scratch_bytes = lane.scratch_bytes.max(writer.free);
            }
        }
    }
    plan
}

/// Writes the steps that stand for one.
struct Writer<'a> {
    data_type: DataType,
    original: &'a Step,
    steps: &'a mut Vec<Step>,
    /// Where the unused scratch memory starts.
    free: u64,
}

impl Writer<'_> {
    /// Follows the definition at `abi::OPERAND_WEIGHT`.
    fn average(&mut self, divisor: u32) {
        let original = self.original;
        let load = |source: &Operand| {
            let value = self.allocate();
            let plain = Operand {
                weight: 0,
                ..*source
            };
            self.floats(&[plain], 1.0, 0, &[value]);
            (value, source.weight)
        };
        let values: Vec<_> = original.sources.iter().map(load).collect();
        let [result, other, flag] = [(); 3].map(|()| self.allocate());

        self.sum(&values, 1.0, 0, result);
        // Zero if the sum is finite, and otherwise a NaN.
        self.floats(&[result, scaled(result)], -1.0, 0, &[flag]);
        self.floats(&[result], 1.0, divisor, &[result]);
        let headroom = AVERAGE_HEADROOM as f64;
        self.sum(&values, headroom.recip(), divisor, other);
        self.floats(&[scaled(other)], headroom, 0, &[other]);
        self.choose(flag, other, result);

        self.compare(&values, flag, result);
        let share = f64::from(original.weight()) / f64::from(divisor);
        self.floats(&[scaled(values[0].0)], share, 0, &[result]);
        self.choose(flag, other, result);
        self.floats(&[other], 1.0, 0, &original.destinations);
    }

    /// Adds up the sums that the values stand for, each times `factor`.
    fn sum(&mut self, values: &[(Operand, u32)], factor: f64, divisor: u32, to: Operand) {
        let scale = |weight: u32| factor * f64::from(weight.next_power_of_two());
        let weighted = || values.iter().filter(|&&(_, weight)| weight != 0);
        let common = weighted().next().map_or(1.0, |&(_, weight)| scale(weight));
        let term = |&(value, weight): &(Operand, u32)| {
            if scale(weight) == common {
                return scaled(value);
            }
            let term = self.allocate();
            self.floats(&[scaled(value)], scale(weight), 0, &[term]);
            term
        };
        let terms: Vec<_> = weighted().map(term).collect();
        self.floats(&terms, common, divisor, &[to]);
    }

    /// Makes `differs` zero where every value is what copies of the first one would give.
    fn compare(&mut self, values: &[(Operand, u32)], differs: Operand, spare: Operand) {
        let first = values[0].0;
        let original = self.original;
        let mut operands = original.sources.iter().chain(&original.destinations);
        let rounds = self.data_type.is_narrow() && !operands.any(|operand| operand.wide);
        let element = rounds.then(|| Operand {
            wide: false,
            ..self.allocate()
        });
        for (index, &(value, weight)) in values.iter().enumerate().skip(1) {
            let mut expected = first;
            if !weight.is_power_of_two() {
                let share = f64::from(weight) / f64::from(weight.next_power_of_two());
                self.floats(&[scaled(first)], share, 0, &[element.unwrap_or(spare)]);
                if let Some(element) = element {
                    self.floats(&[element], 1.0, 0, &[spare]);
                }
                expected = spare;
            }
            let difference = if index == 1 { differs } else { spare };
            self.integers(Operator::Sum, &[value, scaled(expected)], 0, difference);
            if index > 1 {
                self.integers(Operator::Max, &[differs, spare], 0, differs);
            }
        }
    }

    /// Keeps `kept` where `flag` is not zero, and elsewhere replaces it with `otherwise`.
    fn choose(&mut self, flag: Operand, kept: Operand, otherwise: Operand) {
        // Of a number other than zero and its negative, one has the top bit. Dividing leaves that.
        self.integers(Operator::Max, &[flag, scaled(flag)], 1 << 31, flag);
        if self.data_type == DataType::F64 {
            self.integers(Operator::Sum, &[flag], 1 << 16, flag);
            self.integers(Operator::Sum, &[flag], 1 << 16, flag);
        }
        self.integers(Operator::Sum, &[kept, scaled(otherwise)], 0, kept);
        self.integers(Operator::Product, &[kept, flag], 0, kept);
        self.integers(Operator::Sum, &[kept, otherwise], 0, kept);
    }

    /// A sum in the call's own type.
    fn floats(&mut self, from: &[Operand], scale: f64, divisor: u32, to: &[Operand]) {
        let scale = match self.data_type {
            DataType::F64 => scale.to_bits(),
            _ => (scale as f32).to_bits().into(),
        };
        let arithmetic = arithmetic(self.data_type, Operator::Sum, scale);
        self.push(arithmetic, divisor, from, to);
    }

    /// A reduction of the accumulators' bits, in which a scaled source is negated.
    fn integers(&mut self, operator: Operator, from: &[Operand], divisor: u32, to: Operand) {
        let arithmetic = match self.data_type {
            DataType::F64 => arithmetic(DataType::U64, operator, u64::MAX),
            _ => arithmetic(DataType::U32, operator, u32::MAX.into()),
        };
        self.push(arithmetic, divisor, from, &[to]);
    }

    fn push(&mut self, arithmetic: Arithmetic, divisor: u32, from: &[Operand], to: &[Operand]) {
        self.steps.push(Step {
            divides: false,
            arithmetic: Some((arithmetic, divisor)),
            sources: from.to_vec(),
            destinations: to.to_vec(),
            ..*self.original
        });
    }

    /// Scratch memory for an accumulator of each element.
    fn allocate(&mut self) -> Operand {
        let place = Place::Scratch(self.free);
        let bytes = self.original.count * self.data_type.accumulator().bytes();
        self.free += bytes.next_multiple_of(UNIT_BYTES);
        Operand::new(place, self.data_type.is_narrow())
    }
}

fn arithmetic(data_type: DataType, operator: Operator, scale: u64) -> Arithmetic {
    Arithmetic {
        data_type,
        operator,
        scale,
        scale_address: 0,
    }
}

fn scaled(operand: Operand) -> Operand {
    Operand {
        scaled: true,
        ..operand
    }
}
