//! Small f16 tensors on the device.

use half::f16;
use kvferry::{Device, DeviceBuffer, Memory};

use super::upload;

/// Each of `rows`, repeated `width` times.
pub fn rows_of(device: &Device, rows: &[f32], width: usize) -> DeviceBuffer {
    let repeated = rows.iter().flat_map(|&value| vec![f16::from_f32(value).to_bits(); width]);
    upload(device, &Vec::from_iter(repeated))
}

/// The value of each row of `width`, whose elements must all be alike.
pub fn read_rows<'a>(device: &Device, memory: impl Into<Memory<'a>>, width: usize) -> Vec<f32> {
    let bytes = device.read(memory).unwrap();
    let value = |row: &[[u8; 2]]| {
        assert!(row.iter().all(|element| *element == row[0]), "{row:?}");
        f16::from_le_bytes(row[0]).to_f32()
    };
    bytes.as_chunks().0.chunks(width).map(value).collect()
}

pub fn read_f32<'a>(device: &Device, memory: impl Into<Memory<'a>>) -> Vec<f32> {
    device
        .read(memory)
        .unwrap()
        .as_chunks()
        .0
        .iter()
        .map(|&bytes| f32::from_le_bytes(bytes))
        .collect()
}
