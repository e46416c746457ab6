//! Tables on stdout, printed a row at a time so that a long run shows its progress.

use std::io::{self, Write};

use kvferry::validate::{Measurement, Timing};

/// Each column's heading and width. A negative width aligns it to the left.
pub struct Table(&'static [(&'static str, isize)]);

impl Table {
    pub fn new(columns: &'static [(&'static str, isize)]) -> io::Result<Self> {
        let table = Self(columns);
        say("")?;
        table.row(columns.iter().map(|(heading, _)| heading))?;
        Ok(table)
    }

    pub fn row(&self, cells: impl IntoIterator<Item: AsRef<str>>) -> io::Result<()> {
        let cells = self.0.iter().zip(cells).map(|(&(_, width), cell)| {
            match (cell.as_ref(), width.unsigned_abs()) {
                (cell, columns) if width < 0 => format!("{cell:<columns$}"),
                (cell, columns) => format!("{cell:>columns$}"),
            }
        });
        say(cells.collect::<Vec<_>>().join("  ").trim_end())
    }
}

/// `println!`, but a closed pipe is an error rather than a panic.
pub fn say(line: impl std::fmt::Display) -> io::Result<()> {
    writeln!(io::stdout(), "{line}")
}

/// A size in the largest binary unit that it is a whole number of.
pub fn size(bytes: u64) -> String {
    let mut units = [(1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")].into_iter();
    let (unit, name) =
        units.find(|&(unit, _)| bytes != 0 && bytes.is_multiple_of(unit)).unwrap_or((1, "B"));
    format!("{} {name}", bytes / unit)
}

/// Its speed in GB/s.
pub fn rate(measurement: &Measurement) -> String {
    format!("{:.1}", measurement.timing.gigabytes_per_second(measurement.bytes))
}

pub fn share(ratio: f64) -> String {
    format!("{ratio:.2}")
}

pub fn microseconds(timing: Timing) -> String {
    format!("{:.1}", timing.median.as_secs_f64() * 1e6)
}

pub fn teraflops(operations: u64, timing: Timing) -> String {
    format!("{:.1}", operations as f64 / timing.median.as_secs_f64() / 1e12)
}
