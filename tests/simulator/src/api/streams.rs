//! Streams, events, capture and graphs.

use std::sync::Arc;

use super::{machine, machine_outside_capture};
use crate::capture::MODE;
use crate::codes::*;
use crate::graph::{Graph, UserObject};
use crate::machine::Handle;

export! {
    fn cuStreamCreateWithPriority(stream: &mut Handle, _: u32, _: i32) { *stream = machine()?.create() }
    fn cuStreamDestroy_v2(stream: Handle) { machine()?.destroy(stream) }
    fn cuStreamWaitEvent(stream: Handle, event: Handle, _: u32) { machine()?.wait(stream, event)? }

    fn cuStreamSynchronize(stream: Handle) {
        let mut machine = machine_outside_capture()?;
        machine.resolve(stream).and_then(|stream| machine.finish(stream))?
    }

    fn cuEventCreate(event: &mut Handle, _: u32) { *event = machine()?.create() }
    fn cuEventDestroy_v2(event: Handle) { machine()?.destroy(event) }
    fn cuEventRecord(event: Handle, stream: Handle) { machine()?.record(event, stream)? }
    fn cuEventQuery(event: Handle) { require(machine()?.is_done(event)?, NOT_READY)? }
    fn cuEventSynchronize(event: Handle) { machine()?.finish_event(event)? }

    fn cuEventElapsedTime(milliseconds: &mut f32, start: Handle, end: Handle) {
        let machine = machine()?;
        machine.check_owns(start).and(machine.check_owns(end))?;
        // Simulated time means nothing, so all work takes one millisecond.
        *milliseconds = 1.0
    }

    fn cuThreadExchangeStreamCaptureMode(mode: &mut u32) { *mode = MODE.replace(*mode) }

    fn cuStreamBeginCapture_v2(stream: Handle, mode: u32) {
        require(stream > 1, CAPTURE_UNSUPPORTED)?;
        let mut machine = machine()?;
        machine.resolve(stream).and_then(|stream| machine.begin_capture(stream, mode))?
    }

    fn cuStreamEndCapture(stream: Handle, graph: &mut Handle) {
        let mut machine = machine()?;
        *graph = machine.resolve(stream).and_then(|stream| machine.end_capture(stream))?
    }

    fn cuStreamGetCaptureInfo_v2(
        stream: Handle, status: &mut u32, _: usize, graph: &mut Handle, _: usize, _: usize,
    ) {
        let mut machine = machine()?;
        (*status, *graph) = match machine.resolve(stream).map(|stream| machine.capture_of(stream))? {
            None => (0, 0),
            Some(id) if machine.captures[&id].is_invalid => (2, 0),
            Some(id) => (1, id),
        }
    }

    fn cuGraphCreate(graph: &mut Handle, _: u32) {
        let machine = &mut *machine()?;
        *graph = machine.new_handle();
        machine.graphs.insert(*graph, Graph { gpu: machine.gpu, ..Graph::default() })
    }

    fn cuGraphInstantiateWithFlags(executable: &mut Handle, graph: Handle, _: u64) {
        let mut machine = machine()?;
        let copy = machine.graphs[&graph].clone();
        *executable = machine.new_handle();
        machine.graphs.insert(*executable, copy)
    }

    fn cuGraphLaunch(executable: Handle, stream: Handle) { machine()?.launch(executable, stream)? }
    fn cuGraphDestroy(graph: Handle) { machine()?.graphs.remove(&graph).ok_or(INVALID_VALUE)? }

    fn cuGraphExecDestroy(graph: Handle) {
        let mut machine = machine()?;
        machine.check_capture_mode()?;
        machine.graphs.remove(&graph).ok_or(INVALID_VALUE)?
    }

    fn cuUserObjectCreate(object: &mut Handle, data: usize, destroy: unsafe extern "C" fn(usize), _: u32, _: u32) {
        let mut machine = machine()?;
        *object = machine.new_handle();
        machine.objects.insert(*object, Arc::new(UserObject(data, destroy)))
    }

    fn cuUserObjectRelease(object: Handle, _: u32) { machine()?.objects.remove(&object).ok_or(INVALID_VALUE)? }

    fn cuGraphRetainUserObject(graph: Handle, object: Handle, _: u32, _: u32) {
        let mut machine = machine()?;
        let object = machine.objects[&object].clone();
        machine.graphs.get_mut(&graph).ok_or(INVALID_VALUE)?.objects.push(object)
    }
}
