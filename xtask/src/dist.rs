//! `cargo xtask dist`.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use crate::shell::{self, cargo};
use crate::{c_library, python};

/// The kind and name of a target, and the file's name in target/dist.
const PROGRAMS: [(&str, &str, &str); 4] = [
    ("bin", "kvferry-bench", "kvferry-bench"),
    ("test", "gpu", "kvferry-gpu-tests"),
    ("test", "c_library", "kvferry-c-tests"),
    ("example", "with_cudarc", "kvferry-with-cudarc"),
];

pub fn run() -> Result<()> {
    let folder = shell::empty_folder("dist")?;
    let copy = |built: &Path, name: &Path| {
        println!("{}", folder.join(name).display());
        fs::copy(built, folder.join(name)).map(drop)
    };
    let mut build = cargo("build --locked --release -p bench -p kvferry -p kvferry-tests");
    for (kind, target, _) in PROGRAMS {
        build.arg(format!("--{kind}={target}"));
    }
    let messages = shell::messages(&mut build)?;
    for (kind, target, file_name) in PROGRAMS {
        copy(&shell::artifact(&messages, target, kind)?, file_name.as_ref())?;
    }
    for built in c_library::build("release")?.into_iter().chain([python::wheel("release")?]) {
        copy(&built, built.file_name().context("a built file has no name")?.as_ref())?;
    }
    Ok(())
}
