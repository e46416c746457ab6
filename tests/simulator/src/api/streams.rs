//! Streams, events, capture and graphs.

use std::sync::Arc;

use super::{CAPTURE_UNSUPPORTED, INVALID_VALUE, machine, require};
use crate::streams::{Handle, UserObject};

const NOT_READY: i32 = 600;
const CAPTURE_ISOLATION: i32 = 905;

export! {
    fn cuStreamCreateWithPriority(stream: &mut Handle, _: u32, _: i32) { *stream = machine()?.create() }
    fn cuStreamDestroy_v2(stream: Handle) { machine()?.destroy(stream) }

    fn cuStreamSynchronize(stream: Handle) {
        let mut machine = machine()?;
        require(machine.capture_of(stream).is_none(), CAPTURE_UNSUPPORTED)?;
        machine.finish(stream)
    }

    fn cuStreamWaitEvent(stream: Handle, event: Handle, _: u32) {
        require(machine()?.wait(stream, event), CAPTURE_ISOLATION)?
    }

    fn cuEventCreate(event: &mut Handle, _: u32) { *event = machine()?.create() }
    fn cuEventDestroy_v2(event: Handle) { machine()?.destroy(event) }
    fn cuEventRecord(event: Handle, stream: Handle) { machine()?.record(event, stream) }
    fn cuEventQuery(event: Handle) { require(machine()?.is_done(event), NOT_READY)? }
    fn cuEventSynchronize(event: Handle) { machine()?.finish_event(event) }

    // Simulated time means nothing, so all work takes one millisecond.
    fn cuEventElapsedTime(milliseconds: &mut f32, _: Handle, _: Handle) { *milliseconds = 1.0 }

    fn cuThreadExchangeStreamCaptureMode(mode: &mut u32) { *mode = 0 }
    fn cuStreamBeginCapture_v2(stream: Handle, _: u32) { machine()?.begin_capture(stream) }

    fn cuStreamEndCapture(stream: Handle, graph: &mut Handle) {
        *graph = machine()?.end_capture(stream).ok_or(INVALID_VALUE)?
    }

    fn cuStreamGetCaptureInfo_v2(
        stream: Handle, status: &mut u32, _: usize, graph: &mut Handle, _: usize, _: usize,
    ) {
        let capture = machine()?.capture_of(stream);
        (*status, *graph) = (capture.is_some().into(), capture.unwrap_or(0))
    }

    fn cuGraphInstantiateWithFlags(executable: &mut Handle, graph: Handle, _: u64) {
        let mut machine = machine()?;
        let copy = machine.graphs[&graph].clone();
        *executable = machine.new_handle();
        machine.graphs.insert(*executable, copy)
    }

    fn cuGraphLaunch(executable: Handle, stream: Handle) { machine()?.launch(executable, stream) }
    fn cuGraphDestroy(graph: Handle) { machine()?.graphs.remove(&graph).ok_or(INVALID_VALUE)? }
    fn cuGraphExecDestroy(graph: Handle) { machine()?.graphs.remove(&graph).ok_or(INVALID_VALUE)? }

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
