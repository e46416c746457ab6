//! Each case takes a device, and panics if kvferry gets something wrong.

pub mod bad_pairs;
mod device_tables;
mod memory;
pub mod pairs;
mod streams;

use kvferry::Device;

type Case = (&'static str, fn(&Device));

macro_rules! cases {
    ($($module:ident: $($case:ident),*;)*) => {
        [$($((concat!(stringify!($module), "::", stringify!($case)), $module::$case as fn(&Device)),)*)*]
    };
}

pub fn all() -> impl Iterator<Item = Case> {
    cases! {
        pairs: random_pairs, random_host_pairs, every_alignment, odd_records, more_pairs_than_a_grid_side,
            one_large_pair_fills_the_gpu, empty_entry, empty_work, mixed_directions, auto_says_what_it_picked;
        bad_pairs: on_the_host, on_the_gpu;
        device_tables: random_tables, sizes_in_several_rounds, tables_are_read_at_run_time, bad_tables;
        memory: buffers_start_zeroed, pageable_memory, two_registrations, offsets_past_4_gib,
            running_out_of_memory, scratch_is_bounded;
        streams: legacy_stream, batch_modes, capture, foreign_capture, tables_in_flight, stream_order,
            pageable_source_follows_the_stream, one_plan_on_two_streams, scope_waits_after_a_panic,
            context_is_left_alone;
    }
    .into_iter()
}
