//! The arguments of a computation, by name. The package's Python functions document them.

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::PyDict;

use crate::errors::wrong_type;

/// Those that are not None. Most are, so looking through these is faster than hashing each name.
pub struct Keywords<'py> {
    py: Python<'py>,
    given: Vec<(PyBackedStr, Bound<'py, PyAny>)>,
}

impl<'py> Keywords<'py> {
    pub fn new(all: &Bound<'py, PyDict>) -> PyResult<Self> {
        let mut given = Vec::with_capacity(all.len());
        for (name, value) in all.iter().filter(|(_, value)| !value.is_none()) {
            given.push((name.extract()?, value));
        }
        Ok(Self { py: all.py(), given })
    }

    /// What it is converted to must refuse None.
    pub fn required(&self, name: &str) -> Bound<'py, PyAny> {
        self.optional(name).unwrap_or_else(|| self.py.None().into_bound(self.py))
    }

    pub fn optional(&self, name: &str) -> Option<Bound<'py, PyAny>> {
        self.given.iter().find(|(own, _)| **own == *name).map(|(_, value)| value.clone())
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
        self.optional(name).map(extract).transpose()
    }

    pub fn flag(&self, name: &str) -> PyResult<bool> {
        Ok(self.typed(name, "a bool")?.unwrap_or(false))
    }
}
