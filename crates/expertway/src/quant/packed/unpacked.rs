//! Converts between a packed matrix and the form in which it is saved.

use super::Packing;
use super::codes::Moves;
use super::rows::{Row, Shared, in_parallel, read_bits, write_bits};
use crate::base::{Result, require};
use crate::numeric::{DType, narrow, widen};
use crate::quant::codec::{Scaling, Zeros};

/// The names of a saved weight's tensors.
pub const PARTS: [&str; 5] = ["codes", "scales", "zeros", "groups", "global_scales"];

/// One low-bit matrix as it is saved: row-major, little-endian, with no padding, and the same on every device.
///
/// `B` is `&[u8]` or `&mut [u8]`, and needs no alignment.
#[derive(Clone, Copy, Debug, Default)]
pub struct Unpacked<B> {
    /// `[outputs, inputs * bits / 8]`: a stream of codes along each row, low bits first, in the inputs' natural order.
    pub codes: B,
    /// `[outputs, groups]`, of the scales' type. FP6 has one group, and the MX formats have an E8M0 byte for each 32
    /// inputs. NVFP4 has an E4M3 byte for each 16, and after all of those an `f32` global scale for each output.
    pub scales: B,
    /// As the scales, but integer zeros are bytes, for int4 from 0 to 16. Empty if there are none.
    pub zeros: B,
    /// `[inputs]`, `i32`: each input's group, as in GPTQ's `g_idx`. Empty unless the packing is reordered.
    pub groups: B,
}

impl Packing {
    /// Packs one matrix into `out`, which holds [`bytes`](Self::bytes).
    pub fn pack(&self, parts: Unpacked<&[u8]>, out: &mut [u8]) -> Result<()> {
        let (scales, global_scales) = parts.scales.split_at(self.group_scales_end(parts.scales));
        self.pack_parts([parts.codes, scales, parts.zeros, parts.groups, global_scales], out)
    }

    /// Gives back the parts that were packed into `data`, bit for bit.
    pub fn unpack(&self, data: &[u8], parts: Unpacked<&mut [u8]>) -> Result<()> {
        let (scales, global_scales) = parts.scales.split_at_mut(self.group_scales_end(parts.scales));
        self.unpack_parts(data, [parts.codes, scales, parts.zeros, parts.groups, global_scales])
    }

    /// The greatest integer zero. GPTQ's first version stores a zero less one, in four bits.
    pub(crate) fn most_zero(&self) -> u8 {
        self.element().middle().saturating_mul(2)
    }

    fn group_scales_end(&self, scales: &[u8]) -> usize {
        scales.len().min(if self.scaling() == Scaling::Nv { self.outputs * self.groups() } else { usize::MAX })
    }

    /// As [`pack`](Self::pack), for the tensors that [`PARTS`] names.
    #[doc(hidden)]
    pub fn pack_parts(&self, parts: [&[u8]; 5], out: &mut [u8]) -> Result<()> {
        let [code_bytes, scale_bytes, zero_bytes, global_bytes] = self.check_parts(parts.map(<[u8]>::len))?;
        let ([codes, scales, zeros, input_groups, global_scales], groups) = (parts, self.groups());
        if self.zeros == Zeros::Integer {
            let most = self.most_zero();
            for (index, &zero) in zeros.iter().enumerate() {
                require!(
                    zero <= most,
                    "`zeros` is {zero} at [{}, {}], but must be 0 to {most}",
                    index / groups,
                    index % groups
                );
            }
        }
        let positions = self.sort_by_group(input_groups)?;
        let data = self.start_writing(out)?;
        let from_stream = Moves::of(self.element().bits).from_stream;
        in_parallel(self.outputs, self.inputs, |outputs| {
            let (mut row, mut natural) = (Row::new(*self), vec![0; positions.len()]);
            for output in outputs {
                let stream = &codes[output * code_bytes..][..code_bytes];
                from_stream(stream, if self.reordered { &mut natural } else { &mut row.codes });
                positions.iter().zip(&natural).for_each(|(&position, &code)| row.codes[position as usize] = code);
                for (index, [scale, zero]) in (output * groups..).zip(&mut row.groups) {
                    *scale = read_bits(&scales[index * scale_bytes..][..scale_bytes]);
                    *zero = read_bits(&zeros[index * zero_bytes..][..zero_bytes]);
                    if self.zeros == Zeros::Integer {
                        *zero = narrow(*zero as f32, self.scale_dtype);
                    }
                }
                row.global_scale = read_bits(&global_scales[output * global_bytes..][..global_bytes]);
                // SAFETY: each output belongs to one task.
                unsafe { row.write(&data, output) };
            }
            Ok(())
        })?;
        out[self.layout().positions..].chunks_mut(4).zip(positions).for_each(|(bytes, at)| write_bits(at, bytes));
        Ok(())
    }

    /// The inverse of [`pack_parts`](Self::pack_parts).
    #[doc(hidden)]
    pub fn unpack_parts(&self, data: &[u8], parts: [&mut [u8]; 5]) -> Result<()> {
        let [code_bytes, scale_bytes, zero_bytes, _] = self.check_parts(parts.each_ref().map(|part| part.len()))?;
        self.check_bytes("data", data.len())?;
        let [codes, scales, zeros, input_groups, global_scales] = parts;
        global_scales.copy_from_slice(&data[self.layout().global_scales..][..global_scales.len()]);
        let (positions, groups) = (self.positions(data)?, self.groups());
        for (bytes, position) in input_groups.chunks_mut(4).zip(&positions) {
            write_bits(position / self.group_size as u32, bytes);
        }
        let [codes, scales, zeros] = [codes, scales, zeros].map(Shared::new);
        let to_stream = Moves::of(self.element().bits).to_stream;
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
            (self.scaling() == Scaling::Nv).then_some((vec![self.outputs], DType::F32)),
        ];
        PARTS
            .into_iter()
            .zip(parts)
            .filter_map(|(name, part)| part.map(|(shape, dtype)| (name, shape, dtype)))
            .collect()
    }

    /// Checks their lengths, and returns the bytes of a row of codes, of a scale, of a zero and of a global scale.
    pub(crate) fn check_parts(&self, lengths: [usize; 5]) -> Result<[usize; 4]> {
        let expected = self.parts();
        for (name, found) in PARTS.into_iter().zip(lengths) {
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
        let scales = self.outputs * self.groups();
        Ok([lengths[0] / self.outputs, lengths[1] / scales, lengths[2] / scales, lengths[4] / self.outputs])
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
