//! `cargo xtask dist`.

use std::fs;

use anyhow::Result;

use crate::shell::{self, cargo};

/// What cargo builds, the name of that target, and the file's name in target/dist.
const PROGRAMS: [(&str, &str, &str); 2] = [
    ("--package bench", "bench", "kvferry-bench"),
    ("--package kvferry-tests --test gpu", "gpu", "kvferry-gpu-tests"),
];

pub fn run() -> Result<()> {
    let folder = shell::target_dir().join("dist");
    fs::create_dir_all(&folder)?;
    for (selection, target, file_name) in PROGRAMS {
        let mut build = cargo("build --locked --release --message-format=json-render-diagnostics");
        let built = shell::artifact(build.args(selection.split(' ')), target)?;
        fs::copy(built, folder.join(file_name))?;
        println!("{}", folder.join(file_name).display());
    }
    Ok(())
}
