//! What the timed calls carry, which decides how far compression shortens it.

use std::f64::consts::TAU;
use std::fmt;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use anyccl::{DataType, Rank};
use anyccl_conformance::reference::{decode, encode, fraction_bits};
use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use super::check::hash;

/// A row of made-up gradients has so many elements, of one scale.
const ROW: u64 = 768;
/// Every type's width divides this.
const WIDEST: u64 = 8;

/// The value of `--data`.
#[derive(Clone)]
pub enum Data {
    Made(Made),
    File(Source),
}

/// Data that is computed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Made {
    /// Neither it nor its sums compress.
    Noise,
    /// Normally distributed.
    Weights,
    /// The same, in rows of different scales.
    Gradients,
    /// Those, rounded to bf16.
    AutocastGradients,
}

/// A file of raw elements.
#[derive(Clone)]
pub struct Source {
    path: PathBuf,
    file: Arc<File>,
    /// A multiple of `WIDEST`.
    bytes: u64,
}

impl Data {
    pub const HELP: &str =
        "noise, weights, gradients, autocast-gradients, or a file of raw elements";

    pub fn parse(text: &str) -> Result<Self, String> {
        match Made::from_str(&text.replace('_', "-"), true) {
            Ok(made) => Ok(Self::Made(made)),
            Err(_) => (Source::open(text.into()).map(Self::File))
                .map_err(|error| format!("{error:#}; give {}", Self::HELP)),
        }
    }

    /// Ranks must agree on this, though each may have the file in another place.
    pub fn identity(&self) -> Result<Made, u64> {
        match self {
            Self::Made(made) => Ok(*made),
            Self::File(source) => Err(source.bytes),
        }
    }
}

impl fmt::Display for Data {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Made(made) => f.write_str(made.to_possible_value().ok_or(fmt::Error)?.get_name()),
            Self::File(source) => write!(f, "the file {:?}", source.path),
        }
    }
}

impl Made {
    /// The bits of an element that `rank` gives to a reduction, or with `None`, of one that is copied.
    pub fn element(self, data_type: DataType, position: u64, rank: Option<Rank>) -> u64 {
        let random = hash(hash(position) ^ rank.map_or(0, |rank| rank.0.into()));
        let Some(fraction_bits) = fraction_bits(data_type) else {
            // Programs pass weights as bytes or words, too.
            let bytes = position * data_type.bytes()..(position + 1) * data_type.bytes();
            let byte = |at: u64| self.element(DataType::Bf16, at / 2, rank) >> (at % 2 * 8) & 0xff;
            return match self {
                Self::Noise => random,
                _ => bytes.rev().fold(0, |bits, at| bits << 8 | byte(at)),
            };
        };
        let deviation = match self {
            Self::Noise if rank.is_none() => return random,
            Self::Noise => {
                // With one exponent for all ranks, a sum has an evenly spread exponent too.
                let all = (1 << (8 * data_type.bytes() as u32 - 1 - fraction_bits)) - 1;
                let exponent = 1 + hash(!position) % (all - 1 - all / 64);
                return random & !(all << fraction_bits) | exponent << fraction_bits;
            }
            // They are scaled to fill the narrow range.
            _ if data_type.bytes() == 1 => 32.0,
            Self::Weights => 0.1,
            _ => 0.01 * normal(hash(!(position / ROW))).exp2(),
        };
        let value = deviation * normal(random);
        match self {
            Self::AutocastGradients => encode(
                data_type,
                decode(DataType::Bf16, encode(DataType::Bf16, value)),
            ),
            _ => encode(data_type, value),
        }
    }
}

impl Source {
    fn open(path: PathBuf) -> Result<Self> {
        let failed = || format!("cannot read {path:?}");
        // Opening a pipe would wait for its writer.
        let metadata = path.metadata().with_context(failed)?;
        ensure!(metadata.is_file(), "{path:?} is not a regular file");
        let bytes = metadata.len() / WIDEST * WIDEST;
        ensure!(bytes > 0, "{path:?} has fewer than {WIDEST} bytes");
        let file = Arc::new(File::open(&path).with_context(failed)?);
        Ok(Self { path, file, bytes })
    }

    /// Each of the ranks starts at its own share of the file, and goes round it as often as needed.
    pub fn read(&self, (rank, ranks): (Rank, u32), at: u64, mut out: &mut [u8]) -> Result<()> {
        let share = self.bytes / WIDEST / u64::from(ranks) * WIDEST;
        let mut at = (u64::from(rank.0) * share + at) % self.bytes;
        while !out.is_empty() {
            let (head, rest) = out.split_at_mut(out.len().min((self.bytes - at) as usize));
            (self.file.read_exact_at(head, at))
                .with_context(|| format!("cannot read {:?}", self.path))?;
            (at, out) = (0, rest);
        }
        Ok(())
    }
}

/// A standard normal number, by Box and Muller's method.
fn normal(random: u64) -> f64 {
    let [radius, angle] =
        [random >> 32, random].map(|bits| (f64::from(bits as u32) + 0.5) / 2f64.powi(32));
    (-2.0 * radius.ln()).sqrt() * (TAU * angle).cos()
}
