//! What the attention kernels are told, on examples that are worked out from the shapes.

use std::f32::consts::LOG2_E;

use kvferry_kernels::attention::{HopperParams, Params, UNBOUNDED, View};

use super::planner::Checked;
use crate::exec::compute::Computation;
use crate::fixtures::{AMPERE, HOPPER, address, assert_refused, memory, params, vast};
use crate::types::launch::{Hardware, MapShape};
use crate::{Attention, AttentionShape, DenseMask, Diagonal, Element, Fp8, Ids, Result, Tokens};

const SHAPE: AttentionShape =
    AttentionShape { batch: 3, heads: 10, kv_heads: 2, queries: 150, keys: 300, dim: 72 };

fn padded(index: u64) -> Tokens<'static> {
    Tokens::padded(vast(index))
}

fn attention(shape: AttentionShape) -> Attention<'static> {
    of_tensors(shape, [0, 1, 2, 3].map(padded))
}

fn of_tensors(shape: AttentionShape, [q, k, v, out]: [Tokens<'static>; 4]) -> Attention<'static> {
    Attention::new(shape, Element::F16, q, k, v, out).workspace(vast(4))
}

/// K has 40 pages and V 50, each `[token, head, dim]`. The block table is on the device.
fn paged(page_tokens: usize) -> Attention<'static> {
    let pages = |index, count: usize| {
        let page = page_tokens * 144;
        Tokens::paged(memory(index, 2 * count * page), page_tokens, [page, 72, 144])
    };
    of_tensors(SHAPE, [padded(0), pages(1, 40), pages(2, 50), padded(3)])
        .block_table(Ids::on_device_i64(memory(5, 3 * 50 * 8)))
}

fn plan(attention: Attention, hardware: Hardware) -> Result<Computation> {
    Checked::new(attention)?.fused(hardware)
}

/// The first attention kernel's parameters and blocks.
fn told(attention: Attention, hardware: Hardware) -> (Params, u32) {
    let computation = plan(attention, hardware).unwrap();
    let mut launches = computation.program.launches.iter();
    let launch = launches.find(|launch| launch.entry.name.ends_with("f16")).unwrap();
    match computation.maps.is_empty() {
        true => (params(launch), launch.grid.blocks),
        false => (params::<HopperParams>(launch).common, launch.grid.blocks),
    }
}

fn kernels(attention: Attention, hardware: Hardware) -> String {
    let launches = plan(attention, hardware).unwrap().program.launches;
    Vec::from_iter(launches.iter().map(|launch| &launch.entry.name["kvferry_".len()..])).join(" ")
}

fn strides(view: View) -> [u64; 3] {
    [view.outer, view.head, view.token]
}

fn length_of(computation: &Computation, name: &str) -> usize {
    computation.operands.iter().find(|operand| operand.name == name).unwrap().memory.len()
}

#[test]
fn padded_tensors_and_options_reach_the_kernel() {
    let (plain, blocks) = told(attention(SHAPE).tile_rows(64), AMPERE);
    assert_eq!(
        [plain.q, plain.k, plain.v, plain.out].map(|view| view.address),
        [0, 1, 2, 3].map(address)
    );
    assert_eq!([plain.q, plain.k].map(strides), [[216_000, 21_600, 144], [86_400, 43_200, 144]]);
    assert_eq!(
        [plain.group.get(), plain.dim, plain.queries.most, plain.keys.most],
        [5, 72, 150, 300]
    );
    assert_eq!((plain.window, plain.is_bottom_right, plain.is_bf16), ([UNBOUNDED; 2], 1, 0));
    assert_eq!((plain.scale, blocks), (72f32.sqrt().recip() * LOG2_E, 3 * 10 * 3));

    let [q, k, v, out] = [0, 1, 2, 3].map(padded);
    let other = Attention::new(SHAPE, Element::Bf16, q, k, v, out).window(9, 4).causal().scale(2.0);
    let other = other.diagonal(Diagonal::TopLeft).log_sum_exp(vast(5));
    let computation = plan(other.clone(), AMPERE).unwrap();
    assert!(computation.program.launches[0].entry.name.ends_with("_bf16"));
    assert!(computation.summary.contains("72 bf16"));
    assert_eq!(
        ["Q", "the log-sum-exp"].map(|name| length_of(&computation, name)),
        [648_000, 18_000]
    );
    let other = told(other, AMPERE).0;
    assert_eq!((other.window, other.is_bottom_right, other.is_bf16), ([9, 0], 0, 1));
    assert_eq!((other.scale, other.log_sum_exp), (2.0 * LOG2_E, address(5)));
}

#[test]
fn packed_tensors_hold_the_tokens_that_fit() {
    let [q, out] = [(0, 400 * 1440 + 1439), (3, 410 * 1440)]
        .map(|(at, bytes)| Tokens::packed(memory(at, bytes)));
    let packed = of_tensors(SHAPE, [q, padded(1), padded(2), out]).query_starts([5, 100, 250, 400]);
    let computation = plan(packed.clone(), HOPPER).unwrap();
    assert_eq!(bytemuck::cast_slice::<_, i32>(&computation.program.tables), [5, 100, 250, 400]);
    assert_eq!(
        (computation.maps[0].extents, computation.maps[0].strides),
        ([72, 400, 10, 1], [1440, 144, 16])
    );
    let told = told(packed, HOPPER).0;
    assert_eq!((strides(told.q), told.q.is_packed, told.k.is_packed), ([0, 144, 1440], 1, 0));
    assert_eq!([told.queries.capacity, told.queries.is_cumulative], [400, 1]);

    let q = Tokens::packed_strided(vast(0), [1 << 20, 80]);
    let strided =
        of_tensors(SHAPE, [q, padded(1), padded(2), out]).query_starts(0..4).tile_rows(64);
    let map = plan(strided, HOPPER).unwrap().maps[0];
    assert_eq!((map.extents[1], map.strides), (i32::MAX as u64, [160, 2 << 20, 16]));
}

#[test]
fn pages_are_those_that_both_k_and_v_have() {
    for (page_tokens, box_rows) in [(16, 16), (96, 32), (256, 128)] {
        let computation = plan(paged(page_tokens).tile_rows(64), HOPPER).unwrap();
        assert_eq!(length_of(&computation, "the block table"), 1200);
        for (map, rows) in computation.maps.iter().zip([64, box_rows, box_rows]) {
            assert!(matches!(map.shape, MapShape::Box(found) if found == [rows, 1, 1]));
        }
        assert_eq!(computation.maps[2].extents, [72, page_tokens as u64, 2, 40]);
        let pages = told(paged(page_tokens), HOPPER).0.pages;
        assert_eq!([pages.per_sequence, pages.count, pages.box_rows], [50, 40, box_rows]);
    }
}

#[test]
fn a_block_table_may_end_where_its_sequence_does() {
    let table = [7, -1, -1, 3, 4, -1, 0, 1, 2];
    let with_lengths =
        |lengths: [i32; 3]| plan(paged(128).block_table(table).key_lengths(lengths), HOPPER);
    assert!(with_lengths([128, 256, 300]).is_ok());
    assert_refused(with_lengths([129, 256, 300]), "entry 1 of the block table is -1");
    assert_refused(with_lengths([128, 257, 300]), "entry 5 of the block table is -1");
    let with_starts =
        |starts: [i32; 4]| plan(paged(128).block_table(table).key_starts(starts), HOPPER);
    assert!(with_starts([500, 628, 884, 1184]).is_ok());
    assert_refused(with_starts([500, 628, 885, 1184]), "entry 5 of the block table is -1");
    assert_refused(plan(paged(128).block_table(0..10), HOPPER), "modulo the batch, is 1");
}

#[test]
fn hopper_says_why_it_takes_a_kernel() {
    let with_k = |shape, strides| {
        of_tensors(
            shape,
            [padded(0), Tokens::padded_strided(vast(1), strides), padded(2), padded(3)],
        )
    };
    for (attention, reason) in [
        (with_k(SHAPE, [0, 72, 144]), "a stride of 0"),
        (with_k(AttentionShape { batch: 1, ..SHAPE }, [0, 72, 144]), "wgmma"),
        (with_k(AttentionShape { batch: 1, ..SHAPE }, [3, 72, 144]), "wgmma"),
        (attention(AttentionShape { keys: 0, ..SHAPE }), "an empty tensor"),
        (paged(24), "multiples of 16 tokens"),
        (attention(SHAPE).bias(vast(5), Element::F32, [0; 4]), "also adds a bias"),
        (with_k(SHAPE, [0, 72, 144]).bias(vast(5), Element::F32, [0; 4]), "only the decode kernel"),
    ] {
        let found = plan(attention, HOPPER).unwrap().reason;
        assert!(found.contains(reason), "{found} should be {reason}");
    }
}

#[test]
fn tiles_are_short_only_while_that_fills_the_gpu() {
    for hardware in [HOPPER, AMPERE] {
        let rows = |heads| {
            let shape =
                AttentionShape { batch: 1, heads, kv_heads: 1, queries: 128, keys: 128, dim: 128 };
            128 * heads as u32 / told(attention(shape), hardware).0.schedule.work_tiles
        };
        let sms = hardware.sms as usize;
        assert_eq!([1, sms / 4, 16 * sms].map(rows), [64, 64, 128], "{hardware:?}");
    }
}

#[test]
fn blocks_claim_work_tiles_only_if_those_are_uneven_and_outnumber_them() {
    let shape =
        |heads| AttentionShape { batch: 1, heads, kv_heads: 1, queries: 64, keys: 64, dim: 64 };
    let many = || attention(shape(133));
    for (attention, hardware, blocks, claims) in [
        (many(), HOPPER, 132, false),
        (many().causal(), HOPPER, 132, true),
        (many().query_starts([0, 9]), HOPPER, 132, true),
        (many().key_lengths([9]), HOPPER, 132, true),
        (many().mask(DenseMask::bytes(vast(5))), HOPPER, 132, true),
        (attention(shape(132)).causal(), HOPPER, 132, false),
        (attention(shape(500)).causal(), AMPERE, 500, false),
    ] {
        let (told, found) = told(attention.clone(), hardware);
        assert_eq!(
            (found, told.counter),
            (blocks, if claims { address(4) } else { 0 }),
            "{attention:?}"
        );
    }
    let workspace = |attention| Checked::new(attention).unwrap().workspace_bytes(HOPPER).unwrap();
    assert_eq!([many(), many().causal()].map(workspace), [0, 16]);
}

#[test]
fn a_packed_mask_fills_its_workspace() {
    // Two work tiles of 128 rows are 4 tiles of the mask, and 300 keys are 3.
    const TILES: u64 = 3 * 4 * 3;
    let masked = |mask| attention(SHAPE).tile_rows(128).mask(mask);
    let computation = plan(masked(DenseMask::halves(vast(5))), AMPERE).unwrap();
    assert_eq!(
        ["the mask", "the workspace"].map(|name| length_of(&computation, name)),
        [270_000, 16 + 36 * 1025]
    );
    let prepare = &computation.program.launches[0];
    let Params { packed, dense, .. } = params(prepare);
    assert_eq!([packed.bits, packed.flags], [address(4) + 16, address(4) + 16 + TILES * 1024]);
    assert_eq!([packed.row_tiles.get(), packed.key_tiles.get(), prepare.grid.blocks], [4, 3, 36]);
    assert_eq!([dense.address, dense.batch, dense.row, dense.key], [address(5), 90_000, 600, 2]);
    let dense = told(masked(DenseMask::bytes(vast(5)).strides([0, 0, 320])), AMPERE).0.dense;
    assert_eq!([dense.batch, dense.row, dense.key], [0, 320, 1]);
    let by_head = plan(masked(DenseMask::bytes(vast(5)).strides([0, 8, 0])), AMPERE).unwrap();
    assert_eq!(length_of(&by_head, "the workspace"), 16 + 10 * 36 * 1025);
}

#[test]
fn a_bias_is_staged_if_it_has_whole_chunks_of_the_kernels_type() {
    let is_staged = |keys, element, strides| {
        let attention = attention(AttentionShape { keys, ..SHAPE }).bias(vast(5), element, strides);
        told(attention, HOPPER).0.stages_bias != 0
    };
    assert!(
        is_staged(304, Element::F16, [0, 0, 304, 1])
            && is_staged(304, Element::F16, [0, 304, 0, 1])
    );
    for (keys, element, strides) in [
        (300, Element::F16, [0, 0, 304, 1]),
        (304, Element::Bf16, [0, 0, 304, 1]),
        (304, Element::F32, [0, 0, 304, 1]),
        (304, Element::F16, [0, 0, 308, 1]),
        (304, Element::F16, [0, 0, 608, 2]),
    ] {
        assert!(!is_staged(keys, element, strides), "{keys} {element} {strides:?}");
    }
}

#[test]
fn heads_go_in_groups_that_fit_l2_and_fill_the_gpu() {
    const L2_BYTES: usize = 50 << 20;
    for (queries, keys) in [(8192, 8192), (512, 8192), (8192, 1 << 20), (8192, 64), (128, 1 << 16)]
    {
        let shape = AttentionShape { batch: 3, heads: 88, kv_heads: 44, queries, keys, dim: 128 };
        let schedule = told(attention(shape).tile_rows(128), HOPPER).0.schedule;
        let last_tiles =
            (0..schedule.work_tiles).rev().take_while(|&work| schedule.locate(work)[2] == 0);
        let heads = last_tiles.count();
        // Two query heads share the K and V of one.
        let (bytes, waves) = (heads / 2 * keys * 512, heads * queries / 128 / HOPPER.sms as usize);
        assert!(waves >= 1, "{heads} heads leave SMs idle in {shape:?}");
        assert!(bytes <= L2_BYTES || waves <= 4, "{heads} heads overflow L2 in {shape:?}");
    }
}

#[test]
fn the_lengths_and_the_features_choose_the_kernels() {
    let shape =
        AttentionShape { batch: 4, heads: 8, kv_heads: 2, queries: 500, keys: 9000, dim: 128 };
    let packed = |queries, rows: usize| {
        let [q, out] = [0, 3].map(|at| Tokens::packed(memory(at, rows * 2048)));
        let attention =
            of_tensors(AttentionShape { queries, ..shape }, [q, padded(1), padded(2), out]);
        attention.query_starts(Ids::on_device_i32(memory(5, 20)))
    };
    let latent = |page| {
        let cache = Tokens::paged(memory(1, 1 << 30), page, [576 * page, 0, 576]);
        let shape = AttentionShape { kv_heads: 1, queries: 1, dim: 576, ..shape };
        let table = Ids::on_device_i32(memory(5, 4 * 4 * 9000));
        of_tensors(shape, [padded(0), cache, cache, padded(3)]).value_dim(512).block_table(table)
    };
    let one = || attention(AttentionShape { queries: 1, ..shape });
    let in_bf16 =
        || Attention::new(shape, Element::Bf16, padded(0), padded(1), padded(2), padded(3));
    let fp8 = || attention(shape).fp8_cache(Fp8::E4M3, 1.0, 1.0);
    let prefill = "attention_sm90_128x128_f16";
    let gathering = "attention_gathering_128_f16";
    let decode = "decode_128_f16 attention_merge";
    let mixed = format!("attention_list_work {prefill}");
    for (attention, expected) in [
        (one(), decode.into()),
        (one().batch_invariant(), "decode_128_f16".into()),
        (one().workspace(memory(4, 16)), "decode_128_f16".into()),
        (attention(shape), prefill.into()),
        (fp8(), format!("attention_copy_cache {gathering}")),
        (fp8().workspace(memory(4, 1 << 10)), gathering.into()),
        (fp8().window(127, 0), gathering.into()),
        (fp8().window(128, 0), format!("attention_copy_cache {gathering}")),
        (attention(shape).softcap(50.0), prefill.into()),
        (in_bf16().softcap(50.0), "attention_bounded_128x128_bf16".into()),
        (in_bf16().softcap(60.0), "attention_sm90_128x128_bf16".into()),
        (
            packed(33, 2000).fp8_cache(Fp8::E4M3, 1.0, 1.0),
            format!("attention_list_work {gathering} decode_128_e4m3 attention_merge"),
        ),
        (packed(32, 2000).fp8_cache(Fp8::E5M2, 1.0, 1.0), "decode_128_e5m2 attention_merge".into()),
        (attention(shape).bias(vast(5), Element::F32, [0; 4]), gathering.into()),
        (
            attention(shape).mask(DenseMask::bytes(vast(5)).strides([0, 8, 0])),
            format!("attention_prepare {prefill}"),
        ),
        (packed(8, 2000), decode.into()),
        (packed(500, 4), decode.into()),
        (packed(500, 2000), format!("{mixed} {decode}")),
        (
            packed(500, 2000).query_starts([0, 500, 500, 990, 1490]),
            format!("{mixed} attention_merge"),
        ),
        (packed(500, 2000).query_starts([0, 1, 2, 3, 11]), decode.into()),
        (latent(64), "decode_mla_f16 attention_merge".into()),
        (latent(1), "decode_576_f16 attention_merge".into()),
    ] {
        assert_eq!(kernels(attention.clone(), HOPPER), expected as String, "{attention:?}");
    }
}

#[test]
fn a_long_table_is_checked_before_a_kernel_that_gathers() {
    let of_pages = |page, keys| {
        let cache = Tokens::paged(memory(1, 1 << 20), page, [144 * page, 72, 144]);
        of_tensors(AttentionShape { keys, ..SHAPE }, [padded(0), cache, cache, padded(3)])
            .block_table(Ids::on_device_i32(memory(5, 3 * 4 * 600)))
    };
    let long = plan(of_pages(3, 1537), HOPPER).unwrap();
    assert_eq!(length_of(&long, "the workspace"), 16 + 3);
    assert_eq!(long.program.launches[0].grid.blocks, 3);

    let gathering = "attention_gathering_128_f16";
    for (attention, expected) in [
        (of_pages(3, 1537), format!("attention_check_tables {gathering}")),
        (
            of_pages(3, 1537).mask(DenseMask::bytes(vast(6))),
            format!("attention_check_tables attention_prepare {gathering}"),
        ),
        (of_pages(3, 1536), gathering.into()),
        (of_pages(3, 1537).workspace(memory(4, 18)), gathering.into()),
        (of_pages(3, 1537).block_table(&[0u32; 3 * 600][..]), gathering.into()),
        (of_pages(16, 9000), "attention_sm90_128x64_f16".into()),
    ] {
        assert_eq!(kernels(attention.clone(), HOPPER), expected as String, "{attention:?}");
    }
}

#[test]
fn the_copy_of_a_cache_is_bounded_and_takes_only_the_room_that_it_has() {
    let fp8 = |keys| {
        let shape =
            AttentionShape { batch: 2, heads: 32, kv_heads: 8, queries: 256, keys, dim: 128 };
        attention(shape).fp8_cache(Fp8::E4M3, 1.0, 1.0)
    };
    let wanted = |keys| Checked::new(fp8(keys)).unwrap().workspace_bytes(HOPPER).unwrap();
    assert_eq!([1000, 1 << 20].map(wanted), [128 + (8 << 20), 128 + (128 << 20)]);
    let short =
        Checked::new(fp8(1000).workspace(memory(4, 2 << 20))).unwrap().fused(HOPPER).unwrap();
    assert_eq!(length_of(&short, "the workspace"), 128 + (3 << 19));
    assert!(short.summary.ends_with("with up to 384 keys copied first"), "{}", short.summary);
}

#[test]
fn decode_fits_small_gpus_and_its_workspace_is_bounded() {
    let small = Hardware { shared_bytes: 99 << 10, ..AMPERE };
    for (hardware, dim) in [HOPPER, AMPERE, small]
        .into_iter()
        .flat_map(|each| [64, 128, 256, 512].map(|dim| (each, dim)))
    {
        let shape =
            AttentionShape { batch: 999, heads: 128, kv_heads: 1, queries: 8, keys: 1 << 20, dim };
        for v in [padded(1), padded(2)] {
            let attention = of_tensors(shape, [padded(0), padded(1), v, padded(3)]);
            let computation = plan(attention, hardware).unwrap();
            assert!(computation.program.launches[0].grid.shared_bytes <= hardware.shared_bytes);
            assert!(
                length_of(&computation, "the workspace") <= hardware.sms as usize * (259 << 10)
            );
        }
    }
}

#[test]
fn naive_attention_has_a_warp_for_each_row() {
    let computation = Checked::new(attention(SHAPE)).unwrap().naive(vast(5)).unwrap();
    assert_eq!(
        (length_of(&computation, "the scores"), computation.reason),
        (2 * 4500 * 300, "it was asked for")
    );
    assert!(computation.program.launches.iter().map(|launch| launch.grid.blocks).eq([563; 3]));
}

#[test]
fn shapes_stop_at_their_limits() {
    let tiny = AttentionShape { batch: 1, heads: 1, kv_heads: 1, queries: 1, keys: 1, dim: 8 };
    let shaped = |shape| plan(attention(shape), HOPPER);
    assert!(shaped(AttentionShape { heads: 1 << 16, kv_heads: 1 << 16, ..tiny }).is_ok());
    assert!(shaped(AttentionShape { batch: 1 << 28, ..tiny }).is_ok());
    let too_many = "is 1342177280, but must be from 0 to 1073741824";
    assert_refused(shaped(AttentionShape { batch: 1 << 28, heads: 5, ..tiny }), too_many);
    let wide = attention(AttentionShape { batch: 5 << 14, queries: 128, keys: 1 << 20, ..tiny });
    assert_refused(plan(wide.tile_rows(64).mask(DenseMask::bytes(vast(5))), HOPPER), too_many);
    assert_refused(plan(attention(tiny).scale(0.0), HOPPER), "the scale is 0");
    assert_refused(plan(attention(tiny).scale(f32::MAX), HOPPER), "finite and above 0");
    let q = Tokens::padded_strided(vast(0), [1 << 39, 8, 8]);
    let strided =
        of_tensors(AttentionShape { batch: 2, ..tiny }, [q, padded(1), padded(2), padded(3)]);
    assert_refused(plan(strided, HOPPER), "must be from 0 to 549755813880");
}
