//! The command line, with no GPU and on the simulated driver.

mod support;

use std::process::Stdio;

use support::{finish, simulated, without_gpu};

const SMALL: &str = "--num-blocks 2 --tokens-per-block 1 --warmup 0 --iters 1";

/// The CSV rows, less their two timing columns.
fn rows(csv: &str) -> Vec<&str> {
    csv.lines().skip(1).map(|row| row.rsplitn(3, ',').last().unwrap()).collect()
}

#[test]
fn the_tour_without_a_gpu_says_so_and_runs_on_the_cpu() {
    let (stdout, _) = finish(without_gpu(""), 0);
    assert!(stdout.starts_with("Device: CPU (no GPU: "), "{stdout}");
    let checked: Vec<_> = stdout.lines().filter(|line| line.contains(" ok ")).collect();
    assert!(!checked.is_empty() && checked.iter().all(|line| line.contains(" CPU ")), "{stdout}");
}

#[test]
fn gpu_work_without_a_gpu_is_a_one_line_error() {
    for arguments in [
        "kv",
        "--direction d2d",
        "kv --direction h2h --backend vec",
        "peers",
        "permute",
        "pitched",
        "transfer",
        "conv",
        "attention 2 8 1024 512 128",
    ] {
        let (stdout, stderr) = finish(without_gpu(arguments), 1);
        assert!(
            stdout.is_empty() && stderr.lines().count() == 1 && stderr.contains("needs a GPU"),
            "{stderr}"
        );
    }
}

#[test]
fn kv_prints_the_reference_columns_with_or_without_its_name() {
    for name in ["kv", ""] {
        let (stdout, _) = finish(simulated("13000", &format!("{name} {SMALL} --direction d2h")), 0);
        let header = "tokens_per_block,num_blocks,pattern,direction,backend,total_bytes,inner_bytes,\
                      copy_size,num_copies,median_ms,bandwidth_gbps\n";
        assert!(stdout.starts_with(header) && stdout.ends_with(",1.0000,0.66\n"), "{stdout}");
        let expected =
            [("fc_to_fc", "327680,2"), ("lw_to_fc", "2048,320")].map(|(pattern, copies)| {
                ["vectorized", "batched", "memcpy_async"]
                    .map(|backend| format!("1,2,{pattern},d2h,{backend},655360,2048,{copies}"))
            });
        assert_eq!(rows(&stdout), expected.as_flattened());
    }
}

#[test]
fn aliases_and_additions_are_accepted() {
    let arguments = format!(
        "{SMALL} --direction h2d,d2d,h2h --pattern fc,lw,scattered --backend vec,batch,async,memcpy,auto"
    );
    let (stdout, stderr) = finish(simulated("12080", &arguments), 0);
    assert_eq!(rows(&stdout).len(), 3 * 3 * 5);
    assert!(stderr.contains("scattered,d2d: auto moves 655360 bytes in 320 pieces"), "{stderr}");
    assert!(stderr.contains("lw_to_fc,d2d: auto moves 655360 bytes in 2 pieces"), "{stderr}");
}

#[test]
fn batched_is_never_a_loop_in_disguise() {
    let (_, stderr) = finish(simulated("12040", &format!("{SMALL} --backend batched")), 1);
    assert!(stderr.contains("CUDA 12.8"), "{stderr}");
    let (stdout, stderr) = finish(simulated("12040", SMALL), 0);
    assert!(
        !stdout.contains("batched") && stderr.contains("without the batch call"),
        "{stdout}{stderr}"
    );
}

#[test]
fn a_case_too_large_for_memory_is_skipped() {
    let huge = usize::MAX;
    let arguments = format!(
        "--direction h2h --pattern lw --iters 1 --num-blocks {huge},1 --tokens-per-block 1,{huge}"
    );
    let (stdout, stderr) = finish(without_gpu(&arguments), 0);
    assert_eq!(rows(&stdout), ["1,1,lw_to_fc,h2h,auto,327680,2048,2048,160"]);
    assert_eq!(stderr.matches("skipped ").count(), 3, "{stderr}");
}

#[test]
fn a_closed_pipe_ends_it_quietly() {
    for arguments in [&format!("{SMALL} --direction h2h"), ""] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut command = without_gpu(arguments);
        command.stdout(Stdio::from(writer));
        let (_, stderr) = finish(command, 0);
        assert!(
            stderr.lines().all(|line| line.starts_with("Device: ") || line.starts_with("Model: ")),
            "{stderr}"
        );
    }
}

#[test]
fn bad_flags_are_named() {
    for (arguments, complaint) in
        [("--iters 0", "'0'"), ("kv --backend dma", "'dma'"), ("--num-blocks 1,x", "'x'")]
    {
        let (_, stderr) = finish(without_gpu(arguments), 2);
        assert!(stderr.contains(complaint), "{stderr}");
    }
}

#[test]
fn permute_checks_every_pair_of_formats() {
    let shape = "permute --num-blocks 2 --layers 3 --iters 1 --element-bytes";
    let (stdout, _) = finish(simulated("13000", &format!("{shape} 1 --direction d2d,d2h")), 0);
    assert_eq!(
        ["d2d ", "d2h "].map(|direction| stdout.matches(direction).count()),
        [9, 9],
        "{stdout}"
    );
    let (stdout, _) = finish(without_gpu(&format!("{shape} 8 --direction h2h")), 0);
    assert_eq!(stdout.matches(" cpu ").count(), 9, "{stdout}");
    let (_, stderr) = finish(without_gpu(&format!("{shape} 3 --direction h2h")), 1);
    assert!(stderr.contains("the element size is 3"), "{stderr}");
}

#[test]
fn pitched_compares_its_methods_both_ways() {
    let arguments = "pitched --tokens-per-block 2 --warmup 0 --iters 1";
    let (stdout, _) = finish(simulated("13000", arguments), 0);
    assert!(
        stdout.contains("Memory: 4 MHz, 4096 bits") && stdout.contains("d2h 4 KiB x 32"),
        "{stdout}"
    );
    assert_eq!(stdout.matches(" ok ").count(), 2 * 3, "{stdout}");
    let (_, stderr) = finish(simulated("13000", &format!("{arguments} --block 10")), 1);
    assert!(stderr.contains("the block to copy is 10, but must be from 0 to 9"), "{stderr}");
}

#[test]
fn transfer_checks_every_job() {
    let (stdout, _) = finish(
        simulated(
            "13000",
            "transfer --tokens 64 --iters 1 --job offload,fp8,reshard,mla,duplex,neighbours",
        ),
        0,
    );
    assert_eq!(stdout.matches(" ok ").count(), 14, "{stdout}");
    assert!(stdout.contains("h2d plain DMA") && stdout.contains("d2h staged"), "{stdout}");
    let (_, stderr) = finish(simulated("13000", "transfer --tokens 100"), 1);
    assert!(stderr.contains("is 100, but must be a multiple of 64"), "{stderr}");
}

/// The simulator's tensor-core kernels write nothing, which is as wrong as a result can be.
#[test]
fn a_wrong_result_names_its_first_bad_element_and_fails() {
    for (arguments, complaint) in [
        ("attention 1 2 40 30 64", "output at sequence 0, head 0, query 0, element 0 is NaN"),
        ("conv --input 1,5,5,8", "output at image 0, row 0, column 0, filter 0 is NaN"),
        ("attention 1 2 40 30 60", "head size 60, modulo 8, is 4"),
        ("attention 9999 999 9999 9999 64", "MiB of device memory"),
        ("conv --input 1,5,5,8 --stride 0", "stride in height is 0"),
    ] {
        let (stdout, stderr) = finish(simulated("13000", arguments), 1);
        assert!(stderr.contains(complaint) && !stdout.contains(" ok "), "{stdout}{stderr}");
    }
}
