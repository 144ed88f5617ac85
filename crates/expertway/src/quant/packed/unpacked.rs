//! Converts between a packed matrix and the form in which it is saved.

use super::rows::{Row, Shared, in_parallel, read_bits, write_bits};
use super::{Packing, codes};
use crate::base::{Result, require};
use crate::numeric::{DType, narrow, widen};
use crate::quant::codec::Zeros;

/// The names of a saved weight's tensors, in the order of [`Unpacked`].
pub const PARTS: [&str; 4] = ["codes", "scales", "zeros", "groups"];
/// GPTQ's first version stores a zero less one, in four bits.
const MAX_INTEGER_ZERO: u8 = 16;

/// One low-bit matrix as it is saved: row-major, little-endian, with no padding, and the same on every device.
///
/// `B` is `&[u8]` or `&mut [u8]`, and needs no alignment.
#[derive(Clone, Copy, Debug, Default)]
pub struct Unpacked<B> {
    /// `[outputs, inputs * bits / 8]`: a stream of codes along each row, low bits first, in the inputs' natural order.
    pub codes: B,
    /// `[outputs, groups]`, of the scales' type. FP6 has one group, and MXFP4 has an E8M0 byte for each 32 inputs.
    pub scales: B,
    /// As the scales, but integer zeros are bytes from 0 to 16. Empty if there are none.
    pub zeros: B,
    /// `[inputs]`, `i32`: each input's group, as in GPTQ's `g_idx`. Empty unless the packing is reordered.
    pub groups: B,
}

impl Packing {
    /// Packs one matrix into `out`, which holds [`bytes`](Self::bytes).
    pub fn pack(&self, parts: Unpacked<&[u8]>, out: &mut [u8]) -> Result<()> {
        let [code_bytes, scale_bytes, zero_bytes] = self.check_parts(&parts)?;
        let groups = self.groups();
        if self.zeros == Zeros::Integer {
            for (index, &zero) in parts.zeros.iter().enumerate() {
                require!(
                    zero <= MAX_INTEGER_ZERO,
                    "`zeros` is {zero} at [{}, {}], but must be 0 to {MAX_INTEGER_ZERO}",
                    index / groups,
                    index % groups
                );
            }
        }
        let positions = self.sort_by_group(parts.groups)?;
        let data = self.start_writing(out)?;
        let from_stream = if self.element().bits == 6 { codes::from_stream::<6> } else { codes::from_stream::<4> };
        in_parallel(self.outputs, self.inputs, |outputs| {
            let (mut row, mut natural) = (Row::new(*self), vec![0; positions.len()]);
            for output in outputs {
                let stream = &parts.codes[output * code_bytes..][..code_bytes];
                from_stream(stream, if self.reordered { &mut natural } else { &mut row.codes });
                positions.iter().zip(&natural).for_each(|(&position, &code)| row.codes[position as usize] = code);
                for (index, [scale, zero]) in (output * groups..).zip(&mut row.groups) {
                    *scale = read_bits(&parts.scales[index * scale_bytes..][..scale_bytes]);
                    *zero = read_bits(&parts.zeros[index * zero_bytes..][..zero_bytes]);
                    if self.zeros == Zeros::Integer {
                        *zero = narrow(*zero as f32, self.scale_dtype);
                    }
                }
                // SAFETY: each output belongs to one task.
                unsafe { row.write(&data, output) };
            }
            Ok(())
        })?;
        out[self.layout().positions..].chunks_mut(4).zip(positions).for_each(|(bytes, at)| write_bits(at, bytes));
        Ok(())
    }

    /// Gives back the parts that were packed into `data`, bit for bit.
    pub fn unpack(&self, data: &[u8], parts: Unpacked<&mut [u8]>) -> Result<()> {
        let [code_bytes, scale_bytes, zero_bytes] = self.check_parts(&parts)?;
        self.check_bytes("data", data)?;
        let (positions, groups) = (self.positions(data)?, self.groups());
        for (bytes, position) in parts.groups.chunks_mut(4).zip(&positions) {
            write_bits(position / self.group_size as u32, bytes);
        }
        let [codes, scales, zeros] = [parts.codes, parts.scales, parts.zeros].map(Shared::new);
        let to_stream = if self.element().bits == 6 { codes::to_stream::<6> } else { codes::to_stream::<4> };
        in_parallel(self.outputs, self.inputs, |outputs| {
            let (mut row, mut natural) = (Row::new(*self), vec![0; positions.len()]);
            for output in outputs {
                row.read(data, output, 0..self.inputs);
                positions.iter().zip(&mut natural).for_each(|(&position, code)| *code = row.codes[position as usize]);
                // SAFETY: each output belongs to one task.
                unsafe {
                    let stream = codes.part(output * code_bytes, code_bytes);
                    to_stream(if self.reordered { &natural } else { &row.codes }, stream);
                    for (index, &[scale, zero]) in (output * groups..).zip(&row.groups) {
                        write_bits(scale, scales.part(index * scale_bytes, scale_bytes));
                        let bytes = zeros.part(index * zero_bytes, zero_bytes);
                        match self.zeros {
                            Zeros::Symmetric => {}
                            Zeros::Integer => write_bits(widen(zero, self.scale_dtype) as u32, bytes),
                            Zeros::Float => write_bits(zero, bytes),
                        }
                    }
                }
            }
            Ok(())
        })
    }

    /// The name, shape and type of each part that one saved matrix has.
    #[doc(hidden)]
    pub fn parts(&self) -> Vec<(&'static str, Vec<usize>, DType)> {
        let grid = vec![self.outputs, self.groups()];
        let zero_dtype = if self.zeros == Zeros::Float { self.scale_dtype } else { DType::U8 };
        let parts = [
            Some((vec![self.outputs, self.inputs * self.element().bits / 8], DType::U8)),
            Some((grid.clone(), self.scale_dtype)),
            (self.zeros != Zeros::Symmetric).then_some((grid, zero_dtype)),
            self.reordered.then_some((vec![self.inputs], DType::I32)),
        ];
        PARTS
            .into_iter()
            .zip(parts)
            .filter_map(|(name, part)| part.map(|(shape, dtype)| (name, shape, dtype)))
            .collect()
    }

    /// Checks their lengths, and returns the bytes of a row of codes, of a scale and of a zero.
    fn check_parts(&self, parts: &Unpacked<impl AsRef<[u8]>>) -> Result<[usize; 3]> {
        let (expected, given) = (self.parts(), [&parts.codes, &parts.scales, &parts.zeros, &parts.groups]);
        for (name, found) in PARTS.into_iter().zip(given.map(|part| part.as_ref().len())) {
            let Some((_, shape, dtype)) = expected.iter().find(|(known, ..)| *known == name) else {
                require!(found == 0, "`{name}` holds {found} bytes, but must be empty: this packing has none");
                continue;
            };
            let bytes = dtype.bytes() * shape.iter().product::<usize>();
            require!(
                found == bytes,
                "`{name}` holds {found} bytes, but must hold {bytes}, which is {shape:?} of {dtype}"
            );
        }
        let (scales, len) = (self.outputs * self.groups(), |part: usize| given[part].as_ref().len());
        Ok([len(0) / self.outputs, len(1) / scales, len(2) / scales])
    }

    /// Where to store each input so that every group is contiguous.
    fn sort_by_group(&self, input_groups: &[u8]) -> Result<Vec<u32>> {
        let (groups, size) = (self.groups(), self.group_size);
        let (mut counts, mut positions) = (vec![0; groups], Vec::new());
        for (input, group) in input_groups.chunks(4).map(|bytes| read_bits(bytes) as usize).enumerate() {
            let (shown, last) = (group as i32, groups - 1);
            require!(group < groups, "`groups` is {shown} for input {input}, but must be 0 to {last}");
            positions.push((group * size + counts[group]) as u32);
            counts[group] += 1;
        }
        for (group, count) in counts.into_iter().enumerate().filter(|_| self.reordered) {
            let wanted = size.min(self.inputs - group * size);
            require!(count == wanted, "`groups` puts {count} inputs in group {group}, but it must have {wanted}");
        }
        Ok(positions)
    }
}
