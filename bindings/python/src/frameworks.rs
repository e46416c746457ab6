//! Calls into the package's Python modules, which know PyTorch, CuPy and NumPy.

use pyo3::call::PyCallArgs;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;

/// A module, and a function or a class in it.
pub struct Helper(&'static str, &'static str, PyOnceLock<Py<PyAny>>);

const fn helper(module: &'static str, name: &'static str) -> Helper {
    Helper(module, name, PyOnceLock::new())
}

pub static EXPORT: Helper = helper("kvferry._frameworks", "export");
pub static EMPTY: Helper = helper("kvferry._frameworks", "empty");
pub static TABLE: Helper = helper("kvferry._frameworks", "table");
pub static ORDER: Helper = helper("kvferry._frameworks", "order");
pub static TYPE_NAME: Helper = helper("kvferry._frameworks", "type_name");
pub static HOST_BYTES: Helper = helper("kvferry._frameworks", "host_bytes");
pub static STREAM_HANDLE: Helper = helper("kvferry._streams", "handle");
pub static GPU_OF_STREAM: Helper = helper("kvferry._streams", "gpu_of");
pub static STREAM_TO_LEND_TO: Helper = helper("kvferry._lifetimes", "stream_to_lend_to");
pub static MARK_WRITTEN: Helper = helper("kvferry._lifetimes", "mark_written");
pub static WATCHED: Helper = helper("kvferry._lifetimes", "Watched");

impl Helper {
    pub fn call<'py>(
        &self,
        py: Python<'py>,
        arguments: impl PyCallArgs<'py>,
    ) -> PyResult<Bound<'py, PyAny>> {
        self.2.import(py, self.0, self.1)?.call1(arguments)
    }
}

/// The module of this name if it has been imported, or None.
// Python code must not read `sys.modules`: torch.compile would walk all of it, and fail if another
// thread imports meanwhile.
#[pyfunction]
pub fn imported<'py>(name: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
    static MODULES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    let entry = MODULES.import(name.py(), "sys", "modules")?.get_item(name)?;
    // A program blocks an import by setting its entry to None.
    Ok(entry.filter(|module| !module.is_none()))
}
