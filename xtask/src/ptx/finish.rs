//! Turns rustc's assembly into the PTX that is committed.

use anyhow::{Context, Result, ensure};
use kvferry_kernels::manifest::Builds;

use super::compile::Build;

const BANNER: &str = "// Generated from kernels/ by `cargo xtask build-ptx`. Do not edit.\n";

const TENSOR_MAP_ALIGNMENT: u32 = 64;

/// Drops comments and the inlined cuda_std glue, and adds what rustc cannot: launch bounds, the
/// alignment of tensor maps, and the PTX version that the inline assembly needs.
pub fn finish(assembly: &str, build: &Build) -> Result<String> {
    let mut ptx = BANNER.to_owned();
    let mut in_glue = false;
    for line in assembly.lines() {
        let line = line.split("//").next().unwrap_or_default().trim_end();
        in_glue |= line.starts_with(".visible .func") && line.contains(" __nvvm_");
        if in_glue {
            in_glue = line != "}";
        } else if line.starts_with(".version") {
            ptx.extend([".version ", build.arch.ptx_version(), "\n"]);
        } else if !line.is_empty() {
            ptx.extend([line, "\n"]);
        }
    }
    for entry in build.module.entries {
        let end = parameter_list(&ptx, entry.name)?.end + ")".len();
        let bounds = format!("\n.maxntid {}, 1, 1\n.minnctapersm 1", entry.max_threads);
        ptx.insert_str(end, &bounds);
        if build.module.builds == Builds::Hopper {
            let first = |alignment| format!(".align {alignment} .b8 {}_param_0", entry.name);
            ensure!(ptx.contains(&first(8)), "{} takes no struct of words", entry.name);
            ptx = ptx.replacen(&first(8), &first(TENSOR_MAP_ALIGNMENT), 1);
        }
    }
    Ok(ptx)
}

/// Where the text between an entry's parentheses lies.
pub fn parameter_list(ptx: &str, entry: &str) -> Result<std::ops::Range<usize>> {
    let opening = format!(".entry {entry}(");
    let start = ptx.find(&opening).with_context(|| format!("no entry {entry}"))? + opening.len();
    let length = ptx[start..].find(')').context("a parameter list never ends")?;
    Ok(start..start + length)
}
