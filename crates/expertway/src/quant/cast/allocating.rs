//! A cast as a step of training, which lays out its own results.

use super::{Cast, CastOutputs, Coded, Format};
use crate::base::{Buffer, Result, VECTOR_BYTES};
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
        let ((casting, _), mut results) = (cast.check(self.device)?, [None, None]);
        let leading = &cast.x.shape()[..cast.x.shape().len() - 2];
        for side in (0..2).filter(|&side| wanted[side]) {
            results[side] = Some(self.empty_cast(cast.format, &[leading, &casting.result_sides()[side]].concat())?);
        }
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

    fn empty_cast(self, format: Format, shape: &[usize]) -> Result<Coded<Buffer>> {
        let layout = format.scale_layout();
        let data = self.empty_aligned(format.data_dtype(), shape, [1, VECTOR_BYTES], false)?;
        let scales =
            self.empty_aligned(format.scales_dtype(), &format.scales_shape(shape), layout.align, layout.column_major)?;
        Ok(Coded { data, scales, tensor_scale: None })
    }
}
