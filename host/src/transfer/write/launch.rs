//! Checks a write of new tokens, and shapes its launch.

use std::ops::Range;

use bytemuck::Zeroable;
use kvferry_kernels::common::divisor::Divisor;
use kvferry_kernels::common::element::F32;
use kvferry_kernels::common::table::Table;
use kvferry_kernels::elementwise::{
    self as kernel, THREADS, WRITE_ELEMENTS, WRITE_FP8, WRITE_VECTORS, WriteSide,
};
use kvferry_kernels::movement::VECTOR_BYTES;

use crate::error::{check_equal, check_range};
use crate::exec::program::Program;
use crate::pool::views::{View, Views};
use crate::transfer::ids::check_unordered;
use crate::types::ids::{IdList, Unit};
use crate::types::launch::{Grid, Launch};
use crate::{Axis, Element, Error, Fp8, Result, Shape, Side};

const VECTOR: u64 = VECTOR_BYTES as u64;

pub struct Request {
    pub layer: usize,
    /// K, and V if the pool has it. One view of the pool holds each.
    pub sources: Vec<Source>,
    pub slots: IdList,
    pub conversion: Option<(Element, Fp8)>,
}

pub struct Source {
    pub name: &'static str,
    pub memory: Range<u64>,
    pub extents: [usize; 3],
    pub element_bytes: usize,
    pub strides: Option<[isize; 3]>,
    pub scale: Option<f32>,
    pub scales: Option<Range<u64>>,
}

/// The program, why it has its kernel, and the bytes that it stores.
pub fn plan(pool: &Views, request: &Request) -> Result<(Program, &'static str, u64)> {
    let holder = |kv: usize| {
        let holds = |view: &&View| {
            view.range(Axis::Layer).contains(&request.layer) && view.range(Axis::Kv).contains(&kv)
        };
        pool.list.iter().find(holds).expect("the caller has found it")
    };
    let Shape { blocks, tokens, .. } = holder(0).whole;
    check_range("the pool's number of slots", blocks * tokens, 0, Divisor::MAX as usize)?;
    let (limit, count) = ((blocks * tokens) as u32, request.slots.len());
    let listed = request.slots.checked(Unit::Slot, Side::Destination, limit)?;
    listed.iter().try_for_each(|slots| check_unordered(None, slots, false, Unit::Slot, limit))?;

    let mut params = kernel::Write {
        slot_limit: limit,
        block_slots: Divisor::new(tokens.max(1) as u32),
        ..Zeroable::zeroed()
    };
    let (used, mut bytes) = (request.sources.len(), 0);
    for (kv, source) in request.sources.iter().enumerate() {
        check_types(source, holder(kv).whole, request)?;
        params.sides[kv] = side(source, holder(kv), [request.layer, kv], count)?;
        check_scale(source, request, &mut params.sides[kv])?;
        bytes += count as u64
            * u64::from(params.sides[kv].units)
            * holder(kv).whole.element_bytes as u64;
        if (0..used).any(|other| holder(other).geometry.meets(&source.memory)) {
            return Err(Error::Overlap { first: "the pool".into(), second: source.name.into() });
        }
    }
    if bytes == 0 {
        return Ok((Program::default(), "there is nothing to write", 0));
    } else if !pool.is_injective || (used == 2 && params.sides[0].dst == params.sides[1].dst) {
        return Err(Error::Overlap {
            first: "an element of the pool".into(),
            second: "another".into(),
        });
    }
    params.element_bytes = request.sources[0].element_bytes as u32;
    params.types =
        request.conversion.map_or([0; 2], |(from, to)| [from, Element::Fp8(to)].map(Element::code));
    let stored_bytes = if request.conversion.is_some() { 1 } else { params.element_bytes };
    let vectors = params.sides[..used]
        .iter()
        .map(|side| in_vectors(side, [params.element_bytes, stored_bytes]));
    let (entry, reason) = match vectors
        .collect::<Option<Vec<_>>>()
        .filter(|_| params.types[0] != F32)
    {
        Some(sides) => {
            params.sides[..used].copy_from_slice(&sides);
            (
                request.conversion.map_or(WRITE_VECTORS, |_| WRITE_FP8),
                "its heads are aligned, and move as vectors",
            )
        }
        None => (
            WRITE_ELEMENTS,
            "it converts f32, or its heads are not aligned vectors, so it moves single elements",
        ),
    };
    let token_units = params.sides[0].units.max(params.sides[1].units);
    let units = count as u64 * u64::from(token_units);
    check_range("the number of vectors or elements in one write", units, 0, Divisor::MAX.into())?;
    (params.token_units, params.units) = (Divisor::new(token_units), units as u32);

    let mut program = Program::default();
    (params.slots, params.slot_bytes) = match request.slots {
        IdList::OnDevice { address, id_bytes, .. } => (Table::foreign(address), id_bytes),
        _ => (program.add_i32s(&listed.unwrap_or_default()), 4),
    };
    let grid = Grid { blocks: params.units.div_ceil(THREADS), threads: THREADS, shared_bytes: 0 };
    program.launches.push(Launch { uses_pdl: true, ..Launch::new(entry, &params, grid) });
    Ok((program, reason, bytes))
}

fn check_types(source: &Source, stored: Shape, request: &Request) -> Result<()> {
    let what = format_args!("the element size of {}", source.name);
    check_equal(what, source.element_bytes, request.sources[0].element_bytes)?;
    let Some((from, to)) = request.conversion else {
        return check_equal(what, source.element_bytes, stored.element_bytes);
    };
    check_equal(what, source.element_bytes, from.bytes())?;
    check_equal(format_args!("the element size of a pool of {to}"), stored.element_bytes, 1)
}

fn check_scale(source: &Source, request: &Request, side: &mut WriteSide) -> Result<()> {
    let refuse = |found: &dyn std::fmt::Display, expected: &str| {
        Err(Error::invalid(&format!("{}_scale", source.name), found, expected))
    };
    side.scale = source.scale.unwrap_or(1.0);
    if request.conversion.is_none() && (source.scale.is_some() || source.scales.is_some()) {
        return refuse(&"given", "left out, since nothing is converted to FP8");
    } else if !(side.scale.is_normal() && side.scale > 0.0) {
        return refuse(&side.scale, "finite, and at least 1.2e-38");
    }
    let Some(scales) = &source.scales else { return Ok(()) };
    let (bytes, heads) = (scales.end - scales.start, source.extents[1] as u64);
    if bytes != 4 && bytes != 4 * heads {
        return refuse(
            &format_args!("{bytes} bytes"),
            &format!("one f32, or one for each of {heads} heads"),
        );
    }
    check_equal(
        format_args!("the address of {}_scale, modulo 4,", source.name),
        scales.start as usize % 4,
        0,
    )?;
    (side.scales, side.scale_stride) = (Table::foreign(scales.start), (bytes != 4).into());
    Ok(())
}

/// One side, element by element.
fn side(source: &Source, view: &View, [layer, kv]: [usize; 2], tokens: usize) -> Result<WriteSide> {
    let (&Source { name, extents, element_bytes, .. }, geometry) = (source, &view.geometry);
    let Shape { heads, dim, .. } = view.whole;
    let nouns = ["tokens, one for each slot,", "heads", "elements in a head"];
    for (axis, expected) in [tokens, heads, dim].into_iter().enumerate() {
        check_equal(format_args!("{name}'s number of {}", nouns[axis]), extents[axis], expected)?;
    }
    let units = heads as u64 * dim as u64;
    check_range(
        format_args!("the number of elements in a token of {name}"),
        units,
        0,
        Divisor::MAX.into(),
    )?;
    if units == 0 || tokens == 0 {
        return Ok(WriteSide::zeroed());
    }
    let contiguous = [heads * dim, dim, 1].map(|elements| (elements * element_bytes) as isize);
    let strides: [i64; 3] = std::array::from_fn(|axis| {
        if extents[axis] > 1 { source.strides.unwrap_or(contiguous)[axis] as i64 } else { 0 }
    });
    let reaches = [0, 1, 2].map(|axis| i128::from(strides[axis]) * (extents[axis] as i128 - 1));
    let span = reaches.iter().map(|reach| reach.abs()).sum::<i128>() + element_bytes as i128;
    let length = i128::from(source.memory.end - source.memory.start);
    check_range(format_args!("the length of {name}"), length, span, isize::MAX as i128)?;
    let src = source.memory.start + reaches.iter().map(|reach| -reach.min(&0)).sum::<i128>() as u64;

    let within = [Axis::Block, Axis::Token, Axis::Head, Axis::Dim];
    if let Some(axis) = within.iter().find(|&&axis| geometry.base_strides[axis as usize] != 0) {
        return Err(Error::invalid("a listed axis of the pool", axis, "layer or kv"));
    }
    let (mut base, mut dst) = (0, geometry.origin);
    for (axis, index) in [(Axis::Layer as usize, layer), (Axis::Kv as usize, kv)] {
        let index = index - view.origin[axis];
        base += geometry.base_strides[axis] as usize * index;
        dst = dst.wrapping_add_signed(geometry.strides[axis].wrapping_mul(index as i64));
    }
    let bases = geometry.bases.on_host.as_deref().unwrap_or_default();
    let side = WriteSide {
        src,
        src_strides: strides.map(|stride| stride as u64),
        dst: dst.wrapping_add(bases.get(base).map_or(0, |base| base.address)),
        dst_strides: within.map(|axis| geometry.strides[axis as usize] as u64),
        head_units: Divisor::new(dim as u32),
        units: units as u32,
        ..Zeroable::zeroed()
    };
    let sizes = [element_bytes, view.whole.element_bytes];
    for ((name, bits), bytes) in [name, "the pool"].into_iter().zip(address_bits(&side)).zip(sizes)
    {
        if !bits.is_multiple_of(bytes as u64) {
            let expected = format!("multiples of its element size, {bytes}");
            return Err(Error::invalid(
                &format!("the address or a stride of {name}"),
                "unaligned",
                expected,
            ));
        }
    }
    Ok(side)
}

/// Every bit that is set in an address or a stride of the source, and of the destination.
fn address_bits(side: &WriteSide) -> [u64; 2] {
    [(side.src, &side.src_strides[..]), (side.dst, &side.dst_strides)]
        .map(|(start, strides)| strides.iter().fold(start, |bits, stride| bits | stride))
}

/// The same side in vectors of the destination, if it can be. `sizes` are those of both elements.
fn in_vectors(side: &WriteSide, sizes: [u32; 2]) -> Option<WriteSide> {
    let (elements, mut vectors) = (VECTOR_BYTES / sizes[1], *side);
    let is_adjacent = [side.src_strides[2], side.dst_strides[3]] == sizes.map(u64::from);
    let head_units = Some(side.head_units.get())
        .filter(|dim| is_adjacent && dim.is_multiple_of(elements))?
        / elements;
    (vectors.src_strides[2], vectors.dst_strides[3]) = ((elements * sizes[0]).into(), VECTOR);
    (vectors.head_units, vectors.units) = (Divisor::new(head_units), side.units / elements);
    address_bits(&vectors).iter().all(|bits| bits.is_multiple_of(VECTOR)).then_some(vectors)
}
