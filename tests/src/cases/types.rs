//! Pools that know the types of their elements.

use kvferry::{
    Axis, Codec, Device, Element, Error, Fp8, Layout, NewTokens, Options, Pool, Shape, permute,
    write,
};

use crate::support::{Arena, Place, assert_refused};

const LAYER: Shape =
    Shape { blocks: 2, layers: 1, kv: 1, tokens: 16, heads: 1, dim: 64, element_bytes: 2 };
const LAYER_BYTES: usize = 4096;

/// A layer for each of `elements`.
fn pool<'a>(device: &Device, arena: &'a Arena, elements: [Option<Element>; 2]) -> Pool<'a> {
    let layer = |index: usize| {
        let layout = Layout::new(LAYER, "block token dim").unwrap();
        let pool = Pool::new(device, layout, [arena.at(index * LAYER_BYTES, LAYER_BYTES)]).unwrap();
        elements[index].map_or(pool.clone(), |element| pool.with_element(element).unwrap())
    };
    Pool::concat(Axis::Layer, &[layer(0), layer(1)]).unwrap()
}

pub fn transfers(device: &Device) {
    let place = if device.info().is_some() { Place::Device } else { Place::Pageable };
    let [from, to, stored] =
        [2, 2, 8].map(|layers| Arena::new(device, place, layers * LAYER_BYTES));
    let [f16, bf16, bits] = [Element::F16, Element::Bf16, Element::Integer(2)].map(Some);
    let (options, mixed) = (Options::new(), pool(device, &from, [f16, bf16]));
    let to_pool = |elements| permute(&mixed, &pool(device, &to, elements));
    for (elements, layer) in [([bf16, f16], 0), ([f16, f16], 1), ([None, f16], 1)] {
        let error = to_pool(elements).plan(&options).unwrap_err();
        assert!(matches!(error, Error::WrongType { .. }), "{error}");
        assert!(
            error.to_string().starts_with(&format!("layer {layer} of the destination holds")),
            "{error}"
        );
    }
    let like = Pool::like(&mixed, 2, stored.memory()).unwrap();
    assert_refused(permute(&like, &pool(device, &to, [bf16; 2])).plan(&options), "layer 0 of");
    assert_refused(mixed.with_element(Element::F32), "a pool of f32 is 2, but must be 4");
    assert_refused(
        mixed.packed_block_bytes(Codec::Int8, Element::F16),
        "layer 1 of the pool to pack",
    );
    to.assert_untouched();

    let crossed = to_pool([bf16, f16]).src_layers(0..1).dst_layers(1..2);
    for transfer in [crossed, to_pool([f16, bf16]), to_pool([bits, None])] {
        transfer.plan(&options).unwrap().run().unwrap();
    }
    to.assert_holds(&from.initial, "integers and untyped bytes carry any bits");

    for (codec, takes_integers) in [(Codec::Lossless, true), (Codec::Int8, false)] {
        let plain = pool(device, &from, [bf16; 2]);
        let packed = Pool::packed(&plain, codec, Element::Bf16, 2, stored.memory()).unwrap();
        let unpack = |elements| permute(&packed, &pool(device, &to, elements)).plan(&options);
        assert_eq!((packed.element(), unpack([bits; 2]).is_ok()), (bf16, takes_integers));
        assert_refused(
            unpack([bf16, f16]),
            "layer 1 of the destination holds f16, but must hold bf16",
        );
    }
}

pub fn writes(device: &Device) {
    let [cache, new] = [(); 2].map(|()| Arena::new(device, Place::Device, 2 * LAYER_BYTES));
    device.write(new.memory(), bytemuck::cast_slice(&[0x3C00u16; 64])).unwrap();
    let ones = NewTokens::new(new.memory(), [1, 1, 64], 2).element(Element::F16);
    let mixed = pool(device, &cache, [Some(Element::F16), Some(Element::Bf16)]);
    assert_refused(write(&mixed, 1, ones, None, [0]).plan(), "k holds f16, but must hold bf16");

    let layout = Layout::new(Shape { element_bytes: 1, ..LAYER }, "block token dim").unwrap();
    let fp8 = Pool::new(device, layout, [cache.memory()]).unwrap();
    let fp8 = fp8.with_element(Element::Fp8(Fp8::E4M3)).unwrap();
    let wrong = write(&fp8, 0, ones, None, [0]).converting(Element::F16, Fp8::E5M2);
    assert_refused(wrong.plan(), "the layer holds e4m3, but must hold e5m2");
    cache.assert_untouched();
    write(&fp8, 0, ones, None, [0]).plan().unwrap().run().unwrap();
    assert_eq!(device.read(cache.at(0, 64)).unwrap(), [0x38; 64]);
}
