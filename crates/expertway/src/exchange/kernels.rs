//! Declares the exchange's kernels, none of which has variants or overlaps the kernel before it.

/// Declares an enum of kernels that take the same parameters, with each one's file, device function and threads.
/// `checks` is a `String` of `static_assert`s that is compiled with each of them.
macro_rules! kernels {
    (
        $(#[$meta:meta])* enum $name:ident for $params:ty {
            $($(#[$doc:meta])* $kernel:ident => ($file:literal, $function:literal, $threads:expr),)+
        }
        $(checks $checks:expr)?
    ) => {
        $(#[$meta])*
        #[derive(Clone, Copy, PartialEq, Eq, Hash)]
        pub(crate) enum $name { $($(#[$doc])* $kernel,)+ }

        impl $crate::runtime::kernel::Kernel for $name {
            type Params = $params;

            const USES_PDL: bool = false;

            fn all(_: &expertway_jit::GpuInfo) -> Vec<Self> {
                vec![$(Self::$kernel),+]
            }

            fn threads(&self) -> u32 {
                match self { $(Self::$kernel => $threads,)+ }
            }

            fn entry(&self) -> $crate::runtime::kernel::Entry {
                use $crate::runtime::kernel::Entry;
                let plain = match self { $(Self::$kernel => Entry::plain(concat!("exchange/", $file), $function),)+ };
                Entry { $(config: $checks,)? ..plain }
            }
        }
    };
}
pub(super) use kernels;
