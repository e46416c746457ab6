//! `load`, on any file. Seed it with tests/samples, and run it with the address sanitizer.

#![no_main]

use std::collections::{BTreeMap, HashMap};

use kvferry::{Device, Layout, Memory, Pool, Shape, order};
use safetensors::SafeTensors;

/// The same file with its checksum put right, since else hardly any input would get past that.
fn with_checksum(bytes: &[u8]) -> Option<Vec<u8>> {
    let mut metadata =
        BTreeMap::from_iter(SafeTensors::read_metadata(bytes).ok()?.1.metadata().clone()?);
    let tensors = BTreeMap::from_iter(SafeTensors::deserialize(bytes).ok()?.tensors());
    let mut crc = crc32fast::Hasher::new();
    metadata.remove("crc32");
    metadata.iter().for_each(|(key, value)| crc.update(format!("{key}={value}\n").as_bytes()));
    for (name, tensor) in &tensors {
        crc.update(format!("{name}={}{:?}\n", tensor.dtype(), tensor.shape()).as_bytes());
        crc.update(tensor.data());
    }
    metadata.insert("crc32".into(), format!("{:08x}", crc.finalize()));
    safetensors::serialize(tensors, Some(HashMap::from_iter(metadata))).ok()
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let path = std::env::temp_dir().join(format!("kvferry-fuzz-{}", std::process::id()));
    std::fs::write(&path, with_checksum(bytes).as_deref().unwrap_or(bytes)).unwrap();
    let shape =
        Shape { blocks: 4, layers: 2, kv: 2, tokens: 8, heads: 1, dim: 64, element_bytes: 2 };
    let layout = Layout::new(shape, order::OPERATIONAL).unwrap();
    let mut values = vec![7u8; layout.part_bytes()];
    let pool = Pool::new(&Device::cpu(), layout, [Memory::new_mut(&mut values)]).unwrap();
    let result = kvferry::load(&path, &pool, &[3, 1, 0]);
    std::fs::remove_file(path).unwrap();
    assert!(result.is_ok() || values.iter().all(|&byte| byte == 7));
});
