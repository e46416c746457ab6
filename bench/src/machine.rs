//! The device under test, and the memory that there is for it.

use anyhow::{Result, anyhow};
use kvferry::validate::{Place, Specimen, Stopwatch};
use kvferry::{Device, DeviceBuffer, DeviceOptions, Error};

use crate::workload::{Direction, label};

/// Left free for tables, staging and checking.
const HEADROOM_BYTES: u128 = 512 << 20;

pub struct Machine {
    pub device: Device,
    pub stopwatch: Stopwatch,
    /// Why the device is the CPU, if it is.
    no_gpu: Option<Error>,
}

/// A case does not fit in memory, and should be skipped.
#[derive(Debug)]
pub struct TooLarge(String);

impl std::fmt::Display for TooLarge {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for TooLarge {}

impl Machine {
    pub fn open(portable: bool) -> Result<Self> {
        let (device, no_gpu) =
            match Device::open_with(0, &DeviceOptions::new().portable_kernels(portable)) {
                Ok(device) => (device, None),
                Err(
                    error @ (Error::NoGpu { .. }
                    | Error::UnsupportedGpu { .. }
                    | Error::DriverTooOld { .. }),
                ) => (Device::cpu(), Some(error)),
                Err(error @ Error::Driver { call: "cuInit", .. }) => (Device::cpu(), Some(error)),
                Err(error) => return Err(error.into()),
            };
        Ok(Self { stopwatch: Stopwatch::new(&device)?, device, no_gpu })
    }

    pub fn has_gpu(&self) -> bool {
        self.no_gpu.is_none()
    }

    pub fn require_gpu(&self, what: impl std::fmt::Display) -> Result<()> {
        let Some(why) = &self.no_gpu else { return Ok(()) };
        Err(anyhow!("{what} needs a GPU ({why}); `doctor` says what to do"))
    }

    pub fn require_directions(&self, directions: &[Direction]) -> Result<()> {
        let mut on_gpu = directions.iter().filter(|&&direction| direction != Direction::H2h);
        on_gpu.try_for_each(|&direction| {
            self.require_gpu(format_args!("--direction {}, unlike h2h,", label(direction)))
        })
    }

    /// A table of addresses on the device.
    pub fn upload(&self, addresses: &[u64]) -> kvferry::Result<DeviceBuffer> {
        let buffer = self.device.alloc(size_of_val(addresses))?;
        self.device.write(&buffer, bytemuck::cast_slice(addresses)).map(|()| buffer)
    }

    pub fn describe(&self) -> String {
        let Some(info) = self.device.info() else {
            return format!("Device: CPU ({})", self.no_gpu.as_ref().expect("the reason was kept"));
        };
        let (major, minor) = info.driver_version;
        let build = self.device.kernel_build().unwrap_or_default();
        let batch = if Device::has_batch_copy() { "with" } else { "without" };
        format!(
            "Device: {}, {} SMs, {build} kernels, CUDA {major}.{minor} {batch} the batch call",
            info.name, info.sms
        )
    }

    /// Fails with [`TooLarge`] unless buffers of these places and sizes fit together.
    pub fn require_room(&self, buffers: &[(Place, u128)]) -> Result<()> {
        for (on_device, name) in [(true, "device"), (false, "host")] {
            let here = buffers.iter().filter(|(place, _)| (*place == Place::Device) == on_device);
            let needed = here.fold(0u128, |sum, (_, bytes)| sum.saturating_add(*bytes));
            if needed == 0 {
                continue;
            }
            let free =
                if on_device { self.device.free_bytes()? as u128 } else { free_host_bytes() };
            let free = free.saturating_sub(HEADROOM_BYTES.min(free / 2));
            if needed > free {
                let (needed, free) = (needed.div_ceil(1 << 20), free >> 20);
                return Err(TooLarge(format!(
                    "it needs {needed} MiB of {name} memory, and {free} MiB are free"
                ))
                .into());
            }
        }
        Ok(())
    }

    /// As [`require_room`](Self::require_room), for tensors that the host keeps working copies of,
    /// and `scratch` on the device.
    pub fn require_room_for_tensors(&self, bytes: u128, scratch: u128) -> Result<()> {
        self.require_room(&[
            (Place::Device, bytes),
            (Place::Device, scratch),
            (Place::Pageable, bytes.saturating_mul(2)),
        ])
    }

    /// A source and a destination of `bytes` each, or [`TooLarge`].
    pub fn specimens(&self, places: [Place; 2], bytes: u128) -> Result<[Specimen; 2]> {
        const OUT_OF_MEMORY: i32 = 2;
        self.require_room(&places.map(|place| (place, bytes)))?;
        let allocate = |place| {
            Specimen::new(&self.device, place, bytes as usize).map_err(|error| match error {
                Error::Driver { code: OUT_OF_MEMORY, .. } => {
                    anyhow::Error::new(TooLarge(error.to_string()))
                }
                error => error.into(),
            })
        };
        Ok([allocate(places[0])?, allocate(places[1])?])
    }
}

fn free_host_bytes() -> u128 {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    // A container's page cache counts as used, but gives way to an allocation.
    let in_container =
        system.cgroup_limits().map(|limits| limits.total_memory.saturating_sub(limits.rss));
    system.available_memory().min(in_container.unwrap_or(u64::MAX)).into()
}

/// Turns [`TooLarge`] into a message on stderr, and `None`.
pub fn skip_if_too_large<T>(case: impl std::fmt::Display, result: Result<T>) -> Result<Option<T>> {
    use std::io::Write;
    match result {
        Err(error) if error.is::<TooLarge>() => {
            writeln!(std::io::stderr(), "skipped {case}: {error}")?;
            Ok(None)
        }
        result => result.map(Some),
    }
}
