//! The decoders, on a block of any bytes behind a sound header. Run it with the address sanitizer.

#![no_main]

use kvferry::{
    Codec, Device, Element, Error, Layout, Memory, Options, Pool, Shape, order, permute,
};

const HEADER_BYTES: usize = 32;

fn unpack(bytes: &[u8]) -> kvferry::Result<()> {
    let [codec, tokens, dim, content @ ..] = bytes else { return Ok(()) };
    let element = if codec % 6 > 3 { Element::F16 } else { Element::Bf16 };
    let codec = [Codec::Lossless, Codec::Int8, Codec::Int4][usize::from(codec % 3)];
    let [tokens, dim] = [tokens % 20, dim % 80].map(|extent| usize::from(extent) + 1);
    let shape = Shape { blocks: 1, layers: 1, kv: 2, tokens, heads: 1, dim, element_bytes: 2 };
    let mut values = vec![0u16; 2 * tokens * dim];
    let layout = Layout::new(shape, order::OPERATIONAL)?;
    let plain = Pool::new(&Device::cpu(), layout, [Memory::new_mut(&mut values)])?;

    let mut block = vec![0u8; plain.packed_block_bytes(codec, element)?];
    let packed = Pool::packed(&plain, codec, element, 1, Memory::new_mut(&mut block))?;
    permute(&plain, &packed).plan(&Options::new())?.run()?;
    block[HEADER_BYTES..]
        .iter_mut()
        .zip(content.iter().cycle())
        .for_each(|(own, byte)| *own = *byte);
    let packed = Pool::packed(&plain, codec, element, 1, Memory::new_mut(&mut block))?;
    assert!(packed.used_bytes(0)? <= packed.block_bytes());
    permute(&packed, &plain).plan(&Options::new())?.run().map(drop)
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    assert!(matches!(unpack(bytes), Ok(()) | Err(Error::BadBlock { .. })));
});
