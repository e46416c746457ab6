//! The caller's stream, and its order among the streams of the arrays' libraries.

use std::cell::OnceCell;

use kvferry::{Device, Plan, Stream};
use pyo3::exceptions::PyRuntimeError;
use pyo3::intern;
use pyo3::prelude::*;

use crate::Object;
use crate::errors::raise;
use crate::frameworks::{ORDER, STREAM_HANDLE, STREAM_TO_LEND_TO};
use crate::producers::Producers;

pub struct Queue<'a, 'py> {
    pub gpu: usize,
    pub stream: Stream,
    /// `None` for the framework's current stream.
    pub given: Option<Object<'a, 'py>>,
    /// Whether that is CuPy's.
    pub is_cupy: bool,
    pub is_capturing: bool,
    /// The current streams of PyTorch and CuPy, if the arrays are of both.
    beside: Vec<Stream>,
    /// The current queues of the other GPUs whose memory the work uses.
    pub peers: Vec<Self>,
    /// PyTorch's object for the stream, or Python's `None`.
    borrower: OnceCell<Bound<'py, PyAny>>,
}

impl<'a, 'py> Queue<'a, 'py> {
    pub fn new(
        py: Python<'py>,
        gpu: usize,
        given: Option<Object<'a, 'py>>,
        producers: &Producers,
    ) -> PyResult<Self> {
        let device = Device::open(gpu).map_err(raise)?;
        let stream = |given: Option<Object>, is_cupy: bool| {
            let handle: usize = STREAM_HANDLE.call(py, (given, gpu, is_cupy))?.extract()?;
            // SAFETY: it is a live stream of this GPU, and is used only during the call.
            unsafe { device.borrow_stream(handle as _) }.map_err(raise)
        };
        let (mut is_cupy, mut beside) = (producers.has_cupy, Vec::new());
        if producers.has_cupy && producers.has_torch {
            beside = vec![stream(None, false)?, stream(None, true)?];
            // Work that missed PyTorch's capture would run once, and never in its graph.
            is_cupy = !beside[0].is_capturing().map_err(raise)?;
        }
        let stream = stream(given, is_cupy)?;
        let is_capturing = stream.is_capturing().map_err(raise)?;
        // A capture can wait for nothing outside it, nor can anything wait for it.
        beside.retain(|other| {
            other.as_raw() != stream.as_raw() && !is_capturing && other.is_capturing() == Ok(false)
        });
        Ok(Self {
            gpu,
            stream,
            given,
            is_cupy,
            is_capturing,
            beside,
            peers: Vec::new(),
            borrower: OnceCell::new(),
        })
    }

    pub fn with_peers(
        mut self,
        py: Python<'py>,
        gpus: impl Iterator<Item = usize>,
        producers: &Producers,
    ) -> PyResult<Self> {
        for gpu in gpus {
            let peer = Self::new(py, gpu, None, producers)?;
            if peer.is_capturing && !self.is_capturing {
                return Err(PyRuntimeError::new_err(format!(
                    "the current stream of GPU {gpu} is being captured, but the work is on GPU {}; plan it with that stream as `stream`",
                    self.gpu
                )));
            }
            self.peers.push(peer);
        }
        Ok(self)
    }

    /// Tells PyTorch that the stream uses a tensor whose memory is PyTorch's own, and returns whether
    /// that keeps the tensor safe.
    pub fn lend(&self, tensor: &Bound<'py, PyAny>) -> PyResult<bool> {
        if self.is_cupy {
            return Ok(false);
        }
        let (py, handle) = (tensor.py(), self.stream.as_raw() as usize);
        let stream = match self.borrower.get() {
            Some(stream) => stream,
            None => {
                let stream = STREAM_TO_LEND_TO.call(py, (self.given, handle, self.gpu))?;
                self.borrower.get_or_init(|| stream)
            }
        };
        if !stream.is_none() {
            tensor.call_method1(intern!(py, "record_stream"), (stream,))?;
        }
        Ok(!stream.is_none())
    }

    /// The current streams, other than its own, on which the arrays are produced and used.
    pub fn others(&self) -> impl Iterator<Item = &Stream> {
        let peers = self.peers.iter().filter(|_| !self.is_capturing);
        self.beside.iter().chain(peers.flat_map(|peer| peer.beside.iter().chain([&peer.stream])))
    }

    /// Lets `enqueue` queue work after what produces its arrays.
    pub fn submit<T: Send>(
        &self,
        py: Python,
        producers: &Producers,
        enqueue: impl FnOnce(&Stream) -> kvferry::Result<T> + Send,
    ) -> PyResult<T> {
        let (stream, others) = (&self.stream, Vec::from_iter(self.others()));
        for (gpu, array) in producers.others.iter().filter(|_| !self.is_capturing) {
            let own = self.peers.iter().find(|peer| peer.gpu == *gpu).unwrap_or(self);
            ORDER.call(py, (array.bind(py), own.stream.as_raw() as usize))?;
        }
        // With no stream given, each library's and each GPU's later work may count on the result.
        let followers = if self.given.is_none() { &others[..] } else { &[] };
        let submit = || {
            others.iter().try_for_each(|other| stream.wait_stream(other))?;
            let value = enqueue(stream)?;
            followers.iter().try_for_each(|other| other.wait_stream(stream)).map(|()| value)
        };
        py.detach(submit).map_err(raise)
    }
}

/// What the library must keep until some work is done, if that is anything.
pub fn boxed(owners: Vec<impl Send + 'static>) -> Option<Box<dyn Send>> {
    (!owners.is_empty()).then(|| Box::new(owners) as _)
}

/// Queues `plan` with no handle, and with no event unless `owner` needs one.
///
/// # Safety
/// As for [`Plan::enqueue`].
pub unsafe fn enqueue(
    plan: &Plan,
    stream: &Stream,
    owner: Option<Box<dyn Send>>,
) -> kvferry::Result<()> {
    // SAFETY: the same contract.
    unsafe {
        if owner.is_some() {
            plan.submit(stream, &[], owner).map(drop)
        } else {
            plan.enqueue(stream).map(drop)
        }
    }
}
