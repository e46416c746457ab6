//! The arguments of a computation, by name. The package's Python functions document them.

use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::errors::wrong_type;

#[derive(FromPyObject)]
pub struct Keywords<'py>(Bound<'py, PyDict>);

impl<'py> Keywords<'py> {
    pub fn required(&self, name: &str) -> PyResult<Bound<'py, PyAny>> {
        self.0.as_any().get_item(name)
    }

    /// An argument that is missing counts as None.
    pub fn optional(&self, name: &str) -> PyResult<Option<Bound<'py, PyAny>>> {
        Ok(self.0.get_item(name)?.filter(|value| !value.is_none()))
    }

    /// An argument that must be None or what `expected` says.
    pub fn typed<T: FromPyObjectOwned<'py>>(
        &self,
        name: &str,
        expected: &str,
    ) -> PyResult<Option<T>> {
        let extract = |value: Bound<'py, PyAny>| {
            value.extract().map_err(|_| wrong_type(name, &value, expected))
        };
        self.optional(name)?.map(extract).transpose()
    }

    pub fn flag(&self, name: &str) -> PyResult<bool> {
        Ok(self.typed(name, "a bool")?.unwrap_or(false))
    }
}
