//! The library's specimens, with assertions instead of results.

use std::fmt::Debug;

use kvferry::validate::{Piece, Place, Specimen, compare};
use kvferry::{Device, Memory};

pub struct Arena {
    device: Device,
    specimen: Specimen,
    /// What it was filled with.
    pub initial: Vec<u8>,
}

impl Arena {
    pub fn new(device: &Device, place: Place, len: usize) -> Self {
        let specimen = Specimen::new(device, place, len).unwrap();
        Self { device: device.clone(), initial: device.read(specimen.memory()).unwrap(), specimen }
    }

    pub fn memory(&self) -> Memory<'_> {
        self.specimen.memory()
    }

    pub fn at(&self, offset: usize, bytes: usize) -> Memory<'_> {
        self.memory().slice(offset..offset + bytes).unwrap()
    }

    pub fn pairs<'a>(&'a self, dst: &'a Self, pieces: &[Piece]) -> Vec<(Memory<'a>, Memory<'a>)> {
        self.specimen.pairs(&dst.specimen, pieces).unwrap()
    }

    pub fn reset(&self) {
        self.specimen.reset().unwrap();
    }

    #[track_caller]
    pub fn assert_holds(&self, expected: &[u8], context: impl Debug) {
        if let Err(error) = compare(&self.device.read(self.memory()).unwrap(), expected) {
            panic!("{error}: {context:?}");
        }
    }

    #[track_caller]
    pub fn assert_untouched(&self) {
        self.assert_received(self, &[], "nothing should have been written");
    }

    /// Checks that exactly `pieces` of `src` have arrived.
    #[track_caller]
    pub fn assert_received(&self, src: &Self, pieces: &[Piece], context: impl Debug) {
        if let Err(error) = self.specimen.check(&src.specimen, pieces) {
            panic!("{error}: {context:?}");
        }
    }
}

/// What `dst` holds after `pieces` of `src` have arrived.
pub fn apply(src: &[u8], dst: &[u8], pieces: &[Piece]) -> Vec<u8> {
    let mut result = dst.to_vec();
    for piece in pieces {
        result[piece.dst..][..piece.bytes].copy_from_slice(&src[piece.src..][..piece.bytes]);
    }
    result
}

/// `count` pieces that are out of order and adjacent on neither side, and the room they need.
pub fn scattered(count: usize, bytes: usize) -> (Vec<Piece>, usize) {
    let step = bytes + 16;
    let piece =
        |index| Piece { src: index * step + 16, dst: (count - 1 - index) * step + 16, bytes };
    ((0..count).map(piece).collect(), count * step + 16)
}

/// Every pair of places.
pub fn directions() -> impl Iterator<Item = [Place; 2]> {
    const ALL: [Place; 4] = [Place::Device, Place::Pinned, Place::Registered, Place::Pageable];
    ALL.into_iter().flat_map(|src| ALL.map(|dst| [src, dst]))
}
