//! What a GPU says of itself.

use cust::device::{Device, DeviceAttribute};

use super::api;
use super::copy::allows_batch_copy;
use super::forward::through_cust;
use crate::{Error, Result};

/// The first that takes PTX 7.7.
const OLDEST_DRIVER: (u32, u32) = (11, 7);

/// What the system keeps of an SM's shared memory for each block, from Ampere on.
const RESERVED_SHARED_BYTES: u32 = 1024;

/// Facts about a GPU and its driver.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// Its number among the GPUs that the process can see.
    pub ordinal: usize,
    /// The product name.
    pub name: String,
    /// Its place on the bus, as Linux names it.
    pub pci_address: String,
    /// Major and minor version.
    pub compute_capability: (u32, u32),
    /// Streaming multiprocessors.
    pub sms: u32,
    /// Size of the L2 cache.
    pub l2_bytes: usize,
    /// Peak memory clock.
    pub memory_clock_khz: u32,
    /// Width of the memory bus.
    pub memory_bus_bits: u32,
    /// The CUDA version of the driver, major and minor.
    pub driver_version: (u32, u32),
    /// Whether the GPU reaches registered memory at its host address. On WSL2 it does not.
    pub(crate) takes_host_pointers: bool,
    /// The most shared memory that one block can have.
    pub(crate) shared_bytes: u32,
    /// Only NVLink carries atomics to the host.
    pub(crate) has_host_atomics: bool,
}

impl DeviceInfo {
    pub(super) fn query(device: Device, ordinal: usize) -> Result<Self> {
        let attribute = |attribute| {
            through_cust("cuDeviceGetAttribute", || device.get_attribute(attribute))
                .map(|n| n as u32)
        };
        let name = through_cust("cuDeviceGetName", || device.name())?;
        let major = attribute(DeviceAttribute::ComputeCapabilityMajor)?;
        let minor = attribute(DeviceAttribute::ComputeCapabilityMinor)?;
        if major < 8 {
            return Err(Error::UnsupportedGpu { name, major, minor });
        }
        let mut version = 0;
        // SAFETY: the pointer is to a local.
        unsafe { api::cuDriverGetVersion(&mut version) }?;
        let driver_version = (version as u32 / 1000, version as u32 % 1000 / 10);
        if driver_version < OLDEST_DRIVER {
            return Err(Error::DriverTooOld { major: driver_version.0, minor: driver_version.1 });
        }
        // A switch that is misspelt must not pass for one that is off.
        allows_batch_copy()?;
        let domain = attribute(DeviceAttribute::PciDomainId)?;
        let bus = attribute(DeviceAttribute::PciBusId)?;
        Ok(Self {
            pci_address: format!(
                "{domain:04x}:{bus:02x}:{:02x}.0",
                attribute(DeviceAttribute::PciDeviceId)?
            ),
            ordinal,
            name,
            compute_capability: (major, minor),
            sms: attribute(DeviceAttribute::MultiprocessorCount)?,
            l2_bytes: attribute(DeviceAttribute::L2CacheSize)? as usize,
            memory_clock_khz: attribute(DeviceAttribute::MemoryClockRate)?,
            memory_bus_bits: attribute(DeviceAttribute::GlobalMemoryBusWidth)?,
            driver_version,
            shared_bytes: attribute(DeviceAttribute::MaxSharedMemoryPerMultiprocessor)?
                - RESERVED_SHARED_BYTES,
            has_host_atomics: attribute(DeviceAttribute::HostNativeAtomicSupported)? != 0,
            takes_host_pointers: attribute(DeviceAttribute::CanUseHostPointerForRegisteredMem)?
                != 0,
        })
    }
}
