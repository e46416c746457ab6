//! Attentions and convolutions that must be refused, and what their plans say.

use kvferry::{
    Attention, AttentionShape, Conv2d, ConvKernel, ConvShape, DenseMask, Device, Element, Fp8,
    Memory, Scale, Tokens,
};

use crate::support::{Arena, Place, assert_refused};

const SHAPE: AttentionShape =
    AttentionShape { batch: 2, heads: 4, kv_heads: 2, queries: 8, keys: 16, dim: 64 };
const BYTES: usize = 1 << 16;

pub fn attention(device: &Device) {
    let arenas =
        [Place::Device, Place::Device, Place::Pinned].map(|place| Arena::new(device, place, BYTES));
    let [input, output, host] = arenas.each_ref().map(Arena::memory);
    let (plain, out) = (Tokens::padded(input), Tokens::padded(output));
    let new = |shape, [q, k, v, out]: [_; 4]| Attention::new(shape, Element::F16, q, k, v, out);
    let shaped = |shape| new(shape, [plain, plain, plain, out]);
    let with_q = |q| new(SHAPE, [q, plain, plain, out]);
    let with_out = |out| new(SHAPE, [plain, plain, plain, out]);
    let pages = Tokens::paged(input.slice(..3 * 4096).unwrap(), 16, [2048, 64, 128]);
    let paged = || new(SHAPE, [plain, pages, pages, out]);
    let has_wgmma = device.kernel_build() == Some("sm_90a");
    for (attention, complaint) in [
        (
            shaped(AttentionShape { dim: 584, ..SHAPE }),
            "head size is 584, but must be from 8 to 576",
        ),
        (shaped(SHAPE).value_dim(520), "V's head size is 520, but must be from 8 to 512"),
        (shaped(SHAPE).softcap(0.0), "the soft cap is 0"),
        (shaped(SHAPE).fp8_cache(Fp8::E4M3, 1.0, -1.0), "the scale of V is -1"),
        (
            shaped(SHAPE).fp8_cache(Fp8::E4M3, Scale::OnDevice(input), 1.0),
            "is 65536, but must be 8",
        ),
        (shaped(SHAPE).value_dim(24).fp8_cache(Fp8::E4M3, 1.0, 1.0), "24, modulo 16, is 8"),
        (shaped(SHAPE).sinks(input.slice(..8).unwrap(), Element::F32), "length of the sinks is 8"),
        (
            shaped(SHAPE).bias(input, Element::F32, [1 << 20, 0, 0, 1]),
            "length of the bias is 65536",
        ),
        (
            shaped(SHAPE).bias(input, Element::F32, [0; 4]).tile_rows(64),
            if has_wgmma { "must be one of [128]" } else { "only the decode kernel adds a bias" },
        ),
        (shaped(AttentionShape { dim: 20, ..SHAPE }), "head size 20, modulo 8, is 4"),
        (shaped(AttentionShape { kv_heads: 3, ..SHAPE }), "a multiple of the 3 KV heads"),
        (shaped(AttentionShape { keys: usize::MAX, ..SHAPE }), "number of keys"),
        (shaped(AttentionShape { keys: 1 << 20, ..SHAPE }), "length of K is 65536"),
        (shaped(SHAPE).scale(-1.0), "the scale is -1"),
        (shaped(SHAPE).scale(f32::NAN), "the scale is NaN"),
        (Attention::new(SHAPE, Element::F32, plain, plain, plain, out), "f16 or bf16"),
        (
            with_q(Tokens::padded_strided(input, [4096, 1024, 68])),
            "token stride of Q, modulo 8, is 4",
        ),
        (with_q(Tokens::padded(input.slice(2..).unwrap())), "address of Q, modulo 16, is 2"),
        (with_q(Tokens::padded(host)), "Q belongs to pinned memory"),
        (with_q(Tokens::packed(input)), "query starts is missing"),
        (
            with_q(Tokens::packed(input.slice(..4096).unwrap())).query_starts([0, 4, 9]),
            "is 9, but must be from 4 to 8",
        ),
        (with_q(pages), "Q is in pages of 16"),
        (with_out(plain), "the output overlaps Q"),
        (with_out(Tokens::padded(output.read_only())), "the output is read-only"),
        (with_out(Tokens::padded_strided(output, [2048, 64, 64])), "must not overlap"),
        (
            shaped(SHAPE).query_starts([0, 5, 3]),
            "entry 2 of the query starts is 3, but must be from 5 to 13",
        ),
        (shaped(SHAPE).query_starts([0, 9, 10]), "entry 1 of the query starts is 9"),
        (shaped(SHAPE).key_starts([0, 5]), "length of the key starts is 2, but must be 3"),
        (shaped(SHAPE).key_lengths([17, 0]), "entry 0 of the key lengths is 17"),
        (shaped(SHAPE).mask(DenseMask::bytes(input)).tile_rows(64), "length of the workspace is 0"),
        (
            shaped(SHAPE).mask(DenseMask::halves(input.slice(..500).unwrap())),
            "length of the mask is 500",
        ),
        (shaped(SHAPE).log_sum_exp(output), "the log-sum-exp overlaps the output"),
        (shaped(SHAPE).tile_rows(100), "tile_rows is 100, but must be one of"),
        (shaped(SHAPE).block_table([0, 1]), "K is not paged"),
        (paged(), "block table is missing"),
        (paged().block_table([0, 3]), "entry 1 of the block table is 3, but must be from 0 to 2"),
        (paged().block_table([0, -1]), "entry 1 of the block table is -1"),
        (paged().block_table(0..0), "width of the block table is 0"),
    ] {
        assert_refused(attention.plan(device), complaint);
    }
    shaped(AttentionShape { batch: 0, ..SHAPE }).plan(device).unwrap().run().unwrap();
    arenas[1].assert_untouched();

    let unit = if has_wgmma { "wgmma" } else { "mma.sync" };
    let plan =
        paged().block_table([0, -1]).key_lengths([16, 0]).tile_rows(64).plan(device).unwrap();
    assert!(plan.to_string().contains(unit), "{plan}");
    assert_refused(shaped(SHAPE).plan(&Device::cpu()), "no GPU");
}

pub fn the_workspace_is_a_bit_for_each_element(device: &Device) {
    const TOKENS: usize = 3 << 14;
    // SAFETY: nothing is planned, so the memory is never touched.
    let huge = unsafe { Memory::from_raw(4096 as *mut u8, 1 << 40) };
    let (shape, tokens) =
        (AttentionShape { queries: TOKENS, keys: TOKENS, ..SHAPE }, Tokens::padded(huge));
    let attention = Attention::new(shape, Element::F16, tokens, tokens, tokens, tokens).causal();
    assert!(attention.workspace_bytes(device).unwrap() <= 16);
    let bits = attention.mask(DenseMask::bytes(huge)).workspace_bytes(device).unwrap() * 8;
    assert!((1.0..1.002).contains(&(bits as f64 / (2 * TOKENS * TOKENS) as f64)));
}

pub fn conv(device: &Device) {
    let arenas = [(); 2].map(|()| Arena::new(device, Place::Device, BYTES));
    let [input, output] = arenas.each_ref().map(Arena::memory);
    let shape = ConvShape::new([1, 4, 4, 8], [8, 3, 3, 8]);
    let new = |shape| Conv2d::new(shape, Element::F16, input, input, output);
    for (conv, complaint) in [
        (
            new(ConvShape::new([1, 2, 4, 8], [8, 3, 3, 8])),
            "height, which must fit the padded input, is 3, but must be from 1 to 2",
        ),
        (new(shape.dilation([1, 2])), "width, which must fit the padded input, is 5"),
        (new(shape.groups(0)), "groups is 0, but must be from 1 to 8"),
        (new(shape.groups(3)), "channels is 8, but must be a multiple of the 3 groups"),
        (
            new(ConvShape::new([1, 4, 4, 8], [6, 3, 3, 2]).groups(4)),
            "filters is 6, but must be a multiple",
        ),
        (new(shape.groups(2)), "weights' channels is 8, but must be 4"),
        (new(shape.stride([1, 0])), "stride in width is 0"),
        (new(shape.dilation([0, 1])), "dilation in height is 0"),
        (new(shape.padding([usize::MAX, 0])), "padding in height"),
        (new(ConvShape::new([1, 4, 4, 8], [8, 3, 3, 9])), "weights' channels is 9, but must be 8"),
        (new(ConvShape::new([1 << 10, 4, 4, 8], [8, 3, 3, 8])), "length of the input is 65536"),
        (new(ConvShape::new([1 << 30, 4, 4, 8], [8, 3, 3, 8])), "number of input pixels"),
        (new(shape).output_strides([32, 16, 4]), "must not overlap"),
        (new(shape).output_strides([0, usize::MAX, 8]), "stride of the output"),
        (new(shape).bias(input.slice(..16).unwrap(), Element::F32), "length of the bias is 16"),
        (Conv2d::new(shape, Element::F16, output, input, output), "the output overlaps the input"),
        (new(shape).kernel(ConvKernel::V1), "input of v1"),
        (
            new(shape).kernel(ConvKernel::Tiles { pixels: 32, filters: 32, splits: 1 }),
            "the tile is (32, 32)",
        ),
        (
            new(shape).kernel(ConvKernel::Tiles { pixels: 64, filters: 64, splits: 9 }),
            "splits is 9",
        ),
    ] {
        assert_refused(conv.plan(device), complaint);
    }
    assert_refused(
        device.plan_cast(input, output.slice(..100).unwrap(), Element::F16),
        "length of the destination is 100",
    );
    new(ConvShape::new([0, 4, 4, 8], [8, 3, 3, 8])).plan(device).unwrap().run().unwrap();
    arenas[1].assert_untouched();

    let is_hopper = device.kernel_build() == Some("sm_90a");
    let with_channels = |channels| {
        new(ConvShape::new([1, 4, 4, channels], [8, 3, 3, channels])).plan(device).unwrap()
    };
    assert_eq!(with_channels(64).to_string().contains("wgmma"), is_hopper);
    assert_eq!(with_channels(33).reason().contains("multiples of 8"), is_hopper);
    assert!(with_channels(3).reason().contains("few channels"));
}
