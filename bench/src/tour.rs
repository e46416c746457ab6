//! `bench` with no arguments: every operation, checked and then timed.

use anyhow::Result;
use kvferry::Route;
use kvferry::validate::{Timing, race};

use crate::machine::{Machine, skip_if_too_large};
use crate::table::{Table, say, size};
use crate::workload::{Arrangement, Direction, Workload, label};

const WARMUP: usize = 2;
const ROUNDS: usize = 9;

/// What one line of the table reports.
struct Row {
    route: Route,
    bytes: u64,
    timing: Timing,
    ceiling: Timing,
}

pub fn run(machine: &Machine) -> Result<()> {
    say(machine.describe())?;
    if !machine.has_gpu() {
        say("Only host-to-host work can run. Every figure below is the CPU's.")?;
    }
    say(
        "Each result is checked byte for byte. The ceiling is one contiguous copy of the same size.",
    )?;
    let table = Table::new(&[
        ("operation", -44),
        ("on", -3),
        ("route", -13),
        ("check", -5),
        ("GB/s", 8),
        ("of ceiling", 10),
    ])?;
    let report = |name: String, row: Result<Row>| {
        let Some(Row { route, bytes, timing, ceiling }) = skip_if_too_large(&name, row)? else {
            return Ok(());
        };
        let processor = if route == Route::Cpu { "CPU" } else { "GPU" };
        let rate = format!("{:.1}", timing.gigabytes_per_second(bytes));
        let share = format!("{:.2}", timing.speed_against(ceiling));
        anyhow::Ok(table.row([
            name,
            processor.into(),
            route.to_string(),
            "ok".into(),
            rate,
            share,
        ])?)
    };

    let mut copies = Vec::new();
    for direction in Direction::ON_GPU.into_iter().filter(|_| machine.has_gpu()) {
        copies.push(("vectorized copy", direction, 32 << 10, 8192, Route::Kernel));
        copies.push(("vectorized copy", direction, 1152, 62_464, Route::Kernel));
        copies.push(("batched memcpy", direction, 5 << 20, 32, Route::BatchOrLoop));
        copies.push(("auto", direction, 5 << 20, 32, Route::Auto));
    }
    copies.push(("auto", Direction::H2h, 32 << 10, 4096, Route::Auto));
    copies.push(("auto", Direction::H2h, 1152, 62_464, Route::Auto));
    for (operation, direction, bytes, count, route) in copies {
        let name = format!("{operation} {}, {} x {count}", label(direction), size(bytes as u64));
        let row = copy(machine, &name, direction, Arrangement::scattered(count, bytes), route);
        report(name, row)?;
    }
    Ok(())
}

fn copy(
    machine: &Machine,
    name: &str,
    direction: Direction,
    arrangement: Arrangement,
    route: Route,
) -> Result<Row> {
    let workload = Workload::new(machine, direction, arrangement)?;
    let taken = workload.verify(name, || workload.plan(route)?.run())?;
    let plan = |index| if index == 0 { workload.plan(route) } else { workload.ceiling() };
    let timings = race(2, WARMUP, ROUNDS, |index| machine.stopwatch.time_plan(&plan(index)?))?;
    Ok(Row { route: taken, bytes: workload.bytes, timing: timings[0], ceiling: timings[1] })
}
