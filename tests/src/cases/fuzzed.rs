//! The fuzzer's checks, on seeded bytes and on every input that it has found a fault with.

use kvferry::Device;

use crate::fuzzing::plan_and_run;
use crate::support::seeds;

const FINDINGS: &[&[u8]] = &[];

pub fn arbitrary_arguments(device: &Device) {
    let bytes = |rng: &mut fastrand::Rng| Vec::from_iter((0..96).map(|_| rng.u8(..)));
    let accepted =
        seeds(1500).filter(|(_, rng)| plan_and_run(device, &bytes(&mut rng.clone()))).count();
    assert!(accepted > 0);
}

pub fn findings(device: &Device) {
    assert!(plan_and_run(device, &[]), "zeros describe a sound transfer");
    for finding in FINDINGS {
        plan_and_run(device, finding);
    }
}
