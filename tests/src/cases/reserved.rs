//! Reserved addresses that are only partly mapped.

use kvferry::validate::fill;
use kvferry::{Device, Ids, Layout, Memory, Options, Pool, Route, Shape, transfer};

use crate::support::reservation::{PAGE, Reservation};
use crate::support::{Arena, Place, assert_refused, routes, via};

const BLOCK: usize = 4096;
const PAGE_BLOCKS: usize = PAGE / BLOCK;

/// Maps `pages`, and returns what the whole reservation would hold with noise in each.
fn map_noise(device: &Device, reservation: &Reservation, pages: &[usize], end: usize) -> Vec<u8> {
    let mut noise = vec![0; end * PAGE];
    fill(&mut noise, 7);
    for &page in pages {
        reservation.map(page);
        device.write(reservation.pages(page..page + 1), &noise[page * PAGE..][..PAGE]).unwrap();
    }
    noise
}

fn pool<'a>(
    device: &Device,
    order: &str,
    [blocks, layers]: [usize; 2],
    parts: &[Memory<'a>],
) -> Pool<'a> {
    let shape = Shape { blocks, layers, kv: 1, tokens: 1, heads: 1, dim: BLOCK, element_bytes: 1 };
    Pool::new(device, Layout::new(shape, order).unwrap(), parts.iter().copied()).unwrap()
}

fn routes_to_the_host(device: &Device) -> Vec<Route> {
    [routes(device, [Place::Device, Place::Pinned]), vec![Route::Staged]].concat()
}

/// Evenly spaced layers tempt a 2D copy, whose rows would span what was freed between them.
pub fn holes_between_layers(device: &Device) {
    let reservation = Reservation::new(7);
    let noise = map_noise(device, &reservation, &[0, 1, 2, 3, 4, 5, 6], 7);
    let layers = [0, 2, 4, 6].map(|page| reservation.pages(page..page + 1));
    let gpu = pool(device, "layer | block dim", [PAGE_BLOCKS, 4], &layers);
    [1, 3, 5].into_iter().for_each(|page| reservation.unmap(page));

    let (ids, host) = ([9, 2, 300], Arena::new(device, Place::Pinned, 12 * BLOCK));
    let cpu = pool(device, "block layer dim", [3, 4], &[host.memory()]);
    let starts = ids.iter().flat_map(|id| [0, 2, 4, 6].map(|page| page * PAGE + id * BLOCK));
    let expected = Vec::from_iter(starts.flat_map(|start| &noise[start..][..BLOCK]).copied());
    for route in routes_to_the_host(device).into_iter().chain([Route::Pitched]) {
        host.reset();
        transfer(&gpu, &cpu, ids, 0..3).plan(&via(route)).unwrap().run().unwrap();
        host.assert_holds(&expected, route);
    }
}

pub fn runs_cross_adjacent_mappings(device: &Device) {
    let (reservation, host) = (Reservation::new(4), Arena::new(device, Place::Pinned, 2 * PAGE));
    let noise = map_noise(device, &reservation, &[2, 0, 1], 3);
    let [first, second] = [1..PAGE, PAGE..2 * PAGE + 1].map(|bytes| {
        let to = host.at(bytes.start - 1, bytes.len());
        (reservation.pages(0..3).slice(bytes).unwrap(), to)
    });
    for route in routes(device, [Place::Device, Place::Pinned]) {
        host.reset();
        let plan = device.plan_copy([second, first], &via(route)).unwrap();
        assert!(route != Route::CopyEngine || plan.to_string().contains(" in 1 piece "), "{plan}");
        plan.run().unwrap();
        host.assert_holds(&noise[1..][..2 * PAGE], route);
    }
}

/// A cache that grows maps its blocks after its pool was made.
pub fn a_pool_may_have_holes(device: &Device) {
    let (reservation, host) = (Reservation::new(8), Arena::new(device, Place::Pinned, 4 * BLOCK));
    let gpu = pool(device, "block dim", [8 * PAGE_BLOCKS, 1], &[reservation.pages(0..8)]);
    let cpu = pool(device, "block dim", [4, 1], &[host.memory()]);
    let noise = map_noise(device, &reservation, &[1, 3, 5, 7], 8);
    let ids = [1, 3, 5, 7].map(|page| page * PAGE_BLOCKS + 5);
    let expected = ids.map(|id| &noise[id * BLOCK..][..BLOCK]).concat();
    let hole = format!("{:p} in the source is only reserved", reservation.pages(2..3).as_ptr());
    for route in routes_to_the_host(device) {
        host.reset();
        let into_hole = transfer(&gpu, &cpu, [ids[0], 2 * PAGE_BLOCKS], 0..2);
        assert_refused(into_hole.plan(&via(route)), &hole);
        host.assert_untouched();
        transfer(&gpu, &cpu, ids, 0..4).plan(&via(route)).unwrap().run().unwrap();
        host.assert_holds(&expected, route);
    }
}

pub fn pairs_and_tables_refuse_holes(device: &Device) {
    let (reservation, host) = (Reservation::new(3), Arena::new(device, Place::Pinned, 3 * PAGE));
    map_noise(device, &reservation, &[0, 2], 3);
    let options = Options::new();
    for pages in [0..3, 1..2] {
        let (holed, whole) = (reservation.pages(pages.clone()), host.at(0, pages.len() * PAGE));
        assert_refused(
            device.plan_copy([(whole, holed)], &options),
            "destination of pair 0 is only reserved",
        );
        let rows = device.plan_pitched((holed, PAGE), (whole, 8), 8, pages.len(), &options);
        assert_refused(rows, "in the source is only reserved");
        let gpu = pool(device, "block dim", [1, 1], &[reservation.pages(0..1)]);
        let ids = Ids::on_device_i64(holed);
        assert_refused(
            transfer(&gpu, &gpu, ids.clone(), ids).plan(&options),
            "block ids is only reserved",
        );
    }
}
