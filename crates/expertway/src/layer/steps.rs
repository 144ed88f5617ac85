//! The GEMMs of training and the activation's gradient, as steps that allocate what they need.
//!
//! The CPU has no kernel for FP8 rows. Given some, it decodes them to FP32 and rounds the results as a GPU would.

use super::activation_gradient::ActivationGradient;
use crate::base::{Buffer, Memory, Result, Tensor, TensorMut};
use crate::gemm::{GemmCall, Operand, WgradCall};
use crate::groups::read_counts;
use crate::numeric::{BLOCK, DType};
use crate::quant::cast::{Block, Cast, Coded, Dequantize, Format};
use crate::runtime::{Argument, INDICES, Pass};

impl Pass<'_> {
    /// The result of `call`, as `dtype`.
    ///
    /// # Safety
    /// As for [`GemmCall::run`].
    pub unsafe fn gemm(self, call: GemmCall<'_>, dtype: DType) -> Result<Buffer> {
        let mut out = self.empty(dtype, &call.result_shape())?;
        // SAFETY: the caller's promise.
        unsafe { self.gemm_into(call, out.tensor_mut()) }.map(|()| out)
    }

    /// # Safety
    /// As for [`GemmCall::run`].
    pub(super) unsafe fn gemm_into(self, call: GemmCall<'_>, out: TensorMut<'_>) -> Result<()> {
        let Some(decoded) = self.decoded_on_cpu(call.x)? else {
            // SAFETY: the caller's promise.
            return self.with_scratch(call.scratch_bytes(self.device)?, |scratch| unsafe {
                call.run(self.device, out, scratch)
            });
        };
        Argument::new("out", &out.0, self.device, &[call.dtype, DType::F32])?
            .shaped(&call.result_shape(), "[rows, outputs]")?;
        let wide = call.pre_activation.map(|narrow| self.empty(DType::F32, narrow.shape())).transpose()?;
        let x = Operand { gather: call.x.gather, ..decoded.tensor().into() };
        let pre_activation = wide.as_ref().map(Buffer::tensor);
        // SAFETY: the caller's promise, and the wide pre-activation is this step's own.
        let result = unsafe { self.gemm(GemmCall { x, pre_activation, dtype: DType::F32, ..call }, DType::F32) }?;
        pre_activation
            .zip(call.pre_activation)
            .map_or(Ok(()), |(wide, narrow)| self.add(wide, None, TensorMut(narrow)))?;
        self.add(result.tensor(), None, out)
    }

    /// The activation of `call`, cast to E4M3 in blocks of 1 by 128 by the GEMM's epilogue.
    ///
    /// # Safety
    /// As for [`GemmCall::run`].
    pub unsafe fn gemm_and_cast(self, call: GemmCall<'_>, power_of_two: bool) -> Result<Coded<Buffer>> {
        if self.device.memory() == Memory::Host {
            // SAFETY: the caller's promise.
            let activated = unsafe { self.gemm(call, call.dtype) }?;
            let cast = Cast::new(activated.tensor(), Format::E4M3(Block::Line)).power_of_two(power_of_two);
            return self.cast_rows(cast.for_training(0, None).of_rows(None, call.counts));
        }
        let [rows, width] = call.result_shape();
        let scales = self.empty(DType::F32, &[width.div_ceil(BLOCK), rows])?.viewed(Tensor::transposed);
        // SAFETY: the caller's promise, and the scales are this step's own.
        let data =
            unsafe { self.gemm(GemmCall { cast: Some((scales.tensor(), power_of_two)), ..call }, DType::F8E4M3) }?;
        Ok(Coded { data, scales, tensor_scale: None })
    }

    /// Writes, for each group, the sum over its rows of the outer product of `grads` and `inputs`. If it `adds`, it adds
    /// that to a float32 `out`.
    ///
    /// One of them may be gathered. FP8 operands are transposed, with each group padded to 128 rows.
    ///
    /// # Safety
    /// On a GPU, the gather of each row that a group owns must name a row of its operand.
    pub unsafe fn wgrad(
        self,
        grads: Operand<'_>,
        inputs: Operand<'_>,
        counts: Option<Tensor<'_>>,
        out: TensorMut<'_>,
        adds: bool,
    ) -> Result<()> {
        if let Some(decoded) = self.decoded_on_cpu(grads)?.zip(self.decoded_on_cpu(inputs)?) {
            return self.wgrad_of_decoded(decoded.into(), counts, out, adds);
        }
        // The kernels gather only their first operand.
        let call = match inputs.gather {
            Some(_) => WgradCall { a: inputs, b: grads, counts, out: out.0.transposed(), adds },
            None => WgradCall { a: grads, b: inputs, counts, out: out.0, adds },
        };
        // SAFETY: the caller's promise, and `out` is writable.
        self.with_scratch(call.scratch_bytes(self.device)?, |scratch| unsafe { call.run(self.device, scratch) })
    }

    /// The gradient of the pre-activation, the activation times its routing weight, and that weight's gradient.
    pub fn activation_gradient(self, step: ActivationGradient<'_>) -> Result<[Buffer; 3]> {
        let mut pre_activation_grads = self.empty(step.pre_activation.dtype(), step.pre_activation.shape())?;
        let mut weighted = self.empty(step.pre_activation.dtype(), step.grads.shape())?;
        let mut topk_weight_grads = self.empty(DType::F32, step.row_of_slot.shape())?;
        step.run(
            self.device,
            pre_activation_grads.tensor_mut(),
            weighted.tensor_mut(),
            topk_weight_grads.tensor_mut(),
        )?;
        Ok([pre_activation_grads, weighted, topk_weight_grads])
    }

    /// The values of FP8 rows on the CPU. Any other operand gets `None`.
    fn decoded_on_cpu(self, Operand { data, scales, .. }: Operand<'_>) -> Result<Option<Buffer>> {
        let Some(scales) = scales.filter(|_| self.device.memory() == Memory::Host) else { return Ok(None) };
        let block = if scales.shape() == [1, 1] { Block::Whole } else { Block::Line };
        let format = if data.dtype() == DType::F8E5M2 { Format::E5M2(block) } else { Format::E4M3(block) };
        let mut values = self.empty(DType::F32, data.shape())?;
        Dequantize::new(Coded { data, scales, tensor_scale: None }, format).run(self.device, values.tensor_mut())?;
        Ok(Some(values))
    }

    /// The zeros that pad each group count as rows of it.
    fn wgrad_of_decoded(
        self,
        operands: [Buffer; 2],
        counts: Option<Tensor<'_>>,
        out: TensorMut<'_>,
        adds: bool,
    ) -> Result<()> {
        let rows = operands[0].matrix().cols;
        let counts = Argument::optional("counts", &counts, self.device, INDICES)?.map(Argument::matrix).transpose()?;
        // SAFETY: the counts were checked against a view of host memory.
        let counts = counts.map(|counts| unsafe { read_counts(&counts, rows, None) }).transpose()?;
        let padded =
            counts.map(|counts| Vec::from_iter(counts.iter().map(|count| count.next_multiple_of(BLOCK) as i64)));
        let counts = padded.as_ref().map(|padded| Tensor::new(padded, &[padded.len()])).transpose()?;
        let [grads, inputs] =
            operands.map(|values| self.copy(values.tensor().transposed(), DType::F32, &[rows, values.matrix().rows]));
        let mut sums = self.empty(DType::F32, out.0.shape())?;
        // SAFETY: nothing is gathered.
        unsafe { self.wgrad(grads?.tensor().into(), inputs?.tensor().into(), counts, sums.tensor_mut(), false) }?;
        self.add(sums.tensor(), adds.then_some(out.0), out)
    }
}
