//! `kvferry._native`. Doc comments on what it exports become Python's docstrings.

mod array;
mod attention;
mod conv;
mod errors;
mod frameworks;
mod ids;
mod pool;
mod queue;
mod tensor;
mod transfer;

/// An argument that is converted by hand, so that an error can name it.
type Object<'a, 'py> = &'a pyo3::Bound<'py, pyo3::PyAny>;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use super::transfer::{Work, reshard_heads, transfer, transfer_tokens};
    #[pymodule_export]
    use super::{attention::attention, conv::conv2d, pool::Pool};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
