//! Python's tools, installed in target/tools for whichever `python3` is on the path.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::shell::{self, command};
use crate::tools;

const BUILD_TOOLS: &str = "maturin==1.16.0";
const LINTERS: &str = "ruff==0.17.8 mypy==2.5.0";
const TEST_TOOLS: &str = "pytest>=8 numpy>=2.1 ml_dtypes";

/// `python3 -m module`, with `packages` importable, and the folders in `first` before them.
fn module(module: &str, packages: &str, first: &[&Path]) -> Result<Command> {
    let folder = tools::pip_install(packages)?;
    let mut python = command("python3");
    let path = std::env::join_paths(first.iter().copied().chain([&*folder]))?;
    python.env("PYTHONPATH", path).args(["-m", module]);
    Ok(python)
}

pub fn lint() -> Result<()> {
    let ruff = tools::pip_install(LINTERS)?.join("bin/ruff");
    shell::run(command(&ruff).args(["check", "--no-cache"]))?;
    shell::run(command(&ruff).args(["format", "--check", "--no-cache"]))?;
    let mut mypy = module("mypy", LINTERS, &[])?;
    shell::run(mypy.arg("--cache-dir").arg(shell::target_dir().join("mypy")))
}

pub fn maturin() -> Result<Command> {
    let mut maturin = command(tools::pip_install(BUILD_TOOLS)?.join("bin/maturin"));
    maturin.args(["build", "--quiet", "--locked"]);
    Ok(maturin)
}

/// Runs `maturin`, and returns the wheel's path.
pub fn wheel(mut maturin: Command) -> Result<PathBuf> {
    let folder = shell::empty_folder("wheel")?;
    shell::run(maturin.arg("--out").arg(&folder))?;
    Ok(folder.read_dir()?.next().context("maturin made no wheel")??.path())
}

/// Installs a new wheel, and returns the folder that holds it.
pub fn install() -> Result<PathBuf> {
    let (package, mut maturin) = (shell::empty_folder("installed-wheel")?, maturin()?);
    // This stands for the `test` profile, a name that means a test program to `cargo rustc`.
    maturin.args(["--profile", "dev"]).env("CARGO_PROFILE_DEV_OPT_LEVEL", "1");
    shell::run(tools::pip(&package).arg(wheel(maturin)?)).map(|()| package)
}

/// With the folders in `path` importable. Tests that cannot run say why.
pub fn pytest(path: &[&Path]) -> Result<Command> {
    let mut pytest = module("pytest", TEST_TOOLS, path)?;
    pytest.args(["-q", "-rs", "-p", "no:cacheprovider"]);
    // A package that `path` hides would still offer its plug-in.
    pytest.env("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1");
    Ok(pytest)
}

/// Runs the tests on the installed `package`, with `driver` preloaded.
pub fn test(package: &Path, driver: Option<&Path>) -> Result<()> {
    let preload = driver.map(|driver| ("LD_PRELOAD", driver));
    shell::run(pytest(&[package])?.envs(preload).arg("bindings/python/tests"))
}
