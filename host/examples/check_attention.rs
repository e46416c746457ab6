use kvferry::validate::{AttentionJob, Harness, MaskPattern, Stopwatch};
use kvferry::{AttentionShape, Device};

fn main() -> kvferry::Result<()> {
    let stopwatch = Stopwatch::new(&Device::open(0)?)?;
    let harness = Harness::new(&stopwatch, 2, 9);

    let shape =
        AttentionShape { batch: 4, heads: 32, kv_heads: 8, queries: 1, keys: 1000, dim: 128 };
    let mut job = AttentionJob::new(shape);
    (job.mask, job.page_tokens, job.softcap) = (MaskPattern::Causal, Some(16), Some(50.0));

    let found = harness.attention(&job)?; // fails with the first element that is wrong
    println!("{}: error {:.1e} in {:?}", found.plan, found.errors.fused, found.fused.median);
    Ok(())
}
