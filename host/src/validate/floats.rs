//! Floating-point test data on the host, and outputs that show a stray or a missing write.

use std::f64::consts::TAU;
use std::sync::LazyLock;

use half::{bf16, f16};

use super::noise::fill;
use crate::{Device, DeviceBuffer, Element, Error, Memory, Result};

/// Bytes on each side of an output.
const GUARD_BYTES: usize = 1024;
/// In every type, a value made of these bytes is a NaN.
pub const POISON: u8 = 0xFF;

/// `count` numbers from 0 to 65,535.
pub fn draws(count: usize, seed: u64) -> Vec<u16> {
    let mut draws = vec![0; count];
    fill(bytemuck::cast_slice_mut(&mut draws), seed);
    draws
}

/// A standard normal number for each draw.
pub fn normal(draw: u16) -> f32 {
    static TABLE: LazyLock<Vec<f32>> = LazyLock::new(|| {
        let uniform = |draw: u16| (f64::from(draw) + 0.5) / 65_536.0;
        let box_muller = |(radius, angle)| {
            ((-2.0 * uniform(radius).ln()).sqrt() * (TAU * uniform(angle)).cos()) as f32
        };
        (0..=u16::MAX).zip(draws(1 << 16, 0)).map(box_muller).collect()
    });
    TABLE[usize::from(draw)]
}

/// Values of f16, bf16 or f32, as their bytes.
#[derive(Clone)]
pub struct Floats {
    pub element: Element,
    pub bytes: Vec<u8>,
}

impl Floats {
    pub fn poisoned(element: Element, len: usize) -> Self {
        Self { element, bytes: vec![POISON; len * element.bytes()] }
    }

    pub fn get(&self, index: usize) -> f64 {
        let half = || self.bytes.as_chunks().0[index];
        match self.element {
            Element::F16 => f16::from_le_bytes(half()).to_f64(),
            Element::Bf16 => bf16::from_le_bytes(half()).to_f64(),
            _ => f32::from_le_bytes(self.bytes.as_chunks().0[index]).into(),
        }
    }

    pub fn set(&mut self, index: usize, value: f32) {
        match self.element {
            Element::F16 => {
                self.bytes.as_chunks_mut().0[index] = f16::from_f32(value).to_le_bytes()
            }
            Element::Bf16 => {
                self.bytes.as_chunks_mut().0[index] = bf16::from_f32(value).to_le_bytes()
            }
            _ => self.bytes.as_chunks_mut().0[index] = value.to_le_bytes(),
        }
    }

    pub fn poison(&mut self, start: usize, len: usize) {
        self.bytes[start * self.element.bytes()..][..len * self.element.bytes()].fill(POISON);
    }

    /// Fails with the first value that is not poison. The caller has poisoned those it expects.
    pub fn check_untouched(&self, what: &str) -> Result<()> {
        match self.bytes.iter().position(|&byte| byte != POISON) {
            Some(at) => Err(wrong(
                format!("value {} of {what}", at / self.element.bytes()),
                self.get(at / self.element.bytes()),
                "left alone",
            )),
            None => Ok(()),
        }
    }
}

/// `value` as `element` holds it.
pub fn rounded(element: Element, value: f32) -> f32 {
    match element {
        Element::F16 => f16::from_f32(value).to_f32(),
        Element::Bf16 => bf16::from_f32(value).to_f32(),
        _ => value,
    }
}

/// The largest relative error of rounding to `element`.
pub fn roundoff(element: Element) -> f64 {
    0.5f64.powi(match element {
        Element::F16 => 11,
        Element::Bf16 => 8,
        _ => 24,
    })
}

pub fn wrong(what: String, found: f64, expected: impl std::fmt::Display) -> Error {
    Error::WrongValue { what, found: found.to_string(), expected: expected.to_string() }
}

pub fn upload(device: &Device, bytes: &[u8]) -> Result<DeviceBuffer> {
    let buffer = device.alloc(bytes.len())?;
    device.write(&buffer, bytes).map(|()| buffer)
}

/// An output on the device, between guards.
pub struct Guarded {
    device: Device,
    buffer: DeviceBuffer,
    element: Element,
}

impl Guarded {
    pub fn new(device: &Device, element: Element, len: usize) -> Result<Self> {
        Ok(Self {
            device: device.clone(),
            buffer: device.alloc(len * element.bytes() + 2 * GUARD_BYTES)?,
            element,
        })
    }

    pub fn memory(&self) -> Memory<'_> {
        let whole = self.buffer.memory();
        whole
            .slice(GUARD_BYTES..whole.len() - GUARD_BYTES)
            .expect("the guards are inside the buffer")
    }

    pub fn poison(&self) -> Result<()> {
        self.device.write(&self.buffer, &vec![POISON; self.buffer.memory().len()])
    }

    /// Checks the guards, and returns what lies between them.
    pub fn read(&self) -> Result<Floats> {
        let (mut bytes, element) = (self.device.read(&self.buffer)?, self.element);
        Floats { element, bytes: bytes.split_off(bytes.len() - GUARD_BYTES) }
            .check_untouched("the guard after the output")?;
        Floats { element, bytes: bytes.drain(..GUARD_BYTES).collect() }
            .check_untouched("the guard before the output")?;
        Ok(Floats { element, bytes })
    }
}

/// All of `0..count` if that is at most `most`; else `edges` and a spread of others.
pub fn sample(count: usize, most: usize, edges: impl IntoIterator<Item = usize>) -> Vec<usize> {
    if count <= most {
        return (0..count).collect();
    }
    let spread = draws(most, 1)
        .into_iter()
        .enumerate()
        .map(|(index, draw)| (index * count + usize::from(draw) * count / 65_536) / most);
    let mut chosen: Vec<_> = spread.chain(edges).collect();
    chosen.sort_unstable();
    chosen.dedup();
    chosen
}

/// `work` on each of `items`, on all the CPU's threads.
pub fn in_parallel<T: Send>(items: &[usize], work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let share =
        items.len().div_ceil(std::thread::available_parallelism().map_or(1, usize::from)).max(16);
    std::thread::scope(|scope| {
        let spawn = |items: &'_ [usize]| {
            let (items, work) = (items.to_vec(), &work);
            scope.spawn(move || Vec::from_iter(items.into_iter().map(work)))
        };
        let threads: Vec<_> = items.chunks(share).map(spawn).collect();
        threads
            .into_iter()
            .flat_map(|thread| thread.join().expect("an oracle does not panic"))
            .collect()
    })
}
