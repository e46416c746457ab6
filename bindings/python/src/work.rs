//! `kvferry.Work`.

use std::ops::Range;
use std::time::{Duration, Instant};

use kvferry::Stream;
use pyo3::prelude::*;

use crate::Object;
use crate::errors::raise;
use crate::plan::{COMPILED_WRITES, index_of_layer};
use crate::producers::Producers;
use crate::queue::Queue;
use crate::transfer::gpu_for;

/// How long a wait goes without looking for Ctrl-C.
const SIGNAL_PERIOD: Duration = Duration::from_millis(50);

/// A transfer that has been queued. Printing it says which route it takes, and why.
///
/// `wait`, `done` and `elapsed` raise a fault that it met, such as a bad id on the GPU or a damaged
/// block. If nobody asks, the next call on one of its pools raises that instead of doing anything.
#[pyclass(frozen, module = "kvferry")]
pub struct Work {
    pub work: kvferry::Work,
    /// The destination's layers, if it goes layer by layer.
    pub layers: Option<Range<usize>>,
    pub gpu: Option<usize>,
    /// The other GPUs whose memory it uses.
    pub peers: Vec<usize>,
    pub producers: Producers,
}

#[pymethods]
impl Work {
    /// The route that it took; never "auto".
    #[getter]
    fn route(&self) -> String {
        self.work.route().to_string()
    }

    /// The bytes that it moves.
    #[getter]
    fn nbytes(&self) -> u64 {
        self.work.bytes()
    }

    /// Waits until it is done.
    pub fn wait(&self, py: Python) -> PyResult<()> {
        // The driver's own wait would be deaf to Ctrl-C.
        let poll = || {
            let start = Instant::now();
            while !self.work.is_done()? {
                if start.elapsed() > SIGNAL_PERIOD {
                    return Ok(false);
                }
                std::thread::yield_now();
            }
            Ok(true)
        };
        while !py.detach(poll).map_err(raise)? {
            py.check_signals()?;
        }
        Ok(())
    }

    /// Whether it is done. It does not wait.
    fn done(&self) -> PyResult<bool> {
        self.work.is_done().map_err(raise)
    }

    /// Waits until it is done, and gives the seconds from when its stream reached it. The transfer
    /// must have been made with `timed=True`.
    fn elapsed(&self, py: Python) -> PyResult<f64> {
        self.wait(py)?;
        Ok(self.work.elapsed().map_err(raise)?.as_secs_f64())
    }

    /// Holds `stream`, by default the current one, back until `layer` of the destination has
    /// arrived. The host does not wait. The transfer must have been made with `by_layer=True`.
    #[pyo3(signature = (layer, stream=None))]
    fn wait_layer<'py>(
        &self,
        layer: Object<'_, 'py>,
        stream: Option<Object<'_, 'py>>,
    ) -> PyResult<()> {
        let index = index_of_layer(self.layers.clone(), layer)?;
        self.hold_back(layer.py(), stream, |stream| self.work.wait_layer(index, stream))
    }

    /// Holds `stream`, by default the current one, back until it is done. The host does not wait.
    #[pyo3(signature = (stream=None))]
    fn block_stream<'py>(&self, py: Python<'py>, stream: Option<Object<'_, 'py>>) -> PyResult<()> {
        self.hold_back(py, stream, |stream| self.work.block_stream(stream))
    }

    /// Raises a fault that it has met so far or, if it was captured, that a replay has met.
    fn check_ids(&self) -> PyResult<()> {
        self.work.check_ids().map_err(raise)
    }

    fn _log_as_compiled(&self) {
        self.work.add_to(&COMPILED_WRITES);
    }

    fn __repr__(&self) -> String {
        self.work.to_string()
    }
}

impl Work {
    fn hold_back<'py>(
        &self,
        py: Python<'py>,
        stream: Option<Object<'_, 'py>>,
        hold: impl Fn(&Stream) -> kvferry::Result<()>,
    ) -> PyResult<()> {
        let Some(gpu) = self.gpu else { return Ok(()) };
        let gpu =
            if stream.is_some() && !self.peers.is_empty() { gpu_for(py, stream)? } else { gpu };
        let peers = self.peers.iter().copied().filter(|_| stream.is_none());
        let queue = Queue::new(py, gpu, stream, &self.producers)?;
        let queue = queue.with_peers(py, peers, &self.producers)?;
        let others = queue.others().filter(|_| stream.is_none());
        others.chain([&queue.stream]).try_for_each(hold).map_err(raise)
    }
}
