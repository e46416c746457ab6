//! Binds a planned computation to its memory. Shared by attention and convolution.

use crate::plan::compute::Computation;
use crate::plan::launch::Budget;
use crate::plan::place::Places;
use crate::plan::route::{Choice, Traffic};
use crate::runtime::regions::Residence;
use crate::{Device, Error, Plan, Result, Route};

pub fn bind<'a>(device: &Device, mut computation: Computation<'a>) -> Result<Plan<'a>> {
    let gpu = device.gpu()?;
    for operand in &computation.operands {
        let (residence, _) =
            Residence::survey(device, &[operand.memory], operand.memory.len(), |_| {
                operand.name.into()
            })?;
        if residence.places != Places::DEVICE {
            let (found, expected) =
                (format!("{} memory", residence.places), format!("GPU {}", gpu.context().ordinal));
            return Err(Error::WrongDevice { what: operand.name.into(), found, expected });
        }
    }
    computation.check_overlap()?;
    let choice = Choice { route: Route::Kernel, reason: computation.reason };
    let Some(last) = computation.program.launches.last_mut() else {
        return Ok(Plan::empty(device, choice).summarised(computation.summary));
    };
    let maps = computation
        .maps
        .iter()
        .map(|spec| gpu.context().tensor_map(spec))
        .collect::<Result<Vec<_>>>()?;
    last.params[..size_of_val(&maps[..])].copy_from_slice(bytemuck::cast_slice(&maps));
    // Older drivers cannot capture an early start in a graph.
    last.starts_early &= gpu.shared.info.driver_version >= (12, 3);

    let budget = Budget::new(gpu.hardware(), None, Default::default());
    Ok(Plan::with_kernels(device, choice, Traffic::default(), computation.program, budget)?
        .summarised(computation.summary))
}
