//! Transfers on streams, in graphs and from several threads.

use kvferry::validate::PoolSpecimen;
use kvferry::{Device, Error, Graph, Ids, Options, Route, Shape, Side, order};

use crate::support::pools::{Move, SMALL, pool};
use crate::support::raw::Stall;
use crate::support::{Place, assert_refused, upload, via};

const LINK: [[Place; 2]; 2] = [[Place::Pinned, Place::Device], [Place::Device, Place::Pinned]];
const ROUTES: [Route; 3] = [Route::Kernel, Route::Staged, Route::CopyEngine];

fn pools(device: &Device, places: [Place; 2], shape: Shape) -> [PoolSpecimen; 2] {
    places.map(|place| {
        pool(
            device,
            place,
            shape,
            if place == Place::Device { order::VLLM_HND } else { order::UNIVERSAL },
        )
    })
}

/// Staging buffers so small that every transfer here passes through them many times.
fn in_small_chunks(route: Route) -> Options {
    via(route).staging_bytes(2048)
}

fn each_link_and_route() -> impl Iterator<Item = ([Place; 2], Route)> {
    LINK.into_iter().flat_map(|places| ROUTES.map(|route| (places, route)))
}

pub fn layer_by_layer(device: &Device) {
    let [loading, reading] = [(); 2].map(|()| device.stream().unwrap());
    let events = [(); 3].map(|()| device.event().unwrap());
    for (places, route) in each_link_and_route().chain([([Place::Pinned; 2], Route::Cpu)]) {
        let [src, dst] = pools(device, places, SMALL);
        let work = Move::tokens(&src, &dst, &[4, 5, 6, 7, 20, 1], &[8, 9, 10, 11, 3, 30]);
        let plan = work.transfer().by_layer().plan(&in_small_chunks(route)).unwrap();
        assert_eq!(plan.layers(), Some(3));

        // A reader takes each layer as soon as its event says so, and must find it whole.
        let seen = pool(device, Place::Device, SMALL, order::OPERATIONAL);
        let onward = Move::tokens(&dst, &seen, &work.ids[1], &work.ids[1]);
        let read = [0, 1, 2].map(|layer| {
            onward.transfer().layers(layer..layer + 1).plan(&via(Route::Kernel)).unwrap()
        });
        let pipeline = || {
            loading.scope(|load| {
                reading.scope(|reader| {
                    let stall = Stall::new(&loading);
                    load.enqueue_layers(&plan, &events)?;
                    for (event, read) in events.iter().zip(&read) {
                        reading.wait(event)?;
                        reader.enqueue(read)?;
                    }
                    stall.release();
                    Ok(())
                })
            })
        };
        let end_to_end = Move { pools: [&src, &seen], ..work.clone() }.trial();
        work.trial()
            .verify(|| end_to_end.verify(pipeline))
            .unwrap_or_else(|error| panic!("{error}: {plan}"));

        assert_refused(
            loading.scope(|scope| scope.enqueue_layers(&plan, &events[..2])),
            "the number of events is 2, but must be 3",
        );
        let whole = work.transfer().plan(&in_small_chunks(route)).unwrap();
        assert_refused(
            loading.scope(|scope| scope.enqueue_layers(&whole, &events)),
            "planned by_layer",
        );
    }
}

pub fn one_layer_of_a_plan(device: &Device) {
    let pageable = [[Place::Pageable, Place::Device], [Place::Device, Place::Pageable]];
    let others = pageable.map(|places| (places, Route::Staged));
    for (places, route) in
        each_link_and_route().chain(others).chain([([Place::Pinned; 2], Route::Cpu)])
    {
        let [src, dst] = pools(device, places, Shape { blocks: 256, ..SMALL });
        // Slots that travel in the launch, and so many that their tables are uploaded.
        for count in [5, 600] {
            let ids = [7, 11].map(|step| Vec::from_iter((0..count).map(|at| at * step % 601)));
            let all = Move { layers: [1..3, 0..2], ..Move::tokens(&src, &dst, &ids[0], &ids[1]) };
            let plan = all.transfer().by_layer().plan(&via(route).staging_bytes(1 << 14)).unwrap();
            for layer in [1, 0] {
                let part = plan.layer(layer).unwrap();
                assert_eq!((part.bytes() * 2, part.layers()), (plan.bytes(), None));
                let alone =
                    Move { layers: [layer + 1..layer + 2, layer..layer + 1], ..all.clone() };
                alone
                    .trial()
                    .verify(|| part.run())
                    .unwrap_or_else(|error| panic!("{error}: {plan}"));
                assert_refused(part.layer(0), "planned by_layer");
            }
            assert_refused(plan.layer(2), "the layer is 2, but must be from 0 to 1");
        }
    }
}

/// SGLang offloads so, and a kernel would hold SMs for as long as the link is busy.
pub fn consecutive_host_slots_are_staged(device: &Device) {
    let shape =
        Shape { blocks: 4096, layers: 4, kv: 2, tokens: 1, heads: 2, dim: 128, element_bytes: 2 };
    let src = pool(device, Place::Pinned, shape, order::SGLANG_PAGE_FIRST);
    let dst = pool(device, Place::Device, shape, order::SGLANG_PER_LAYER);
    let to = Vec::from_iter((0..4096).map(|slot| slot * 7 % 4096));
    let table = upload(device, &to);
    let rotated = Vec::from_iter((0..4096).map(|slot| (slot + 2048) % 4096));
    for (from, is_staged) in [(&rotated, true), (&to, false)] {
        let work = Move::tokens(&src, &dst, from, &to);
        let ids = [Ids::from(from), Ids::on_device_i64(&table)];
        let plan = work.transfer_with(ids).plan(&Options::new()).unwrap();
        assert_eq!(plan.route() == Route::Staged, is_staged, "{plan}");
        work.trial().verify(|| plan.run()).unwrap();
    }
}

pub fn ids_in_flight(device: &Device) {
    let stream = device.stream().unwrap();
    // Ids by value, and in leased tables.
    for ((places, route), per_call) in
        each_link_and_route().flat_map(|case| [(case, 2), (case, 1000)])
    {
        let [src, dst] = pools(device, places, Shape::mla(2 * per_call, 1, 1, 48));
        let ids: Vec<_> = (0..2 * per_call as i64)
            .map(|id| if per_call == 2 { id } else { id * 7 % 2000 })
            .collect();
        let plan = |ids: &[i64]| Move::blocks(&src, &dst, ids, ids).transfer().plan(&via(route));
        drop([plan(&ids[..per_call]), plan(&ids[per_call..])]);
        let submit = || {
            stream.scope(|scope| {
                // So many DMAs could fill the stalled stream's queue.
                let stall = (per_call == 2 || route == Route::Kernel).then(|| Stall::new(&stream));
                ids.chunks(per_call).try_for_each(|call| scope.enqueue(&plan(call)?).map(drop))?;
                stall.into_iter().for_each(Stall::release);
                Ok(())
            })
        };
        Move::blocks(&src, &dst, &ids, &ids).trial().verify(submit).unwrap();
    }
}

pub fn follows_its_stream(device: &Device) {
    for (stream, route) in [device.stream().unwrap(), device.legacy_stream().unwrap()]
        .iter()
        .flat_map(|stream| ROUTES.map(|route| (stream, route)))
    {
        let ([first, gpu], [_, last]) =
            (pools(device, LINK[0], SMALL), pools(device, LINK[1], SMALL));
        let moves = [
            Move::blocks(&first, &gpu, &[1, 6, 2], &[5, 0, 3]),
            Move::blocks(&gpu, &last, &[5, 0, 3], &[7, 1, 4]),
        ];
        let plans =
            moves.each_ref().map(|each| each.transfer().plan(&in_small_chunks(route)).unwrap());
        let there_and_back = || {
            stream.scope(|scope| plans.iter().try_for_each(|plan| scope.enqueue(plan).map(drop)))
        };
        Move::blocks(&first, &last, &[1, 6, 2], &[7, 1, 4]).trial().verify(there_and_back).unwrap();
    }
}

pub fn capture(device: &Device) {
    let stream = device.stream().unwrap();
    for (places, route) in each_link_and_route() {
        let [src, dst] = pools(device, places, SMALL);
        let work = Move::blocks(&src, &dst, &[1, 6, 2], &[5, 0, 3]);
        let graph =
            Graph::capture(device, [&work.transfer().plan(&in_small_chunks(route)).unwrap()])
                .unwrap();
        dst.specimen().check(src.specimen(), &[]).unwrap();
        device.release_scratch().unwrap();
        for _ in 0..2 {
            work.trial().verify(|| stream.scope(|scope| scope.replay(&graph))).unwrap();
        }
    }
}

pub fn ids_change_between_replays(device: &Device) {
    let (stream, [src, dst]) = (device.stream().unwrap(), pools(device, LINK[1], SMALL));
    let tables = [(); 2].map(|()| upload(device, &[0i64; 3]));
    let plan = Move::blocks(&src, &dst, &[], &[])
        .transfer_with(tables.each_ref().map(Ids::on_device_i64))
        .plan(&Options::new())
        .unwrap();
    let graph = Graph::capture(device, [&plan]).unwrap();
    for (from, to, bad) in [
        ([1, 6, 2], [5, 0, 3], None),
        ([7, 8, 0], [1, 2, 4], Some((Side::Source, 1, 8))),
        ([3, 4, 5], [0, 1, 2], None),
        ([3, 4, 5], [0, 1, 1 << 32], Some((Side::Destination, 2, 1 << 32))),
        ([-1, 4, 5], [0, 1, 2], Some((Side::Source, 0, -1))),
    ] {
        device.write(&tables[0], bytemuck::bytes_of(&from)).unwrap();
        device.write(&tables[1], bytemuck::bytes_of(&to)).unwrap();
        let [from, to] = [from, to].map(|ids: [i64; 3]| ids.map(|id| if id < 8 { id } else { -1 }));
        let trial = Move::blocks(&src, &dst, &from, &to).trial();
        let ways: [&dyn Fn() -> kvferry::Result<()>; 3] =
            [&|| stream.scope(|scope| scope.replay(&graph)), &|| plan.run().map(drop), &|| {
                // SAFETY: the memory outlives the wait.
                unsafe { graph.enqueue(&stream) }
                    .and(stream.synchronize())
                    .and_then(|()| graph.check_ids())
            }];
        for way in ways {
            let reported = match trial.verify(|| Ok(way())).unwrap() {
                Err(Error::SkippedId { side, position, value, limit: 8, .. }) => {
                    Some((side, position, value))
                }
                outcome => outcome.map(|()| None).unwrap(),
            };
            assert_eq!((reported, plan.check_ids()), (bad, Ok(())));
        }
    }
}

pub fn two_threads_on_two_streams(device: &Device) {
    std::thread::scope(|threads| {
        for first in [0, 4] {
            threads.spawn(move || {
                let stream = device.stream().unwrap();
                for (places, route) in each_link_and_route() {
                    let [src, dst] = pools(device, places, SMALL);
                    let work = Move::blocks(&src, &dst, &[first + 3, first, first + 1], &[2, 7, 4]);
                    let plan = work.transfer().plan(&in_small_chunks(route)).unwrap();
                    for _ in 0..10 {
                        work.trial().verify(|| stream.scope(|scope| scope.enqueue(&plan))).unwrap();
                    }
                }
            });
        }
    });
}
