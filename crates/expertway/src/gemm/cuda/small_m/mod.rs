//! When a GEMM gets the small-M kernel, and how that splits it. Pure, as the other plans are.

use expertway_jit::{Arch, GpuInfo};

use super::{MainLoop, Plan};
use crate::{gemm::Projection, numeric::dtype::DType, runtime::device::Backend};

const TILE_ROWS: u32 = 8;
const TILE_N: usize = 32;
pub(super) const BLOCK_WARPS: u32 = 4;
/// As many as have registers.
pub(super) const SM_BLOCKS: u32 = 4;
/// What a warp should read, at least, to make up for its start, unless all warps start together.
const WARP_BYTES: usize = 16 << 10;
/// With fewer waves of blocks, the last one leaves too much of the GPU idle.
const WAVES: usize = 4;

/// All that decides a small-M plan.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SmallM {
    main_loop: MainLoop,
    transposed: bool,
    rows: usize,
    groups: usize,
    outputs: usize,
    inputs: usize,
    /// Of a result row.
    width: usize,
}

impl SmallM {
    /// For `rows` rows of `dtype`.
    pub fn of(projection: &Projection, dtype: DType, rows: usize) -> Self {
        let (weights, width) = (&projection.weights, projection.width());
        let (groups, outputs, inputs) = (weights.groups, weights.outputs, weights.inputs);
        Self {
            main_loop: MainLoop::of(weights, dtype),
            transposed: weights.transposed,
            rows,
            groups,
            outputs,
            inputs,
            width,
        }
    }

    /// The small-M plan, if `gpu` has one for this loop.
    pub fn candidate(gpu: &GpuInfo, main_loop: MainLoop) -> Option<Plan> {
        let backend = if gpu.source_arch == Arch::HOPPER { Backend::Hopper } else { Backend::Portable };
        let exists = gpu.source_arch >= Arch(80) && main_loop != MainLoop::Wgrad;
        exists.then_some(Plan { small_m: true, ..Plan::plain(backend, main_loop, TILE_ROWS) })
    }

    /// The small-M plan, if it is the best on `sms` SMs. Its many blocks would not keep to a budget.
    pub fn plan(&self, gpu: &GpuInfo, sms: u32) -> Option<Plan> {
        let plan = Self::candidate(gpu, self.main_loop).filter(|_| sms == gpu.sms && !self.transposed)?;
        // Half a tile on average leaves room for uneven groups.
        let fits = self.rows <= self.groups.max(2) * TILE_ROWS as usize / 2;
        // On the H100, tensor copies read floats about 5% faster, which in the end makes up for their slower start.
        // Counting a gate and its up as one gives both GEMMs of a layer the same answer.
        let sm_weights = self.used_groups() * self.width * self.inputs / sms as usize;
        let is_short = match (plan.backend, self.main_loop) {
            (Backend::Hopper, MainLoop::Plain) => sm_weights <= 1 << 19,
            (Backend::Hopper, MainLoop::Scaled) => sm_weights <= 1 << 21,
            _ => true,
        };
        (fits && is_short).then_some(plan)
    }

    fn used_groups(&self) -> usize {
        self.groups.min(self.rows)
    }

    /// The mean number that have rows, if each row picks one at random.
    fn likely_groups(&self) -> f64 {
        let groups = self.groups as f64;
        groups * (1.0 - (1.0 - 1.0 / groups).powi(self.rows as i32))
    }

    /// The warps that share a tile's inputs, and the outputs that a block then takes.
    pub fn split(&self, gpu: &GpuInfo) -> (u32, u32) {
        let tiles = self.used_groups() * self.outputs.div_ceil(TILE_N);
        let wave = (gpu.sms * SM_BLOCKS * BLOCK_WARPS) as usize;
        let tile_bytes = TILE_N * self.inputs * self.main_loop.weight_bits() / 8;
        let choices = || (0..=BLOCK_WARPS.ilog2()).map(|power| 1 << power);
        let in_one_wave = choices().rfind(|splits| tiles * splits <= wave);
        let likely_tiles = self.likely_groups() * self.outputs.div_ceil(TILE_N) as f64;
        let fills =
            |&splits: &usize| splits == BLOCK_WARPS as usize || likely_tiles * splits as f64 >= 0.7 * wave as f64;
        let is_enough = |&splits: &usize| tiles * splits >= WAVES * wave || tile_bytes < 2 * splits * WARP_BYTES;
        let splits = in_one_wave.filter(fills).or(choices().find(is_enough)).map_or(BLOCK_WARPS, |n| n as u32);
        (splits, BLOCK_WARPS / splits * TILE_N as u32)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::quant::codec::Decoder;

    const INT4: MainLoop = MainLoop::Packed(&Decoder { name: "Int4", code_bits: 4, staged_scale_bytes: 8 });

    /// The gate/up and down GEMMs of a layer.
    fn layer(main_loop: MainLoop, rows: usize, [hidden, intermediate, groups]: [usize; 3]) -> [SmallM; 2] {
        let down =
            SmallM { main_loop, transposed: false, rows, groups, outputs: hidden, inputs: intermediate, width: hidden };
        [SmallM { outputs: 2 * intermediate, inputs: hidden, width: intermediate, ..down }, down]
    }

    fn gpu(arch: u32) -> GpuInfo {
        GpuInfo::typical(Arch(arch)).unwrap()
    }

    #[test]
    fn both_products_of_a_layer_are_thin_or_neither() {
        let gpu = gpu(90);
        for main_loop in [MainLoop::Plain, MainLoop::Scaled, INT4] {
            let answers = (1..600)
                .map(|rows| layer(main_loop, rows, [4096, 1536, 128]).map(|small_m| small_m.plan(&gpu, gpu.sms)));
            let answers = Vec::from_iter(answers);
            assert!(answers.iter().all(|[first, second]| first == second));
            assert!(answers[0][0].is_some() && answers[598][0].is_none());
        }
    }

    #[test]
    fn budgets_transposed_weights_and_old_gpus_get_other_plans() {
        let [small_m, _] = layer(MainLoop::Plain, 8, [1024, 512, 32]);
        let (old, new) = (gpu(75), gpu(80));
        assert!(small_m.plan(&new, new.sms).is_some());
        assert!(small_m.plan(&new, new.sms - 1).is_none() && small_m.plan(&old, old.sms).is_none());
        assert!(SmallM { transposed: true, ..small_m }.plan(&new, new.sms).is_none());
    }

    #[test]
    fn inputs_are_split_to_fill_one_wave_or_several() {
        let splits = |rows, sizes| layer(INT4, rows, sizes).map(|small_m| small_m.split(&gpu(90)).0);
        assert_eq!(splits(8, [1024, 512, 32]), [4, 4]);
        assert_eq!(splits(8, [7168, 2048, 32]), [2, 1]);
        assert_eq!(splits(8, [4096, 14336, 8]), [2, 4], "eight rows seldom use all of eight groups");
        assert_eq!(splits(32, [7168, 2048, 32]), [4, 2]);
        assert_eq!(splits(128, [2048, 768, 128]), [2, 1]);
    }
}
