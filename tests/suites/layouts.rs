//! Layouts, head ranges and the cost of planning. None of it needs a driver.

use std::alloc::{GlobalAlloc, System};
use std::cell::Cell;

use kvferry::validate::Place;
use kvferry::{
    Axis, Device, Layout, Memory, Options, Pool, Shape, heads_of_rank, order, reshard_heads,
    transfer,
};
use kvferry_tests::support::assert_refused;
use kvferry_tests::support::pools::{SMALL, pool};

#[test]
fn presets_have_the_strides_of_their_engines() {
    use Axis::{Block, Dim, Head, Kv, Layer, Token};
    let shape =
        Shape { blocks: 10, layers: 3, kv: 2, tokens: 16, heads: 8, dim: 128, element_bytes: 2 };
    // In the order block, layer, kv, token, head, dim; 0 stands for a listed axis.
    for (order, parts, strides) in [
        (order::VLLM_NHD, 3, [32_768, 0, 327_680, 2048, 256, 2]),
        (order::VLLM_HND, 3, [32_768, 0, 327_680, 256, 4096, 2]),
        (order::VLLM_LBHNC, 3, [65_536, 0, 256, 512, 8192, 2]),
        (order::VLLM_LBNHC, 3, [65_536, 0, 256, 4096, 512, 2]),
        (order::VLLM_LBHNC, 3, [65_536, 0, 256, 512, 8192, 2]),
        (order::TRTLLM_HND, 1, [196_608, 65_536, 32_768, 256, 4096, 2]),
        (order::TRTLLM_NHD, 1, [196_608, 65_536, 32_768, 2048, 256, 2]),
        (order::SGLANG_PAGE_FIRST_DIRECT, 1, [98_304, 32_768, 983_040, 2048, 256, 2]),
        (order::SGLANG_PAGE_HEAD, 1, [98_304, 256, 983_040, 768, 12_288, 2]),
        (order::SGLANG_PER_LAYER, 6, [32_768, 0, 0, 2048, 256, 2]),
        (order::SGLANG_LAYER_FIRST, 1, [32_768, 327_680, 983_040, 2048, 256, 2]),
        (order::SGLANG_PAGE_FIRST, 1, [98_304, 2048, 983_040, 6144, 256, 2]),
        (order::LMCACHE_CHUNKS, 10, [0, 32_768, 98_304, 2048, 256, 2]),
        (order::UNIVERSAL, 1, [196_608, 8192, 4096, 256, 24_576, 2]),
        (order::OPERATIONAL, 1, [196_608, 65_536, 32_768, 2048, 256, 2]),
    ] {
        let layout = Layout::new(shape, order).unwrap();
        assert_eq!(
            [Block, Layer, Kv, Token, Head, Dim].map(|axis| layout.stride(axis).unwrap_or(0)),
            strides,
            "{order}"
        );
        assert_eq!(
            (layout.parts(), layout.part_bytes() * parts, layout.to_string()),
            (parts, 1_966_080, order.into())
        );
    }
}

#[test]
fn parentheses_split_an_arrays_axis_and_a_repeated_name_splits_the_pools() {
    let of_array = |order, extents: &[usize], strides: &[isize]| {
        Layout::of_arrays(order, &[], extents, strides, 2)
    };
    let rows =
        of_array("block head token (kv dim)", &[10, 8, 16, 256], &[65_536, 512, 4096, 2]).unwrap();
    assert_eq!([Axis::Kv, Axis::Dim].map(|axis| rows.stride(axis)), [Some(256), Some(2)]);
    let flat = of_array("(block token=16) (kv head=8 dim)", &[160, 2048], &[4096, 2]).unwrap();
    assert_eq!((flat.shape(), flat.stride(Axis::Block)), (rows.shape(), Some(65_536)));

    let unified = Layout::new(rows.shape(), &order::sglang_page_unified(2)).unwrap();
    assert_eq!(
        (unified.to_string(), unified.stride(Axis::Head)),
        (order::sglang_page_unified(2), None)
    );
    assert_eq!(
        Layout::new(rows.shape(), "block kv token (head=2 head) dim").unwrap().stride(Axis::Head),
        Some(256)
    );
    for (order, complaint) in [
        ("block (kv head dim)", "axis 1 is split into head and dim of unknown extents"),
        ("block (head=5 dim)", "axis 1, 256, modulo 5, is 1"),
        ("block dim=8", "axis 1 is 256, but must be 8"),
        ("block (kv dim", "parentheses pair up"),
        ("block ((kv dim))", "do not nest"),
        ("block dim=wide", "dim is `wide`, but must be a number"),
        ("dim (dim=2 dim)", "names dim is 3"),
        ("block (block=2 dim)", "block is split in two"),
    ] {
        assert_refused(of_array(order, &[10, 256], &[1024, 2]), complaint);
    }
}

#[test]
fn padding_widens_one_stride_and_those_outside_it() {
    let layout = Layout::new(Shape::mla(4, 2, 64, 656), "layer block token dim")
        .unwrap()
        .padded(Axis::Block, 42_048)
        .unwrap();
    assert_eq!(
        [Axis::Layer, Axis::Block, Axis::Token].map(|axis| layout.stride(axis).unwrap()),
        [168_192, 42_048, 656]
    );
    assert_eq!(layout.part_bytes(), 7 * 42_048 + 64 * 656);
}

#[test]
fn a_negative_stride_reverses_an_axis() {
    let (device, shape, mut to) = (Device::cpu(), Shape::mla(3, 1, 1, 2), [0u8; 6]);
    let src = Pool::new(
        &device,
        Layout::strided(shape, "block dim", &[-2, 1]).unwrap(),
        [Memory::new(b"aabbcc")],
    )
    .unwrap();
    let dst =
        Pool::new(&device, Layout::new(shape, "block dim").unwrap(), [Memory::new_mut(&mut to)])
            .unwrap();
    kvferry::permute(&src, &dst).plan(&Options::new()).unwrap().run().unwrap();
    assert_eq!(&to, b"ccbbaa");
}

#[test]
fn bad_layouts_say_what_to_change() {
    let new = |order| Layout::new(SMALL, order);
    assert_refused(
        new("block layer kv tokens head dim"),
        "an axis is `tokens`, but must be block, layer, kv, token, head or dim",
    );
    assert_refused(
        new("block layer kv token head head dim"),
        "split into head and head of unknown extents",
    );
    assert_refused(
        new("block layer token head dim"),
        "the extent of kv, which `block layer token head dim` leaves out, is 2, but must be 1",
    );
    assert_refused(new("token | block layer kv head dim"), "a listed axis is token");
    assert_refused(new("block | layer | kv token head dim"), "an axis is `|`");
    assert_refused(
        Layout::new(Shape { element_bytes: 3, ..SMALL }, order::UNIVERSAL),
        "the element size is 3, but must be 1, 2, 4 or 8",
    );
    assert_refused(
        Layout::new(Shape { blocks: 1 << 31, ..SMALL }, order::UNIVERSAL),
        "the extent of block is 2147483648",
    );
    assert_refused(
        Layout::new(Shape { blocks: 1 << 30, ..SMALL }, order::NHD_STACK),
        "the number of parts is 6442450944",
    );
    assert_refused(
        Layout::new(Shape { blocks: 1 << 30, tokens: 1 << 30, ..SMALL }, order::UNIVERSAL),
        "overflows",
    );
    assert_refused(Layout::strided(SMALL, order::UNIVERSAL, &[isize::MIN; 6]), "overflows");
    assert_refused(Layout::strided(SMALL, order::VLLM_NHD, &[1; 6]), "is 6, but must be 5");
    assert_refused(
        new(order::VLLM_NHD).unwrap().padded(Axis::Block, 100),
        "the padded stride of block is 100, but must be from 256",
    );
    assert_refused(
        new(order::VLLM_NHD).unwrap().padded(Axis::Layer, 1 << 20),
        "the axis to pad is layer",
    );
}

#[test]
fn more_ranks_than_heads_hold_copies() {
    let heads: Vec<_> = reshard_heads(2, 1, 4)
        .unwrap()
        .into_iter()
        .map(|share| (share.dst_rank, share.src_heads))
        .collect();
    assert_eq!(heads, [(0, 0..1), (1, 0..1), (2, 1..2), (3, 1..2)]);
    let senders: Vec<_> =
        reshard_heads(2, 4, 4).unwrap().iter().map(|share| share.src_rank).collect();
    assert_eq!(senders, [0, 1, 2, 3]);
    assert_refused(
        reshard_heads(8, 3, 4),
        "is 3, but must be a divisor or a multiple of the 8 KV heads",
    );
    assert_refused(reshard_heads(8, 4, 0), "the tensor-parallel size is 0");
    assert_refused(heads_of_rank(8, 4, 4), "the rank is 4, but must be from 0 to 3");
}

#[test]
fn every_rank_gets_each_of_its_heads_once() {
    for kv_heads in 1..=12usize {
        let sizes = || (1..=24usize).filter(|ranks| kv_heads % ranks == 0 || ranks % kv_heads == 0);
        // Heads are repeated until there is one for each rank, then dealt out in order.
        let held = |ranks: usize, rank: usize| {
            let all: Vec<_> =
                (0..kv_heads).flat_map(|head| vec![head; ranks.div_ceil(kv_heads)]).collect();
            all.chunks(all.len() / ranks).nth(rank).unwrap().to_vec()
        };
        for (from, to) in sizes().flat_map(|from| sizes().map(move |to| (from, to))) {
            let mut received = vec![Vec::new(); to];
            for share in reshard_heads(kv_heads, from, to).unwrap() {
                assert_eq!(share.dst_heads.start, received[share.dst_rank].len());
                received[share.dst_rank].extend(held(from, share.src_rank).drain(share.src_heads));
                assert_eq!(share.dst_heads.end, received[share.dst_rank].len());
            }
            assert_eq!(
                received,
                Vec::from_iter((0..to).map(|rank| held(to, rank))),
                "{kv_heads} heads, {from} to {to}"
            );
        }
    }
}

#[test]
fn the_manual_shows_just_the_rust_examples_that_are_run() {
    let root = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let text: String = walkdir::WalkDir::new(root.join("docs"))
        .into_iter()
        .map(|entry| entry.unwrap().into_path())
        .filter(|path| path.extension().is_some_and(|extension| extension == "md"))
        .chain([root.join("README.md")])
        .map(|page| std::fs::read_to_string(page).unwrap())
        .collect();
    let shown =
        text.split("```rust").skip(1).map(|rest| rest.split("```").next().unwrap().trim_start());
    let run = kvferry_tests::cases::examples::SOURCES.iter().copied();
    assert_eq!(std::collections::BTreeSet::from_iter(shown), run.collect());
}

struct Counting;

thread_local! {
    static ALLOCATED: Cell<usize> = const { Cell::new(0) };
}

// SAFETY: every call goes on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: std::alloc::Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get() + layout.size());
        // SAFETY: the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: std::alloc::Layout) {
        // SAFETY: the same contract.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn planning_memory_grows_with_ids_and_not_with_pieces() {
    let allocated = |blocks: usize, layers: usize| {
        let shape = Shape { blocks, layers, kv: 2, tokens: 2, heads: 2, dim: 1, element_bytes: 1 };
        let specimens = [order::VLLM_NHD, order::UNIVERSAL]
            .map(|order| pool(&Device::cpu(), Place::Pageable, shape, order));
        let [src, dst] = specimens.each_ref().map(|specimen| specimen.pool().unwrap());
        let ids: Vec<_> = (0..blocks).map(|id| id * 7 % blocks).collect();
        let before = ALLOCATED.get();
        drop(transfer(&src, &dst, &ids, &ids).plan(&Options::new()).unwrap());
        ALLOCATED.get() - before
    };
    let base = allocated(2048, 80);
    assert!(base <= 2048 * 40, "{base} bytes");
    assert_eq!(allocated(2048, 800), base);
    assert!(allocated(20_480, 80) <= 10 * base);
}
