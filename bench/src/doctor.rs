//! `bench doctor`: what kvferry finds on this machine, whether it works, and what to do if not.

use anyhow::{Result, ensure};
use kvferry::validate::{
    AttentionJob, AttentionTrial, BlockFormat, ConvData, ConvJob, ConvTrial, Permutation, Place,
    Specimen, Stopwatch, race,
};
use kvferry::{
    AttentionShape, ConvKernel, ConvShape, Device, DeviceInfo, DeviceOptions, Error, Options,
    Route, Shape,
};

use crate::table::say;

const BLOCKS: Shape =
    Shape { blocks: 4, layers: 4, kv: 2, tokens: 16, heads: 8, dim: 128, element_bytes: 2 };
const LINK_TEST_BYTES: usize = 32 << 20;

fn line(name: &str, text: impl std::fmt::Display) -> Result<()> {
    Ok(say(format_args!("{name:<11}{text}"))?)
}

fn advice(error: &Error) -> &'static str {
    match error {
        Error::NoGpu { has_driver: false, .. } => {
            "Install NVIDIA's driver; no CUDA toolkit is needed. In a container, pass the GPU in (docker run --gpus all)."
        }
        Error::NoGpu { .. } => {
            "Check that nvidia-smi lists a GPU, and that CUDA_VISIBLE_DEVICES does not hide it."
        }
        Error::UnsupportedGpu { .. } => {
            "Use an Ampere or later GPU. CUDA_VISIBLE_DEVICES picks one."
        }
        Error::DriverTooOld { .. } | Error::Driver { code: 222, .. } => {
            "Update NVIDIA's driver, to 570 or later for every feature."
        }
        Error::Driver { code: 2, .. } => "Free some memory: nvidia-smi shows what holds the GPU's.",
        Error::Driver { code: 803, .. } => {
            "The driver's library and its kernel module differ. Reboot, or install the driver again."
        }
        Error::Driver { .. } => "Run nvidia-smi. If that works, report this output as a bug.",
        _ => "Report this output as a bug. --portable tries the other kernels.",
    }
}

pub fn run(portable: bool) -> Result<()> {
    line("kvferry", env!("CARGO_PKG_VERSION"))?;
    let device = match Device::open_with(0, &DeviceOptions::new().portable_kernels(portable)) {
        Ok(device) => device,
        Err(error) => {
            line("GPU", &error)?;
            line(
                "To do",
                format_args!("{} Until then, only host-to-host work runs.", advice(&error)),
            )?;
            Device::cpu()
        }
    };
    if let Some(info) = device.info() {
        describe(&device, info, portable)?;
    }
    let mut failures = 0;
    for (name, result) in self_test(&device) {
        line(
            "Self-test",
            format_args!(
                "{name}: {}",
                result.as_ref().map_or_else(|error| format!("FAILED: {error}"), |()| "ok".into())
            ),
        )?;
        if let Err(error) = result {
            failures += 1;
            line("To do", advice(&error))?;
        }
    }
    ensure!(failures == 0, "{failures} of the self-tests failed");
    Ok(())
}

fn describe(device: &Device, info: &DeviceInfo, portable: bool) -> Result<()> {
    let ((major, minor), build) =
        (info.compute_capability, device.kernel_build().unwrap_or_default());
    line("Driver", format_args!("for CUDA {}.{}", info.driver_version.0, info.driver_version.1))?;
    line(
        "GPU",
        format_args!("{}, compute capability {major}.{minor}, {} SMs", info.name, info.sms),
    )?;
    let rates = link_rates(device).map_or_else(
        |error| format!("not measured: {error}"),
        |[up, down]| format!("{up:.1} GB/s to the GPU and {down:.1} back"),
    );
    line(
        "Link",
        format_args!(
            "{}; {rates}",
            slot(info).unwrap_or("PCIe speed not shown by this system".into())
        ),
    )?;
    line("Kernels", build)?;
    if (major, minor) == (9, 0) && build != "sm_90a" && !portable {
        line("To do", "Update the driver to 525 or later for Hopper's faster kernels.")?;
    }
    line(
        "Batch call",
        if Device::has_batch_copy() {
            "cuMemcpyBatchAsync"
        } else {
            "none; the copy engines take one call for each piece"
        },
    )?;
    if !Device::has_batch_copy() {
        line(
            "To do",
            "Use driver 570 or later, and leave KVFERRY_BATCH_COPY unset, for the batch call.",
        )?;
    }
    Ok(())
}

fn slot(info: &DeviceInfo) -> Option<String> {
    let read = |name: &str| {
        Some(
            std::fs::read_to_string(format!("/sys/bus/pci/devices/{}/{name}", info.pci_address))
                .ok()?
                .trim()
                .to_owned(),
        )
    };
    let (speed, lanes, most) =
        (read("max_link_speed")?, read("current_link_width")?, read("max_link_width")?);
    let narrow = if lanes == most {
        String::new()
    } else {
        format!(" (the card has {most}: try another slot)")
    };
    Some(format!("up to {speed} on {lanes} lanes{narrow}"))
}

fn link_rates(device: &Device) -> kvferry::Result<[f64; 2]> {
    let ([host, gpu], stopwatch) = (
        [Place::Pinned, Place::Device].map(|place| Specimen::new(device, place, LINK_TEST_BYTES)),
        Stopwatch::new(device)?,
    );
    let (host, gpu, options) = (host?, gpu?, Options::new().route(Route::Loop));
    let pairs = [(host.memory(), gpu.memory()), (gpu.memory(), host.memory())];
    let timings =
        race(2, 1, 5, |index| stopwatch.time_plan(&device.plan_copy([pairs[index]], &options)?))?;
    Ok([0, 1].map(|index| timings[index].gigabytes_per_second(LINK_TEST_BYTES as u64)))
}

fn self_test(device: &Device) -> Vec<(String, kvferry::Result<()>)> {
    let permute = |places, route| {
        let permutation =
            Permutation::new(device, BLOCKS, [BlockFormat::Hnd, BlockFormat::Universal], places)?;
        let [src, dst] = permutation.sides();
        let plan =
            kvferry::permute(&src.pool()?, &dst.pool()?).plan(&Options::new().route(route))?;
        permutation.trial().verify(|| plan.run()).map(drop)
    };
    let mut results =
        vec![("permute on the CPU".to_owned(), permute([Place::Pageable; 2], Route::Cpu))];
    if device.info().is_none() {
        return results;
    }
    for route in [Route::Kernel, Route::CopyEngine, Route::Staged] {
        let both_ways = permute([Place::Device, Place::Pinned], route)
            .and_then(|()| permute([Place::Pinned, Place::Device], route));
        results.push((format!("offload and load by the {route} route"), both_ways));
    }
    let job = AttentionJob::new(AttentionShape {
        batch: 1,
        heads: 2,
        kv_heads: 1,
        queries: 200,
        keys: 300,
        dim: 128,
    });
    results.push((
        "attention".into(),
        AttentionTrial::new(device, &job)
            .and_then(|trial| trial.verify(trial.attention()).map(drop)),
    ));
    let job = ConvJob::new(ConvShape::new([1, 16, 16, 64], [64, 3, 3, 64]).padding([1, 1]));
    let conv = ConvTrial::new(device, &job, ConvData::Integers)
        .and_then(|trial| trial.verify(trial.conv(ConvKernel::Tuned)));
    results.push(("conv2d".into(), conv.map(drop)));
    results
}
