//! A transfer in a program whose context, stream and memory belong to cudarc.

use cudarc::driver::{CudaContext, DevicePtr, DevicePtrMut};
use kvferry::{Device, Layout, Memory, Options, Pool, Shape, transfer};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let shape =
        Shape { blocks: 4, layers: 1, kv: 1, tokens: 16, heads: 8, dim: 32, element_bytes: 4 };
    let nhd = Layout::new(shape, "block token head dim")?;
    let hnd = Layout::new(shape, "block head token dim")?;
    let bytes = nhd.part_bytes();
    let values: Vec<u32> = (0..bytes as u32 / 4).collect();

    let context = CudaContext::new(0)?;
    let stream = context.new_stream()?;
    let (from, mut to) = (stream.clone_htod(&values)?, stream.alloc_zeros::<u32>(values.len())?);
    {
        let device = Device::open(context.ordinal())?;
        let ((src, _read), (dst, _written)) =
            (from.device_ptr(&stream), to.device_ptr_mut(&stream));
        // SAFETY: the ranges and the stream are cudarc's. When the two guards are dropped, it
        // orders later uses of the memory, freeing included, after the work queued here.
        unsafe {
            let src = Pool::new(&device, nhd, [Memory::from_raw(src as _, bytes)])?;
            let dst = Pool::new(&device, hnd, [Memory::from_raw(dst as _, bytes)])?;
            let plan = transfer(&src, &dst, [3, 2, 1, 0], 0..4).plan(&Options::new())?;
            plan.enqueue(&device.borrow_stream(stream.cu_stream().cast())?)?;
            println!("{plan}");
        }
    }

    let moved = stream.clone_dtoh(&to)?;
    stream.synchronize()?;
    for (row, found) in moved.chunks(32).enumerate() {
        let (block, head, token) = (row / 128, row / 16 % 8, row % 16);
        assert_eq!(found, &values[(((3 - block) * 16 + token) * 8 + head) * 32..][..32]);
    }
    println!("every element arrived");
    Ok(())
}
