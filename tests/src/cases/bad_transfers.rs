//! A bad transfer gets an error that names the value, and nothing is written.

use kvferry::validate::Trial;
use kvferry::{
    Device, Ids, Layout, Memory, Options, Pool, Route, Shape, Transfer, order, permute, transfer,
    transfer_tokens,
};

use crate::support::pools::{SMALL, pool};
use crate::support::{Arena, Place, assert_refused, routes, upload, via};

fn check_requests(device: &Device, place: Place) {
    let specimens = [(); 2].map(|()| pool(device, place, SMALL, order::VLLM_NHD));
    let [a, b] = specimens.each_ref().map(|specimen| specimen.pool().unwrap());
    let again = specimens[0].pool().unwrap();
    let refuse = |transfer: Transfer, complaint: &str| {
        for route in routes(device, [place; 2]) {
            assert_refused(transfer.clone().plan(&via(route)), complaint);
        }
    };
    refuse(
        transfer(&a, &b, [0, 8], [0, 1]),
        "the source block id at position 1 is 8, but must be from 0 to 7",
    );
    refuse(transfer(&a, &b, [0], [-1]), "the destination block id at position 0 is -1");
    refuse(transfer(&a, &b, [1i64 << 32], [0]), "is 4294967296");
    refuse(transfer(&a, &b, 6..9, 0..3), "at position 2 is 8");
    refuse(
        transfer(&a, &b, 0..usize::MAX, 0..usize::MAX),
        "the number of source block ids is 18446744073709551615",
    );
    refuse(
        transfer(&a, &b, [0, 1], [0]),
        "the number of destination block ids is 1, but must be 2",
    );
    refuse(
        transfer(&a, &b, [0, 1], [4, 4]),
        "position 0 (4) overlaps the destination block id at position 1 (4)",
    );
    refuse(
        transfer(&a, &a, [0, 1], [1, 2]),
        "position 0 (1) overlaps the source block id at position 1 (1)",
    );
    refuse(transfer(&a, &again, [3], [3]), "overlaps the source block id");
    refuse(
        transfer_tokens(&a, &b, [0], [32]),
        "the destination slot at position 0 is 32, but must be from -1 to 31",
    );
    refuse(transfer_tokens(&a, &b, [-2], [0]), "is -2");
    refuse(transfer_tokens(&a, &b, [u64::MAX], [0]), "is 18446744073709551615");
    refuse(
        transfer_tokens(&a, &b, [0, 1, 2], [9, -1, 9]),
        "position 0 (9) overlaps the destination slot at position 2",
    );
    refuse(
        permute(&a, &b).layers(1..4),
        "the end of the source's layer range is 4, but must be from 0 to 3",
    );
    refuse(
        permute(&a, &b).dst_heads(std::ops::Range { start: 2, end: 1 }),
        "the start of the destination's head range is 2",
    );
    refuse(permute(&a, &b).src_heads(0..1), "the number of destination heads is 2, but must be 1");
    for (shape, complaint) in [
        (Shape { element_bytes: 1, ..SMALL }, "element size is 1, but must be 2"),
        (Shape { dim: 8, ..SMALL }, "extent of dim is 8, but must be 16"),
        (
            Shape { kv: 1, ..SMALL },
            "the destination's extent of kv (if it lists K and V, name that list, as in `kv | block token head dim`) is 1, but must be 2",
        ),
        (Shape { tokens: 2, ..SMALL }, "(transfer_tokens can change it) is 2, but must be 4"),
        (Shape { layers: 2, ..SMALL }, "the number of destination layers is 2, but must be 3"),
        (Shape { blocks: 7, ..SMALL }, "the number of destination block ids is 7, but must be 8"),
    ] {
        refuse(
            permute(&a, &pool(device, place, shape, order::UNIVERSAL).pool().unwrap()),
            complaint,
        );
    }
    assert_refused(
        permute(&a, &b).plan(&Options::new().staging_bytes(1000)),
        "staging_bytes is 1000, but must be from 1024",
    );
    for specimen in specimens.iter().map(|specimen| specimen.specimen()) {
        specimen.check(specimen, &[]).unwrap();
    }
}

fn check_memory(device: &Device, place: Place) {
    let (shape, options) = (Shape::mla(4, 2, 1, 16), Options::new());
    let [a, b] = [(); 2].map(|()| Arena::new(device, place, 256));
    let view = |order, strides: &[isize], parts: &[Memory<'_>]| {
        let parts = parts.iter().map(|part| part.as_ptr());
        // SAFETY: the arenas outlive every pool here.
        let parts = parts.map(|start| unsafe { Memory::from_raw(start, 128) });
        Pool::new(device, Layout::strided(shape, order, strides).unwrap(), parts).unwrap()
    };
    let plain = view("block layer dim", &[32, 16, 1], &[a.memory()]);
    let layers = Layout::new(shape, "layer | block dim").unwrap();
    assert_refused(
        Pool::new(device, layers.clone(), [b.memory()]),
        "the number of parts for `layer | block dim` is 1, but must be 2",
    );
    assert_refused(
        Pool::new(device, layers.clone(), [b.at(0, 64), b.at(64, 63)]),
        "the length of part 1 of the pool is 63, but must be from 64",
    );
    // SAFETY: no pool is made.
    let null = unsafe { Memory::from_raw(std::ptr::null_mut(), 64) };
    assert_refused(
        Pool::new(device, layers.clone(), [b.memory(), null]),
        "part 1 of the pool is null",
    );
    let read_only = Pool::new(device, layers, [b.at(0, 64), b.at(64, 64).read_only()]).unwrap();
    assert_refused(permute(&plain, &read_only).plan(&options), "the destination pool is read-only");

    for (dst, complaint) in [
        (
            view("layer | block dim", &[16, 1], &[b.memory(), b.at(63, 1)]),
            "overlaps the destination's range",
        ),
        (view("block layer dim", &[0, 16, 1], &[b.memory()]), "overlaps the destination's range"),
        (view("layer block dim", &[64, 16, 1], &[a.at(127, 1)]), "overlaps the source's range"),
    ] {
        assert_refused(permute(&plain, &dst).plan(&options), complaint);
    }
    let huge = Shape {
        blocks: 2,
        layers: (1 << 31) - 1,
        kv: 2,
        tokens: 1 << 30,
        heads: 1 << 30,
        dim: 1,
        element_bytes: 1,
    };
    let [from, to] = [&a, &b].map(|arena| {
        Pool::new(
            device,
            Layout::strided(huge, order::UNIVERSAL, &[0; 6]).unwrap(),
            [arena.memory()],
        )
        .unwrap()
    });
    assert_refused(permute(&from, &to).plan(&options), "overflows");
    a.assert_untouched();
    b.assert_untouched();

    // Sharing memory is fine as long as the bytes differ.
    let other = view("layer block dim", &[64, 16, 1], &[a.memory()]);
    transfer(&plain, &other, [1], [0]).plan(&options).unwrap().run().unwrap();
    let moved = [(32, 0), (48, 64)].map(|(src, dst)| crate::support::Piece { src, dst, bytes: 16 });
    a.assert_received(&a, &moved, "two views of one allocation");
}

pub fn on_the_host(device: &Device) {
    check_requests(device, Place::Pageable);
    check_memory(device, Place::Pageable);
}

pub fn on_the_gpu(device: &Device) {
    check_requests(device, Place::Device);
    check_memory(device, Place::Device);

    let specimens = [Place::Device, Place::Pinned, Place::Pageable]
        .map(|place| pool(device, place, SMALL, order::UNIVERSAL));
    let [gpu, pinned, pageable] = specimens.each_ref().map(|specimen| specimen.pool().unwrap());
    let (table, auto) = (upload(device, &[1i32, 2]), Options::new());
    let on_device = || Ids::on_device_i32(&table);
    let nothing = Trial::new(specimens[0].specimen(), specimens[1].specimen(), Vec::new());
    let refusals = || {
        assert_refused(
            transfer(&gpu, &pinned, [0, 1], on_device()).plan(&via(Route::Staged)),
            "only a kernel",
        );
        assert_refused(transfer(&gpu, &pageable, on_device(), [0, 1]).plan(&auto), "pageable");
        assert_refused(transfer(&gpu, &pinned, on_device(), [4, 4]).plan(&auto), "overlaps");
        assert_refused(
            transfer(&gpu, &pinned, Ids::on_device_i32(Memory::new(&[1i32])), [0]).plan(&auto),
            "is in pageable memory",
        );
        assert_refused(
            transfer(&gpu, &pinned, Ids::on_device_i32(table.memory().slice(..7)?), [0])
                .plan(&auto),
            "modulo 4, is 3",
        );
        assert_refused(
            transfer(&gpu, &gpu, [0], [1]).plan(&via(Route::Staged)),
            "between the host and a GPU",
        );
        assert_refused(
            permute(&gpu, &pinned).plan(&via(Route::Staged).staging_bytes(1024)),
            "a quarter of staging_bytes",
        );
        assert_refused(
            transfer(&gpu, &pinned, [0, 5, 2], [1, 7, 3]).plan(&via(Route::Pitched)),
            "not rows at a pitch",
        );
        Ok(())
    };
    nothing.verify(refusals).unwrap();

    let layers = Layout::new(Shape::mla(1, 2, 1, 16), "layer | dim").unwrap();
    let parts = [0, 1].map(|index| specimens[index].specimen().memory());
    assert_refused(
        Pool::new(device, layers.clone(), parts),
        "part 1 of the pool belongs to pinned memory, but must belong to device memory",
    );
    assert_refused(
        Pool::new(&Device::cpu(), layers, parts),
        &format!("belongs to GPU {}", crate::tested_gpu()),
    );
    assert_refused(
        permute(&gpu, &gpu).on(&Device::cpu()).plan(&auto),
        &format!(
            "the source pool belongs to GPU {}, but must belong to the host",
            crate::tested_gpu()
        ),
    );
}
