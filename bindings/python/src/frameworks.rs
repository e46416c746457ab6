//! Calls into `kvferry._frameworks`, which knows PyTorch, CuPy and NumPy.

use pyo3::call::PyCallArgs;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

pub struct Helper(&'static str, PyOnceLock<Py<PyAny>>);

pub static EXPORT: Helper = Helper("export", PyOnceLock::new());
pub static STREAM_HANDLE: Helper = Helper("stream_handle", PyOnceLock::new());
pub static EMPTY: Helper = Helper("empty", PyOnceLock::new());
pub static TABLE: Helper = Helper("table", PyOnceLock::new());
pub static IS_CUPY: Helper = Helper("is_cupy", PyOnceLock::new());

impl Helper {
    pub fn call<'py>(
        &self,
        py: Python<'py>,
        arguments: impl PyCallArgs<'py>,
    ) -> PyResult<Bound<'py, PyAny>> {
        self.1.import(py, "kvferry._frameworks", self.0)?.call1(arguments)
    }
}
