//! Builds libkvferry.so, and tests it as a C program meets it.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::shell::{self, cargo, command};

/// The library and its header, as `cargo_build` makes them.
pub fn build(mut cargo_build: Command) -> Result<[PathBuf; 2]> {
    let messages = shell::messages(cargo_build.args(["--package", "kvferry-c"]))?;
    let folders = messages.iter().filter_map(|message| message["out_dir"].as_str());
    let header =
        folders.map(|folder| Path::new(folder).join("kvferry.h")).find(|path| path.is_file());
    Ok([shell::artifact(&messages, "kvferry", "cdylib")?, header.context("there is no kvferry.h")?])
}

pub fn build_for_tests() -> Result<[PathBuf; 2]> {
    build(cargo("build --locked --profile test"))
}

pub fn test() -> Result<()> {
    let [library, header] = build_for_tests()?;
    let exports = shell::read(command("nm").args(["--dynamic", "--defined-only"]).arg(&library))?;
    let declared = std::fs::read_to_string(&header)?;
    for symbol in exports.lines().filter_map(|line| line.split(' ').next_back()) {
        ensure!(declared.contains(&format!("{symbol}(")), "{symbol} is exported but not declared");
    }

    let example = shell::target_dir().join("offload-from-c");
    let folder = library.parent().context("the library is in no folder")?;
    let mut compile = command("cc");
    compile.args([
        "-std=c99",
        "-Wall",
        "-Wextra",
        "-Werror",
        "bindings/c/examples/offload.c",
        "-o",
    ]);
    shell::run(compile.arg(&example).arg(&library).arg("-I").args(header.parent()))?;
    shell::run(command(example).env("LD_LIBRARY_PATH", folder))?;

    for mode in ["no-gpu", "simulated", "gpu"] {
        let mut suite = cargo("test --locked --workspace --test c_library");
        shell::run(suite.env("KVFERRY_LIBRARY", &library).env("KVFERRY_C_SUITE", mode))?;
    }
    Ok(())
}
