//! A cast as a step of training, which lays out its own results.

use super::{Cast, CastOutputs, Coded, Format, cuda};
use crate::base::{Buffer, Result, VECTOR_BYTES};
use crate::groups::TileTable;
use crate::params::CastParams;
use crate::runtime::Pass;

impl Pass<'_> {
    /// The plain and the transposed result of an FP8 `cast`, as far as each is `wanted`. Their rows start on 16-byte
    /// boundaries.
    pub fn cast(self, cast: Cast<'_>, wanted: [bool; 2]) -> Result<[Option<Coded<Buffer>>; 2]> {
        // A transposed view is read where it lies, with the two orientations trading places.
        if cast.x.is_transposed() && cast.gather.or(cast.counts).is_none() {
            let [plain, transposed] = self.cast(Cast { x: cast.x.transposed(), ..cast }, [wanted[1], wanted[0]])?;
            return Ok([transposed, plain]);
        }
        let mut results = self.empty_casts(cast, wanted)?;
        if wanted.contains(&true) {
            let [plain, transposed] = results.each_mut().map(|result| {
                result.as_mut().map(|Coded { data, scales, .. }| Coded {
                    data: data.tensor_mut(),
                    scales: scales.tensor_mut(),
                    tensor_scale: None,
                })
            });
            let out = CastOutputs { plain, transposed, amax: None };
            self.with_scratch(cast.scratch_bytes(self.device)?, |scratch| cast.run(self.device, out, scratch))?;
        }
        Ok(results)
    }

    /// The plain result alone.
    pub(crate) fn cast_rows(self, cast: Cast<'_>) -> Result<Coded<Buffer>> {
        let [plain, _] = self.cast(cast, [true, false])?;
        Ok(plain.expect("the plain result was wanted"))
    }

    /// Room for the results that are `wanted` of a `cast` in blocks, and the parameters with which another kernel makes
    /// them. `table` is for tiles of 128 rows.
    pub(crate) fn cast_elsewhere(
        self,
        cast: Cast<'_>,
        wanted: [bool; 2],
        table: TileTable,
    ) -> Result<([Option<Coded<Buffer>>; 2], CastParams)> {
        let results = self.empty_casts(cast, wanted)?;
        let views = results.each_ref().map(|result| {
            result.as_ref().map(|Coded { data, scales, .. }| Coded {
                data: data.tensor(),
                scales: scales.tensor(),
                tensor_scale: None,
            })
        });
        let params = cuda::params(&cast.check_with(self.device, &views)?.0, table);
        Ok((results, params))
    }

    fn empty_casts(self, cast: Cast<'_>, wanted: [bool; 2]) -> Result<[Option<Coded<Buffer>>; 2]> {
        let ((casting, _), mut results) = (cast.check(self.device)?, [None, None]);
        let leading = &cast.x.shape()[..cast.x.shape().len() - 2];
        for side in (0..2).filter(|&side| wanted[side]) {
            results[side] = Some(self.empty_cast(cast.format, &[leading, &casting.result_sides()[side]].concat())?);
        }
        Ok(results)
    }

    fn empty_cast(self, format: Format, shape: &[usize]) -> Result<Coded<Buffer>> {
        let layout = format.scale_layout();
        let data = self.empty_aligned(format.data_dtype(), shape, [1, VECTOR_BYTES], false)?;
        let scales =
            self.empty_aligned(format.scales_dtype(), &format.scales_shape(shape), layout.align, layout.column_major)?;
        Ok(Coded { data, scales, tensor_scale: None })
    }
}
