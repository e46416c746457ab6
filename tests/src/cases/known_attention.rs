//! Attentions whose answers are known. Q and K are zero, so the weights are uniform.

use std::f32::consts::LN_2;

use kvferry::{
    Attention, AttentionShape, DenseMask, Device, DeviceBuffer, Diagonal, Element, Fp8, Ids,
    Layout, Options, Pool, Scale, Shape, Tokens, order, transfer_tokens,
};

use crate::support::halves::{read_f32, read_rows, rows_of};
use crate::support::upload;

const DIM: usize = 64;

fn one_head(queries: usize, keys: usize) -> AttentionShape {
    AttentionShape { batch: 1, heads: 1, kv_heads: 1, queries, keys, dim: DIM }
}

struct Uniform {
    device: Device,
    /// Q, K, V and the output.
    tensors: [DeviceBuffer; 4],
}

impl Uniform {
    /// `values` has a number for each row of V. Where that is NaN, so is K.
    fn new(device: &Device, query_rows: usize, values: &[f32]) -> Self {
        let keys = Vec::from_iter(values.iter().map(|value| 0.0 * value));
        let rows = [&vec![0.0; query_rows][..], &keys, values, &vec![f32::NAN; query_rows]];
        Self { device: device.clone(), tensors: rows.map(|rows| rows_of(device, rows, DIM)) }
    }

    fn padded(&self, shape: AttentionShape) -> Attention<'_> {
        let [q, k, v, out] = self.tensors.each_ref().map(Tokens::padded);
        Attention::new(shape, Element::F16, q, k, v, out)
    }

    fn rows(&self, attention: Attention) -> Vec<f32> {
        let workspace =
            self.device.alloc(attention.workspace_bytes(&self.device).unwrap()).unwrap();
        self.device.write(&self.tensors[3], &vec![0xff; self.tensors[3].memory().len()]).unwrap();
        attention.workspace(&workspace).plan(&self.device).unwrap().run().unwrap();
        read_rows(&self.device, &self.tensors[3], DIM)
    }
}

pub fn row_with_no_visible_key(device: &Device) {
    let (uniform, mask) = (Uniform::new(device, 2, &[1.0, 3.0]), upload(device, &[1u8, 1, 0, 0]));
    assert_eq!(
        uniform.rows(uniform.padded(one_head(2, 2)).mask(DenseMask::bytes(&mask))),
        [2.0, 0.0]
    );
    let repeated = DenseMask::bytes(&mask).strides([0; 3]);
    assert_eq!(uniform.rows(uniform.padded(one_head(2, 2)).mask(repeated).causal()), [1.0, 2.0]);
    assert_eq!(uniform.rows(uniform.padded(one_head(2, 0))), [0.0, 0.0]);
}

pub fn more_queries_than_keys(device: &Device) {
    let (uniform, sums) = (Uniform::new(device, 4, &[1.0, 3.0]), device.alloc(16).unwrap());
    assert_eq!(
        uniform.rows(uniform.padded(one_head(4, 2)).causal().log_sum_exp(&sums)),
        [0.0, 0.0, 1.0, 2.0]
    );
    assert_eq!(read_f32(device, &sums), [f32::NEG_INFINITY, f32::NEG_INFINITY, 0.0, LN_2]);
}

pub fn causal_alignment(device: &Device) {
    let uniform = Uniform::new(device, 1, &[1.0, 2.0, 6.0]);
    let causal = || uniform.padded(one_head(1, 3)).causal();
    assert_eq!(uniform.rows(causal()), [3.0]);
    assert_eq!(uniform.rows(causal().diagonal(Diagonal::TopLeft)), [1.0]);
}

pub fn empty_sequences(device: &Device) {
    let uniform =
        Uniform::new(device, 2 * 4, &[1.0, 3.0, 2.0, 4.0, 6.0].map(|value| [value; 2]).concat());
    let [q, k, v, out] = uniform.tensors.each_ref().map(Tokens::packed);
    let shape = AttentionShape { batch: 4, heads: 4, kv_heads: 2, queries: 1, keys: 3, dim: DIM };
    let attention = Attention::new(shape, Element::F16, q, k, v, out).query_starts([0, 0, 1, 1, 2]);
    assert_eq!(uniform.rows(attention.key_starts([0, 0, 2, 2, 5])), [[2.0; 4], [4.0; 4]].concat());
}

pub fn nan_beyond_the_length(device: &Device) {
    let uniform = Uniform::new(device, 1, &[&[1.0, 3.0][..], &[f32::NAN; 126]].concat());
    assert_eq!(uniform.rows(uniform.padded(one_head(1, 128)).key_lengths([2])), [2.0]);
}

pub fn more_sequences_than_a_grid_side(device: &Device) {
    let values = Vec::from_iter((0..65_536).map(|batch| (batch % 7) as f32));
    let uniform = Uniform::new(device, values.len(), &values);
    assert!(
        uniform.rows(uniform.padded(AttentionShape { batch: values.len(), ..one_head(1, 1) }))
            == values
    );
}

/// Late scores far above the first ones make the running softmax rescale what it has.
pub fn rising_scores(device: &Device) {
    let uniform = Uniform::new(device, 1, &[[7.0; 300], [3.0; 300]].concat());
    let (q, k) =
        (rows_of(device, &[1.0], DIM), rows_of(device, &[[0.0; 300], [8.0; 300]].concat(), DIM));
    let [_, _, v, out] = uniform.tensors.each_ref().map(Tokens::padded);
    assert_eq!(
        uniform.rows(Attention::new(
            one_head(1, 600),
            Element::F16,
            Tokens::padded(&q),
            Tokens::padded(&k),
            v,
            out
        )),
        [3.0]
    );
}

/// The planner's kernel, which decodes few queries, and then each prefill kernel that can serve.
fn on_all_kernels<'a>(device: &Device, attention: &Attention<'a>) -> Vec<Attention<'a>> {
    let prefills = [64, 128].map(|rows| attention.clone().tile_rows(rows));
    let prefills = prefills.into_iter().filter(|own| own.workspace_bytes(device).is_ok());
    [attention.clone()].into_iter().chain(prefills).collect()
}

pub fn keys_that_no_query_sees_may_be_nan(device: &Device) {
    for keys in (897..=1024).step_by(7) {
        let values = Vec::from_iter(
            (0..1024).map(|key| if (keys - 128..keys).contains(&key) { 2.0 } else { f32::NAN }),
        );
        let uniform = Uniform::new(device, 1, &values);
        let [q, _, _, out] = uniform.tensors.each_ref().map(Tokens::padded);
        let [k, v] =
            [1, 2].map(|tensor| Tokens::paged(&uniform.tensors[tensor], 16, [16 * DIM, 0, DIM]));
        let paged = || Attention::new(one_head(1, 1024), Element::F16, q, k, v, out);
        let single = [1, 2].map(|tensor| Tokens::paged(&uniform.tensors[tensor], 1, [DIM, 0, DIM]));
        let freed = Vec::from_iter(
            (0..64).map(|page| if 16 * page + 16 <= keys - 128 { -1 } else { page }),
        );
        for attention in [
            uniform.padded(one_head(1, 1024)),
            paged().block_table(0..64),
            paged().block_table(&freed),
            Attention::new(one_head(1, 1024), Element::F16, q, single[0], single[1], out)
                .block_table(0..1024),
        ] {
            for attention in on_all_kernels(device, &attention.key_lengths([keys]).window(127, 0)) {
                assert_eq!(uniform.rows(attention), [2.0], "{keys} keys");
            }
        }
    }
    let uniform = Uniform::new(device, 2, &[1.0, 3.0, f32::NAN]);
    for attention in
        on_all_kernels(device, &uniform.padded(one_head(2, 3)).causal().diagonal(Diagonal::TopLeft))
    {
        assert_eq!(uniform.rows(attention), [1.0, 2.0]);
    }
}

pub fn wrong_tables_on_the_device_give_nan(device: &Device) {
    // Long enough for the decode kernel to split the keys. The last two pages are never used.
    const PAGES: usize = 130;
    for (queries, tokens) in [(1, 16), (100, 16), (100, 15)] {
        let keys = (tokens * (PAGES - 2)) as i64;
        let uniform = Uniform::new(device, 2 * queries, &[1.0; 64]);
        let [q, _, _, out] = uniform.tensors.each_ref().map(Tokens::padded);
        let [k, v] = [1, 2]
            .map(|tensor| Tokens::paged(&uniform.tensors[tensor], tokens, [16 * DIM, 0, DIM]));
        let shape = AttentionShape { batch: 2, ..one_head(queries, tokens * PAGES) };
        for (at, page, length, is_wrong) in [
            (PAGES - 1, -1, keys, false),
            (0, 4, keys, true),
            (70, -1, keys, true),
            (PAGES - 3, 1 << 32, keys, true),
            (0, 0, (tokens * PAGES) as i64 + 1, true),
            (0, 0, -1, true),
            (0, 0, keys + (1 << 32), true),
        ] {
            let mut pages = [3i64; 2 * PAGES];
            pages[PAGES + at] = page;
            let (pages, lengths) = (upload(device, &pages), upload(device, &[keys, length]));
            let attention = Attention::new(shape, Element::F16, q, k, v, out)
                .block_table(Ids::on_device_i64(&pages))
                .key_lengths(Ids::on_device_i64(&lengths));
            for attention in on_all_kernels(device, &attention.causal()) {
                let rows = uniform.rows(attention);
                let is_right = |row: &f32| if is_wrong { row.is_nan() } else { *row == 1.0 };
                assert!(
                    rows[..queries] == vec![1.0; queries] && rows[queries..].iter().all(is_right),
                    "page {page} at {at} and {length} keys: {rows:?}"
                );
            }
        }
    }
}

/// All scores tie, so the result is V's mean.
pub fn very_large_scores(device: &Device) {
    let uniform = Uniform::new(device, 1, &[[1.0; 512], [3.0; 512]].concat());
    let [_, _, v, out] = uniform.tensors.each_ref().map(Tokens::padded);
    for (query, scale) in
        (0..24).map(|at| ([25_000.0, -60_000.0][at % 2], 0.003 * 2.7f32.powi(at as i32 / 2)))
    {
        let (q, k) = (rows_of(device, &[query], DIM), rows_of(device, &[25_008.0; 1024], DIM));
        let attention = Attention::new(
            one_head(1, 1024),
            Element::F16,
            Tokens::padded(&q),
            Tokens::padded(&k),
            v,
            out,
        );
        for attention in on_all_kernels(device, &attention.scale(scale)) {
            assert_eq!(uniform.rows(attention.clone()), [2.0], "{query} at a scale of {scale}");
            assert_eq!(uniform.rows(attention.softcap(50.0)), [2.0]);
        }
    }
}

/// The last 44 of 300 keys raise the mean from 0 to 11. Of 256 rows of queries, 200 are in use.
pub fn bounds_are_hints_and_packed_padding_is_zero(device: &Device) {
    let [query_starts, key_starts] = [[0, 200], [0, 300]].map(|starts| upload(device, &starts));
    for queries in [1, 64, 256] {
        let uniform = Uniform::new(device, 256, &[&[0.0; 256][..], &[75.0; 44]].concat());
        let [q, k, v, out] = uniform.tensors.each_ref().map(Tokens::packed);
        let attention = Attention::new(one_head(queries, 256), Element::F16, q, k, v, out);
        let expected = [&[11.0; 200][..], &[0.0; 56]].concat();
        let on_device = attention.clone().query_starts(Ids::on_device_i32(&query_starts));
        assert_eq!(uniform.rows(on_device.key_starts(Ids::on_device_i32(&key_starts))), expected);
        assert_eq!(uniform.rows(attention.query_starts([0, 200]).key_starts([0, 300])), expected);
    }
}

/// Programs that give no workspace work, with their keys left whole.
pub fn no_workspace(device: &Device) {
    let uniform = Uniform::new(device, 20, &[[1.0; 512], [3.0; 512]].concat());
    let [q, k, v, out] = uniform.tensors.each_ref().map(Tokens::packed);
    for queries in [1, 20] {
        let attention = Attention::new(one_head(queries, 1024), Element::F16, q, k, v, out);
        let plan = attention.query_starts([0, queries]).key_starts([0, 1024]).plan(device).unwrap();
        assert!(plan.reason().contains("workspace is shorter"), "{plan}");
        plan.run().unwrap();
        let rows = read_rows(device, &uniform.tensors[3], DIM);
        assert_eq!(rows, [vec![2.0; queries], vec![0.0; 20 - queries]].concat());
    }
}

/// With one key, the output is its value. So every code must come out as what it stands for.
pub fn every_fp8_value(device: &Device) {
    let e4m3 = |code: u8| {
        let (exponent, fraction) = (i32::from(code >> 3 & 15), f32::from(code & 7) / 8.0);
        let size = (fraction + exponent.min(1) as f32) * 2f32.powi(exponent.max(1) - 7);
        if code % 128 == 127 { f32::NAN } else { size.copysign(127.5 - f32::from(code)) }
    };
    let e5m2 = |code: u8| half::f16::from_bits(u16::from(code) << 8).to_f32();
    let (uniform, k) = (Uniform::new(device, 4, &[]), upload(device, &[0u8; 256]));
    let v = upload(device, &Vec::from_iter(0..=u8::MAX));
    let [q, _, _, out] = uniform.tensors.each_ref().map(Tokens::padded);
    let shape = AttentionShape { dim: 256, ..one_head(1, 1) };
    let attention =
        Attention::new(shape, Element::F16, q, Tokens::padded(&k), Tokens::padded(&v), out);
    for (format, value) in [(Fp8::E4M3, e4m3 as fn(u8) -> f32), (Fp8::E5M2, e5m2)] {
        for attention in on_all_kernels(device, &attention.clone().fp8_cache(format, 1.0, 0.5)) {
            attention.plan(device).unwrap().run().unwrap();
            for (code, found) in (0..=u8::MAX).zip(read_rows(device, &uniform.tensors[3], 1)) {
                let expected = 0.5 * value(code);
                assert!(
                    found == expected || found.is_nan() && expected.is_nan(),
                    "{format} {code} gave {found}"
                );
            }
        }
    }
}

/// The host cannot check these. Of two keys, the first scores 64 more, and their values are 1 and 3.
pub fn a_scale_on_the_device_may_have_any_sign(device: &Device) {
    let (uniform, q) = (Uniform::new(device, 1, &[]), rows_of(device, &[8.0], DIM));
    let [k, v] = [[0x38u8, 0], [0x38, 0x44]]
        .map(|codes| upload(device, &codes.map(|code| [code; DIM]).concat()));
    let [q, k, v, out] = [&q, &k, &v, &uniform.tensors[3]].map(Tokens::padded);
    for (scale, expected) in [(1.0f32, 1.0), (-1.0, 3.0), (0.0, 2.0)] {
        let scales = upload(device, &[scale]);
        let attention = Attention::new(one_head(1, 2), Element::F16, q, k, v, out).fp8_cache(
            Fp8::E4M3,
            Scale::OnDevice(scales.memory()),
            1.0,
        );
        for attention in on_all_kernels(device, &attention) {
            assert_eq!(uniform.rows(attention), [expected], "a scale of {scale}");
        }
    }
}

/// Models mask with the lowest finite number too. A row of nothing else still weighs all its keys.
pub fn a_bias_may_be_the_lowest_number(device: &Device) {
    let uniform = Uniform::new(device, 2, &[[1.0; 256], [3.0; 256]].concat());
    let bias =
        upload(device, &[[f32::MIN; 256], [0.0; 256], [f32::MIN; 256], [f32::MIN; 256]].concat());
    let attention = uniform.padded(one_head(2, 512)).bias(&bias, Element::F32, [0, 0, 512, 1]);
    for attention in on_all_kernels(device, &attention) {
        assert_eq!(uniform.rows(attention), [3.0, 2.0]);
    }
}

pub fn a_stride_of_0_says_why_it_is_portable(device: &Device) {
    let uniform = Uniform::new(device, 2, &[1.0, 3.0]);
    let [q, _, _, out] = uniform.tensors.each_ref().map(Tokens::padded);
    let [k, v] = [1, 2].map(|tensor| Tokens::padded_strided(&uniform.tensors[tensor], [0, 0, DIM]));
    let attention =
        Attention::new(AttentionShape { batch: 2, ..one_head(1, 2) }, Element::F16, q, k, v, out);
    let attention = attention.tile_rows(64);
    assert!(attention.clone().plan(device).unwrap().to_string().contains("mma.sync"));
    assert_eq!(uniform.rows(attention), [2.0, 2.0]);
}

/// The restored tokens of layer 1, head 1 have the values 0 to 19; all else in the pool is NaN.
pub fn a_restored_cache_is_usable_as_it_lies(device: &Device) {
    let shape =
        Shape { blocks: 5, layers: 2, kv: 2, tokens: 16, heads: 2, dim: DIM, element_bytes: 2 };
    let value =
        |row: usize| (row / 40 % 2 * (row / 80 * (row / 2 % 20) + 100 * (1 - row % 2))) as f32;
    let saved = rows_of(device, &Vec::from_iter((0..160).map(value)), DIM);
    let saved_layout =
        Layout::new(Shape { blocks: 1, tokens: 20, ..shape }, order::OPERATIONAL).unwrap();
    let saved = Pool::new(device, saved_layout, [&saved]).unwrap();
    for order in [
        order::VLLM_NHD,
        order::VLLM_HND,
        order::VLLM_LBHNC,
        order::SGLANG_PER_LAYER,
        order::UNIVERSAL,
    ] {
        let layout = Layout::new(shape, order).unwrap();
        let parts = Vec::from_iter(
            (0..layout.parts()).map(|_| rows_of(device, &[f32::NAN], layout.part_bytes() / 2)),
        );
        let (pool, slots) =
            (Pool::new(device, layout, &parts).unwrap(), Vec::from_iter((64..80).chain(16..20)));
        transfer_tokens(&saved, &pool, 0..20, &slots).plan(&Options::new()).unwrap().run().unwrap();

        let (uniform, [k, v]) = (Uniform::new(device, 2, &[]), pool.keys_and_values(1).unwrap());
        let [q, _, _, out] = uniform.tensors.each_ref().map(Tokens::padded);
        let shape = AttentionShape { heads: 2, kv_heads: 2, ..one_head(1, 48) };
        let attention = Attention::new(shape, Element::F16, q, k, v, out).key_lengths([20]);
        assert_eq!(uniform.rows(attention.block_table([4, 1, -1])), [109.5, 9.5], "{order}");
    }
}
