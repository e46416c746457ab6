//! `bench report`: this machine's figures for one model, as a web page.

mod figures;
mod measure;
mod page;
mod plot;
mod saved_csv;
mod saved_peers;

use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use kvferry::validate::Harness;

use self::figures::{Report, Section, VERSION};
use self::measure::Survey;
use crate::input::read_text;
use crate::machine::Machine;
use crate::model;
use crate::table::say;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    model: model::Arguments,
    /// Where the page goes.
    #[arg(long, short, default_value = "kvferry-report.html")]
    output: PathBuf,
    /// Print the figures as JSON, and write no page.
    #[arg(long, conflicts_with = "output")]
    json: bool,
    /// Also plot a CSV that `kv` or Dynamo's kvbench wrote. It may be repeated.
    #[arg(long, value_name = "FILE")]
    csv: Vec<PathBuf>,
    /// Also plot results that a script in bench/peers saved. It may be repeated.
    #[arg(long, value_name = "FILE")]
    peers: Vec<PathBuf>,
    /// Plot only those files, and measure nothing.
    #[arg(long)]
    files_only: bool,
    /// Tokens in the request that is moved: a multiple of 64.
    #[arg(long, default_value = "4096", value_parser = clap::value_parser!(u32).range(64..=1 << 24))]
    tokens: u32,
    /// MiB in each copy of the bandwidth charts.
    #[arg(long, default_value = "64", value_parser = clap::value_parser!(u16).range(1..=4096))]
    mebibytes: u16,
    /// Leave out attention and conv2d.
    #[arg(long)]
    copies_only: bool,
    /// Timed runs of each candidate.
    #[arg(long, default_value = "5")]
    iters: NonZeroUsize,
}

impl Arguments {
    fn saved_sections(&self) -> Result<Vec<Section>> {
        let section = |path: &Path, notes, charts| Section {
            title: format!("From {}", path.display()),
            notes,
            charts,
        };
        let mut sections = Vec::new();
        for path in &self.peers {
            let (device, charts) = saved_peers::charts(&read_text(path)?)
                .with_context(|| format!("in {}", path.display()))?;
            sections.push(section(path, vec![format!("Measured together on {device}.")], charts));
        }
        for path in &self.csv {
            let charts = saved_csv::charts(&read_text(path)?)
                .with_context(|| format!("in {}", path.display()))?;
            sections.push(section(path, Vec::new(), charts));
        }
        Ok(sections)
    }

    fn measured_sections(&self, machine: &Machine, model: &model::Model) -> Result<Vec<Section>> {
        writeln!(
            io::stderr(),
            "{}\nMeasuring; this takes about half a minute.",
            machine.describe()
        )?;
        let harness = Harness::new(&machine.stopwatch, 1, self.iters.get());
        let survey = Survey {
            machine,
            harness,
            total_bytes: usize::from(self.mebibytes) << 20,
            tokens: self.tokens as usize,
        };
        let mut sections = vec![survey.model(model)?, survey.bandwidths()?];
        if machine.has_gpu() {
            sections.extend(survey.neighbours()?);
            sections.extend((!self.copies_only).then(|| survey.computations()).transpose()?);
        }
        sections.extend(survey.codecs()?);
        Ok(sections)
    }
}

pub fn run(machine: &Machine, arguments: &Arguments) -> Result<()> {
    // Whatever can be refused is, before the measuring starts.
    let (model, saved, output) =
        (arguments.model.resolve()?, arguments.saved_sections()?, &arguments.output);
    ensure!(!arguments.files_only || !saved.is_empty(), "--files-only needs --csv or --peers");
    ensure!(
        arguments.tokens.is_multiple_of(64),
        "--tokens is {}, but must be a multiple of 64",
        arguments.tokens
    );
    let folder = std::path::absolute(output)?.parent().map(Path::to_owned);
    ensure!(
        folder.is_some_and(|folder| folder.is_dir()) && !output.is_dir(),
        "cannot write a file at {}",
        output.display()
    );
    let is_output = |input: &PathBuf| {
        input
            .canonicalize()
            .is_ok_and(|input| output.canonicalize().is_ok_and(|output| input == output))
    };
    ensure!(
        !arguments.csv.iter().chain(&arguments.peers).any(is_output),
        "{} is also an input",
        output.display()
    );

    let mut sections = if arguments.files_only {
        Vec::new()
    } else {
        arguments.measured_sections(machine, &model)?
    };
    sections.extend(saved);
    let measured = (!arguments.files_only).then(|| (machine.describe(), model.description));
    let (device, model) = measured.unzip();
    let report = Report { version: VERSION, device, model, sections };
    if arguments.json {
        return Ok(say(serde_json::to_string_pretty(&report)?)?);
    }
    std::fs::write(output, page::render(&report)?)
        .with_context(|| format!("cannot write {}", output.display()))?;
    Ok(say(format_args!("Wrote {}", output.display()))?)
}
