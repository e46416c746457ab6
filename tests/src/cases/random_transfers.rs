//! Seeded transfers over any axis orders, strides, offsets and ids, on every route.

use std::collections::HashSet;

use fastrand::Rng;
use kvferry::validate::PoolSpecimen;
use kvferry::{Device, Ids, Options, Route, Shape};

use crate::support::pools::{Move, check_routes, random_pool};
use crate::support::{Place, directions, seeds, upload};

/// Two shapes that a transfer can join, and whether it must go by token.
pub(super) fn random_shapes(random: &mut Rng) -> ([Shape; 2], bool) {
    let by_token = random.bool();
    let (kv, element_bytes) = (random.usize(1..=2), 1 << random.u32(..4));
    let dim = *random.choice(&[1, 3, 8, 16, 33, 64, 128]).unwrap();
    let tokens = |random: &mut Rng| *random.choice(&[1, 2, 2, 4, 4, 6, 8]).unwrap();
    let common_tokens = tokens(random);
    let shapes = [(); 2].map(|()| Shape {
        blocks: random.usize(1..8),
        layers: random.usize(1..5),
        kv,
        tokens: if by_token { tokens(random) } else { common_tokens },
        heads: random.usize(1..5),
        dim,
        element_bytes,
    });
    (shapes, by_token)
}

pub(super) fn random_move<'a>(
    pools: [&'a PoolSpecimen; 2],
    shapes: [Shape; 2],
    by_token: bool,
    random: &mut Rng,
) -> Move<'a> {
    let mut ids = shapes.map(|shape| {
        let mut blocks: Vec<_> = (0..shape.blocks as i64).collect();
        match random.u8(..4) {
            0 => {}
            1 => blocks.reverse(),
            _ => random.shuffle(&mut blocks),
        }
        let tokens = if by_token { shape.tokens as i64 } else { 1 };
        let mut ids: Vec<_> =
            blocks.iter().flat_map(|block| block * tokens..(block + 1) * tokens).collect();
        if by_token && random.u8(..3) == 0 {
            let places = [(); 3].map(|()| random.usize(..ids.len()));
            ids.swap(places[0], places[1]);
            ids[places[2]] = -1;
        }
        ids
    });
    let most = ids[0].len().min(ids[1].len());
    let count = if random.bool() { most } else { random.usize(1..=most) };
    ids.iter_mut().for_each(|ids| ids.truncate(count));
    if random.u8(..6) == 0 {
        ids[0][0] = ids[0][count - 1];
    }
    let mut ranges = |extents: [usize; 2]| {
        let most = extents[0].min(extents[1]);
        let length = if random.bool() { most } else { random.usize(1..=most) };
        extents.map(|extent| random.usize(..=extent - length)).map(|start| start..start + length)
    };
    let (layers, heads) =
        (ranges(shapes.map(|shape| shape.layers)), ranges(shapes.map(|shape| shape.heads)));
    Move { pools, ids, by_token, layers, heads }
}

fn with_random_move<T>(
    device: &Device,
    places: [Place; 2],
    random: &mut Rng,
    test: impl FnOnce(Move, &mut Rng) -> T,
) -> T {
    let (shapes, by_token) = random_shapes(random);
    let pools = [0, 1].map(|side| random_pool(device, places[side], shapes[side], random));
    test(random_move(pools.each_ref(), shapes, by_token, random), random)
}

pub(super) fn random_options(random: &mut Rng) -> Options {
    let options = Options::new().staging_bytes(*random.choice(&[4096, 4096, 40_000]).unwrap());
    if random.bool() { options } else { options.max_sms(random.u32(1..5)) }
}

fn check(device: &Device, directions: &[[Place; 2]], count: u64) -> HashSet<Route> {
    let mut taken = HashSet::new();
    for (seed, mut random) in seeds(count) {
        let places = directions[seed as usize % directions.len()];
        with_random_move(device, places, &mut random, |work, random| {
            let by_layer = random.u8(..3) == 0;
            let transfer = if by_layer { work.transfer().by_layer() } else { work.transfer() };
            let plan = |options: &Options| transfer.clone().plan(options);
            taken.extend(check_routes(
                device,
                places,
                &work.trial(),
                &random_options(random),
                (seed, &transfer),
                plan,
            ));
        });
    }
    taken
}

pub fn between_any_memory(device: &Device) {
    let link = [[Place::Device, Place::Pinned], [Place::Pinned, Place::Device], [Place::Device; 2]];
    let taken = check(device, &directions().chain(link.repeat(3)).collect::<Vec<_>>(), 300);
    let all_seeds_ran = std::env::var_os("KVFERRY_SEEDS").is_none();
    assert!(
        !all_seeds_ran || taken.contains(&Route::Staged) && taken.contains(&Route::Pitched),
        "{taken:?}"
    );
}

pub fn on_the_host(device: &Device) {
    assert!(check(device, &[[Place::Pageable; 2]], 60).contains(&Route::Cpu));
}

pub fn with_ids_on_the_device(device: &Device) {
    let mut staged = 0;
    for (seed, mut random) in seeds(200) {
        let places = [(); 2]
            .map(|()| *random.choice(&[Place::Device, Place::Pinned, Place::Registered]).unwrap());
        with_random_move(device, places, &mut random, |work, random| {
            let wide = work.ids.each_ref().map(|ids| upload(device, ids));
            let narrow = work
                .ids
                .each_ref()
                .map(|ids| upload(device, &Vec::from_iter(ids.iter().map(|&id| id as i32))));
            let on_host = random.usize(..4);
            let ids = [0, 1].map(|side| match (side == on_host, random.bool()) {
                (true, _) => Ids::from(&work.ids[side]),
                (false, true) => Ids::on_device_i64(&wide[side]),
                (false, false) => Ids::on_device_i32(&narrow[side]),
            });
            let (transfer, options) = (work.transfer_with(ids), random_options(random));
            let as_staged = transfer.clone().plan(&options.clone().route(Route::Staged)).ok();
            staged += usize::from(as_staged.is_some());
            let plans = [(transfer.plan(&options).unwrap(), Route::Kernel)].into_iter();
            for (plan, route) in plans.chain(as_staged.map(|plan| (plan, Route::Staged))) {
                assert_eq!(work.trial().verify(|| plan.run()), Ok(route), "seed {seed}: {plan}");
            }
        });
    }
    assert!(staged >= 10 || std::env::var_os("KVFERRY_SEEDS").is_some(), "{staged}");
}
