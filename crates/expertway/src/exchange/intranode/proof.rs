//! Proves that mapped windows carry data. A driver can grant peer access that an IOMMU or a PCIe switch then blocks.
//!
//! Each rank draws a secret, and takes three steps, with an all-gather between them:
//!
//! 1. It stores the secret in its own window.
//! 2. It loads every other rank's secret from that rank's window, and stores its own there.
//! 3. It checks what it has loaded and what the others have stored, and zeroes both.

use std::ptr::with_exposed_provenance_mut;

use super::window::Window;
use crate::base::Result;
use crate::exchange::layout::{Control, MAX_NODE_RANKS};
use crate::params::{Probe, Proof, ProofParams};
use crate::runtime::{Device, Grid, Target, kernel};

const _: () = assert!(size_of::<Proof>() <= size_of::<Control>());

/// The transports would otherwise take the same path.
const REMEDY: &str = "set NCCL_P2P_DISABLE=1, or NVSHMEM_DISABLE_P2P=1";

/// A rank of this node whose memory this rank cannot share, and why.
pub(crate) type Miss = (usize, String);

/// Loads the secret of each of `windows`, which come with their ranks, and stores this rank's there. It waits for that.
pub(crate) fn probe<'a>(
    device: &Device,
    (rank, own, secret): (usize, &Window, u64),
    windows: impl IntoIterator<Item = (usize, &'a Window)>,
) -> Result<()> {
    let mut params = ProofParams { own: own.address(), secret, rank: rank as u32, ..ProofParams::default() };
    windows.into_iter().for_each(|(peer, window)| params.windows[peer] = window.address());
    // SAFETY: the windows are borrowed until the probe has ended, and a device's stream is live whenever it is used.
    unsafe {
        match &device.0 {
            Target::Cpu => on_cpu(&params),
            Target::Cuda(cuda) => {
                cuda.launch(ProofKernel, Grid { blocks: 1, smem_bytes: 0 }, &params)?;
                cuda.gpu().wait_for(cuda.stream)?;
            }
        }
    }
    Ok(())
}

/// # Safety
/// The windows are mapped. No two ranks touch the same probe within a step, unless both only read it.
unsafe fn on_cpu(params: &ProofParams) {
    let at = |address: u64| with_exposed_provenance_mut::<Proof>(address as usize);
    for (peer, &window) in params.windows.iter().enumerate().filter(|(_, window)| **window != 0) {
        // SAFETY: the caller's promise.
        unsafe {
            (*at(params.own)).loaded[peer] = (*at(window)).stored[peer];
            (*at(window)).stored[params.rank as usize] = Probe { plain: params.secret, ordered: params.secret };
        }
    }
}

/// The last step. `members` are the group's numbers for the ranks of this node, and `secrets` are theirs.
pub(crate) fn check(
    device: &Device,
    (rank, members): (usize, &[usize]),
    own: &Window,
    secrets: &[u64],
) -> Result<Vec<Miss>> {
    let mut proof = Proof::default();
    // SAFETY: a proof is plain numbers, and every rank has finished its probe.
    unsafe {
        own.read(device, 0, &mut proof)?;
        own.clear(device, size_of::<Proof>())?;
    }
    let miss = |peer: usize| {
        let (own, other, secret) = (members[rank], members[peer], secrets[peer]);
        let wrong = |probe: Probe| [probe.plain, probe.ordered].into_iter().find(|&found| found != secret);
        let what = match (wrong(proof.loaded[peer]), wrong(proof.stored[peer])) {
            (Some(found), _) => format!("rank {own} loads {found:#x} from the window of rank {other}"),
            (_, Some(found)) => format!("the window of rank {own} holds {found:#x} after a store by rank {other}"),
            _ => return None,
        };
        Some((peer, format!("{what} instead of {secret:#x}, so the mapping carries no data; {REMEDY}")))
    };
    Ok((0..members.len()).filter(|&peer| peer != rank).filter_map(miss).collect())
}

kernel!(ProofKernel for ProofParams => ("exchange/intranode/proof.cu", "probe_windows", MAX_NODE_RANKS as u32), pdl: false);
