//! The tested GPU beside GPU 0.

use std::fmt::Debug;

use kvferry::{
    Attention, AttentionShape, Conv2d, ConvShape, Device, Element, Graph, Ids, Layout, Options,
    Pool, Result, Tokens, order, transfer,
};

use crate::support::pools::{SMALL, pool};
use crate::support::{Arena, Place, assert_refused, routes, via};

#[track_caller]
fn assert_on_gpu_0<T: Debug>(result: Result<T>, what: &str) {
    let expected = crate::tested_gpu();
    assert_refused(result, &format!("{what} belongs to GPU 0, but must belong to GPU {expected}"));
}

pub fn memory_of_the_other(device: &Device) {
    let (other, options) = (Device::open(0).unwrap(), Options::new());
    let [arena, foreign] =
        [device, &other].map(|device| Arena::new(device, Place::Device, 1 << 16));
    let (ours, theirs) = (arena.memory(), foreign.memory());

    let layers = Layout::new(SMALL, order::VLLM_NHD).unwrap();
    assert_on_gpu_0(Pool::new(device, layers, [ours, ours, theirs]), "part 2 of the pool");
    let specimens =
        [device, &other].map(|device| pool(device, Place::Device, SMALL, order::VLLM_NHD));
    let [here, there] = specimens.each_ref().map(|specimen| specimen.pool().unwrap());
    let within_theirs = transfer(&there, &there, [0], [1]).on(device);
    assert_on_gpu_0(within_theirs.plan(&options), "the source pool");
    let ids = Ids::on_device_i32(theirs.slice(..4).unwrap());
    assert_on_gpu_0(
        transfer(&here, &here, ids, [0]).plan(&options),
        "the table of source block ids",
    );

    let (out, shape) = (
        arena.at(1 << 15, 1 << 15),
        AttentionShape { batch: 1, heads: 1, kv_heads: 1, queries: 8, keys: 8, dim: 64 },
    );
    let [q, k, v, o] = [ours, theirs, ours, out].map(Tokens::padded);
    assert_on_gpu_0(Attention::new(shape, Element::F16, q, k, v, o).plan(device), "K");
    let shape = ConvShape::new([1, 4, 4, 8], [8, 1, 1, 8]);
    assert_on_gpu_0(Conv2d::new(shape, Element::F16, theirs, ours, out).plan(device), "the input");
    [arena, foreign].iter().for_each(Arena::assert_untouched);
}

pub fn streams_and_events_of_the_other(device: &Device) {
    let other = Device::open(0).unwrap();
    let [ours, theirs] = [device, &other].map(|device| device.stream().unwrap());
    let [own_event, event] = [device, &other].map(|device| device.timed_event().unwrap());
    assert_on_gpu_0(ours.record(&event), "the event");
    assert_on_gpu_0(own_event.since(&event), "the start event");

    let specimens =
        [Place::Device, Place::Pinned].map(|place| pool(device, place, SMALL, order::VLLM_NHD));
    let [src, dst] = specimens.each_ref().map(|specimen| specimen.pool().unwrap());
    let plan =
        transfer(&src, &dst, [0], [1]).layers(0..1).by_layer().plan(&Options::new()).unwrap();
    let graph = Graph::capture(device, [&plan]).unwrap();
    assert_on_gpu_0(theirs.scope(|scope| scope.enqueue(&plan)), "the stream");
    assert_on_gpu_0(theirs.scope(|scope| scope.replay(&graph)), "the stream");
    assert_on_gpu_0(Graph::capture(&other, [&plan]), "the stream");
    assert_on_gpu_0(ours.scope(|scope| scope.enqueue_layers(&plan, &[event])), "an event");
    specimens[1].specimen().check(specimens[0].specimen(), &[]).unwrap();
}

pub fn host_memory_serves_both(device: &Device) {
    let other = Device::open(0).unwrap();
    let ([ours, theirs], event) =
        ([device, &other].map(|device| device.stream().unwrap()), other.event().unwrap());
    for place in [Place::Pinned, Place::Registered] {
        for route in routes(device, [place, Place::Device]) {
            let [src, host, dst] =
                [(&other, Place::Device), (&other, place), (device, Place::Device)]
                    .map(|(device, place)| Arena::new(device, place, 5000));
            let out = other.plan_copy([(src.memory(), host.memory())], &via(route)).unwrap();
            let back = device.plan_copy([(host.memory(), dst.memory())], &via(route)).unwrap();
            let relay = theirs.scope(|scope| {
                scope.enqueue(&out)?;
                theirs.record(&event).and(ours.wait(&event))?;
                ours.scope(|scope| scope.enqueue(&back))
            });
            dst.assert_holds(&src.initial, (relay.unwrap(), place));
        }
    }
}
