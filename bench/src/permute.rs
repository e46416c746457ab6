//! `bench permute`: block stacks to and from universal and operational blocks.

use std::ffi::c_void;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result};
use kvferry::validate::BlockFormat::{self, Hnd, Nhd, Operational, Universal};
use kvferry::validate::{Harness, Permutation, PoolSpecimen, race};
use kvferry::{DeviceBuffer, Options, Shape};

use crate::machine::{Machine, skip_if_too_large};
use crate::peers::library::symbol;
use crate::table::{Table, rate, say, share};
use crate::workload::{Direction, label};

const WARMUP: usize = 2;
const PERMUTES: [[BlockFormat; 2]; 9] = [
    [Nhd, Universal],
    [Universal, Nhd],
    [Hnd, Universal],
    [Universal, Hnd],
    [Nhd, Operational],
    [Operational, Nhd],
    [Hnd, Operational],
    [Operational, Hnd],
    [Nhd, Hnd],
];

/// Universal pointers, stack pointers, blocks, heads, layers, kv, tokens, dim, type, format, stream.
type ReferencePermute = unsafe extern "C" fn(
    *mut u8,
    *mut u8,
    usize,
    usize,
    usize,
    usize,
    usize,
    usize,
    i32,
    i32,
    *mut c_void,
) -> i32;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    model: crate::model::Arguments,
    /// Blocks to permute.
    #[arg(long, default_value = "128")]
    num_blocks: NonZeroUsize,
    /// Tokens in a block.
    #[arg(long, default_value = "16")]
    tokens_per_block: NonZeroUsize,
    /// Layers, in place of the model's.
    #[arg(long)]
    layers: Option<NonZeroUsize>,
    /// KV heads, in place of the rank's.
    #[arg(long)]
    heads: Option<NonZeroUsize>,
    /// Elements in a head, in place of the model's.
    #[arg(long)]
    head_dim: Option<NonZeroUsize>,
    /// 1, 2, 4 or 8, in place of the model's.
    #[arg(long)]
    element_bytes: Option<usize>,
    /// Between host (h) and device (d).
    #[arg(long, value_delimiter = ',', default_value = "d2d")]
    direction: Vec<Direction>,
    /// A library that exports the kvbm_kernels permutes, to time on the device.
    #[arg(long, value_name = "LIBRARY")]
    reference: Option<PathBuf>,
    /// Timed runs of each candidate.
    #[arg(long, default_value = "15")]
    iters: NonZeroUsize,
}

pub fn run(machine: &Machine, arguments: &Arguments) -> Result<()> {
    let model = arguments.model.resolve()?;
    let resized = |pool: Shape| Shape {
        blocks: arguments.num_blocks.get(),
        layers: arguments.layers.map_or(pool.layers, NonZeroUsize::get),
        kv: pool.kv,
        tokens: arguments.tokens_per_block.get(),
        heads: arguments.heads.map_or(pool.heads, NonZeroUsize::get),
        dim: arguments.head_dim.map_or(pool.dim, NonZeroUsize::get),
        element_bytes: arguments.element_bytes.unwrap_or(pool.element_bytes),
    };
    let mut pools = Vec::from_iter(model.pools.iter().map(|pool| (resized(pool.shape), pool)));
    let is_model =
        pools.iter().all(|&(shape, pool)| Shape { blocks: 1, tokens: 1, ..shape } == pool.shape);
    if !is_model {
        // The flags describe one shape, and the largest pool gives the rest of it.
        pools.truncate(1);
    }
    machine.require_directions(&arguments.direction)?;
    for &(shape, _) in &pools {
        Nhd.layout(shape)?;
    }
    let load = |path: &PathBuf| {
        // SAFETY: the user names a library with this ABI.
        let load = |name| unsafe { symbol::<ReferencePermute>(path, name) };
        anyhow::Ok([
            load("kvbm_kernels_launch_universal_from_block")?,
            load("kvbm_kernels_launch_block_from_universal")?,
        ])
    };
    let reference = arguments.reference.as_ref().map(load).transpose()?;
    say(machine.describe())?;
    match is_model {
        true => say(format_args!("Model: {}", model.description)),
        false => say(format_args!("{:?}", pools[0].0)),
    }?;
    say(
        "Speeds are shares of the ceiling, one contiguous copy. `pools` includes sending the pointer",
    )?;
    say("tables; `tables` and the reference find them on the device.")?;
    for &(shape, pool) in &pools {
        if pools.len() > 1 {
            say(format_args!("\nThe pool of {}:", pool.description))?;
        }
        measure(machine, arguments, shape, reference)?;
    }
    Ok(())
}

fn measure(
    machine: &Machine,
    arguments: &Arguments,
    shape: Shape,
    reference: Option<[ReferencePermute; 2]>,
) -> Result<()> {
    let table = Table::new(&[
        ("permute", -28),
        ("route", -11),
        ("GB/s", 8),
        ("pools", 6),
        ("tables", 6),
        ("reference", 9),
    ])?;
    let harness = Harness::new(&machine.stopwatch, WARMUP, arguments.iters.get());
    for (&direction, formats) in arguments
        .direction
        .iter()
        .flat_map(|direction| PERMUTES.map(|formats| (direction, formats)))
    {
        let name = format!("{} {} to {}", label(direction), formats[0], formats[1]);
        let Some(permutation) =
            skip_if_too_large(&name, prepare(machine, shape, formats, direction))?
        else {
            continue;
        };
        let measured = harness.permute(&permutation, &Options::new()).context(name.clone())?;
        let mut cells = vec![
            name.clone(),
            measured.route.to_string(),
            rate(&measured),
            share(measured.share_of_ceiling()),
        ];
        if direction == Direction::D2d {
            let shares = from_device_tables(
                machine,
                &permutation,
                shape,
                formats,
                reference,
                arguments.iters.get(),
            );
            cells.extend(shares.context(name)?.into_iter().map(share));
        }
        table.row(cells)?;
    }
    Ok(())
}

pub fn prepare(
    machine: &Machine,
    shape: Shape,
    formats: [BlockFormat; 2],
    direction: Direction,
) -> Result<Permutation> {
    const GUARD_BYTES: u128 = 1024;
    const ORACLE_BYTES_PER_ROW: u128 = 32;
    let (stack, places) = (Nhd.layout(shape)?, direction.places(machine));
    let bytes = stack.parts() as u128 * (stack.part_bytes() as u128 + GUARD_BYTES);
    let oracle =
        stack.parts() as u128 * (shape.tokens * shape.heads) as u128 * ORACLE_BYTES_PER_ROW;
    machine.require_room(&[
        (places[0], bytes),
        (places[1], bytes),
        (kvferry::validate::Place::Pageable, oracle),
    ])?;
    Ok(Permutation::new(&machine.device, shape, formats, places)?)
}

/// The shares of the ceiling of our kernel and, if it has this permute, of the reference's.
fn from_device_tables(
    machine: &Machine,
    permutation: &Permutation,
    shape: Shape,
    formats: [BlockFormat; 2],
    reference: Option<[ReferencePermute; 2]>,
    rounds: usize,
) -> Result<Vec<f64>> {
    let Machine { device, stopwatch, .. } = machine;
    let upload = |side: &PoolSpecimen| {
        let first = side.specimen().memory().as_ptr() as u64;
        machine.upload(
            &side.part_starts().iter().map(|&start| first + start as u64).collect::<Vec<_>>(),
        )
    };
    let tables: [DeviceBuffer; 2] =
        [upload(&permutation.sides()[0])?, upload(&permutation.sides()[1])?];
    let [src, dst] = tables.each_ref().map(|table| table.memory().as_ptr());
    let layouts = [formats[0].layout(shape)?, formats[1].layout(shape)?];
    // SAFETY: the tables list the permutation's parts, and both outlive the plan.
    let ours = unsafe {
        device.plan_permute_device_tables(
            (&layouts[0], src.cast()),
            (&layouts[1], dst.cast()),
            &Options::new(),
        )
    }?;

    // Its types are f16, bf16, f32 and f64.
    let element_type = [2, 4, 8]
        .iter()
        .position(|&bytes| bytes == shape.element_bytes)
        .map(|index| index as i32 + 1);
    let theirs =
        reference.zip(element_type).and_then(|([gather, scatter], element_type)| match formats {
            [stack @ (Nhd | Hnd), Universal] => Some((gather, dst, src, element_type, stack)),
            [Universal, stack @ (Nhd | Hnd)] => Some((scatter, src, dst, element_type, stack)),
            _ => None,
        });
    let trial = permutation.trial();
    let ceiling = trial.ceiling()?;
    let time = |index: usize| match (index, theirs) {
        (0, _) => stopwatch.time_plan(&ceiling),
        (2, Some((call, universal, stacks, element_type, stack))) => stopwatch.time(|scope| {
            let (Shape { blocks, layers, kv, tokens, heads, dim, .. }, stream) =
                (shape, scope.stream().as_raw());
            // SAFETY: the tables list parts of this shape, and the scope waits for the stream.
            let code = unsafe {
                call(
                    universal,
                    stacks,
                    blocks,
                    heads,
                    layers,
                    kv,
                    tokens,
                    dim,
                    element_type,
                    (stack == Hnd).into(),
                    stream,
                )
            };
            assert_eq!(code, 0, "the reference failed with this cudaError_t");
            Ok(())
        }),
        _ => stopwatch.time_plan(&ours),
    };
    let candidates = 2 + usize::from(theirs.is_some());
    (1..candidates).try_for_each(|index| trial.verify(|| time(index)).map(drop))?;
    let timings = race(candidates, WARMUP, rounds, time)?;
    Ok(timings[1..].iter().map(|timing| timing.speed_against(timings[0])).collect())
}
