//! `--model`, `report` and `doctor`.

mod support;

use std::fs;
use std::process::Command;

use serde_json::Value;
use support::{finish, simulated, without_gpu};

const QUICK: &str = "--model qwen2.5-7b --tp 4 --tokens 64 --mebibytes 1 --iters 1 --copies-only";
const ONE_CASE: &str =
    "--direction h2h --pattern lw --num-blocks 1 --tokens-per-block 16 --warmup 0 --iters 1";
const MARKUP: &str = "</text></svg><img src=x onerror=document.title='owned'>&amp;";

#[test]
fn a_model_sets_the_sizes() {
    let folder = tempfile::tempdir().unwrap();
    let config = "\u{feff}{\r\n\"text_config\": {\"num_hidden_layers\": 3, \"num_key_value_heads\": 2, \"head_dim\": 64},\r\n\"dtype\": \"float32\"}\r\n";
    fs::write(folder.path().join("config.json"), config).unwrap();
    let folder = folder.path().display();
    // Total bytes, bytes in a layer's K or V, bytes in a copy, and copies.
    for (flags, sizes) in [
        ("--model llama-3.1-8b".into(), "2097152,32768,32768,64"),
        ("--tp 16 --kv-dtype fp8".into(), "327680,2048,2048,160"),
        ("--model deepseek-v3 --tp 8".into(), "1124352,18432,18432,61"),
        (format!("--model {folder}"), "49152,8192,8192,6"),
        (format!("--model {folder}/config.json --tp 2 --kv-dtype bf16"), "12288,2048,2048,6"),
    ] {
        let (stdout, _) = finish(without_gpu(&format!("{flags} {ONE_CASE}")), 0);
        assert!(stdout.contains(&format!("auto,{sizes},")), "{flags}: {stdout}");
    }
    let (stdout, _) = finish(
        without_gpu("permute --model deepseek-v3 --direction h2h --num-blocks 1 --iters 1"),
        0,
    );
    assert!(stdout.contains("61 layers, each with an MLA record of 576"), "{stdout}");
}

#[test]
fn layers_that_differ_are_all_moved() {
    let folder = tempfile::tempdir().unwrap();
    let config = r#"{"num_hidden_layers": 3, "num_key_value_heads": 2, "head_dim": 64,
        "per_layer_config": {"1": {"head_dim": 256, "num_key_value_heads": 1}}, "dtype": "float16"}"#;
    fs::write(folder.path().join("config.json"), config).unwrap();
    let run = |command: &str| {
        finish(without_gpu(&format!("{command} --model {}", folder.path().display())), 0)
    };

    let (stdout, stderr) = run(&format!("kv {ONE_CASE}"));
    assert!(stdout.contains("auto,32768,8192,8192,4,"), "{stdout}");
    assert!(stderr.contains("moved as 4 equal chunks of 512 bytes"), "{stderr}");

    let permute = "permute --direction h2h --num-blocks 1 --iters 1";
    let (stdout, _) = run(permute);
    for pool in ["2 layers, each with K and V of 2 x 64", "1 layer with K and V of 1 x 256"] {
        assert!(stdout.contains(&format!("The pool of {pool}")), "{stdout}");
    }
    assert!(!run(&format!("{permute} --layers 5")).0.contains("The pool of"));

    let (stdout, _) = run("report --json --tokens 64 --mebibytes 1 --iters 1");
    assert!(stdout.contains("Permute on the CPU: 128 KiB"), "{stdout}");
}

#[test]
fn bad_models_and_files_are_refused_in_one_line() {
    let folder = tempfile::tempdir().unwrap();
    let [huge, empty] =
        ["huge", "empty"].map(|name| folder.path().join(name).display().to_string());
    fs::File::create(&huge).unwrap().set_len((16 << 20) + 1).unwrap();
    fs::write(&empty, "{}").unwrap();
    for (flags, complaint) in [
        ("--model llama".into(), "none of llama-3.1-8b"),
        ("--tp 3".into(), "a divisor or a multiple of the 8 KV heads"),
        (format!("--model {huge}"), "has 16777217 bytes, but the limit is 16 MiB"),
        (format!("--model {empty}"), "`num_hidden_layers` is missing"),
        (format!("--csv {empty}"), "no line has the columns"),
        (format!("--peers {empty}"), "`version` is null, but must be 1"),
        (format!("-o {empty}/page.html"), "cannot write a file at"),
        ("--files-only".into(), "needs --csv or --peers"),
    ] {
        let (_, stderr) = finish(without_gpu(&format!("report {flags}")), 1);
        assert!(stderr.lines().count() == 1 && stderr.contains(complaint), "{stderr}");
    }
}

#[test]
fn json_has_a_version_and_every_route() {
    let names = |command, section: usize| {
        let report: Value = serde_json::from_str(&finish(command, 0).0).unwrap();
        assert_eq!(report["version"], 1);
        let series = report["sections"][section]["charts"][0]["series"].as_array().unwrap().clone();
        assert!(series.iter().all(|series| series["points"][0][1].is_f64()), "{series:?}");
        Vec::from_iter(series.iter().map(|series| series["name"].as_str().unwrap().to_owned()))
            .join(" ")
    };
    let arguments = format!("report --json {QUICK}");
    assert_eq!(names(without_gpu(&arguments), 1), "cpu ceiling");
    assert_eq!(names(without_gpu(&arguments), 2), "ceiling lossless int8 int4");
    assert_eq!(names(simulated("13000", &arguments), 1), "auto kernel loop batch staged ceiling");
}

/// Writes a page from measurements, our own CSV as UTF-16, and peers' results, with markup in both.
fn page_with_markup(folder: &std::path::Path) -> std::path::PathBuf {
    let (csv, _) = finish(without_gpu(ONE_CASE), 0);
    let csv = format!("\u{feff}{}", csv.replace("auto", MARKUP).replace("lw_to_fc", MARKUP));
    fs::write(folder.join("kv.csv"), Vec::from_iter(csv.encode_utf16().flat_map(u16::to_le_bytes)))
        .unwrap();
    let row =
        serde_json::json!({"group": MARKUP, "case": MARKUP, "contestant": MARKUP, "teraflops": 5});
    fs::write(
        folder.join("peers.json"),
        serde_json::json!({"version": 1, "device": MARKUP, "results": [row]}).to_string(),
    )
    .unwrap();
    let mut report = simulated("13000", &format!("report {QUICK} --csv kv.csv --peers peers.json"));
    report.current_dir(folder);
    finish(report, 0);
    folder.join("kvferry-report.html")
}

#[test]
fn the_page_needs_nothing_else_and_escapes_text() {
    let folder = tempfile::tempdir().unwrap();
    let page = fs::read_to_string(page_with_markup(folder.path())).unwrap();
    assert!(["<img", "<script", "<link", "url("].iter().all(|outside| !page.contains(outside)));
    assert!(page.contains("&lt;img src=x") && page.contains("Crossovers, h2d"));
}

#[test]
#[ignore = "needs Chromium; `cargo xtask test` runs it if that is installed"]
fn a_browser_draws_every_chart_and_runs_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let path = page_with_markup(folder.path());
    let probe = "<script>onload = () => document.body.textContent = ['found', document.title, document.images.length, \
        [...document.querySelectorAll('figure > svg')].filter(svg => svg.getBBox().width > 600).length, \
        [...document.querySelectorAll('svg text')].filter(text => text.textContent.includes('<img')).length].join('|')</script>";
    fs::write(&path, fs::read_to_string(&path).unwrap() + probe).unwrap();

    let mut browser = Command::new("chromium");
    browser.args([
        "--headless",
        "--disable-gpu",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
    ]);
    // It refuses to start its sandbox as root.
    let is_root = std::os::unix::fs::MetadataExt::uid(&fs::metadata(&path).unwrap()) == 0;
    browser
        .args(is_root.then_some("--no-sandbox"))
        .arg(format!("--user-data-dir={}/profile", folder.path().display()));
    browser.arg("--dump-dom").arg(format!("file://{}", path.display()));
    let (dom, _) = finish(browser, 0);
    let found = dom.split_once("<body>").map_or(&*dom, |(_, body)| body);
    assert!(found.starts_with("found|kvferry report|0|11|3<"), "{found:.2000}");
}

#[test]
fn the_doctor_says_what_to_do() {
    let on = |driver, architecture| {
        let mut command = simulated(driver, "doctor");
        command.env("KVFERRY_SIMULATED_SM", architecture);
        command
    };
    // The simulator has no tensor cores, so with a GPU two self-tests fail.
    for (command, code, lines) in [
        (without_gpu("doctor"), 0, &["no GPU", "To do", "permute on the CPU: ok"][..]),
        (on("13000", "75"), 0, &["compute capability 7.5; kvferry needs 8.0", "Use an Ampere"]),
        (on("11040", "80"), 0, &["for CUDA 11.4; kvferry needs 11.7", "Update NVIDIA's driver"]),
        (
            on("11080", "90"),
            1,
            &["Kernels    sm_80", "Hopper's faster kernels", "for the batch call"],
        ),
        (
            on("13000", "90"),
            1,
            &[
                "sm_90a",
                "cuMemcpyBatchAsync",
                "GB/s to the GPU",
                "staged route: ok",
                "conv2d: FAILED",
            ],
        ),
    ] {
        let (stdout, _) = finish(command, code);
        assert!(lines.iter().all(|line| stdout.contains(line)), "{stdout}");
    }
}
