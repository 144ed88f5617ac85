//! The tensor-core-tiled int4 layout of torchao and of PyTorch's CUDA kernel.
//!
//! With `t` inner tiles it is little-endian words, `[outputs / 8, inputs / 16t, 32 lanes, t / 2]`. Nibble `p` of word
//! `[a, b, lane, j]` is output `8a + lane / 4` and input `16t * b + 32j + 2 * (lane % 4) + 8 * (p % 4) + p / 4`.

use crate::base::{Result, require};

const TILE_OUTPUTS: usize = 8;
/// The lanes that share an output.
const QUAD: usize = 4;
/// A quad's four words hold 32 inputs.
const RUN_BYTES: usize = 16;

/// The shape of a tiled matrix.
#[derive(Clone, Copy, Debug)]
pub struct Tiling {
    outputs: usize,
    row_bytes: usize,
    /// Of a lane, in one tile.
    words: usize,
}

impl Tiling {
    /// For `[outputs, inputs]`. The tiled form pads the outputs to a multiple of 8.
    pub fn new([outputs, inputs]: [usize; 2], inner_k_tiles: usize) -> Result<Self> {
        require!([2, 4, 8].contains(&inner_k_tiles), "`inner_k_tiles` is {inner_k_tiles}, but must be 2, 4 or 8");
        require!(
            inputs.is_multiple_of(16 * inner_k_tiles),
            "`codes` has {inputs} inputs, but `inner_k_tiles` of {inner_k_tiles} needs a multiple of {}",
            16 * inner_k_tiles
        );
        Ok(Self { outputs, row_bytes: inputs / 2, words: inner_k_tiles / 2 })
    }

    /// Tiles `codes`, which are as they are saved. Padding gets the code 0.
    pub fn tile(&self, codes: &[u8], tiled: &mut [u8]) -> Result<()> {
        self.check(codes, tiled)?;
        tiled.fill(0);
        self.for_each_word(|first_pair, word| {
            let nibbles = (0..4).map(|p| (p, u32::from(codes[first_pair + QUAD * p])));
            let value: u32 = nibbles.map(|(p, pair)| (pair & 15 | pair >> 4 << 16) << (4 * p)).sum();
            tiled[word..word + 4].copy_from_slice(&value.to_le_bytes());
        });
        Ok(())
    }

    /// The inverse of [`tile`](Self::tile).
    pub fn untile(&self, tiled: &[u8], codes: &mut [u8]) -> Result<()> {
        self.check(codes, tiled)?;
        self.for_each_word(|first_pair, word| {
            let value = u32::from_le_bytes(std::array::from_fn(|byte| tiled[word + byte]));
            for p in 0..4 {
                codes[first_pair + QUAD * p] = (value >> (4 * p) & 15 | (value >> (4 * p + 16) & 15) << 4) as u8;
            }
        });
        Ok(())
    }

    fn check(&self, codes: &[u8], tiled: &[u8]) -> Result<()> {
        let padded = self.outputs.checked_next_multiple_of(TILE_OUTPUTS);
        let bytes = [Some(self.outputs), padded].map(|rows| rows?.checked_mul(self.row_bytes));
        require!(
            bytes == [Some(codes.len()), Some(tiled.len())],
            "`codes` and `tiled` have {} and {} bytes, but must hold {} rows of {}",
            codes.len(),
            tiled.len(),
            self.outputs,
            self.row_bytes
        );
        Ok(())
    }

    /// Visits the offset of each word's first pair of codes, and its own.
    fn for_each_word(&self, mut visit: impl FnMut(usize, usize)) {
        let Self { outputs, row_bytes, words } = *self;
        let tiles = row_bytes / (RUN_BYTES * words);
        for output in 0..outputs {
            for tile in 0..tiles {
                let first_lane = ((output / TILE_OUTPUTS * tiles + tile) * TILE_OUTPUTS + output % TILE_OUTPUTS) * QUAD;
                for word in 0..words {
                    let run = output * row_bytes + (tile * words + word) * RUN_BYTES;
                    (0..QUAD).for_each(|lane| visit(run + lane, 4 * ((first_lane + lane) * words + word)));
                }
            }
        }
    }
}
