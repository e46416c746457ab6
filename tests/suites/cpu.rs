//! What works with no driver at all.

use kvferry::validate::{BlockFormat, Permutation, Piece, Place, Specimen, compare, fill};
use kvferry::{Device, Error, Ids, Layout, Memory, Options, Pool, Route, Shape};
use kvferry_tests::cases;
use kvferry_tests::support::assert_refused;
use kvferry_tests::support::pools::SMALL;

#[test]
fn random_pairs_between_ordinary_allocations() {
    cases::pairs::random_host_pairs(&Device::cpu());
}

#[test]
fn bad_pairs_are_refused() {
    cases::bad_pairs::on_the_host(&Device::cpu());
}

#[test]
fn random_transfers_and_pitched_copies() {
    cases::random_transfers::on_the_host(&Device::cpu());
    cases::pitched::random_rows(&Device::cpu());
}

#[test]
fn pools_of_differing_layers_and_split_axes() {
    cases::mixed_pools::on_the_host(&Device::cpu());
    cases::mixed_pools::split_axes(&Device::cpu());
    cases::mixed_pools::mistakes_name_their_layer(&Device::cpu());
}

#[test]
fn blocks_stored_in_format_1_open() {
    cases::mixed_pools::the_stored_sample_opens(&Device::cpu());
}

#[test]
fn packed_pools() {
    cases::packing::every_route_gives_the_cpu_s_bytes(&Device::cpu());
    cases::packing::damage_is_named_and_stays_in_bounds(&Device::cpu());
    cases::packing::a_spill_area_is_shared_and_taken_back(&Device::cpu());
    cases::packing::files_go_between_any_pools(&Device::cpu());
    cases::packing::what_a_packed_pool_cannot_do(&Device::cpu());
}

#[test]
fn pools_of_two_types_are_refused() {
    cases::types::transfers(&Device::cpu());
}

#[test]
fn transfers_in_place() {
    cases::skipping_and_in_place::random_moves_in_place(&Device::cpu());
    cases::skipping_and_in_place::mixed_layers_in_place(&Device::cpu());
}

#[test]
fn bad_transfers_and_rows_are_refused() {
    cases::bad_transfers::on_the_host(&Device::cpu());
    cases::pitched::bad_rows(&Device::cpu());
}

#[test]
fn the_permute_oracle_rejects_the_wrong_format() {
    let (device, formats) = (Device::cpu(), [BlockFormat::Nhd, BlockFormat::Hnd]);
    let permutation = Permutation::new(&device, SMALL, formats, [Place::Pageable; 2]).unwrap();
    let [src, dst] = permutation.sides();
    let run_as = |format: BlockFormat| {
        let parts =
            dst.part_starts().iter().map(|&start| dst.specimen().memory().slice(start..).unwrap());
        kvferry::permute(&src.pool()?, &Pool::new(&device, format.layout(SMALL)?, parts)?)
            .plan(&Options::new())?
            .run()
    };
    assert_eq!(permutation.trial().verify(|| run_as(BlockFormat::Hnd)), Ok(Route::Cpu));
    assert_refused(permutation.trial().verify(|| run_as(BlockFormat::Nhd)), "but should be");
}

#[test]
fn a_large_copy_is_shared_between_threads_without_gaps() {
    let (mut from, mut to) = (vec![0; (24 << 20) + 3], vec![0; (24 << 20) + 3]);
    fill(&mut from, 1);
    Device::cpu().write(Memory::new_mut(&mut to), &from).unwrap();
    compare(&to, &from).unwrap();
}

#[test]
fn plans_that_write_the_same_memory_take_turns() {
    let (device, mut to) = (Device::cpu(), vec![0u8; 1 << 20]);
    let dst = Memory::new_mut(&mut to);
    std::thread::scope(|scope| {
        for value in 1..=3 {
            let device = &device;
            scope.spawn(move || {
                for _ in 0..50 {
                    device.write(dst, &vec![value; 1 << 20]).unwrap();
                    let seen = device.read(dst).unwrap();
                    assert!(seen.iter().all(|&byte| byte == seen[0]), "a torn copy");
                }
            });
        }
    });
}

#[test]
fn ids_are_taken_in_any_form() {
    let (device, blocks) = (Device::cpu(), Shape::mla(3, 1, 1, 1));
    let layout = Layout::new(blocks, "block").unwrap();
    let list = vec![1u32, 2];
    let forms: [Ids; 6] = [
        (1..3).into(),
        [1i32, 2].into(),
        (&[1i64, 2]).into(),
        (&list).into(),
        list[..].into(),
        vec![1usize, 2].into(),
    ];
    for ids in forms {
        let mut to = *b"...";
        let [src, dst] = [Memory::new(b"abc"), Memory::new_mut(&mut to)]
            .map(|memory| Pool::new(&device, layout.clone(), [memory]).unwrap());
        kvferry::transfer(&src, &dst, ids, [2, 0]).plan(&Options::new()).unwrap().run().unwrap();
        assert_eq!(&to, b"c.b");
    }
}

#[test]
fn the_cpu_refuses_gpu_work() {
    let device = Device::cpu();
    assert!(matches!(device.alloc(1), Err(Error::NoGpu { .. })));
    assert!(matches!(device.stream(), Err(Error::NoGpu { .. })));
    let mut to = [0u8];
    let pair = (Memory::new(&[1u8]), Memory::new_mut(&mut to));
    assert_refused(
        device.plan_copy([pair], &Options::new().route(Route::Kernel)),
        "the device is the CPU",
    );
}

#[test]
fn slices_stay_inside_their_memory() {
    let memory = Memory::new(&[0u16; 4]);
    assert_eq!(memory.slice(2..=7).unwrap().len(), 6);
    assert_refused(memory.slice(..9), "is 9, but must be from 0 to 8");
    assert_refused(memory.slice(9..), "is 9, but must be from 0 to 8");
    assert_refused(memory.slice(..=usize::MAX), "is 18446744073709551616");
}

#[test]
fn compare_names_the_first_wrong_byte() {
    assert_refused(compare(&[1, 2, 3], &[1, 9, 9]), "byte 1 is 0x02, but should be 0x09");
    assert_refused(compare(&[1], &[1, 2]), "is 1, but must be 2");
}

#[test]
fn a_specimen_rejects_a_missing_a_misplaced_and_a_stray_copy() {
    let device = Device::cpu();
    let [src, dst] = [(); 2].map(|()| Specimen::new(&device, Place::Pageable, 9 << 20).unwrap());
    let piece = Piece { src: 3, dst: (4 << 20) - 21, bytes: 100 };
    assert_refused(dst.check(&src, &[piece]), "but should be");
    device.plan_copy(src.pairs(&dst, &[piece]).unwrap(), &Options::new()).unwrap().run().unwrap();
    dst.check(&src, &[piece]).unwrap();
    assert_refused(dst.check(&src, &[Piece { src: 11, ..piece }]), "but should be");
    assert_refused(dst.check(&src, &[Piece { bytes: 90, ..piece }]), "but should be");
    assert_refused(dst.check(&dst, &[piece]), "but should be");
}
