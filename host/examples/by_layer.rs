use kvferry::{Device, Layout, Options, Pool, Shape, order, transfer};

fn main() -> kvferry::Result<()> {
    let device = Device::open(0)?;
    let shape =
        Shape { blocks: 16, layers: 4, kv: 2, tokens: 16, heads: 8, dim: 128, element_bytes: 2 };
    let layout = Layout::new(shape, order::TRTLLM_HND)?;
    let memory = device.alloc(layout.part_bytes())?;
    let gpu = Pool::new(&device, layout, [&memory])?;
    let mut pinned = device.alloc_pinned(2 * gpu.block_bytes())?;
    let cpu = Pool::like(&gpu, 2, &mut pinned)?;

    let load = transfer(&cpu, &gpu, 0..2, [9, 4]).by_layer().plan(&Options::new())?;
    let (copies, model) = (device.stream()?, device.stream()?);
    let events = (0..shape.layers).map(|_| device.event()).collect::<Result<Vec<_>, _>>()?;
    copies.scope(|scope| {
        scope.enqueue_layers(&load, &events)?;
        // An engine would queue each layer's kernels after that layer's wait.
        events.iter().try_for_each(|arrived| model.wait(arrived))
    })
}
