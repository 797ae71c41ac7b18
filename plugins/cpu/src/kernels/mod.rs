//! The loops over memory. Each is written once, on arrays the size of a cache line, and the
//! compiler makes vector code of it for every instruction set.
//!
//! All that a kernel calls is `#[inline(always)]`: only inlined code gets its instruction set.

mod accumulator;
mod array;
mod average;
mod convert;
mod element;
mod fold;
mod instructions;
mod kernel;
#[cfg(target_arch = "aarch64")]
mod neon;
pub mod spent;
mod streamed;
mod tree;
#[cfg(target_arch = "x86_64")]
mod x86;

use anyccl_plugin_api::abi::{DataType, Reduction};

use accumulator::{Accumulator, Max, Min, Product, Sum};
use array::LINE_BYTES;
use average::{Average, Float};
pub use convert::Conversion;
use convert::{Convert, Narrow, Widen};
use element::{Bf16, Bf16Pairs, Element, F8E4M3, F8E5M2};
use fold::{Fold, Plain};
pub use instructions::Instructions;
use kernel::InstructionSet;
use streamed::StreamedCopy;
pub use streamed::{SHORTEST_STREAMED, fence_streamed_stores};

/// Every kernel, for one instruction set that this processor has.
pub struct Kernels {
    /// Copies `(destination, source, bytes)` past the cache. See [`StreamedCopy`].
    pub stream: unsafe fn(&(u64, u64, u64)),
    types: [TypeKernels; DataType::ALL.len()],
}

/// The kernels of one data type.
pub struct TypeKernels {
    /// One for each operator, indexed by its value. See [`Fold`]. The 8-bit floats have none: their
    /// time goes on converting, which a single pass would not spare.
    pub folds: Option<[unsafe fn(&Reduction); 4]>,
    /// A weighted fold, for floats.
    pub average: Option<unsafe fn(&Reduction)>,
    /// Whether a fold applies the divisor.
    pub fold_divides: bool,
    /// Elements to scaled accumulators.
    pub widen: unsafe fn(&Conversion),
    /// Accumulators to divided elements.
    pub narrow: unsafe fn(&Conversion),
}

impl Kernels {
    #[inline]
    pub fn of(&self, data_type: DataType) -> &TypeKernels {
        &self.types[data_type as usize]
    }

    const fn new<S: InstructionSet>() -> Self {
        Self {
            stream: S::enter::<StreamedCopy>,
            // In the order of `DataType::ALL`, each with the number of its elements in a line.
            types: [
                TypeKernels::new::<S, i8, 64>(),
                TypeKernels::new::<S, u8, 64>(),
                TypeKernels::new::<S, i32, 16>(),
                TypeKernels::new::<S, u32, 16>(),
                TypeKernels::new::<S, i64, 8>(),
                TypeKernels::new::<S, u64, 8>(),
                TypeKernels::new::<S, S::F16, 32>().with_average::<S, S::F16, 32>(),
                TypeKernels::new::<S, f32, 16>().with_average::<S, f32, 16>(),
                TypeKernels::new::<S, f64, 8>().with_average::<S, f64, 8>(),
                TypeKernels::without_folds::<S, Bf16, 32>()
                    .with_folds::<S, Bf16Pairs, 32>()
                    .with_average::<S, Bf16Pairs, 32>(),
                TypeKernels::without_folds::<S, F8E4M3, 64>().with_average::<S, F8E4M3, 64>(),
                TypeKernels::without_folds::<S, F8E5M2, 64>().with_average::<S, F8E5M2, 64>(),
            ],
        }
    }
}

impl TypeKernels {
    const fn new<S: InstructionSet, E: Element, const L: usize>() -> Self {
        Self::without_folds::<S, E, L>().with_folds::<S, E, L>()
    }

    const fn without_folds<S: InstructionSet, E: Element, const L: usize>() -> Self {
        assert!(size_of::<[E::Bits; L]>() == LINE_BYTES);
        Self {
            folds: None,
            average: None,
            fold_divides: E::Accumulator::DIVIDES_IN_VECTORS,
            widen: S::enter::<Convert<Widen<E>, L>>,
            narrow: S::enter::<Convert<Narrow<E>, L>>,
        }
    }

    const fn with_folds<S: InstructionSet, E: Element, const L: usize>(mut self) -> Self {
        self.folds = Some([
            S::enter::<Fold<E, Plain<Sum>, L>>,
            S::enter::<Fold<E, Plain<Product>, L>>,
            S::enter::<Fold<E, Plain<Max>, L>>,
            S::enter::<Fold<E, Plain<Min>, L>>,
        ]);
        self
    }

    const fn with_average<S: InstructionSet, E: Element<Accumulator: Float>, const L: usize>(
        mut self,
    ) -> Self {
        self.average = Some(S::enter::<Fold<E, Average<E::Accumulator>, L>>);
        self
    }
}
