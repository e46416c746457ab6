//! Checks a transfer between two pools, and writes it as strided copies.

use std::ops::Range;

use super::Strided;
use super::pairing::{self, Nesting, Selection};
use super::staging::StagedCopy;
use crate::error::{check_equal, check_range};
use crate::exec::faults::Report;
use crate::pool::views::Views;
use crate::transfer::collisions::Search;
use crate::transfer::ids::{self, HostIds, IdTable};
use crate::transfer::request::Request;
use crate::types::ids::Unit;
use crate::types::memory_kind::MemoryKinds;
use crate::types::ranges::intersect;
use crate::{Error, Result, Side};

/// Each layer costs a launch and an event.
const MAX_SEPARATE_LAYERS: usize = 1 << 16;

impl Strided {
    pub fn between(pools: [&Views; 2], kinds: [MemoryKinds; 2], request: &Request) -> Result<Self> {
        // 1. Check the ranges and the ids.
        let Request { unit, ids: [src_list, dst_list], by_layer, .. } = request;
        let layers = request.checked_layers(pools.map(|pool| &pool.members[..]))?;
        let limits = [
            request.id_limit(Side::Source, pools[0])?,
            request.id_limit(Side::Destination, pools[1])?,
        ];
        let (pairings, may_repeat) = pairing::pair_views(pools, request, &layers)?;
        let what = format_args!("the number of destination {}s", unit.noun());
        check_equal(what, dst_list.len(), src_list.len())?;
        let listed = ids::check_lists(request, limits)?;
        let is_one_pool = pools[0].is_same_as(pools[1]);
        let all_heads = pools[0].members.iter().map(|shape| shape.heads).max().unwrap_or(0);
        let heads = request.heads.clone().map(|range| range.unwrap_or(0..all_heads));
        let is_same_memory = is_one_pool
            && (intersect(&layers[0], &layers[1]) || pools[0].has_shared_views())
            && intersect(&heads[0], &heads[1]);
        let is_in_place =
            check_order(request, [&layers, &heads], &listed, is_same_memory, limits[1])?;
        let mut job = Self { kinds, layers: by_layer.then(|| layers[0].len()), ..Self::default() };
        let what = "the number of layers to move one by one";
        check_range(what, job.layers.unwrap_or(0), 0, MAX_SEPARATE_LAYERS)?;

        // 2. Leave to the kernel what the host cannot check.
        if listed.iter().any(Option::is_none) {
            job.report = Some(Report { unit: *unit, limits });
            job.collisions = Search::new(request, &listed, limits, is_same_memory && !is_in_place);
            // The host has put -1 in place of the padding in its own lists.
            job.padding_id =
                request.padding_id.map(|id| if listed[1].is_some() { -1 } else { id as i32 });
        }
        job.has_device_tables =
            job.report.is_some() || pools[1].list[0].geometry.bases.on_host.is_none();

        // 3. Write a strided copy for each pairing of views and each size of group that the ids form.
        let block_tokens = (!is_in_place).then(|| pools.map(|pool| pool.members[0].tokens));
        let selections = if pairings.is_empty() {
            Vec::new()
        } else {
            select(request, listed, limits, block_tokens)
        };
        let nesting = if is_in_place { Nesting::IdsInnermost } else { Nesting::Free };
        for ids in &selections {
            for pairing in &pairings {
                job.copies.push(pairing.copy(ids, nesting, *by_layer)?);
            }
            job.in_place = is_in_place.then_some(ids.groups as u64);
        }
        if !job.copies.is_empty() {
            check_bytes(pools, &job, is_one_pool, pools[1].is_injective && !may_repeat)?;
        }
        if let (Some(side), [ids], [_, _, ..]) = (job.host_side(), &selections[..], &pairings[..])
            && (*unit, by_layer) == (Unit::Block, &false)
            && pools[side].is_injective
            && !pools[side].has_shared_views()
        {
            job.whole_blocks = StagedCopy::of_whole_blocks(&pairings, ids, side)?.map(Box::new);
        }
        Ok(job.ordered())
    }
}

/// Refuses ids on the host whose result would depend on their order, and returns whether all
/// sources must be read first.
fn check_order(
    request: &Request,
    [layers, heads]: [&[Range<usize>; 2]; 2],
    [src, dst]: &HostIds,
    is_same_memory: bool,
    limit: u32,
) -> Result<bool> {
    let check = |is_same_memory| match dst {
        Some(dst) => ids::check_unordered(
            src.as_deref().map(Vec::as_slice),
            dst,
            is_same_memory,
            request.unit,
            limit,
        ),
        None => Ok(()),
    };
    if !request.in_place || !is_same_memory {
        return check(is_same_memory).map(|()| false);
    } else if src.is_some() && dst.is_some() && check(true).is_ok() {
        return Ok(false);
    }
    check(false)?;
    for (name, [from, to]) in [("layer", layers), ("head", heads)] {
        if from != to {
            let what = format!("the destination's {name} range in place");
            return Err(Error::invalid(
                &what,
                format_args!("{to:?}"),
                format_args!("the source's, {from:?}"),
            ));
        }
    }
    Ok(true)
}

/// The ids of the strided copies, none of which is empty. With `block_tokens`, slots on the host
/// that fill blocks move as blocks.
fn select(
    request: &Request,
    listed: HostIds,
    limits: [u32; 2],
    block_tokens: Option<[usize; 2]>,
) -> Vec<Selection> {
    let (unit, single) = (request.unit, (request.unit == Unit::Slot).then_some((1, [1; 2])));
    let (groups, tables) = match (listed, block_tokens) {
        ([Some(src), Some(dst)], Some(block_tokens))
            if unit == Unit::Slot && !ids::are_all_single([&src, &dst], block_tokens) =>
        {
            let selection = |tier: ids::Groups| Selection {
                unit,
                groups: tier.firsts[0].len() / (tier.tokens / tier.stretch_tokens[0]),
                tokens: Some((tier.tokens, tier.stretch_tokens)),
                tables: tier.firsts.map(|ids| IdTable::Listed(ids.into())),
                limits,
            };
            return ids::group_slots([&src, &dst], block_tokens)
                .into_iter()
                .map(selection)
                .collect();
        }
        ([Some(src), Some(dst)], _) => {
            let may_have_padding = unit == Unit::Slot || request.padding_id.is_some();
            let lists =
                if may_have_padding { ids::without_padding([src, dst]) } else { [src, dst] };
            (lists[0].len(), lists.map(IdTable::Listed))
        }
        ([src, dst], _) => {
            let [from, to] = &request.ids;
            (from.len(), [IdTable::new(from, src), IdTable::new(to, dst)])
        }
    };
    Vec::from_iter((groups != 0).then_some(Selection {
        unit,
        groups,
        tokens: single,
        tables,
        limits,
    }))
}

/// Refuses work in which distinct ids, layers or heads still come to the same byte.
fn check_bytes(
    pools: [&Views; 2],
    job: &Strided,
    is_one_pool: bool,
    is_injective: bool,
) -> Result<()> {
    let first = &pools[1].list[0].geometry;
    let has_hidden_addresses = job.has_device_tables;
    if !is_injective && (has_hidden_addresses || job.in_place.is_some()) {
        let expected = "nested, and its arrays apart, so that no two elements can share a byte, when tables are on the device or it is in place";
        return Err(Error::invalid(
            "the destination's list of strides",
            format_args!("{:?}", first.strides),
            expected,
        ));
    }
    let are_apart = is_one_pool || !pools[0].shares_memory_with(pools[1]);
    if !are_apart && has_hidden_addresses && pools[0].may_meet(pools[1]) {
        return Err(Error::invalid(
            "the destination of ids on the device",
            "another view of the source's memory",
            "the same pool, or lie apart from it",
        ));
    }
    match is_injective && are_apart || has_hidden_addresses {
        true => Ok(()),
        false => job.check_every_run(|address| pools[1].layers_at(address)),
    }
}
