//! xtask as `RUSTC_WRAPPER`.
//!
//! cuda_std's crate root needs compiler features that no longer exist, but its modules compile as
//! they are. For that one crate, the wrapper hands rustc a root that mounts them.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};

/// Holds the folder for the generated root, and marks the process as a wrapper.
const ROOT_FOLDER: &str = "KVFERRY_CUDA_STD_ROOT";

const ROOT: &str = r#"
#![no_std]
#![feature(asm_experimental_arch, link_llvm_intrinsics)]
macro_rules! asm { ($($tokens:tt)*) => { core::arch::asm!($($tokens)*) }; }
pub use cuda_std_macros::*;
pub use {half, vek};
"#;

pub fn install(cargo: &mut Command, folder: &Path) -> Result<()> {
    cargo.env("RUSTC_WRAPPER", env::current_exe()?).env(ROOT_FOLDER, folder);
    Ok(())
}

pub fn is_invoked() -> bool {
    env::var_os(ROOT_FOLDER).is_some()
}

pub fn run() -> Result<ExitCode> {
    let mut arguments: Vec<OsString> = env::args_os().skip(1).collect();
    if arguments.windows(2).any(|pair| pair == ["--crate-name", "cuda_std"]) {
        let root = arguments.iter_mut().find(|path| Path::new(path).ends_with("src/lib.rs"));
        let root = root.context("cuda_std has no src/lib.rs")?;
        *root = write_root(&std::path::absolute(&root)?)?.into();
    }
    let (rustc, arguments) = arguments.split_first().context("cargo named no compiler")?;
    let status = Command::new(rustc).args(arguments).status()?;
    Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn write_root(published_root: &Path) -> Result<PathBuf> {
    let mut source = ROOT.to_owned();
    for module in ["thread", "warp"] {
        let path = published_root.with_file_name(format!("{module}.rs"));
        source += &format!("#[path = {path:?}]\npub mod {module};\n");
    }
    let path = PathBuf::from(env::var_os(ROOT_FOLDER).unwrap_or_default()).join("cuda_std.rs");
    // Rewriting it would make cargo rebuild cuda_std every time.
    if !std::fs::read_to_string(&path).is_ok_and(|old| old == source) {
        std::fs::write(&path, source)?;
    }
    Ok(path)
}
