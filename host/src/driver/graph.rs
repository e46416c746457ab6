//! Stream capture, and keeping things alive for as long as a graph can use them.

use std::ffi::c_void;
use std::ptr::null_mut;

use parking_lot::Mutex;

use super::api::{self, Handle};
use super::{Context, Stream, drop_beside_capture};
use crate::Result;

const THREAD_LOCAL_CAPTURE: u32 = 1;
const NO_DESTRUCTOR_SYNC: u32 = 1;

type Resource = Box<dyn Send>;

/// What graphs have let go of. It cannot be dropped there and then: the driver's callback must
/// not call CUDA.
static RETIRED: Mutex<Vec<Resource>> = Mutex::new(Vec::new());

unsafe extern "C" fn retire(resource: *mut c_void) {
    // SAFETY: `give_to_graph` boxed it, and the driver calls this once.
    RETIRED.lock().push(*unsafe { Box::from_raw(resource.cast::<Resource>()) });
}

pub fn release_retired() {
    let retired = std::mem::take(&mut *RETIRED.lock());
    drop_beside_capture(retired);
}

impl Stream {
    /// The graph being captured, if any.
    fn captured_graph(&self) -> Result<Option<Handle>> {
        if self.is_legacy() {
            return Ok(None);
        }
        let (mut status, mut graph) = (0, 0);
        // SAFETY: the stream is alive, and each pointer is to a local or may be null.
        self.context.with(|| unsafe {
            api::cuStreamGetCaptureInfo_v2(
                self.raw,
                &mut status,
                null_mut(),
                &mut graph,
                null_mut(),
                null_mut(),
            )
        })?;
        Ok((status != 0).then_some(graph))
    }

    /// Whether its work is being captured in a graph rather than run.
    pub fn is_capturing(&self) -> Result<bool> {
        Ok(self.captured_graph()?.is_some())
    }

    /// Gives `resource` to the graph being captured and to everything made from that graph.
    pub(crate) fn give_to_graph(&self, resource: impl Send + 'static) -> Result<()> {
        let Some(graph) = self.captured_graph()? else { return Ok(()) };
        self.context.with(|| {
            let data = Box::into_raw(Box::new(Box::new(resource) as Resource)).cast();
            let mut object = 0;
            // SAFETY: `retire` takes the box back exactly once: from the driver if the object
            // was made, else from here.
            unsafe {
                let created =
                    api::cuUserObjectCreate(&mut object, data, retire, 1, NO_DESTRUCTOR_SYNC);
                created.inspect_err(|_| retire(data))?;
                let retained = api::cuGraphRetainUserObject(graph, object, 1, 0);
                retained.and(api::cuUserObjectRelease(object, 1))
            }
        })
    }
}

/// An instantiated graph.
#[derive(Debug)]
pub struct Executable {
    pub context: Context,
    raw: Handle,
}

impl Executable {
    /// Captures what `record` puts on a private stream.
    pub fn capture(context: Context, record: impl FnOnce(&Stream) -> Result<()>) -> Result<Self> {
        let stream = Stream::new(context)?;
        context.beside_capture(|| {
            let (mut graph, mut raw) = (0, 0);
            // SAFETY: the stream is private, the pointers are to locals, and the graph is
            // destroyed once, after its last use.
            unsafe {
                api::cuStreamBeginCapture_v2(stream.raw, THREAD_LOCAL_CAPTURE)?;
                let recorded = record(&stream).and(api::cuStreamEndCapture(stream.raw, &mut graph));
                let made =
                    recorded.and_then(|()| api::cuGraphInstantiateWithFlags(&mut raw, graph, 0));
                if graph != 0 {
                    let _ = api::cuGraphDestroy(graph);
                }
                made.map(|()| Self { context, raw })
            }
        })
    }

    /// Queues what `record` puts on a private stream as one graph. The driver does a copy or a fill
    /// within the GPU with a kernel, which would do the harm that a [`Node`](super::Node) avoids.
    ///
    /// # Safety
    /// The memory that the work touches is valid until it is done.
    pub unsafe fn run_once(
        stream: &Stream,
        record: impl FnOnce(&Stream) -> Result<()>,
    ) -> Result<()> {
        // SAFETY: the same contract.
        unsafe { Self::capture(stream.context, record)?.launch(stream) }
    }

    /// # Safety
    /// The memory that the graph touches is valid until the launch is done.
    pub unsafe fn launch(&self, stream: &Stream) -> Result<()> {
        // SAFETY: both handles are alive, and the caller vouches for the memory.
        self.context.with(|| unsafe { api::cuGraphLaunch(self.raw, stream.raw) })
    }
}

impl Drop for Executable {
    fn drop(&mut self) {
        // SAFETY: this is the only owner, and the driver lets a launch in flight finish.
        let _ = self.context.insist(|| unsafe { api::cuGraphExecDestroy(self.raw) });
    }
}
