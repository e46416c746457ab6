//! Pitched 2D copies.

use kvferry::validate::{Specimen, Trial, compare};
use kvferry::{Device, Memory, Options, Route};

use crate::support::pools::check_routes;
use crate::support::{Arena, Piece, Place, assert_refused, directions, routes, seeds, via};

/// Each side is the offset of its first row, and its pitch.
fn check(
    device: &Device,
    places: [Place; 2],
    sides: [(usize, usize); 2],
    width: usize,
    rows: usize,
) -> Vec<Route> {
    let at = |side: usize, row: usize| sides[side].0 + row * sides[side].1;
    let [src, dst] =
        [0, 1].map(|side| Specimen::new(device, places[side], at(side, rows) + 64).unwrap());
    let trial = Trial::new(
        &src,
        &dst,
        (0..rows).map(|row| Piece { src: at(0, row), dst: at(1, row), bytes: width }).collect(),
    );
    let [from, to] = [(&src, 0), (&dst, 1)]
        .map(|(specimen, side)| (specimen.memory().slice(at(side, 0)..).unwrap(), sides[side].1));
    let plan = |options: &Options| device.plan_pitched(from, to, width, rows, options);
    check_routes(
        device,
        places,
        &trial,
        &Options::new().staging_bytes(1 << 16),
        (sides, width, rows),
        plan,
    )
}

pub fn random_rows(device: &Device) {
    let directions: Vec<_> =
        if device.info().is_some() { directions().collect() } else { vec![[Place::Pageable; 2]] };
    for (seed, mut random) in seeds(96) {
        let alignment = *random.choice(&[1, 4, 16]).unwrap();
        let most = *random.choice(&[4, 40, 400]).unwrap();
        let width = random.usize(..=most) * alignment;
        let sides = [(); 2]
            .map(|()| (random.usize(..40) * alignment, width + random.usize(..3) * 5 * alignment));
        let taken = check(
            device,
            directions[seed as usize % directions.len()],
            sides,
            width,
            random.usize(..60),
        );
        assert_eq!(taken.contains(&Route::Pitched), device.info().is_some(), "seed {seed}");
    }
}

/// Such rows look like a transpose's elements, and some sides have them end to end.
pub fn rows_of_one_element(device: &Device) {
    for places in directions() {
        for width in [1, 2, 4, 8] {
            for [from, to] in [[1, 6], [6, 1], [3, 5]] {
                check(device, places, [(16, from * width), (32, to * width)], width, 48);
            }
        }
    }
}

/// Each side has its axes in its own order, and the source may repeat one.
pub fn random_arrays(device: &Device) {
    let directions = Vec::from_iter(directions());
    for (seed, mut random) in seeds(96) {
        let element_bytes = 1 << random.u32(..3);
        let extents = [&[0, 1, 2, 3][..], &[1, 3, 8, 16, 33], &[1, 2, 8], &[1, 3, 16]]
            .map(|choices| *random.choice(choices).unwrap());
        let mut sides = [(); 2].map(|()| {
            let (mut order, mut strides, mut bytes) = ([0, 1, 2, 3], [0; 4], element_bytes);
            random.shuffle(&mut order);
            for axis in order {
                strides[axis] = bytes * if random.u8(..6) == 0 { 2 } else { 1 };
                bytes = strides[axis] * extents[axis].max(1);
            }
            (strides, bytes)
        });
        sides[0].0[random.usize(..4)] *= usize::from(random.u8(..4) != 0);
        let piece = |number: usize| {
            let index =
                |axis: usize| number / extents[..axis].iter().product::<usize>() % extents[axis];
            let [src, dst] =
                sides.map(|(strides, _)| (0..4).map(|axis| index(axis) * strides[axis]).sum());
            Piece { src, dst, bytes: element_bytes }
        };
        let places =
            if random.bool() { [Place::Device; 2] } else { *random.choice(&directions).unwrap() };
        let arrays = [0, 1].map(|side| Specimen::new(device, places[side], sides[side].1).unwrap());
        let pieces = (0..extents.iter().product()).map(piece).collect();
        let trial = Trial::new(&arrays[0], &arrays[1], pieces);
        let [from, to] = [0, 1].map(|side| (arrays[side].memory(), sides[side].0));
        let plan =
            |options: &Options| device.plan_array_copy(from, to, extents, element_bytes, options);
        check_routes(device, places, &trial, &Options::new(), seed, plan);
    }
}

pub fn bad_arrays(device: &Device) {
    let [a, b] = [(); 2].map(|()| Arena::new(device, Place::Device, 48));
    let (from, to, packed) = (a.memory(), b.memory(), [24, 8, 4, 2]);
    for (src, dst, complaint) in [
        ((from, packed), (to, [24, 0, 4, 2]), "the destination, whose elements must not overlap"),
        (
            (from, [26, 8, 4, 2]),
            (to, packed),
            "the length of the source is 48, but must be from 50",
        ),
        ((from, packed), (to, [usize::MAX, 8, 4, 2]), "a stride of the destination"),
        ((from, packed), (to.read_only(), packed), "the destination is read-only"),
        ((from, packed), (from, [2, 4, 12, 24]), "overlaps"),
    ] {
        assert_refused(
            device.plan_array_copy(src, dst, [2, 3, 2, 2], 2, &Options::new()),
            complaint,
        );
    }
}

pub fn more_rows_than_a_grid_side(device: &Device) {
    assert!(
        check(device, [Place::Pinned, Place::Device], [(0, 32), (16, 48)], 16, 70_000)
            .contains(&Route::Pitched)
    );
}

pub fn pitch_of_2_gib(device: &Device) {
    let (wide, pitch) = (device.alloc((1 << 31) + 16).unwrap(), 1 << 31);
    for place in [Place::Device, Place::Pinned, Place::Pageable] {
        for route in routes(device, [place, Place::Device]) {
            let [src, dst] = [(); 2].map(|()| Arena::new(device, place, 32));
            device
                .plan_pitched((src.memory(), 16), (wide.memory(), pitch), 16, 2, &via(route))
                .unwrap()
                .run()
                .unwrap();
            compare(
                &device.read(wide.memory().slice(pitch..).unwrap()).unwrap(),
                &src.initial[16..],
            )
            .unwrap();
            device
                .plan_pitched((wide.memory(), pitch), (dst.memory(), 16), 16, 2, &via(route))
                .unwrap()
                .run()
                .unwrap();
            dst.assert_holds(&src.initial, route);
            assert_refused(
                device.plan_pitched(
                    (wide.memory(), pitch),
                    (dst.memory(), 16),
                    16,
                    2,
                    &via(Route::Pitched),
                ),
                "2147483647",
            );
        }
    }
}

pub fn rows_across_two_registrations(device: &Device) {
    let backing = Arena::new(device, Place::Pageable, 3 * 4096);
    let first = backing.memory().as_ptr().align_offset(4096);
    let _locked = [0, 4096].map(|at| {
        // SAFETY: the arena outlives the registrations, through which it is never read.
        unsafe { device.register_raw(backing.at(first + at, 1).as_ptr(), 4096) }.unwrap()
    });
    let pieces: Vec<_> = (0..20)
        .map(|row| Piece { src: first + 2000 + row * 300, dst: row * 299, bytes: 299 })
        .collect();
    for route in routes(device, [Place::Registered, Place::Device])
        .into_iter()
        .chain([Route::Pitched, Route::Staged])
    {
        let dst = Arena::new(device, Place::Device, 6000);
        device
            .plan_pitched(
                (backing.at(first + 2000, 6000), 300),
                (dst.memory(), 299),
                299,
                20,
                &via(route),
            )
            .unwrap()
            .run()
            .unwrap();
        dst.assert_received(&backing, &pieces, route);
    }
}

pub fn bad_rows(device: &Device) {
    let place = if device.info().is_some() { Place::Device } else { Place::Pageable };
    let [a, b] = [(); 2].map(|()| Arena::new(device, place, 256));
    let plan = |src: (Memory<'_>, usize), dst: (Memory<'_>, usize), width, rows| {
        device.plan_pitched(src, dst, width, rows, &Options::new()).and_then(|plan| plan.run())
    };
    assert_refused(
        plan((a.memory(), 16), (b.memory(), 32), 32, 2),
        "the source's pitch is 16, but must be from 32",
    );
    assert_refused(
        plan((a.memory(), 16), (b.memory(), 32), 16, 9),
        "the length of the destination is 256, but must be from 272",
    );
    assert_refused(plan((a.memory(), 1 << 62), (b.memory(), 32), 16, 9), "overflows");
    assert_refused(
        plan((a.memory(), 16), (b.memory().read_only(), 16), 16, 1),
        "the destination is read-only",
    );
    assert_refused(
        plan((a.memory(), 32), (a.at(15, 200), 32), 16, 4),
        "overlaps the source's range",
    );
    a.assert_untouched();
    b.assert_untouched();

    plan((a.memory(), 32), (a.at(16, 200), 32), 16, 4).unwrap();
    a.assert_received(
        &a,
        &[0, 32, 64, 96].map(|src| Piece { src, dst: src + 16, bytes: 16 }),
        "interleaved rows",
    );
}
