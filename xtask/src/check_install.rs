//! `cargo xtask check-install`: installs the last commit outside the checkout in every way that
//! the README gives, and runs a transfer with each. It also checks the wheel's entry points.

use std::ffi::OsStr;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::manylinux::{self, Arch};
use crate::shell::{self, cargo};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const RUST_PROGRAM: &str = r#"
use kvferry::{Device, Layout, Memory, Options, Pool, Shape, transfer};

fn main() -> kvferry::Result<()> {
    let device = Device::open(0).unwrap_or_else(|_| Device::cpu());
    let layout = Layout::new(Shape::mla(2, 1, 1, 2), "block dim")?;
    let (from, mut to) = ([1u8, 2, 3, 4], [0u8; 4]);
    let src = Pool::new(&device, layout.clone(), [Memory::new(&from)])?;
    let dst = Pool::new(&device, layout, [Memory::new_mut(&mut to)])?;
    transfer(&src, &dst, [1, 0], 0..2).plan(&Options::new())?.run()?;
    assert_eq!(to, [3, 4, 1, 2]);
    Ok(())
}
"#;
const PYTHON_PROGRAM: &str = r#"
import kvferry, numpy
src, dst = numpy.arange(4).reshape(2, 2), numpy.zeros((2, 2), int)
kvferry.transfer(kvferry.Pool(src, "block dim"), kvferry.Pool(dst, "block dim"), [1, 0], range(2))
assert dst.tolist() == [[2, 3], [0, 1]]

import ast, importlib.metadata, importlib.util, pathlib, sys
package = importlib.metadata.distribution("kvferry")
engines = {"vllm", "sglang", "lmcache", "transformers", "nixl"}
assert set(package.metadata.get_all("Provides-Extra")) == engines and not engines & set(sys.modules)
for engine in engines:
    assert importlib.util.find_spec(f"kvferry.integrations.{engine}")

# No engine is installed here, and an adapter may import its engine, so each is only parsed.
groups = {"vllm.general_plugins", "sglang.srt.plugins", "lmcache.device_plugins"}
assert {entry.group for entry in package.entry_points} == groups
for entry in package.entry_points:
    source = pathlib.Path(importlib.util.find_spec(entry.module).origin).read_text()
    assert entry.attr in [getattr(node, "name", None) for node in ast.parse(source).body]
"#;

/// A folder with no cargo configuration above it.
struct Outside<'a>(&'a Path);

impl Outside<'_> {
    fn run(&self, program: impl AsRef<OsStr>, arguments: &[&str]) -> Result<()> {
        let mut command = Command::new(program);
        command.current_dir(self.0).args(arguments);
        command.env("CUDA_LIBRARY_PATH", self.0.join("no-cuda"));
        shell::run(command.env("CARGO_TARGET_DIR", shell::target_dir().join("check-install")))
    }

    fn rust_program(&self, name: &str, dependencies: &str) -> Result<()> {
        let manifest =
            format!("[package]\nname = '{name}'\nedition = '2024'\n[dependencies]\n{dependencies}");
        fs::create_dir_all(self.0.join(name).join("src"))?;
        fs::write(self.0.join(name).join("Cargo.toml"), manifest)?;
        fs::write(self.0.join(name).join("src/main.rs"), RUST_PROGRAM)?;
        self.run("cargo", &["run", "--quiet", "--manifest-path", &format!("{name}/Cargo.toml")])
    }

    fn python_program(&self, name: &str, requirement: &str) -> Result<()> {
        self.run("python3", &["-m", "venv", name])?;
        let python = self.0.join(name).join("bin/python");
        self.run(&python, &["-m", "pip", "install", "--quiet", "numpy", requirement])?;
        self.run(&python, &["-c", PYTHON_PROGRAM])
    }
}

pub fn run() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (outside, url) = (Outside(folder.path()), format!("file://{}", shell::root().display()));
    fs::create_dir_all(folder.path().join("no-cuda/lib64"))?;
    fs::write(folder.path().join("no-cuda/lib64/libcuda.so"), "")?;

    shell::run(&mut cargo("package --quiet --no-verify -p kvferry-kernels -p kvferry"))?;
    for name in ["kvferry-kernels", "kvferry"] {
        let archive = shell::target_dir().join(format!("package/{name}-{VERSION}.crate"));
        outside.run("tar", &["-xf", &archive.to_string_lossy()])?;
    }
    let packaged = format!(
        "kvferry.path = '../kvferry-{VERSION}'\n[patch.crates-io]\nkvferry-kernels.path = '../kvferry-kernels-{VERSION}'"
    );
    outside.rust_program("from-package", &packaged)?;
    println!("the packaged crates: ok");

    outside.rust_program("from-git", &format!("kvferry.git = '{url}'"))?;
    println!("a git dependency: ok");

    // In a shared target folder, `cargo install` takes an earlier commit's crates for this one's.
    let install = ["install", "--quiet", "--locked", "--root", ".", "--target-dir", "build"];
    outside.run("cargo", &[&install[..], &["--git", &url, "bench"]].concat())?;
    let permute = ["permute", "--direction", "h2h", "--num-blocks", "1", "--iters", "1"];
    outside.run(folder.path().join("bin/kvferry-bench"), &permute)?;
    println!("cargo install --git: ok");

    outside.python_program("wheel", &manylinux::wheel(Arch::NATIVE)?.to_string_lossy())?;
    println!("the wheel: ok");

    outside.python_program("pip-from-git", &format!("git+{url}"))?;
    println!("pip install from git: ok");
    Ok(())
}
