use kvferry::validate::{Piece, Place, Specimen, Trial};
use kvferry::{Device, Options};

fn main() -> kvferry::Result<()> {
    let device = Device::open(0)?;
    let src = Specimen::new(&device, Place::Pinned, 4096)?;
    let dst = Specimen::new(&device, Place::Device, 4096)?;
    let pieces = [Piece { src: 0, dst: 1024, bytes: 512 }, Piece { src: 2048, dst: 16, bytes: 7 }];

    // Your own kernel goes here. It must have finished when the closure returns.
    let copy = || device.plan_copy(src.pairs(&dst, &pieces)?, &Options::new())?.run();
    Trial::new(&src, &dst, pieces.to_vec()).verify(copy).map(drop)
}
