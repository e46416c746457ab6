//! `cargo xtask engines`: each adapter inside the real engine, and `--model` beside transformers.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use rayon::prelude::*;

use crate::shell::{self, cargo, command};
use crate::{python, tools};

/// What the parts of the engines that the tests use import. Their full lists come to gigabytes.
const IMPORTS: &str = "aiofiles==25.1.0 aiohttp==3.14.5 blake3==1.0.12 cachetools==8.0.5 \
    cbor2==6.3.0 cloudpickle==3.1.3 cryptography==51.0.1 einops==0.8.2 fastapi==0.169.1 \
    loguru==0.8.0 meteorjson==3.13.0 msgspec==0.23.0 numba==0.68.1 nvtx==0.2.17 openai==3.76.1 \
    orjson==3.13.0 pillow==13.0.0 prometheus_client==0.27.0 psutil==7.2.2 py-cpuinfo==9.0.0 \
    pybase64==1.5.4 pydantic==2.14.4 pyzmq==27.3.0 requests==2.34.2 sortedcontainers==2.4.0 \
    uvloop==0.24.0";
/// These would bring a PyTorch of their own.
const BARE_IMPORTS: &str =
    "apache-tvm-ffi==0.1.11 compressed-tensors==0.20.1 triton==3.6.0 --no-deps";
const TRANSFORMERS: &str = "transformers==5.27.1 huggingface_hub==2.8.0";

const VLLM_TESTS: &str = "tests/engines/test_vllm.py tests/engines/test_vllm_engine.py";
const SGLANG_TESTS: &str = "tests/engines/test_sglang.py tests/engines/test_sglang_packed.py";
const TRANSFORMERS_TESTS: &str = "tests/engines/test_transformers.py \
    tests/engines/test_transformers_attention.py tests/engines/test_transformers_models.py";
/// The engines change global state on import, so each has a process of its own.
const SUITES: [(&str, &str); 8] = [
    (TRANSFORMERS, "bench/tests/test_model_configs.py"),
    ("vllm==0.35.0 --no-deps", VLLM_TESTS),
    ("vllm==0.36.0 --no-deps", VLLM_TESTS),
    (TRANSFORMERS, TRANSFORMERS_TESTS),
    ("transformers==5.17.0 huggingface_hub==1.33.0", TRANSFORMERS_TESTS),
    ("sglang==1.0.1 --no-deps", SGLANG_TESTS),
    ("lmcache==0.5.7.post1 --no-deps", "tests/engines/test_lmcache.py"),
    ("nixl==1.5.2 nixl-cu13==1.5.2 --no-deps", "tests/engines/test_ranks.py"),
];

/// The folders that a suite imports from. Under a Python that has no lock file, transformers takes
/// the newest NumPy, which numba may refuse. So the one that came with numba is found first.
fn folders(engine: &str) -> Result<Vec<PathBuf>> {
    [engine, IMPORTS, TRANSFORMERS, BARE_IMPORTS].into_iter().map(tools::pip_install).collect()
}

pub fn install() -> Result<()> {
    SUITES.iter().try_for_each(|(engine, _)| folders(engine).map(drop))
}

pub fn run() -> Result<()> {
    let has_pytorch = command("python3").args(["-c", "import torch"]).status()?.success();
    ensure!(has_pytorch, "the engines need PyTorch, which python3 cannot import");
    let own = [python::install()?, shell::root().join("bench/peers")];
    let built = shell::messages(&mut cargo("test --locked --workspace --no-run"))?;
    let bench = shell::program(&built, "kvferry-bench")?;

    let mut suites = Vec::new();
    for (engine, tests) in SUITES {
        let folders = folders(engine)?;
        let path: Vec<&Path> = own.iter().chain(&folders).map(AsRef::as_ref).collect();
        let mut pytest = python::pytest(&path)?;
        pytest.arg("--disable-warnings").args(tests.split(' '));
        // The suites run side by side, and their tensors are small.
        pytest.env("KVFERRY_BENCH", &bench).env("OMP_NUM_THREADS", "1");
        suites.push((format!("{tests}, with {engine}"), pytest));
    }
    let has_passed = suites.into_par_iter().with_max_len(1).map(|(title, mut pytest)| {
        let output = pytest.output()?;
        let report = [output.stdout, output.stderr].concat();
        println!("{title}\n{}", String::from_utf8_lossy(&report));
        Ok(output.status.success())
    });
    let failed = has_passed.collect::<Result<Vec<_>>>()?.iter().filter(|&&passed| !passed).count();
    ensure!(failed == 0, "{failed} of the {} suites failed", SUITES.len());
    Ok(())
}
