//! The codecs on any values, and their decoders on any bytes. Run it with the address sanitizer.

#![no_main]

use kvferry::{
    Codec, Device, Element, Error, Fp8, Layout, Memory, Options, Pool, Shape, order, permute,
};
use kvferry_kernels::packing::tile_bytes;

/// Where the tiles of a block with one layer of two start.
const TILES: usize = 64;
const ELEMENTS: [Element; 4] =
    [Element::Bf16, Element::F16, Element::Fp8(Fp8::E4M3), Element::Fp8(Fp8::E5M2)];

fn run(bytes: &[u8]) -> kvferry::Result<()> {
    let [kind, tokens, dim, first, content @ ..] = bytes else { return Ok(()) };
    let codec = [Codec::Lossless, Codec::Int8, Codec::Int4][usize::from(kind % 3)];
    let element = ELEMENTS[usize::from(kind / 3 % if codec == Codec::Int8 { 2 } else { 4 })];
    let [tokens, dim] = [16 - tokens % 2, 64 - dim % 4].map(usize::from);
    let shape = Shape {
        blocks: 1,
        layers: 1,
        kv: 2,
        tokens,
        heads: 1,
        dim,
        element_bytes: element.bytes(),
    };
    let layout = Layout::new(shape, order::OPERATIONAL)?;
    let mut values = vec![0u8; layout.part_bytes()];
    values.iter_mut().zip(content.iter().cycle()).for_each(|(own, byte)| *own = *byte);
    let (sent, cpu) = (values.clone(), Device::cpu());
    let memory = Memory::new_mut(&mut values);
    let plain = Pool::new(&cpu, layout, [memory])?;

    let mut block = vec![0u8; plain.packed_block_bytes(codec, element)?];
    let block = Memory::new_mut(&mut block);
    let packed = Pool::packed(&plain, codec, element, 1, block)?;
    let unpack = permute(&packed, &plain).plan(&Options::new())?;
    permute(&plain, &packed).plan(&Options::new())?.run()?;
    unpack.run()?;
    assert!(codec != Codec::Lossless || cpu.read(memory)? == sent);

    let (before, start) = (cpu.read(block)?, 8 * usize::from(*first) % block.len());
    let (mut damaged, length) = (before.clone(), content.len().min(block.len() - start));
    damaged[start..start + length].copy_from_slice(&content[..length]);
    cpu.write(block, &damaged)?;
    let result = unpack.run();
    assert!(matches!(result, Ok(_) | Err(Error::BadBlock { .. })));
    assert!(result.is_ok() || damaged != before);
    assert!(codec != Codec::Lossless || cpu.read(memory)? == sent);

    // With sound headers and checksums, the damaged tiles reach the decoders.
    damaged[..TILES].copy_from_slice(&before[..TILES]);
    let mut start = TILES;
    for tile in 0..2 {
        let bytes = tile_bytes(before[5].into(), before[TILES - 4].into(), tile == 0) as usize;
        let checksum = checksum(&damaged[start..start + bytes], &before, tile);
        damaged[16 + 4 * tile as usize..][..4].copy_from_slice(&checksum.to_le_bytes());
        start += bytes;
    }
    cpu.write(block, &damaged)?;
    unpack.run().map(drop)
}

/// As docs/packed-format.md has it, for a block of one layer.
fn checksum(tile: &[u8], block: &[u8], number: u32) -> u32 {
    let zeros = vec![0; 2048 - tile.len()];
    let bytes =
        [tile, &zeros, &block[..16], &block[TILES - 16..TILES], &(2 * number).to_le_bytes()]
            .concat();
    let total =
        (0u32..).step_by(4).zip(bytes.as_chunks().0).fold(0u64, |total, (offset, &word)| {
            let weight = offset.wrapping_mul(0x9E37_79B9).wrapping_add(0x7F4A_7C15);
            total.wrapping_add(u64::from(weight) * u64::from(u32::from_le_bytes(word)))
        });
    (total.wrapping_mul(0xBF58_476D_1CE4_E5B9) >> 32) as u32 & !1
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| run(bytes).unwrap());
