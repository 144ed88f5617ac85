//! GPU architectures, CUDA versions, and what a compile produces.

use std::{fmt, str::FromStr};

/// A compute capability as `10 * major + minor`: `Arch(90)` is `sm_90`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Arch(pub u32);

impl Arch {
    /// The oldest GPU that runs the kernels.
    pub const OLDEST: Arch = Arch(75);
    /// The only architecture with WGMMA. It compiles as `sm_90a`.
    pub const HOPPER: Arch = Arch(90);

    pub(crate) fn major(self) -> u32 {
        self.0 / 10
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("sm_{}", self.0))
    }
}

impl FromStr for Arch {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.strip_prefix("sm_")
            .map(|rest| rest.strip_suffix('a').unwrap_or(rest))
            .filter(|digits| (2..=3).contains(&digits.len()) && digits.bytes().all(|b| b.is_ascii_digit()))
            .and_then(|digits| digits.parse().ok())
            .map(Arch)
            .ok_or("an architecture must be written like sm_80 or sm_90a")
    }
}

/// A CUDA version, major then minor: NVRTC's own, or the newest that a driver supports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Version(pub u32, pub u32);

impl Version {
    /// From the driver's `1000 * major + 10 * minor`.
    pub(crate) const fn from_driver(code: i32) -> Self {
        Self(code as u32 / 1000, code as u32 % 1000 / 10)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}.{}", self.0, self.1))
    }
}

impl FromStr for Version {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.split_once('.')
            .and_then(|(major, minor)| Some(Self(major.parse().ok()?, minor.parse().ok()?)))
            .ok_or("a CUDA version must be written like 12.4")
    }
}

/// What NVRTC is asked to produce.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    /// Machine code.
    Cubin(Arch),
    /// PTX that the driver finishes, for a GPU newer than the compiler.
    Ptx(Arch),
}

impl Target {
    /// The oldest driver that loads this from NVRTC `nvrtc`: any of its major version for a cubin, its own for PTX.
    pub fn oldest_driver(self, nvrtc: Version) -> Version {
        match self {
            Self::Cubin(_) => Version(nvrtc.0, 0),
            Self::Ptx(_) => nvrtc,
        }
    }

    pub(crate) fn runs_on(self, gpu: Arch) -> bool {
        match self {
            // A family's first member runs on all the later ones, which is not so of the embedded chips between.
            Self::Cubin(arch) => arch == gpu || arch.0 == 10 * gpu.major(),
            Self::Ptx(arch) => arch <= gpu,
        }
    }
}

/// As NVRTC's `-arch` option spells it.
impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&match *self {
            Self::Cubin(Arch::HOPPER) => "sm_90a".to_owned(),
            Self::Cubin(arch) => arch.to_string(),
            Self::Ptx(arch) => format!("compute_{}", arch.0),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn architectures_parse_and_print() {
        for (text, arch) in [("sm_75", 75), ("sm_90", 90), ("sm_90a", 90), ("sm_120", 120)] {
            assert_eq!(text.parse::<Arch>().unwrap(), Arch(arch));
        }
        for text in ["", "90", "sm_", "sm_9", "sm_+90", "sm_90aa", "sm_1000", "compute_90"] {
            assert!(text.parse::<Arch>().is_err(), "{text}");
        }
        assert_eq!(Arch(90).to_string(), "sm_90");
        assert_eq!(Target::Cubin(Arch(90)).to_string(), "sm_90a");
        assert_eq!(Target::Ptx(Arch(90)).to_string(), "compute_90");
    }

    #[test]
    fn versions_order_by_number() {
        assert_eq!(Version::from_driver(12040), Version(12, 4));
        assert!("12.10".parse::<Version>().unwrap() > "12.9".parse().unwrap());
        assert!("12".parse::<Version>().is_err());
    }
}
