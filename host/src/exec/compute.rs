//! A planned computation, and its binding to a GPU. Attention and convolution share it.

use kvferry_kernels::manifest::Entry;

use super::plan::Summary;
use super::program::Program;
use crate::device::location::check_on_device;
use crate::driver::Context;
use crate::error::{check_equal, check_range};
use crate::types::launch::MapSpec;
use crate::types::launch::{Grid, Launch};
use crate::types::ranges::intersect;
use crate::{Device, Error, Memory, Plan, Result};

/// Memory that a computation touches.
pub struct Operand<'a> {
    pub name: &'static str,
    pub memory: Memory<'a>,
    pub is_written: bool,
}

/// A planned computation, but for its tensor maps, which only the driver can encode.
#[derive(Default)]
pub struct Computation<'a> {
    pub program: Program,
    /// They go at the start of the parameters of launch `mapped_launch`.
    pub maps: Vec<MapSpec>,
    pub mapped_launch: usize,
    pub operands: Vec<Operand<'a>>,
    pub summary: String,
    pub reason: &'static str,
}

impl<'a> Computation<'a> {
    pub fn new() -> Self {
        Self {
            reason: "there is nothing to compute",
            operands: Vec::with_capacity(8),
            ..Self::default()
        }
    }

    /// Checks that `memory` has `bytes`, aligned, and returns its address.
    pub fn read(
        &mut self,
        name: &'static str,
        memory: Memory<'a>,
        bytes: u128,
        alignment: usize,
    ) -> Result<u64> {
        check_range(
            format_args!("the length of {name}"),
            memory.len() as u128,
            bytes,
            isize::MAX as u128,
        )?;
        if bytes != 0 {
            let what = format_args!("the address of {name}, modulo {alignment},");
            check_equal(what, memory.address() as usize % alignment, 0)?;
            self.operands.push(Operand {
                name,
                memory: memory.slice(..bytes as usize)?,
                is_written: false,
            });
        }
        Ok(memory.address())
    }

    pub fn write(
        &mut self,
        name: &'static str,
        memory: Memory<'a>,
        bytes: u128,
        alignment: usize,
    ) -> Result<u64> {
        memory.check_writable(name)?;
        let address = self.read(name, memory, bytes, alignment)?;
        if let Some(operand) = self.operands.last_mut().filter(|_| bytes != 0) {
            operand.is_written = true;
        }
        Ok(address)
    }

    pub fn launch(
        &mut self,
        entry: Entry,
        params: &impl bytemuck::Pod,
        blocks: u32,
    ) -> &mut Launch {
        let grid = Grid { blocks, threads: entry.max_threads, shared_bytes: entry.shared_bytes };
        self.program.launches.push_mut(Launch::new(entry, params, grid))
    }

    /// Gives the next launch its tensor maps.
    pub fn set_maps(&mut self, maps: Vec<MapSpec>) {
        (self.maps, self.mapped_launch) = (maps, self.program.launches.len());
    }

    /// Checks where its memory lies, and encodes its tensor maps.
    pub fn bind(mut self, device: &Device) -> Result<Plan<'a>> {
        let context = device.gpu()?.context();
        // Entered once, the context is not asked for again by each of the driver's calls.
        context.with(|| self.check_and_encode(context))?;
        let summary =
            Summary { reason: self.reason, computation: Some(self.summary), ..Summary::default() };
        Plan::computing(device, summary, self.program)
    }

    fn check_and_encode(&mut self, context: Context) -> Result<()> {
        for &Operand { name, memory, .. } in &self.operands {
            check_on_device(context, name, memory)?;
        }
        self.check_overlap()?;
        if let Some(mapped) = self.program.launches.get_mut(self.mapped_launch) {
            let maps = self.maps.iter().map(|spec| context.tensor_map(spec));
            let maps = maps.collect::<Result<Vec<_>>>()?;
            mapped.params[..size_of_val(&maps[..])].copy_from_slice(bytemuck::cast_slice(&maps));
        } else {
            self.program = Program::default();
        }
        Ok(())
    }

    /// What is written must lie wholly apart from everything else.
    fn check_overlap(&self) -> Result<()> {
        let range = |operand: &Operand| {
            operand.memory.address()
                ..operand.memory.address().saturating_add(operand.memory.len() as u64)
        };
        for (index, first) in self.operands.iter().enumerate() {
            for second in &self.operands[..index] {
                if (first.is_written || second.is_written)
                    && intersect(&range(first), &range(second))
                {
                    return Err(Error::Overlap {
                        first: first.name.into(),
                        second: second.name.into(),
                    });
                }
            }
        }
        Ok(())
    }
}

/// The elements from a tensor's first to its last. Axes are (extent, stride), around a run of `run`.
pub fn span(axes: &[(usize, usize)], run: usize) -> u128 {
    let reach =
        |&(extent, stride): &(usize, usize)| Some(extent.checked_sub(1)? as u128 * stride as u128);
    axes.iter()
        .map(reach)
        .sum::<Option<u128>>()
        .filter(|_| run != 0)
        .map_or(0, |reach| reach + run as u128)
}

/// Fails unless each stride steps over all the axes with smaller ones.
pub fn check_no_self_overlap<const AXES: usize>(
    name: &str,
    mut axes: [(usize, usize); AXES],
    run: usize,
) -> Result<()> {
    if span(&axes, run) == 0 {
        return Ok(());
    }
    axes.sort_unstable_by_key(|&(_, stride)| stride);
    for (index, &(_, stride)) in axes.iter().enumerate().filter(|(_, (extent, _))| *extent > 1) {
        let what = format_args!("a stride of {name}, whose elements must not overlap,");
        check_range(what, stride as u128, span(&axes[..index], run), isize::MAX as u128)?;
    }
    Ok(())
}
