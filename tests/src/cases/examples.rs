//! The Rust examples in the manual.

use kvferry::Device;

macro_rules! examples {
    ($($name:ident: $path:literal,)*) => {
        /// Those that a case runs.
        pub const SOURCES: &[&str] = &[$(include_str!($path)),*];
        $(pub fn $name(_: &Device) {
            mod example {
                include!($path);
                pub const MAIN: fn() -> kvferry::Result<()> = main;
            }
            assert_eq!(example::MAIN(), Ok(()));
        })*
    };
}

examples! {
    offload: "../../../host/examples/offload.rs",
    by_layer: "../../../host/examples/by_layer.rs",
    check_attention: "../../../host/examples/check_attention.rs",
    check_copy: "../../../host/examples/check_copy.rs",
}
