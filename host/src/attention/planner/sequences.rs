//! Checks the tables that say how long sequences are and where their pages lie.

use std::ops::Range;

use bytemuck::Zeroable;
use kvferry_kernels::attention::{Integers, Lengths, MAX_TOKENS, Pages};
use kvferry_kernels::common::divisor::Divisor;
use kvferry_kernels::common::table::Table;

use crate::error::{check_equal, check_range};
use crate::exec::compute::Computation;
use crate::types::ids::{IdList, MAX_PAIRS, check_count};
use crate::types::ranges::intersect;
use crate::{Error, Ids, Result};

/// A table of the sequences' starts, with one more entry for the end, or of their lengths.
#[derive(Clone, Debug)]
pub struct LengthTable<'a> {
    pub name: &'static str,
    pub entries: Ids<'a>,
    pub is_cumulative: bool,
}

/// The table, and its entries if the host knows them.
fn integers<'a>(
    name: &'static str,
    ids: &Ids<'a>,
    computation: &mut Computation<'a>,
) -> Result<(Integers, Option<Vec<i32>>)> {
    check_count(format_args!("entries in {name}"), ids.list.len())?;
    let refuse = |at: usize, value| Error::OutOfRange {
        what: format!("entry {at} of {name}"),
        value,
        min: 0,
        max: i32::MAX.into(),
    };
    let values: Vec<_> = match (&ids.list, ids.memory) {
        (IdList::Listed { oversized: Some((at, value)), .. }, _) => {
            return Err(refuse(*at, *value));
        }
        (IdList::TooLong(_, refusal), _) => return Err((**refusal).clone()),
        (IdList::Listed { values, .. }, _) => values.to_vec(),
        (IdList::Range(range), _) => {
            let narrow = |(at, value): (_, usize)| {
                i32::try_from(value).map_err(|_| refuse(at, value as i128))
            };
            range.clone().enumerate().map(narrow).collect::<Result<_>>()?
        }
        (&IdList::OnDevice { count, id_bytes, .. }, memory) => {
            let memory = memory.expect("ids on the device keep their memory");
            let address = computation.read(
                name,
                memory,
                count as u128 * u128::from(id_bytes),
                id_bytes as usize,
            )?;
            return Ok((
                Integers { table: Table::foreign(address), entry_bytes: id_bytes.into() },
                None,
            ));
        }
    };
    Ok((Integers { table: computation.program.add_i32s(&values), entry_bytes: 4 }, Some(values)))
}

/// One side's lengths, and each of them if the host knows it. `capacity` is set if it is packed.
/// No length may pass `limit`.
pub fn lengths<'a>(
    side: &str,
    table: Option<&LengthTable<'a>>,
    [batch, most, limit]: [usize; 3],
    capacity: Option<usize>,
    computation: &mut Computation<'a>,
) -> Result<(Lengths, Option<Vec<usize>>)> {
    if capacity.is_some() && !table.is_some_and(|table| table.is_cumulative) {
        return Err(Error::invalid(
            &format!("the table of {side} starts"),
            "missing",
            "given for a packed tensor",
        ));
    }
    let capacity = capacity.unwrap_or(i32::MAX as usize);
    let limit = if table.is_some() { limit.min(MAX_TOKENS as usize) } else { most };
    let [most, limit, capacity] = [most, limit, capacity].map(|tokens| tokens as u32);
    let mut lengths = Lengths { most, limit, capacity, ..Lengths::zeroed() };
    let Some(&LengthTable { name, ref entries, is_cumulative }) = table else {
        return Ok((lengths, None));
    };
    check_equal(
        format_args!("the length of {name}"),
        entries.list.len(),
        batch + usize::from(is_cumulative),
    )?;
    let (integers, values) = integers(name, entries, computation)?;
    (lengths.integers, lengths.is_cumulative) = (integers, is_cumulative.into());

    let Some(values) = values else { return Ok((lengths, None)) };
    let (mut each, mut start) = (Vec::with_capacity(batch), 0);
    for (at, value) in values.into_iter().map(i64::from).enumerate() {
        let is_first_start = is_cumulative && at == 0;
        let end = if is_first_start { i64::MAX } else { start + i64::from(limit) };
        check_range(format_args!("entry {at} of {name}"), value, start, end.min(capacity.into()))?;
        each.extend((!is_first_start).then_some((value - start) as usize));
        start = if is_cumulative { value } else { 0 };
    }
    Ok((lengths, Some(each)))
}

/// `needed` gives the keys that a sequence is known to use.
pub fn pages<'a>(
    table: &Ids<'a>,
    [batch, keys, page_tokens, count]: [usize; 4],
    needed: impl Fn(usize) -> Range<u32>,
    computation: &mut Computation<'a>,
) -> Result<Pages> {
    const NAME: &str = "the block table";
    check_equal(
        format_args!("the length of {NAME}, modulo the batch,"),
        table.list.len() % batch,
        0,
    )?;
    let per_sequence = table.list.len() / batch;
    check_range(
        format_args!("the width of {NAME}"),
        per_sequence,
        keys.div_ceil(page_tokens),
        MAX_PAIRS,
    )?;
    let (integers, values) = integers(NAME, table, computation)?;
    for (at, page) in values.into_iter().flatten().enumerate() {
        let (first, needed) = (at % per_sequence * page_tokens, needed(at / per_sequence));
        let is_used =
            intersect(&(first..first + page_tokens), &(needed.start as usize..needed.end as usize));
        check_range(
            format_args!("entry {at} of {NAME}"),
            page,
            if is_used { 0 } else { -1 },
            count as i32 - 1,
        )?;
    }
    Ok(Pages {
        integers,
        tokens: Divisor::new(page_tokens as u32),
        per_sequence: per_sequence as u32,
        count: count as u32,
        box_rows: 0,
    })
}
