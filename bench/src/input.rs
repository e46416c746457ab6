//! Reads the small text files that users name.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};

const MAX_BYTES: u64 = 16 << 20;

/// UTF-8, or what a byte-order mark says.
pub fn read_text(path: &Path) -> Result<String> {
    let (name, mut bytes) = (path.display(), Vec::new());
    let file = File::open(path).with_context(|| format!("cannot open {name}"))?;
    let size = file.metadata()?.len();
    ensure!(size <= MAX_BYTES, "{name} has {size} bytes, but the limit is 16 MiB");
    // A pipe has no size to ask for.
    file.take(MAX_BYTES + 1)
        .read_to_end(&mut bytes)
        .with_context(|| format!("cannot read {name}"))?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, "{name} is longer than the limit of 16 MiB");
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}
