//! Pointer pairs listed on the device.

use kvferry::{Device, DeviceBuffer, Options, Plan, Result, Route, Sizes};

use super::pairs::random_pieces;
use crate::support::{Arena, Piece, Place, assert_refused, scattered, seeds, upload, via};

/// Sources, destinations and sizes.
fn columns(src: &Arena, dst: &Arena, pieces: &[Piece]) -> [Vec<usize>; 3] {
    let (from, to) = (src.memory().as_ptr() as usize, dst.memory().as_ptr() as usize);
    [0, 1, 2]
        .map(|column| pieces.iter().map(|p| [from + p.src, to + p.dst, p.bytes][column]).collect())
}

fn plan(
    device: &Device,
    tables: &[DeviceBuffer; 3],
    same: Option<usize>,
    options: &Options,
) -> Result<Plan<'static>> {
    let [src, dst, sizes] = tables.each_ref().map(|table| table.memory().as_ptr());
    let sizes = same.map_or(Sizes::Each(sizes.cast_const().cast()), Sizes::Same);
    // SAFETY: each case keeps its tables and arenas for as long as it runs the plan.
    unsafe {
        device.plan_copy_device_tables(
            src.cast(),
            dst.cast(),
            sizes,
            tables[0].memory().len() / 8,
            options,
        )
    }
}

fn check(
    device: &Device,
    places: [Place; 2],
    (pieces, room): (Vec<Piece>, usize),
    options: &Options,
    seed: u64,
) {
    let [src, dst] = places.map(|place| Arena::new(device, place, room));
    let tables = columns(&src, &dst, &pieces).map(|column| upload(device, &column));
    let same = pieces.iter().all(|piece| piece.bytes == pieces[0].bytes).then_some(pieces[0].bytes);
    for same in same.into_iter().map(Some).chain([None]) {
        let plan = plan(device, &tables, same, options).unwrap();
        assert_eq!(plan.run(), Ok(Route::Kernel));
        dst.assert_received(&src, &pieces, (seed, same, &plan));
        dst.reset();
    }
}

pub fn random_tables(device: &Device) {
    for (seed, mut random) in seeds(60) {
        let places = [(); 2].map(|()| if random.bool() { Place::Device } else { Place::Pinned });
        let options =
            if random.bool() { Options::new() } else { Options::new().max_sms(random.u32(1..4)) };
        check(device, places, random_pieces(&mut random), &options, seed);
    }
}

pub fn sizes_in_several_rounds(device: &Device) {
    let (mut pieces, room) = scattered((1 << 18) + 300, 16);
    for (index, piece) in pieces.iter_mut().enumerate() {
        piece.bytes = if index % 7 == 0 { index % 17 } else { 0 };
    }
    check(device, [Place::Device; 2], (pieces, room), &Options::new(), 0);
}

pub fn tables_are_read_at_run_time(device: &Device) {
    let [src, dst] = [(); 2].map(|()| Arena::new(device, Place::Device, 9000));
    let tables = [(); 3].map(|()| device.alloc(16).unwrap());
    let plan = plan(device, &tables, None, &Options::new()).unwrap();
    for bytes in [0, 100, 4000] {
        let (pieces, _) = scattered(2, bytes);
        for (table, column) in tables.iter().zip(columns(&src, &dst, &pieces)) {
            device.write(table, bytemuck::cast_slice(&column)).unwrap();
        }
        plan.run().unwrap();
        dst.assert_received(&src, &pieces, bytes);
        dst.reset();
    }
}

pub fn bad_tables(device: &Device) {
    let (buffer, pageable) = (device.alloc(64).unwrap(), [0u64; 8]);
    let table = buffer.memory().as_ptr().cast_const();
    let plan = |sources: *const u8, bytes, count, options| {
        // SAFETY: no plan with work in it is run.
        unsafe {
            device.plan_copy_device_tables(
                sources.cast(),
                table.cast(),
                Sizes::Same(bytes),
                count,
                &options,
            )
        }
    };
    let auto = Options::new;
    assert_refused(plan(std::ptr::null(), 8, 1, auto()), "the table of sources is null");
    assert_refused(plan(table.wrapping_add(4), 8, 1, auto()), "modulo 8, is 4");
    assert_refused(plan(pageable.as_ptr().cast(), 8, 1, auto()), "pageable");
    assert_refused(plan(table, 8, 9, auto()), "is 72, but must be from 0 to 64");
    assert_refused(plan(table, usize::MAX, 2, auto()), "overflows");
    assert_refused(plan(table, 8, usize::MAX, auto()), "the number of pairs");
    assert_refused(plan(table, 8, 1, via(Route::Batch)), "only a kernel");
    assert_eq!(plan(std::ptr::null(), 8, 0, auto()).unwrap().run(), Ok(Route::Kernel));
}
