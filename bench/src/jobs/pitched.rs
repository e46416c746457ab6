//! The pitched harness: one block of a layer-major cache, copied out and back.

use anyhow::{Context, Result, ensure};
use kvferry::validate::{Harness, Measurement, Piece, Place, Specimen, Trial};
use kvferry::{Options, Route};

/// With more rows, a call for each would take too long to be worth timing.
const MAX_ROWS_IN_LOOP: usize = 1024;

/// A row in each of `layers` layers: block number `block` out of `blocks`.
#[derive(Clone, Copy, Debug)]
pub struct StridedRows {
    /// Rows.
    pub layers: usize,
    /// The pitch, in rows.
    pub blocks: usize,
    /// The block to copy.
    pub block: usize,
    /// The width of a row.
    pub block_bytes: usize,
}

/// Copies `rows` from strided memory in `places[0]` to contiguous memory in `places[1]`, then the
/// other way. Each way has `auto` and, on a GPU, `2D` and (for up to 1,024 rows) `per layer`.
pub fn pitched(
    harness: &Harness,
    rows: StridedRows,
    places: [Place; 2],
) -> Result<[Vec<Measurement>; 2]> {
    let StridedRows { layers, blocks, block, block_bytes: width } = rows;
    for (what, value) in [
        ("the number of layers", layers),
        ("the number of blocks", blocks),
        ("a block's size", width),
    ] {
        ensure!(value != 0, "{what} is 0, but must be at least 1");
    }
    ensure!(block < blocks, "the block to copy is {block}, but must be from 0 to {}", blocks - 1);
    let total = layers.checked_mul(blocks).and_then(|rows| rows.checked_mul(width));
    let total = total.with_context(|| format!("the size of {rows:?} overflows 64 bits"))?;
    let device = harness.device();
    let specimens = [
        Specimen::new(device, places[0], total)?,
        Specimen::new(device, places[1], layers * width)?,
    ];
    let (firsts, pitches) = ([block * width, 0], [blocks * width, width]);

    let mut candidates = vec![("auto", Route::Auto)];
    if device.info().is_some() {
        candidates.push(("2D", Route::Pitched));
        candidates.extend((layers <= MAX_ROWS_IN_LOOP).then_some(("per layer", Route::Loop)));
    }
    let names: Vec<_> = candidates.iter().map(|(name, _)| name.to_string()).collect();
    let one_way = |from: usize, to: usize| {
        let at = |side: usize, row: usize| firsts[side] + row * pitches[side];
        let pieces =
            (0..layers).map(|row| Piece { src: at(from, row), dst: at(to, row), bytes: width });
        let end = |side: usize| {
            kvferry::Result::<_>::Ok((
                specimens[side].memory().slice(firsts[side]..)?,
                pitches[side],
            ))
        };
        harness.measure(
            &Trial::new(&specimens[from], &specimens[to], pieces.collect()),
            &names,
            |index| {
                device.plan_pitched(
                    end(from)?,
                    end(to)?,
                    width,
                    layers,
                    &Options::new().route(candidates[index].1),
                )
            },
        )
    };
    let packing = one_way(0, 1)?;
    specimens[1].reset()?;
    Ok([packing, one_way(1, 0)?])
}
