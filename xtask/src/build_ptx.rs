//! `cargo xtask build-ptx`.

use std::fs;

use anyhow::{Context, Result, ensure};
use kvferry_kernels::manifest::CANARY;

use crate::ptx::compile::Build;
use crate::ptx::{audit, finish};
use crate::{shell, tools};

pub fn run(check: bool, only: Option<&str>) -> Result<()> {
    let ptxas = tools::ptxas()?;
    let folder = shell::root().join("host/ptx");
    let mut stale = Vec::new();
    for build in Build::all().filter(|build| only.is_none_or(|name| build.module.name == name)) {
        let name = build.file_name();
        let ptx = finish::finish(&build.compile()?, &build)?;
        let registers = audit::audit(&ptx, &build, &ptxas).with_context(|| format!("in {name}"))?;
        eprintln!("{name}: audit passed, at most {registers} registers");

        let path = folder.join(&name);
        if *build.module == CANARY || fs::read_to_string(&path).is_ok_and(|old| old == ptx) {
            continue;
        }
        if check {
            stale.push(name);
        } else {
            fs::write(&path, ptx).with_context(|| format!("cannot write {}", path.display()))?;
        }
    }
    ensure!(stale.is_empty(), "stale PTX: {}; run `cargo xtask build-ptx`", stale.join(", "));
    Ok(())
}
