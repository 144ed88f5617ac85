//! Casts to 8 and 4 bits, and back.

mod allocating;
mod cpu;
pub(crate) mod cuda;
mod desc;
mod format;
mod history;
mod operands;
mod restore;

use self::desc::{Casting, TILE};
use self::format::Blocking;
pub use self::format::{Block, Format, Formula, ScaleLayout};
pub(crate) use self::history::HISTORY_HEADER;
use self::history::HistoryParams;
pub use self::operands::Coded;
pub(crate) use self::operands::require_distinct;
use self::operands::{Orientation, Stack, one_float};
pub use self::restore::Dequantize;
pub(crate) use self::restore::restore_weight;
use crate::base::{Result, Tensor, TensorMut, require, setters};
use crate::numeric::{DType, ScaleRule, SmallFloat, greatest_finite};
use crate::runtime::{Argument, Device, FLOATS, INDICES, MAX_EXPERTS, MAX_ROWS, Target};

/// Tile numbers are 32-bit on the GPU.
const MAX_TILES: usize = 1 << 30;

/// Casts floats to a [`Format`], bit for bit as TransformerEngine or DeepEP does on every back end.
///
/// Values are rounded to nearest even, and saturate. NaN does not count towards a scale, and stays NaN, except that
/// NVFP4 has none and gives 6.
///
/// ```
/// use expertway::{Block, Cast, CastOutputs, Coded, Device, F8E4M3, Format, Tensor, TensorMut};
///
/// let (mut data, mut scales) = ([F8E4M3(0); 4], [0.0f32; 2]);
/// let plain = Coded {
///     data: TensorMut::new(&mut data, &[2, 2])?,
///     scales: TensorMut::new(&mut scales, &[2, 1])?,
///     tensor_scale: None,
/// };
/// let cast = Cast::new(Tensor::new(&[1.0f32, -896.0, 0.0, 0.0], &[2, 2])?, Format::E4M3(Block::Line));
/// let mut scratch = vec![0u8; cast.scratch_bytes(&Device::cpu())?];
/// let shape = [scratch.len()];
/// let out = CastOutputs { plain: Some(plain), ..CastOutputs::default() };
/// cast.run(&Device::cpu(), out, TensorMut::new(&mut scratch, &shape)?)?;
/// assert_eq!((data.map(F8E4M3::to_f32), scales), ([0.5, -448.0, 0.0, 0.0], [2.0, 1.0]));
/// # Ok::<(), expertway::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Cast<'a> {
    x: Tensor<'a>,
    format: Format,
    formula: Formula,
    power_of_two: bool,
    epsilon: f32,
    multiplier: Option<Tensor<'a>>,
    gather: Option<Tensor<'a>>,
    counts: Option<Tensor<'a>>,
    /// Present in training.
    margin: Option<u8>,
    /// It is written too.
    history: Option<Tensor<'a>>,
}

/// What a [`Cast`] writes. At least one orientation must be given, and both come from one read.
#[derive(Debug, Default)]
pub struct CastOutputs<'a> {
    /// The cast of `x`.
    pub plain: Option<Coded<TensorMut<'a>>>,
    /// The cast of `x` with its last two dimensions swapped.
    pub transposed: Option<Coded<TensorMut<'a>>>,
    /// For [`Cast::delayed`]: one float32, not negative, which is raised to the greatest magnitude in `x`.
    pub amax: Option<TensorMut<'a>>,
}

impl<'a> Cast<'a> {
    /// `x` is `[rows, columns]` or `[matrices, rows, columns]`, where each matrix has its own blocks.
    pub fn new(x: Tensor<'a>, format: Format) -> Self {
        Self {
            x,
            format,
            formula: Formula::TransformerEngine,
            power_of_two: false,
            epsilon: 0.0,
            multiplier: None,
            gather: None,
            counts: None,
            margin: None,
            history: None,
        }
    }

    setters! {
        /// Sets how FP32 scales are found.
        pub fn formula(formula: Formula);
        /// Sets whether FP32 scales are raised to a power of two.
        pub fn power_of_two(power_of_two: bool);
        /// Takes the greatest magnitude in a block to be at least `epsilon`.
        pub fn epsilon(epsilon: f32);
        /// Multiplies the whole tensor by `multiplier`, one float32, and not by what its own values call for.
        pub fn delayed(multiplier: impl Into<Option<Tensor<'a>>>);
        /// Casts the matrix whose row `r` is `x[gather[r]]`, or zeros where `x` has no such row.
        ///
        /// With `counts`, only the rows of their groups are read and written. In the transposed result each group
        /// starts on a multiple of 128 and is padded to one with zeros, and what follows the last is not written.
        #[doc(hidden)]
        pub fn of_rows(gather: Option<Tensor<'a>>, counts: Option<Tensor<'a>>);
    }

    /// Casts a GEMM's operand. A block with an infinity gets the scale NaN, and multipliers are 2^`margin` times smaller.
    ///
    /// `history` is float32, at first zeros, with three more entries than the magnitudes that it remembers. It predicts
    /// the scale of the whole tensor, which saves a read whenever it is right, and never changes a bit of the result.
    #[doc(hidden)]
    pub fn for_training(self, margin: u8, history: Option<TensorMut<'a>>) -> Self {
        Self { margin: Some(margin), history: history.map(|history| history.0), ..self }
    }

    /// The size of the `scratch` that [`run`](Self::run) needs.
    pub fn scratch_bytes(&self, device: &Device) -> Result<usize> {
        Ok(scratch_bytes(&self.check(device)?.0, device))
    }

    /// Compiles now what [`run`](Self::run) would compile on its first call.
    pub fn warm_up(&self, device: &Device) -> Result<()> {
        let (casting, _) = self.check(device)?;
        device.gpu().map_or(Ok(()), |gpu| cuda::warm_up(gpu, &casting))
    }

    /// Writes `out`. `scratch` is bytes whose contents do not matter.
    pub fn run(&self, device: &Device, out: CastOutputs<'_>, scratch: TensorMut<'_>) -> Result<()> {
        let copies = [out.plain, out.transposed].map(|copy| copy.map(Coded::views));
        let (mut casting, mut seen) = self.check_with(device, &copies)?;
        require!(copies.iter().any(Option::is_some), "`out` has neither `plain` nor `transposed`, but needs one");
        if let Some(amax) = &out.amax {
            require!(self.multiplier.is_some(), "`amax` is given, but only a delayed cast raises one");
            seen.push(one_float("amax", &amax.0, device)?.apart_from(seen.iter().copied())?);
            casting.amax = Some(amax.0.address);
        }
        let scratch = Argument::new("scratch", &scratch.0, device, &[DType::U8])?
            .apart_from(seen)?
            .scratch(scratch_bytes(&casting, device))?;
        match &device.0 {
            // SAFETY: the operands were checked against views that are borrowed for this call.
            Target::Cpu => unsafe { cpu::run(&casting) },
            // SAFETY: a view of GPU memory promises that it stays valid until the stream is done with it.
            Target::Cuda(gpu) => unsafe { cuda::run(gpu, &casting, scratch) },
        }
    }

    /// The cast with these results, and all its arguments.
    fn check_with<'t>(
        &'t self,
        device: &Device,
        copies: &'t [Option<Coded<Tensor<'t>>>; 2],
    ) -> Result<(Casting, Vec<Argument<'t>>)> {
        let (mut casting, mut seen) = self.check(device)?;
        let leading = &self.x.shape()[..self.x.shape().len() - 2];
        for (side, sizes) in casting.result_sides().iter().enumerate() {
            if let Some(coded) = &copies[side] {
                let shape = [leading, sizes].concat();
                casting.copies[side] = Some(Orientation::check(coded, self.format, &shape, device, &mut seen, true)?);
            }
        }
        Ok((casting, seen))
    }

    /// The cast with no outputs yet, and its inputs.
    fn check(&self, device: &Device) -> Result<(Casting, Vec<Argument<'_>>)> {
        let input = Argument::new("x", &self.x, device, FLOATS)?;
        let (x, shape, blocking) = (Stack::new("x", &self.x)?, self.x.shape(), self.format.blocking());
        let multiplier = self.multiplier.as_ref().map(|one| one_float("multiplier", one, device)).transpose()?;
        let gather = Argument::optional("gather", &self.gather, device, &[DType::I32])?;
        let counts = Argument::optional("counts", &self.counts, device, INDICES)?;
        require!(
            gather.or(counts).is_none() || shape.len() == 2,
            "`x` has shape {shape:?}, but must be a matrix when there is a `gather` or `counts`"
        );
        if let Some(counts) = counts {
            let [groups] = counts.dims(["experts"])?;
            require!(
                (1..=MAX_EXPERTS).contains(&groups),
                "`counts` has {groups} experts, but must have 1 to {MAX_EXPERTS}"
            );
            require!(blocking != Blocking::Square, "`counts` is given, but blocks of 128 rows would cross its groups");
        }
        let inputs = [Some(input), multiplier, gather, counts].into_iter().flatten();
        let history = Argument::optional("history", &self.history, device, &[DType::F32])?;
        let history = history.map(|history| history.apart_from(inputs.clone())).transpose()?;
        require!(
            history.is_none() || (blocking == Blocking::Whole && multiplier.is_none()),
            "`history` is given, but predicts only the one scale that a whole tensor's own values call for"
        );
        let casting = Casting {
            x,
            rows: gather.map_or(Ok([x.first.rows]), |gather| gather.dims(["rows"]))?[0],
            gather: gather.map(Argument::matrix).transpose()?,
            counts: counts.map(Argument::matrix).transpose()?,
            element: self.format.element(),
            blocking,
            rule: self.rule()?,
            multiplier: self.multiplier.map(|multiplier| multiplier.address),
            amax: None,
            history: history.map(HistoryParams::new).transpose()?,
            copies: [None; 2],
        };
        let tiles = casting.most_row_tiles().saturating_mul(x.count).saturating_mul(x.first.cols.div_ceil(TILE));
        require!(
            tiles <= MAX_TILES && casting.rows <= MAX_ROWS,
            "`x` makes {} rows in {tiles} tiles of {TILE} by {TILE}, but the limit on both is {MAX_TILES}; split it",
            casting.rows
        );
        Ok((casting, inputs.chain(history).collect()))
    }

    fn rule(&self) -> Result<ScaleRule> {
        let Self { format, formula, power_of_two, epsilon, .. } = *self;
        let (blocking, element, delayed) = (format.blocking(), format.element(), self.multiplier.is_some());
        require!(epsilon >= 0.0 && epsilon.is_finite(), "`epsilon` is {epsilon}, but must be finite and not negative");
        require!(
            !delayed || blocking == Blocking::Whole,
            "the cast is delayed, but that needs E4M3 or E5M2 with one scale for the whole tensor"
        );
        let deep_ep = formula == Formula::DeepEp;
        for (name, given) in [("formula", deep_ep), ("power_of_two", power_of_two), ("epsilon", epsilon > 0.0)] {
            require!(
                !given || !(delayed || matches!(blocking, Blocking::Mx | Blocking::Nv)),
                "`{name}` is set, but MXFP8, NVFP4 and delayed scaling have fixed rules; leave it out"
            );
        }
        if deep_ep {
            require!(element == SmallFloat::E4M3, "`formula` is DeepEP's, but that casts only to E4M3");
            require!(epsilon == 0.0, "`epsilon` is {epsilon}, but DeepEP's formula fixes it at 1e-4; leave it out");
            return Ok(ScaleRule::deep_ep(power_of_two));
        }
        let overflow = match blocking {
            Blocking::Line | Blocking::Square => greatest_finite(self.x.dtype()),
            _ => f32::MAX,
        };
        // NVFP4's block scales are E4M3, and take the rest of the range.
        let largest = element.largest * if blocking == Blocking::Nv { SmallFloat::E4M3.largest } else { 1.0 };
        let rule = ScaleRule::transformer_engine(largest, epsilon, overflow, power_of_two);
        let Some(margin) = self.margin else { return Ok(rule) };
        Ok(ScaleRule { largest: largest / 2f32.powi(margin.into()), ..rule.passing_overflow() })
    }
}

fn scratch_bytes(casting: &Casting, device: &Device) -> usize {
    device.gpu().map_or(0, |gpu| cuda::scratch_bytes(gpu, casting))
}
