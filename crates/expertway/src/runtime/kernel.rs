//! How a kernel's description becomes its source.

use std::hash::Hash;

use expertway_jit::{GpuInfo, Header, Source};

use crate::numeric::DType;
use crate::params::Params;

/// Every CUDA file of the crate.
pub(crate) static HEADERS: &[Header] = include!(concat!(env!("OUT_DIR"), "/headers.rs"));

/// What is fixed when a kernel is compiled. Shapes are not: they are among its parameters.
pub(crate) trait Kernel: Copy + Eq + Hash + Send + Sync + 'static {
    type Params: Params;

    /// Whether it calls `follow_previous_kernel`, and so may start early, by programmatic dependent launch (PDL).
    const USES_PDL: bool = true;

    /// Every variant that a plan can choose on `gpu`.
    fn all(gpu: &GpuInfo) -> Vec<Self>;

    fn threads(&self) -> u32;

    /// The blocks that must fit an SM at once, which bounds a thread's registers.
    fn least_blocks(&self) -> u32 {
        1
    }

    /// The blocks in a cluster.
    fn cluster(&self) -> u32 {
        1
    }

    fn entry(&self) -> Entry;

    fn source(&self) -> Source {
        let Entry { name, file, config, function } = self.entry();
        let (params, checks) = (Self::Params::NAME, Self::Params::layout_checks());
        let bounds = format!("{}, {}", self.threads(), self.least_blocks());
        let text = format!(
            "#include \"{file}\"\n\n{checks}\n{config}\n\
             extern \"C\" __global__ void __launch_bounds__({bounds}) {name}(const __grid_constant__ {params} p) {{\n    \
             {function}(p);\n}}\n"
        );
        Source { name, text, headers: HEADERS }
    }
}

/// A kernel's entry point, which passes its parameters to a device function.
pub(crate) struct Entry {
    pub name: String,
    /// The `.cu` file that defines `function`.
    pub file: &'static str,
    /// Declarations that `function` refers to.
    pub config: String,
    pub function: String,
}

impl Entry {
    /// The entry point of a function that has no variants.
    pub fn plain(file: &'static str, function: &str) -> Self {
        Self { name: format!("expertway_{function}"), file, config: String::new(), function: function.into() }
    }
}

/// Declares a kernel that has no variants, with its file, its device function and the threads of a block; or an enum of
/// such kernels that take the same parameters. `checks` is a `String` of `static_assert`s that is compiled with each.
macro_rules! kernel {
    ($name:ident for $params:ty => $entry:tt $(, pdl: $pdl:expr)?) => {
        $crate::runtime::kernel!(enum $name for $params { Only => $entry, } $(pdl: $pdl,)?);

        #[allow(non_upper_case_globals, reason = "it is used as a unit struct is")]
        pub(crate) const $name: $name = $name::Only;
    };
    (
        $(#[$meta:meta])* enum $name:ident for $params:ty {
            $($(#[$doc:meta])* $kernel:ident => ($file:expr, $function:expr, $threads:expr),)+
        }
        $(pdl: $pdl:expr,)?
        $(checks: $checks:expr,)?
    ) => {
        $(#[$meta])*
        #[derive(Clone, Copy, PartialEq, Eq, Hash)]
        pub(crate) enum $name { $($(#[$doc])* $kernel,)+ }

        impl $crate::runtime::Kernel for $name {
            type Params = $params;

            $(const USES_PDL: bool = $pdl;)?

            fn all(_: &expertway_jit::GpuInfo) -> Vec<Self> {
                vec![$(Self::$kernel),+]
            }

            fn threads(&self) -> u32 {
                match self { $(Self::$kernel => $threads,)+ }
            }

            fn entry(&self) -> $crate::runtime::Entry {
                let plain = match self { $(Self::$kernel => $crate::runtime::Entry::plain($file, $function),)+ };
                $crate::runtime::Entry { $(config: $checks,)? ..plain }
            }
        }
    };
}
pub(crate) use kernel;

/// Declares a kernel whose device function is a template of a [`Half`] alone.
macro_rules! half_kernel {
    ($name:ident for $params:ty => ($file:expr, $function:expr, $threads:expr), least_blocks: $blocks:expr) => {
        #[derive(Clone, Copy, PartialEq, Eq, Hash)]
        pub(crate) struct $name($crate::runtime::Half);

        impl $crate::runtime::Kernel for $name {
            type Params = $params;

            fn all(_: &expertway_jit::GpuInfo) -> Vec<Self> {
                $crate::runtime::Half::ALL.map(Self).into()
            }

            fn threads(&self) -> u32 {
                $threads
            }

            fn least_blocks(&self) -> u32 {
                $blocks
            }

            fn entry(&self) -> $crate::runtime::Entry {
                let name = format!("expertway_{}_{:?}", $function, self.0).to_lowercase();
                $crate::runtime::Entry {
                    name,
                    ..$crate::runtime::Entry::plain($file, &format!("{}<{:?}>", $function, self.0))
                }
            }
        }
    };
}
pub(crate) use half_kernel;

/// The 16-bit types that GPU kernels multiply. Each prints as its name in CUDA.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Half {
    BF16,
    F16,
}

impl Half {
    pub const ALL: [Self; 2] = [Self::BF16, Self::F16];

    /// For an operand already checked to be one of them.
    pub fn of(dtype: DType) -> Self {
        if dtype == DType::BF16 { Self::BF16 } else { Self::F16 }
    }
}
