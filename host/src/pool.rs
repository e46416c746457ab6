//! A KV cache's memory, described once.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use crate::error::check_equal;
use crate::plan::geometry::Geometry;
use crate::runtime::regions::Residence;
use crate::{Device, Layout, Memory, Result};

/// A [`Layout`] and the memory of its parts, borrowed for `'a`. Cheap to clone.
///
/// Making one asks the driver where each part lies, so keep it for all transfers.
#[derive(Clone)]
pub struct Pool<'a> {
    pub(crate) inner: Arc<Inner>,
    memory: PhantomData<Memory<'a>>,
}

pub(crate) struct Inner {
    pub device: Device,
    pub geometry: Geometry,
    pub residence: Residence,
    pub is_writable: bool,
    layout: Layout,
}

impl<'a> Pool<'a> {
    /// Takes [`Layout::parts`] parts of at least [`Layout::part_bytes`], in the order of the listed
    /// axes. They lie either all on the device or all on the host.
    pub fn new(
        device: &Device,
        layout: Layout,
        parts: impl IntoIterator<Item: Into<Memory<'a>>>,
    ) -> Result<Self> {
        let parts: Vec<Memory> = parts.into_iter().map(Into::into).collect();
        check_equal(
            format_args!("the number of parts for `{layout}`"),
            parts.len(),
            layout.parts(),
        )?;
        let (residence, bases) = Residence::survey(device, &parts, layout.part_bytes(), |part| {
            format!("part {part} of the pool")
        })?;
        let is_writable = parts.iter().all(|part| part.is_writable());
        let inner = Inner {
            device: device.clone(),
            geometry: Geometry::new(&layout, bases),
            residence,
            is_writable,
            layout,
        };
        Ok(Self { inner: Arc::new(inner), memory: PhantomData })
    }

    /// Its layout.
    pub fn layout(&self) -> &Layout {
        &self.inner.layout
    }
}

impl fmt::Debug for Pool<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Pool(`{}` in {} memory, {:?})",
            self.layout(),
            self.inner.residence.places,
            self.layout().shape()
        )
    }
}
