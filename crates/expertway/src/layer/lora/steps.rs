//! The steps that LoRA adds to a pass.

use super::rows::Rows;
use super::term::Lora;
use super::{cpu, cuda};
use crate::base::{Buffer, Result, Tensor, TensorMut, VECTOR_BYTES};
use crate::gemm::Operand;
use crate::layer::training::Held;

/// The two operands of a GEMM's low-rank product.
pub(in crate::layer) struct Product<'a> {
    shrunk: Held<'a>,
    factor: Held<'a>,
}

impl Product<'_> {
    pub fn operands(&self) -> [Tensor<'_>; 2] {
        [&self.shrunk, &self.factor].map(|held| held.operand().data)
    }
}

impl Rows<'_> {
    /// What `lora` adds to the projection of `x`. The shrunk rows are written to `kept`, if that is given.
    pub fn product<'p>(&self, lora: Lora<'p>, x: Operand<'_>, kept: Option<Tensor<'p>>) -> Result<Product<'p>> {
        let (([experts, rank, inputs], _), padded) = (lora.a.in_three_dimensions(), lora.padded_rank());
        let first = self.packed(lora.a, [experts, padded, inputs])?;
        let shrunk = match kept {
            Some(kept) => Held::Borrowed(kept),
            None => self.pass.empty(self.dtype, &[x.rows(), padded])?.into(),
        };
        let (operands, out) = ((x, first.operand().data), TensorMut(shrunk.operand().data));
        let scaling = (lora.scale, rank / self.adapters);
        match self.pass.device.gpu() {
            None => cpu::shrink(self, operands, scaling, out),
            Some(gpu) => cuda::shrink(gpu, self, operands, scaling, out),
        }?;
        Ok(Product { shrunk, factor: self.packed(lora.b, [experts, lora.b.shape()[1], padded])? })
    }

    /// The gradient of `a`, from the rows that it multiplied and the shrunk gradient.
    pub fn gradient_of_a(&self, lora: Lora<'_>, shrunk_grads: Tensor<'_>, x: Operand<'_>) -> Result<Buffer> {
        let out = self.pass.empty(lora.a.dtype(), lora.a.shape())?;
        self.wgrad((shrunk_grads, None), x, TensorMut(out.tensor())).map(|()| out)
    }

    /// The gradient of `b`, from the shrunk rows, any float32 weights of those, and the gradient of the projection.
    pub fn gradient_of_b(
        &self,
        lora: Lora<'_>,
        shrunk: (Tensor<'_>, Option<Tensor<'_>>),
        grads: Operand<'_>,
    ) -> Result<Buffer> {
        let out = self.pass.empty(lora.b.dtype(), lora.b.shape())?;
        self.wgrad(shrunk, grads, TensorMut(out.tensor().transposed())).map(|()| out)
    }

    fn wgrad(&self, shrunk: (Tensor<'_>, Option<Tensor<'_>>), x: Operand<'_>, out: TensorMut<'_>) -> Result<()> {
        match self.pass.device.gpu() {
            None => cpu::wgrad(self, shrunk, x, out),
            Some(gpu) => cuda::wgrad(gpu, self, shrunk, x, out),
        }
    }

    /// `factor` in the rows' type, dense, and padded with zeros to `shape`.
    fn packed<'p>(&self, factor: Tensor<'p>, shape: [usize; 3]) -> Result<Held<'p>> {
        let is_ready = factor.dtype() == self.dtype && factor.shape() == shape && factor.is_contiguous();
        if is_ready && factor.address.is_multiple_of(VECTOR_BYTES) {
            return Ok(Held::Borrowed(factor));
        }
        let mut out = self.pass.empty(self.dtype, &shape)?;
        match self.pass.device.gpu() {
            None => cpu::pack(factor, out.tensor_mut()),
            Some(gpu) => cuda::pack(gpu, factor, out.tensor_mut())?,
        }
        Ok(out.into())
    }
}
