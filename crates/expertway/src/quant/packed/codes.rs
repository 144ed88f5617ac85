//! Moves codes between a byte each, the saved bit stream and the lines of the [layout](super::layout).
//!
//! Eight codes move at a time, as the bytes of a `u64`: an eighth of a k-block.

use std::array::from_fn;

use super::layout::PACKED_K;

/// Times a byte, this repeats it.
const BYTES: u64 = u64::MAX / 0xff;
const LANES: usize = 4;

#[inline(always)]
fn eighth(codes: &[u8], index: usize) -> u64 {
    u64::from_le_bytes(codes.as_chunks().0[index])
}

/// `count` ones at the bottom of every `width` bits.
const fn low_bits(count: usize, width: usize) -> u64 {
    ((1 << count) - 1) * (u64::MAX / (u64::MAX >> (64 - width)))
}

/// Gives each code of `stream` a byte.
fn from_stream<const BITS: usize>(stream: &[u8], codes: &mut [u8]) {
    for (piece, codes) in stream.as_chunks::<BITS>().0.iter().zip(codes.as_chunks_mut().0) {
        let mut bytes = [0; 8];
        bytes[..BITS].copy_from_slice(piece);
        let split = |all: u64, count: usize, mask: u64| all & mask | (all >> (count * BITS) & mask) << (8 * count);
        let fours = split(u64::from_le_bytes(bytes), 4, const { low_bits(4 * BITS, 64) });
        let twos = split(fours, 2, const { low_bits(2 * BITS, 32) });
        *codes = split(twos, 1, const { low_bits(BITS, 16) }).to_le_bytes();
    }
}

fn to_stream<const BITS: usize>(codes: &[u8], stream: &mut [u8]) {
    for (piece, &codes) in stream.as_chunks_mut::<BITS>().0.iter_mut().zip(codes.as_chunks().0) {
        let join = |all: u64, count: usize, mask: u64| all & mask | (all >> (8 * count) & mask) << (count * BITS);
        let twos = join(u64::from_le_bytes(codes), 1, const { low_bits(BITS, 16) });
        let fours = join(twos, 2, const { low_bits(2 * BITS, 32) });
        piece.copy_from_slice(&join(fours, 4, const { low_bits(4 * BITS, 64) }).to_le_bytes()[..BITS]);
    }
}

/// The four conversions for codes of one width.
pub(super) struct Moves {
    pub from_stream: fn(&[u8], &mut [u8]),
    pub to_stream: fn(&[u8], &mut [u8]),
    pub from_line: fn(&[u8], &mut [u8; PACKED_K]),
    pub to_line: fn(&[u8; PACKED_K], &mut [u8]),
}

impl Moves {
    pub fn of(bits: usize) -> Self {
        match bits {
            4 => Self::narrow::<4>(),
            6 => Self::narrow::<6>(),
            _ => Self {
                from_stream: |stream, codes| codes[..stream.len()].copy_from_slice(stream),
                to_stream: |codes, stream| stream.copy_from_slice(&codes[..stream.len()]),
                from_line: |line, codes| *codes = from_fn(|input| line[byte_of(input)]),
                to_line: |codes, line| (0..PACKED_K).for_each(|input| line[byte_of(input)] = codes[input]),
            },
        }
    }

    fn narrow<const BITS: usize>() -> Self {
        Self {
            from_stream: from_stream::<BITS>,
            to_stream: to_stream::<BITS>,
            from_line: from_line::<BITS>,
            to_line: to_line::<BITS>,
        }
    }
}

/// Where a line of 8-bit codes has an input.
fn byte_of(input: usize) -> usize {
    input / 2 % LANES * 16 + input / 8 * 2 + input % 2
}

/// Packs a k-block's codes.
fn to_line<const BITS: usize>(codes: &[u8; PACKED_K], line: &mut [u8]) {
    let line = &mut line[..PACKED_K * BITS / 8];
    for word in 0..BITS / 2 {
        // The even bytes of this word in all four lanes, or the odd ones.
        let bytes = |odd: usize| match BITS {
            4 => eighth(codes, 4 * word + 2 * odd) | eighth(codes, 4 * word + 2 * odd + 1) << 4,
            _ => eighth(codes, 2 * word + odd) << 2 | eighth(codes, 6 + odd) >> (4 - 2 * word) & (3 * BYTES),
        };
        let (even, odd) = (bytes(0).to_le_bytes(), bytes(1).to_le_bytes());
        for lane in 0..LANES {
            line.as_chunks_mut().0[lane * BITS / 2 + word] =
                [even[2 * lane], odd[2 * lane], even[2 * lane + 1], odd[2 * lane + 1]];
        }
    }
}

fn from_line<const BITS: usize>(line: &[u8], codes: &mut [u8; PACKED_K]) {
    let (line, eighths) = (&line[..PACKED_K * BITS / 8], codes.as_chunks_mut().0);
    for odd in 0..2 {
        let mut scattered = 0;
        for word in 0..BITS / 2 {
            let mut bytes = 0;
            for lane in 0..LANES {
                let word = u32::from_le_bytes(line.as_chunks().0[lane * BITS / 2 + word]) >> (8 * odd);
                bytes |= u64::from(word & 0xff | word >> 8 & 0xff00) << (16 * lane);
            }
            if BITS == 4 {
                eighths[4 * word + 2 * odd] = (bytes & (15 * BYTES)).to_le_bytes();
                eighths[4 * word + 2 * odd + 1] = (bytes >> 4 & (15 * BYTES)).to_le_bytes();
            } else {
                eighths[2 * word + odd] = (bytes >> 2 & (63 * BYTES)).to_le_bytes();
                scattered = scattered << 2 | bytes & (3 * BYTES);
                eighths[6 + odd] = scattered.to_le_bytes();
            }
        }
    }
}
