//! `kvferry._native`. Doc comments on what it exports become Python's docstrings.

mod array;
mod attention;
mod buffer;
mod conv;
mod errors;
mod files;
mod frameworks;
mod guard;
mod held;
mod ids;
mod keywords;
mod listing;
mod owner;
mod plan;
mod pool;
mod producers;
mod queue;
mod raw;
mod raw_pool;
mod scratch;
mod tensor;
mod torch;
mod transfer;
mod wire;
mod work;
mod write;

/// An argument that is converted by hand, so that an error can name it.
type Object<'a, 'py> = &'a pyo3::Bound<'py, pyo3::PyAny>;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use super::transfer::{plan, plan_tokens, reshard_heads, transfer, transfer_tokens};
    #[pymodule_export]
    use super::{
        attention::attention, buffer::Buffer, conv::conv2d, files::load, files::save,
        frameworks::imported, held::stop_releasing, pool::Pool, raw::copy_raw,
        scratch::load_kernels, scratch::release_scratch, scratch::reserve_staging,
        scratch::set_staging_bytes, write::write,
    };
    #[pymodule_export]
    use super::{plan::Plan, wire::Wire, work::Work};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    #[pymodule_export]
    const BLOCK_FORMAT: u32 = kvferry::BLOCK_FORMAT;
}
