//! Each case takes a device, and panics if kvferry gets something wrong.

mod attention;
mod awkward_layouts;
mod bad_computations;
pub mod bad_pairs;
pub mod bad_transfers;
mod between_gpus;
mod busy_streams;
mod conv;
mod decode;
mod device_ids;
mod device_tables;
mod endurance;
pub mod examples;
mod fuzzed;
mod known_attention;
mod memory;
pub mod mixed_pools;
pub mod packing;
pub mod pairs;
pub mod pitched;
mod queued_transfers;
pub mod random_transfers;
mod reserved;
pub mod skipping_and_in_place;
mod soundness;
mod streams;
mod transfers;
mod two_gpus;
pub mod types;
mod work;
mod writes;

use kvferry::Device;

type Case = (&'static str, fn(&Device));

macro_rules! cases {
    ($($module:ident: $($case:ident),*;)*) => {
        vec![$($((concat!(stringify!($module), "::", stringify!($case)), $module::$case as fn(&Device)),)*)*]
    };
}

pub fn all() -> Vec<Case> {
    cases! {
        pairs: random_pairs, random_host_pairs, every_alignment, odd_records, more_pairs_than_a_grid_side,
            one_large_pair_fills_the_gpu, empty_entry, empty_work, mixed_directions, auto_says_what_it_picked,
            pages_of_many_layers_are_staged;
        bad_pairs: on_the_host, on_the_gpu;
        device_tables: random_tables, sizes_in_several_rounds, tables_are_read_at_run_time, bad_tables;
        memory: buffers_start_zeroed, pageable_memory, two_registrations, offsets_past_4_gib,
            running_out_of_memory, scratch_is_bounded, a_pool_is_used_as_it_now_is, pinned_in_strips,
            running_out_of_memory_for_staging;
        streams: legacy_stream, batch_modes, capture, foreign_capture, tables_in_flight, stream_order,
            pageable_source_follows_the_stream, one_plan_on_two_streams, scope_waits_after_a_panic,
            context_is_left_alone, owners_outlive_their_work, owners_may_free_memory_during_a_capture;
        transfers: presets, permutes, mla_records, padded_pages, padding_slot, reblocking, resharding,
            within_one_pool, parts_in_allocations_of_their_own, more_blocks_than_a_grid_side,
            a_pool_of_many_parts_may_go_before_its_work,
            pools_past_4_gib, empty_transfers, auto_picks_by_the_host_side, staging_is_capped;
        examples: check_copy, offload, by_layer;
        random_transfers: between_any_memory, on_the_host, with_ids_on_the_device;
        mixed_pools: between_any_memory, two_shapes_are_staged_as_whole_blocks, each_layer_arrives_whole, split_axes;
        skipping_and_in_place: a_null_block_is_left_alone, random_moves_in_place, mixed_layers_in_place,
            compaction_larger_than_the_scratch, what_cannot_be_in_place;
        device_ids: a_skipped_pair_touches_nothing, collisions_are_reported, collisions_in_a_packed_transfer,
            two_views_of_one_memory;
        packing: every_route_gives_the_cpu_s_bytes, ids_on_the_device_in_a_graph, damage_is_named_and_stays_in_bounds,
            layers_of_several_types, a_spill_area_is_shared_and_taken_back, a_block_s_own_spill_area_moves_with_it,
            files_go_between_any_pools, what_a_packed_pool_cannot_do;
        types: transfers, writes;
        work: each_run_has_its_own_fault, an_unasked_fault_fails_the_next_call, a_work_orders_and_times_its_run,
            used_bytes_follows_the_writers_of_its_block, layers_are_staged_together;
        bad_transfers: on_the_host, on_the_gpu;
        queued_transfers: layer_by_layer, one_layer_of_a_plan, consecutive_host_slots_are_staged,
            ids_in_flight, follows_its_stream, capture,
            ids_change_between_replays, two_threads_on_two_streams;
        busy_streams: a_short_load_overtakes_queued_dmas, an_overtaking_load_has_the_tables_of_pools_that_are_gone,
            a_third_stream_does_without_staging_buffers,
            tables_wait_for_no_other_stream, a_load_to_ids_on_the_device_is_staged, an_idle_stream_s_ids_are_fetched;
        awkward_layouts: token_and_dim_swapped, token_and_dim_swapped_in_unaligned_rows,
            host_memory_off_its_lines, long_dmas_to_unaligned_host_memory,
            tokens_in_pageable_memory;
        writes: every_half_becomes_the_nearest_fp8, random_writes, a_graph_reads_its_slots_at_each_replay,
            bad_writes;
        pitched: random_rows, rows_of_one_element, more_rows_than_a_grid_side, pitch_of_2_gib,
            rows_across_two_registrations, bad_rows, random_arrays, bad_arrays;
        bad_computations: attention, the_workspace_is_a_bit_for_each_element, conv;
        reserved: holes_between_layers, runs_cross_adjacent_mappings, a_pool_may_have_holes,
            pairs_and_tables_refuse_holes;
        soundness: a_scope_that_joins_a_capture, a_capture_that_begins_in_a_scope, a_pool_of_no_blocks,
            dropped_graphs_give_their_scratch_back;
        endurance: dropping_everything_with_work_in_flight;
        fuzzed: arbitrary_arguments, findings;
    }
}

/// The cases that the simulator cannot run, or would take too long over.
pub fn on_hardware() -> Vec<Case> {
    cases! {
        known_attention: row_with_no_visible_key, more_queries_than_keys, causal_alignment, empty_sequences,
            nan_beyond_the_length, more_sequences_than_a_grid_side, rising_scores,
            keys_that_no_query_sees_may_be_nan, very_large_scores, bounds_are_hints_and_packed_padding_is_zero,
            wrong_tables_on_the_device_give_nan, no_workspace, every_fp8_value,
            a_scale_on_the_device_may_have_any_sign,
            a_bias_may_be_the_lowest_number, a_stride_of_0_says_why_it_is_portable, a_restored_cache_is_usable_as_it_lies;
        attention: sampler, tile_edges, every_head_size, random_jobs, blocks_take_many_jobs, copies_of_the_cache, repeats_bit_for_bit,
            the_harness_can_fail, offsets_past_2_to_the_31;
        decode: sampler, random_jobs, latent_attention, many_short_and_few_long, repeats_bit_for_bit,
            an_invariant_result_does_not_depend_on_the_batch;
        conv: odd_channels, output_stride, sampler, random_shapes, random_groups, random_depthwise,
            large_depthwise, many_small_images, unit_strides,
            many_tiles, extreme_shapes,
            repeats_bit_for_bit,
            past_2_to_the_31_elements;
        examples: check_attention;
        endurance: work_goes_on_after_memory_has_run_out, soak;
    }
}

pub fn on_two_gpus() -> Vec<Case> {
    cases! {
        two_gpus: memory_of_the_other, streams_and_events_of_the_other, host_memory_serves_both;
        between_gpus: random_transfers, mixed_layers, many_parts, packed_pools, spill_areas, pairs_and_rows,
            mapped_ranges, ids_and_tables_on_a_gpu, both_streams_are_followed, layer_by_layer, graphs,
            opposite_transfers_on_two_threads;
    }
}
