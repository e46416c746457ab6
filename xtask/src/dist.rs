//! `cargo xtask dist`.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use crate::manylinux::{self, Arch};
use crate::{c_library, shell};

/// The kind and name of a target, and the file's name in target/dist.
const PROGRAMS: [(&str, &str, &str); 4] = [
    ("bin", "kvferry-bench", "kvferry-bench"),
    ("test", "gpu", "kvferry-gpu-tests"),
    ("test", "c_library", "kvferry-c-tests"),
    ("example", "with_cudarc", "kvferry-with-cudarc"),
];

pub fn run(arch: Arch) -> Result<()> {
    let name = if arch.is_native() { "dist".into() } else { format!("dist-{}", arch.name()) };
    let folder = shell::empty_folder(&name)?;
    let copy = |built: &Path, name: &Path| {
        println!("{}", folder.join(name).display());
        fs::copy(built, folder.join(name)).map(drop)
    };
    let mut build = manylinux::cargo_build(arch)?;
    build.args(["-p", "bench", "-p", "kvferry", "-p", "kvferry-tests"]);
    for (kind, target, _) in PROGRAMS {
        build.arg(format!("--{kind}={target}"));
    }
    let messages = shell::messages(&mut build)?;
    for (kind, target, file_name) in PROGRAMS {
        copy(&shell::artifact(&messages, target, kind)?, file_name.as_ref())?;
    }
    let [library, header] = c_library::build(manylinux::cargo_build(arch)?)?;
    manylinux::check_library(&library)?;
    for built in [library, header, manylinux::wheel(arch)?] {
        copy(&built, built.file_name().context("a built file has no name")?.as_ref())?;
    }
    Ok(())
}
