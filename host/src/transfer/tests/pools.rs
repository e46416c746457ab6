//! What the planner sees in pools and ids that lets it shorten tables and skip checks.

use kvferry_kernels::movement as kernel;

use crate::fixtures::{HOPPER, address, assert_refused, params};
use crate::pool::geometry::Geometry;
use crate::pool::views::Views;
use crate::transfer::ids::group_slots;
use crate::transfer::jobs::Job;
use crate::transfer::jobs::strided::copy::StridedCopy;
use crate::transfer::jobs::strided::{Strided, dma};
use crate::transfer::request::Request;
use crate::types::ids::{IdList, Unit};
use crate::types::memory::Base;
use crate::{Axis, Layout, Result, Shape, Side};

/// A block of one layer has 64 bytes.
const SHAPE: Shape =
    Shape { blocks: 8, layers: 3, kv: 1, tokens: 4, heads: 1, dim: 16, element_bytes: 1 };
/// No two gaps are alike.
const UNEVEN: [u64; 8] = [0, 1000, 3000, 6000, 10_000, 15_000, 21_000, 28_000];

fn pool(index: u64, layout: Result<Layout>, offsets: &[u64]) -> Geometry {
    let base = |offset| Base { address: address(index) + offset, kernel_offset: 0 };
    Geometry::new(&layout.unwrap(), offsets.iter().map(base).collect())
}

fn packed(index: u64, order: &str, offsets: &[u64]) -> Geometry {
    pool(index, Layout::new(SHAPE, order), offsets)
}

fn plan(pools: [&Geometry; 2], request: &Request) -> Result<Strided> {
    Strided::between(
        pools.map(|pool| Views::plain(pool.clone())).each_ref(),
        Default::default(),
        request,
    )
}

fn work(pools: [&Geometry; 2], unit: Unit, ids: [&[i32]; 2]) -> Strided {
    plan(pools, &Request::new(unit, ids.map(IdList::listed))).unwrap()
}

fn extents(copy: &StridedCopy) -> Vec<u64> {
    copy.loops.iter().map(|level| level.extent).collect()
}

#[test]
fn equally_spaced_parts_become_strides() {
    let shape = Shape { kv: 2, ..SHAPE };
    let listed = |offsets| pool(0, Layout::new(shape, "kv layer | block token dim"), offsets);
    let even = listed(&[0, 600, 1200, 5000, 5600, 6200]);
    assert_eq!(even.base_strides, [0; 6]);
    assert_eq!([Axis::Layer, Axis::Kv].map(|axis| even.strides[axis as usize]), [600, 5000]);
    assert_ne!(listed(&[0, 600, 1200, 5000, 5600, 6300]).base_strides, [0; 6]);
}

#[test]
fn pools_whose_parts_alternate_share_no_memory() {
    let layers = |offsets| packed(0, "layer | block token dim", offsets);
    let first = layers(&[0, 1024, 3072]);
    assert!(!first.shares_memory_with(&layers(&[512, 2048, 4096])));
    assert!(first.shares_memory_with(&layers(&[512, 2561, 4096])));
}

#[test]
fn arrays_give_their_extents_by_the_names_of_their_axes() {
    let layout = Layout::of_arrays("layer | token block dim", &[3], &[4, 8, 16], &[16, 64, 1], 1);
    assert_eq!(layout.unwrap().shape(), SHAPE);
}

#[test]
fn the_first_of_several_oversized_ids_is_named_in_full() {
    let ids = IdList::listed(&[0, 1i64 << 40, 1 << 41]);
    assert_refused(ids.checked(Unit::Block, Side::Source, 8), "is 1099511627776");
}

#[test]
fn equally_spaced_ids_need_no_table() {
    let blocks = packed(0, "block layer token dim", &[0]);
    let listed = packed(1, "block | layer token dim", &UNEVEN);
    for ids in [[0, 2, 4], [1, 3, 5]] {
        let work = work([&blocks, &listed], Unit::Block, [&ids, &ids]);
        assert!(work.copies[0].sides.iter().all(|side| side.ids.is_none()), "{ids:?}");
    }
}

#[test]
fn one_listed_part_goes_into_the_offset() {
    let [src, dst] = [0, 1].map(|index| packed(index, "block layer token dim", &[0]));
    let work = work([&src, &dst], Unit::Block, [&[1, 3], &[4, 5]]);
    let program = work.kernels(HOPPER, None).unwrap();
    let offsets = params::<kernel::StridedCopy>(&program.launches[0]).sides.map(|side| side.offset);
    assert_eq!((program.tables.len(), offsets), (0, [address(0) + 192, address(1) + 768]));
}

#[test]
fn ids_are_walked_where_their_blocks_lie() {
    let (ids, src): (&[i32], _) = (&[5, 0, 3, 2, 7], packed(0, "token layer block dim", &[0]));
    for (order, parts, expected) in [
        ("layer block token dim", 1, [4, 5, 3]),
        ("block layer token dim", 1, [4, 3, 5]),
        ("block | layer token dim", 8, [4, 3, 5]),
        ("layer | block token dim", 3, [4, 5, 3]),
    ] {
        let dst = packed(1, order, &UNEVEN[..parts]);
        let copy = work([&src, &dst], Unit::Block, [ids, ids]).copies.remove(0);
        assert_eq!(extents(&copy.ordered_for(Side::Destination)), expected, "{order}");
    }
}

#[test]
fn staging_sorts_the_hosts_ids_with_their_partners() {
    let [src, dst] = [0, 1].map(|index| packed(index, "layer block token dim", &[0]));
    let copy = work([&src, &dst], Unit::Block, [&[5, 0, 3], &[1, 7, 2]]).copies.remove(0);
    let sorted = dma::with_rising_ids(&copy.ordered_for(Side::Source), Side::Source);
    let blocks = [0, 1, 2]
        .map(|run| sorted.run(run))
        .map(|run| [run.src - address(0), run.dst - address(1)].map(|at| at / 64));
    assert_eq!(blocks, [[0, 7], [3, 2], [5, 1]]);
}

#[test]
fn slots_are_grouped_into_the_largest_blocks_that_they_fill() {
    let tiers = |slots: &[i32], block_tokens| {
        let tiers = group_slots([slots, slots], block_tokens).into_iter();
        Vec::from_iter(tiers.map(|tier| (tier.tokens, tier.firsts[1].clone())))
    };
    let slots = Vec::from_iter(0..15);
    assert_eq!(tiers(&slots, [4, 8]), [(8, vec![0]), (4, vec![8]), (1, vec![12, 13, 14])]);
    assert_eq!(tiers(&slots[..7], [4, 6]), [(2, vec![0, 2, 4]), (1, vec![6])]);
}

#[test]
fn ids_on_the_device_need_a_destination_that_cannot_overlap_itself() {
    let src = packed(0, "block layer token dim", &[0]);
    let dst = pool(1, Layout::strided(SHAPE, "block layer token dim", &[64, 64, 16, 1]), &[0]);
    let ids =
        [IdList::Range(0..2), IdList::OnDevice { address: address(2), count: 2, id_bytes: 4 }];
    assert_refused(plan([&src, &dst], &Request::new(Unit::Block, ids)), "must be nested");
}

#[test]
fn either_side_may_keep_its_ids_on_the_device_alone() {
    let [src, dst] = [0, 1].map(|index| packed(index, "block layer token dim", &[0]));
    let mut ids =
        [IdList::Range(0..2), IdList::OnDevice { address: address(2), count: 2, id_bytes: 4 }];
    for _ in 0..2 {
        let work = plan([&src, &dst], &Request::new(Unit::Block, ids.clone())).unwrap();
        assert_eq!(work.report().map(|report| report.unit), Some(Unit::Block));
        ids.reverse();
    }
}

#[test]
fn an_empty_transfer_still_has_an_event_for_each_layer() {
    let [src, dst] = [0, 1].map(|index| packed(index, "block layer token dim", &[0]));
    let request = Request::new(Unit::Block, [IdList::Range(0..0), IdList::Range(0..0)]);
    assert_eq!(
        plan([&src, &dst], &Request { by_layer: true, ..request }).unwrap().traffic().layers,
        Some(3)
    );
}
