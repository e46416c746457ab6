//! The report as one HTML page that needs nothing else. maud and plotters escape all text.

use anyhow::Result;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::figures::{Chart, Report};

const STYLE: &str = "body{font:16px/1.5 sans-serif;color:#222;max-width:1340px;margin:2em auto;padding:0 1em;overflow-wrap:anywhere}\
    .charts{display:flex;flex-wrap:wrap;gap:1em 2em}figure{margin:0;width:640px;max-width:100%}\
    figcaption{font-weight:bold}svg{max-width:100%;height:auto}details{overflow-x:auto}\
    td,th{padding:0 .6em;text-align:right;white-space:nowrap;font-size:14px}";

pub fn render(report: &Report) -> Result<String> {
    let mut sections = Vec::new();
    for section in &report.sections {
        let figures = section.charts.iter().map(figure).collect::<Result<Vec<_>>>()?;
        sections.push(html! {
            h2 { (section.title) }
            @for note in &section.notes { p { (note) } }
            .charts { @for figure in figures { (figure) } }
        });
    }
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width";
                title { "kvferry report" }
                style { (PreEscaped(STYLE)) }
            }
            body {
                h1 { "kvferry report" }
                @if let (Some(device), Some(model)) = (&report.device, &report.model) { p { (device) br; "Model: " (model) } }
                @for section in sections { section { (section) } }
            }
        }
    };
    Ok(page.into_string())
}

fn figure(chart: &Chart) -> Result<Markup> {
    Ok(html! {
        figure {
            figcaption { (chart.title) }
            (PreEscaped(super::plot::svg(chart)?))
            details {
                summary { "Figures, in " (chart.y_label) }
                table {
                    tr { th { (chart.x_label) } @for series in &chart.series { th { (series.name) } } }
                    @for place in chart.places() {
                        tr {
                            th { (chart.name(&place)) }
                            @for series in &chart.series {
                                td { @for (_, y) in series.points.iter().filter(|(x, _)| *x == place) { (format!("{y:.2} ")) } }
                            }
                        }
                    }
                }
            }
        }
    })
}
