//! When a GEMM gets the small-M kernel, and how that splits K.

use expertway_jit::GpuInfo;

use super::common::operands::{ActivationQuant, MainLoop, Operands, RowOrder};
use super::common::problem::Problem;
use super::common::shape::{Shape, TILE_N};
use super::few_rows;
use crate::quant::codec::Decoder;
use crate::runtime::Capabilities;

const TILE_M: u32 = 8;
/// The outputs that a warp takes.
const WARP_N: u32 = 32;
const BLOCK_WARPS: u32 = 4;
/// What a warp should read, at least, to make up for its start, unless all warps start together.
const WARP_BYTES: usize = 16 << 10;
/// With fewer waves of blocks, the last one leaves too much of the GPU idle.
const WAVES: usize = 4;
/// The most weights for each SM with which its early start beats the few-rows kernel.
const SHORT_WEIGHTS: usize = 1 << 18;

/// Its `tile_n` is that of a block whose warps do not split K.
pub const SHAPE: Shape =
    Shape { tile_m: TILE_M, tile_n: BLOCK_WARPS * WARP_N, threads: BLOCK_WARPS * 32, smem_bytes: 0, cluster_blocks: 1 };

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Plan {
    pub operands: Operands,
    /// Whether it adds its sums as the tiled kernels do, and so gives their bits.
    pub in_order: bool,
}

impl Plan {
    /// The blocks that the registers of an SM allow. Waiting for its turn, a warp holds a whole decoded chunk.
    pub fn sm_blocks(self) -> u32 {
        4 - u32::from(self.in_order) - u32::from(self.has_byte_codes() || self.folds_scales())
    }

    /// Whether it folds byte scales into FP8 codes, for which it also loads those of other tiles.
    fn folds_scales(self) -> bool {
        self.is_packed_fp8()
            && matches!(self.operands.main_loop, MainLoop::Packed(decoder) if decoder.staged_scale_bytes < 16)
    }

    fn has_byte_codes(self) -> bool {
        matches!(self.operands.main_loop, MainLoop::Packed(decoder) if decoder.code_bits == 8)
    }

    fn is_packed_fp8(self) -> bool {
        self.operands.row_order() == Some(RowOrder::Interleaved)
    }

    pub fn exists(self, gpu: &GpuInfo) -> bool {
        let Self { operands: Operands { main_loop, quant }, in_order } = self;
        let Capabilities { has_mma_k16, has_wgmma, .. } = Capabilities::of(gpu);
        has_mma_k16
            && match main_loop {
                MainLoop::Plain => !in_order,
                MainLoop::Fp8 => !in_order || has_wgmma,
                MainLoop::Packed(_) => in_order || quant == ActivationQuant::None,
                MainLoop::Wgrad => false,
            }
    }

    /// The small-M plan, if that is the best kernel on `sms` SMs. Its many blocks would not keep to a budget.
    pub fn choose(gpu: &GpuInfo, sms: u32, problem: &Problem) -> Option<Self> {
        let &Problem { m, k, groups, width, transposed, allows_small_m, batch_invariant: in_order, .. } = problem;
        let operands = if in_order { problem.operands } else { problem.small_m_operands };
        let plan = Self { operands, in_order };
        let can_run = plan.exists(gpu) && sms == gpu.sms && groups > 0 && !transposed && allows_small_m;
        // Counting a gate and its up as one gives both GEMMs of a layer the same answer.
        let weights_per_sm = groups.min(m) * width * k / sms as usize;
        // Hopper's few-rows kernel starts later, but then runs faster. Decoding also needs its tiles to fill the GPU.
        let tiles = groups.min(m) * width.min(k) / TILE_N as usize;
        let decodes_sooner =
            |decoder: &Decoder| 4 * tiles < 3 * sms as usize || decoder.suits_small_m && problem.fits(TILE_M, 2);
        let is_short = !few_rows::Plan::can_run(gpu, problem)
            || weights_per_sm <= SHORT_WEIGHTS
            || matches!(operands.main_loop, MainLoop::Packed(decoder) if decodes_sooner(decoder));
        // In order it starts sooner than Hopper's tiles, but unless codes are bytes it then runs more slowly, and more so
        // for each further step that a chunk needs.
        let most_in_order = (1 << 19) >> (u32::from(plan.is_packed_fp8()) + u32::from(plan.folds_scales()));
        let saves_time =
            !in_order || !Capabilities::of(gpu).has_tma || plan.has_byte_codes() || weights_per_sm <= most_in_order;
        (can_run && problem.fits(TILE_M, TILE_M / 2) && is_short && saves_time).then_some(plan)
    }

    /// The type that reads its operands, and the header that has it.
    fn reader(self) -> (&'static str, &'static str) {
        match (self.operands.main_loop, self.in_order && self.operands.quant == ActivationQuant::Fp8) {
            (MainLoop::Packed(_), true) => ("PackedWgmmaReader", "gemm/cuda/small_m/fp8_codes.cuh"),
            (MainLoop::Packed(_), false) => ("PackedReader", "gemm/cuda/small_m/codes.cuh"),
            (MainLoop::Fp8, true) => ("Fp8WgmmaReader", "gemm/cuda/small_m/fp8_floats.cuh"),
            (MainLoop::Fp8, false) => ("Fp8Reader", "gemm/cuda/small_m/floats.cuh"),
            _ => ("HalfReader", "gemm/cuda/small_m/floats.cuh"),
        }
    }

    pub fn header(self) -> &'static str {
        self.reader().1
    }

    /// Its own members of the kernel's `Config`.
    pub fn config(self) -> String {
        let (in_order, (reader, _)) = (self.in_order, self.reader());
        format!("static constexpr bool kInOrder = {in_order};\n    template <class Cfg> using Reader = {reader}<Cfg>;")
    }

    /// The warps of a block that share the K of one tile.
    pub fn split_k(self, gpu: &GpuInfo, &Problem { m, n, k, groups, .. }: &Problem) -> u32 {
        let n_tiles = n.div_ceil(WARP_N as usize);
        let (tiles, wave) = (groups.min(m) * n_tiles, (gpu.sms * self.sm_blocks() * BLOCK_WARPS) as usize);
        let tile_bytes = WARP_N as usize * k * self.operands.main_loop.weight_bits() / 8;
        let choices = || (0..=BLOCK_WARPS.ilog2()).map(|power| 1 << power);
        // Four warps that take turns are faster than two only if they leave SMs idle.
        let room = |splits| if self.in_order && splits > 2 { (gpu.sms * 2 * BLOCK_WARPS) as usize } else { wave };
        let in_one_wave = choices().rfind(|&splits| tiles * splits <= room(splits));
        // The mean number of groups that have rows, if each row picks one at random.
        let likely_groups = groups as f64 * (1.0 - (1.0 - 1.0 / groups as f64).powi(m as i32));
        let likely_tiles = likely_groups * n_tiles as f64;
        let fills = |&splits: &usize| {
            splits == BLOCK_WARPS as usize || likely_tiles * splits as f64 >= 0.7 * room(2 * splits) as f64
        };
        let is_enough = |&splits: &usize| tiles * splits >= WAVES * wave || tile_bytes < 2 * splits * WARP_BYTES;
        in_one_wave.filter(fills).or(choices().find(is_enough)).map_or(BLOCK_WARPS, |splits| splits as u32)
    }
}

#[cfg(test)]
mod tests {
    use expertway_jit::Arch;

    use super::*;
    use crate::quant::formats::INT4_DECODER;

    const INT4: MainLoop = MainLoop::Packed(&INT4_DECODER);

    /// The gate/up and down GEMMs of a layer on an H100.
    fn layer(main_loop: MainLoop, m: usize, [n, k, groups]: [usize; 3]) -> [Problem; 2] {
        let operands = Operands::new(main_loop, Capabilities::of(&gpu(90)));
        let down = Problem {
            operands,
            small_m_operands: operands,
            m,
            n,
            k,
            groups,
            width: n,
            transposed: false,
            allows_small_m: true,
            allows_few_rows: true,
            batch_invariant: false,
        };
        [Problem { n: 2 * k, k: n, width: k, ..down }, down]
    }

    fn is_best(gpu: &GpuInfo, sms: u32, problem: &Problem) -> bool {
        Plan::choose(gpu, sms, problem).is_some()
    }

    fn gpu(arch: u32) -> GpuInfo {
        GpuInfo::typical(Arch(arch)).unwrap()
    }

    #[test]
    fn both_gemms_of_a_layer_are_small_m_or_neither() {
        let gpu = gpu(90);
        for main_loop in [MainLoop::Plain, MainLoop::Fp8, INT4] {
            let answer = |m| layer(main_loop, m, [4096, 1536, 128]).map(|problem| is_best(&gpu, gpu.sms, &problem));
            assert!((1..600).map(answer).all(|[first, second]| first == second));
            assert!(answer(1)[0] && !answer(599)[0]);
        }
    }

    #[test]
    fn budgets_transposed_weights_and_old_gpus_get_other_plans() {
        let [problem, _] = layer(MainLoop::Plain, 8, [1024, 512, 32]);
        let (old, new) = (gpu(75), gpu(80));
        assert!(is_best(&new, new.sms, &problem));
        assert!(!is_best(&new, new.sms - 1, &problem) && !is_best(&old, old.sms, &problem));
        assert!(!is_best(&new, new.sms, &Problem { transposed: true, ..problem }));
    }

    #[test]
    fn batch_invariance_keeps_it_only_for_short_gemms_that_it_can_add_in_order() {
        let in_order = |main_loop, m, sizes| {
            let problem = Problem { batch_invariant: true, ..layer(main_loop, m, sizes)[0] };
            Plan::choose(&gpu(90), gpu(90).sms, &problem).map(|plan| (plan.in_order, plan.split_k(&gpu(90), &problem)))
        };
        assert_eq!(in_order(INT4, 8, [2048, 768, 128]), Some((true, 2)));
        assert_eq!(in_order(MainLoop::Fp8, 6, [4096, 256, 256]), Some((true, 4)));
        assert_eq!(in_order(INT4, 8, [7168, 2048, 32]), None);
        assert_eq!(in_order(MainLoop::Plain, 8, [2048, 768, 128]), None);
    }

    #[test]
    fn k_is_split_to_fill_one_wave_or_several() {
        let splits = |m, sizes| {
            layer(INT4, m, sizes)
                .map(|problem| Plan { operands: problem.operands, in_order: false }.split_k(&gpu(90), &problem))
        };
        assert_eq!(splits(8, [1024, 512, 32]), [4, 4]);
        assert_eq!(splits(8, [7168, 2048, 32]), [2, 1]);
        assert_eq!(splits(8, [4096, 14336, 8]), [2, 4], "eight rows seldom use all of eight groups");
        assert_eq!(splits(32, [7168, 2048, 32]), [4, 2]);
        assert_eq!(splits(128, [2048, 768, 128]), [2, 1]);
    }
}
