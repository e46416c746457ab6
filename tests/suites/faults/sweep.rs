//! Fails each driver call of a whole job in turn, in a process each.
//!
//! The simulator aborts on a double free and on memory freed under work. A buffer that is reused
//! too soon gives wrong bytes, since work runs as late as it may.

use kvferry::validate::{Place, PoolSpecimen, Trial};
use kvferry::{
    Attention, AttentionShape, Conv2d, ConvKernel, ConvShape, Device, Element, Error, Graph,
    Layout, Options, Result, Route, Shape, Tokens, order, transfer,
};
use kvferry_tests::support::raw::tally;

pub const FAULT: &str = "KVFERRY_SIMULATED_FAULT";
const OUT_OF_MEMORY: i32 = 2;
const ILLEGAL_ADDRESS: i32 = 700;
/// A GPU keeps one idle stream.
const KEPT: usize = 1;
/// Calls whose failure need not be reported: they give something back, or enter the context to do
/// so, or ask whether it is time to; or they ask whether the driver has the batch call; or they
/// allocate staging memory, which a transfer can do without.
const MAY_PASS: [&str; 10] = [
    "cuEventQuery",
    "cuMemAlloc",
    "Free",
    "Destroy",
    "Unregister",
    "Synchronize",
    "cuCtx",
    "CaptureMode",
    "cuGetProcAddress",
    "Unload",
];

fn transfers(device: &Device) -> Result<()> {
    // With this many ids, the kernel's tables come from the table pool.
    let shape =
        Shape { blocks: 500, layers: 2, kv: 1, tokens: 1, heads: 1, dim: 2, element_bytes: 2 };
    let gpu = PoolSpecimen::new(device, Place::Device, Layout::new(shape, order::VLLM_NHD)?)?;
    let host = PoolSpecimen::new(device, Place::Registered, Layout::new(shape, order::UNIVERSAL)?)?;
    let (pools, stream, events) =
        ([gpu.pool()?, host.pool()?], device.stream()?, [device.event()?, device.event()?]);
    for (route, blocks) in
        [(Route::Kernel, 500), (Route::Staged, 40), (Route::CopyEngine, 3), (Route::Loop, 2)]
    {
        let [from, to] = [7, 11].map(|step| Vec::from_iter((0..blocks).map(|id| id * step % 500)));
        let to = if route == Route::Staged { Vec::from_iter(0..blocks) } else { to };
        let pieces = gpu.pieces(
            &host,
            from.iter().copied().zip(to.iter().copied()),
            [0..2, 0..2],
            [0..1, 0..1],
        );
        let trial = Trial::new(gpu.specimen(), host.specimen(), pieces);
        let plan = transfer(&pools[0], &pools[1], &from, &to)
            .by_layer()
            .plan(&Options::new().route(route).staging_bytes(1024))?;
        trial.verify(|| stream.scope(|scope| scope.enqueue_layers(&plan, &events)))?;
        if matches!(route, Route::Kernel | Route::Staged) {
            let graph = Graph::capture(device, [&plan])?;
            trial.verify(|| stream.scope(|scope| scope.replay(&graph)))?;
        }
    }
    Ok(())
}

fn computations(device: &Device) -> Result<()> {
    let (input, output) = (device.alloc(1 << 14)?, device.alloc(1 << 14)?);
    let (tokens, shape) = (
        Tokens::padded(&input),
        AttentionShape { batch: 1, heads: 1, kv_heads: 1, queries: 8, keys: 8, dim: 64 },
    );
    Attention::new(shape, Element::F16, tokens, tokens, tokens, Tokens::padded(&output))
        .key_lengths([5])
        .plan(device)?
        .run()?;
    let conv = Conv2d::new(
        ConvShape::new([1, 4, 4, 64], [8, 3, 3, 64]),
        Element::F16,
        &input,
        &input,
        &output,
    );
    conv.kernel(ConvKernel::Tiles { pixels: 64, filters: 64, splits: 2 })
        .plan(device)?
        .run()
        .map(drop)
}

fn job() -> Result<()> {
    let device = Device::open(0)?;
    transfers(&device)?;
    computations(&device)?;
    device.free_bytes().and(device.release_scratch())
}

/// Runs the job under the fault, and prints how many calls it made.
pub fn run_job_under(fault: &str) {
    let code: i32 = fault.split_once(':').unwrap().1.parse().unwrap();
    let (outcome, after) = (job(), tally());
    let failed = std::ffi::CStr::from_bytes_until_nul(&after.failed).unwrap().to_str().unwrap();
    let may_pass = failed.is_empty() || MAY_PASS.iter().any(|part| failed.contains(part));
    match outcome {
        Ok(()) => assert!(may_pass, "the failure of {failed} was lost"),
        Err(Error::Driver { call, code: found, .. }) => {
            assert!(
                found == code && (failed.starts_with(call) || code == ILLEGAL_ADDRESS && may_pass),
                "{call} was blamed for {failed}"
            );
        }
        Err(error) => panic!("the failure of {failed} became `{error}`"),
    }
    // The call that follows a failure which may pass is the first to hear of it.
    assert!(after.work_after_death <= usize::from(may_pass), "after {failed}");
    if code != ILLEGAL_ADDRESS {
        job().unwrap_or_else(|error| panic!("{error}, in the job after the failure of {failed}"));
        assert!(
            tally().live <= KEPT,
            "{} things are left after the failure of {failed}",
            tally().live
        );
    }
    print!("{}", after.calls);
}

/// Each call fails once, and then once for good.
pub fn trials() -> [libtest_mimic::Trial; 2] {
    let run = |number: usize, code: i32| {
        let fault = format!("{number}:{code}");
        crate::child([(FAULT, &*fault)]).map_err(|said| format!("{FAULT}={fault}: {said}"))
    };
    [OUT_OF_MEMORY, ILLEGAL_ADDRESS].map(|code| {
        libtest_mimic::Trial::test(format!("sweep::each_call_fails_with_{code}"), move || {
            let calls: usize = run(usize::MAX, code)?.parse()?;
            let failures = Vec::from_iter((0..calls).filter_map(|number| run(number, code).err()));
            if calls != 0 && failures.is_empty() { Ok(()) } else { Err(failures.join("\n").into()) }
        })
    })
}
