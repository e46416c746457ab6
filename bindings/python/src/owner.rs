//! What keeps the memory of a pool, or of its ids, valid.

use std::sync::OnceLock;

use pyo3::prelude::*;

use crate::array::Array;
use crate::guard::Guard;
use crate::held::Held;
use crate::producers::Producers;
use crate::queue::Queue;

pub struct Owner {
    _memory: Box<dyn Send + Sync>,
    arrays: Arrays,
    pub producers: Producers,
    /// The first process and GPU that queued work on it.
    user: OnceLock<(u32, usize)>,
}

enum Arrays {
    None,
    Guarded(Guard),
    /// Used in the call that gave it, so that it has no time to move.
    Passing {
        array: Held,
        can_be_lent: bool,
        stays_in_graphs: bool,
    },
}

impl Owner {
    /// `exported` keeps `arrays` alive. Each has a name for errors.
    pub fn of_arrays(
        py: Python,
        exported: Vec<Array>,
        arrays: Vec<(String, Bound<PyAny>)>,
        is_pool: bool,
    ) -> PyResult<Self> {
        Ok(Self {
            arrays: Arrays::Guarded(Guard::new(py, arrays, is_pool)?),
            producers: exported.iter().map(|array| &array.producers).collect(),
            ..Self::of(exported)
        })
    }

    /// For an array that only the call in hand will queue work on. A graph must be free to reuse
    /// its activations, but keeps what `stays_in_graphs`.
    pub fn for_one_call(exported: Array, array: &Bound<PyAny>, stays_in_graphs: bool) -> Self {
        Self {
            arrays: Arrays::Passing {
                array: Held::new(array.clone()),
                can_be_lent: exported.can_be_lent,
                stays_in_graphs,
            },
            producers: exported.producers.clone(),
            ..Self::of(exported)
        }
    }

    /// For memory that nothing can take away.
    pub fn of(memory: impl Send + Sync + 'static) -> Self {
        let (producers, user) = Default::default();
        Self { _memory: Box::new(memory), arrays: Arrays::None, producers, user }
    }

    fn guard(&self) -> Option<&Guard> {
        if let Arrays::Guarded(guard) = &self.arrays { Some(guard) } else { None }
    }

    /// Fails if an array no longer has the memory that it had.
    pub fn check(&self, py: Python) -> PyResult<()> {
        self.guard().map_or(Ok(()), |guard| guard.check(py))
    }

    /// Returns whether it must be held until the work that is about to go on `queue` is done.
    pub fn prepare<'py>(&self, py: Python<'py>, queue: &Queue<'_, 'py>) -> PyResult<bool> {
        if !matches!(self.arrays, Arrays::Passing { .. }) {
            self.user.get_or_init(|| (std::process::id(), queue.gpu));
        }
        let is_lent = match &self.arrays {
            // Its arrays may lie on another GPU than the stream.
            _ if !queue.peers.is_empty() => false,
            Arrays::Guarded(guard) => guard.lend(py, queue)?,
            Arrays::Passing { array, can_be_lent, stays_in_graphs } => {
                *can_be_lent
                    && !(queue.is_capturing && *stays_in_graphs)
                    && queue.lend(array.bind(py))?
            }
            Arrays::None => false,
        };
        Ok(!is_lent)
    }

    pub fn mark_written(&self, py: Python) -> PyResult<()> {
        self.guard().map_or(Ok(()), |guard| guard.mark_written(py))
    }

    /// A GPU whose work on this memory may still be in flight. A forked child has none.
    pub fn used_by(&self) -> Option<usize> {
        self.user.get().filter(|(process, _)| *process == std::process::id()).map(|&(_, gpu)| gpu)
    }
}
