//! Finds or installs what the commands need beyond the Rust toolchain.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use crate::shell::{self, command};

/// Pinned, because the audit reads its report.
const PTXAS_WHEEL: &str = "nvidia-cuda-nvcc==13.0.88";
const LIBRARY_SOURCE: &str = "lib/rustlib/src/rust/library";

fn tools_dir() -> PathBuf {
    shell::target_dir().join("tools")
}

/// The source of `core`: the toolchain's own if rustup can add it, else conda-forge's copy.
pub fn library_source() -> Result<PathBuf> {
    let sysroot = shell::read(command("rustc").args(["--print", "sysroot"]))?;
    let version = shell::read(command("rustc").arg("--version"))?;
    let version = version.split(' ').nth(1).context("rustc printed no version")?;
    let prefix = tools_dir().join(format!("rust-src-{version}"));
    let places = [PathBuf::from(sysroot.trim()), prefix.clone()];
    let find = || places.iter().map(|p| p.join(LIBRARY_SOURCE)).find(|p| p.join("core").is_dir());

    let mut rustup = command("rustup");
    rustup.args(["component", "add", "rust-src"]);
    let conda = ["micromamba", "mamba", "conda"].map(|program| {
        let mut conda = command(program);
        conda.args(["create", "--quiet", "--yes", "--no-deps", "--override-channels"]);
        conda.args(["--channel", "conda-forge", "--prefix"]).arg(&prefix);
        conda.arg(format!("rust-src={version}"));
        conda
    });
    let mut installers = [rustup].into_iter().chain(conda);
    loop {
        if let Some(source) = find() {
            return Ok(source);
        }
        let Some(mut installer) = installers.next() else {
            bail!("cannot get rust-src {version}: neither rustup nor a conda client installed it");
        };
        if let Err(error) = shell::run(&mut installer) {
            eprintln!("{error:#}");
        }
    }
}

/// ptxas, from NVIDIA's wheel. It needs no GPU.
pub fn ptxas() -> Result<PathBuf> {
    Ok(pip_install(&format!("{PTXAS_WHEEL} --no-deps"))?.join("nvidia/cu13/bin/ptxas"))
}

/// `pip install`, into `folder`.
pub fn pip(folder: &Path) -> Command {
    let mut pip = command("python3");
    pip.args(["-m", "pip", "install", "--quiet", "--no-compile", "--upgrade", "--target"])
        .arg(folder);
    pip
}

/// The folder that holds `packages` for this Python. They are split at spaces, and installed once,
/// in the versions of this Python's lock file if it has one.
pub fn pip_install(packages: &str) -> Result<PathBuf> {
    let script = "import sysconfig; print(sysconfig.get_python_version(), end='')";
    let python = shell::read(command("python3").args(["-c", script]))?;
    let lock = Some(shell::root().join(format!("xtask/python-{python}.lock")))
        .filter(|lock| lock.is_file());
    let pins = lock.as_ref().map(std::fs::read_to_string).transpose()?;
    let mut hasher = DefaultHasher::new();
    (python, packages, &pins).hash(&mut hasher);
    let first = packages.split(|c: char| !c.is_alphanumeric()).next().unwrap_or_default();
    let folder = tools_dir().join(format!("{first}-{:016x}", hasher.finish()));
    if folder.join("complete").is_file() {
        return Ok(folder);
    }
    let mut install = pip(&folder);
    install
        .args(packages.split(' '))
        .args(lock.iter().flat_map(|lock| ["-c".as_ref(), lock.as_os_str()]));
    shell::run(&mut install).context("pip cannot install a tool")?;
    if let Some((lock, pins)) = lock.zip(pins) {
        let installed =
            shell::read(command("python3").args(["-m", "pip", "freeze", "--path"]).arg(&folder))?;
        let missing = unpinned(&installed, &format!("{pins} {packages}"));
        ensure!(
            missing.is_empty(),
            "add these lines to {}:\n{}",
            lock.display(),
            missing.join("\n")
        );
    }
    std::fs::write(folder.join("complete"), "")?;
    Ok(folder)
}

/// The lines of `pip freeze` that are not among `pins`, however either spells a name.
fn unpinned<'a>(installed: &'a str, pins: &str) -> Vec<&'a str> {
    let plain = |pin: &str| pin.to_lowercase().replace('_', "-");
    let pins = Vec::from_iter(pins.split_whitespace().map(plain));
    installed.lines().filter(|line| !pins.contains(&plain(line))).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_package_is_unpinned_unless_its_version_is_listed() {
        let installed = "PyYAML==6.0.5\nml_dtypes==0.5\nnumpy==2.6.0\nidna==3.22\n";
        let found = super::unpinned(installed, "pyyaml==6.0.5\nnumpy==2.5.4 ml-dtypes==0.5 idna");
        assert_eq!(found, ["numpy==2.6.0", "idna==3.22"]);
    }
}
