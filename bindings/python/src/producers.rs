//! The libraries whose queued work may still be producing some arrays.

use std::sync::Arc;

use pyo3::prelude::*;

use crate::held::Held;

#[derive(Clone, Default)]
pub struct Producers {
    pub has_torch: bool,
    pub has_cupy: bool,
    /// GPU arrays of other libraries, whose streams only DLPack can reach. Each has its GPU.
    pub others: Vec<(usize, Arc<Held>)>,
}

impl Producers {
    /// `library` is the name of the one that exported `array`.
    pub fn of(library: &str, array: &Bound<PyAny>, gpu: Option<usize>) -> Self {
        let (has_torch, has_cupy) = (library == "torch", library == "cupy");
        let gpu = gpu.filter(|_| !has_torch && !has_cupy);
        let others = Vec::from_iter(gpu.map(|gpu| (gpu, Arc::new(Held::new(array.clone())))));
        Self { has_torch, has_cupy, others }
    }
}

impl<'a> FromIterator<&'a Producers> for Producers {
    fn from_iter<I: IntoIterator<Item = &'a Self>>(each: I) -> Self {
        let mut all = Self::default();
        for Self { has_torch, has_cupy, others } in each {
            all.has_torch |= has_torch;
            all.has_cupy |= has_cupy;
            all.others.extend_from_slice(others);
        }
        all
    }
}
