//! Draws a chart as SVG.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

use super::figures::{CEILING, Chart, X};

const WIDTH: u32 = 640;
const PLOT_HEIGHT: u32 = 330;
const LEGEND_ROW: u32 = 18;
const FONT: (&str, u32) = ("sans-serif", 15);
/// Okabe and Ito's, which most colour-blind readers can tell apart.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
];
const GRID: RGBColor = RGBColor(228, 228, 228);

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

fn colour(chart: &Chart, index: usize) -> RGBAColor {
    match chart.series[index].name == CEILING {
        true => BLACK.into(),
        false => COLOURS[index % COLOURS.len()].mix([1.0, 0.55, 0.3][index / COLOURS.len() % 3]),
    }
}

pub fn svg(chart: &Chart) -> Result<String> {
    let (mut text, places) = (String::new(), chart.places());
    let has_bars = matches!(places.first(), Some(X::Case(_)));
    let legend = LEGEND_ROW * chart.series.len().div_ceil(3) as u32 + 8;
    let plot = if has_bars {
        50 + places.len() as u32 * (9 * chart.series.len() as u32 + 14)
    } else {
        PLOT_HEIGHT
    };
    {
        let whole = SVGBackend::with_string(&mut text, (WIDTH, legend + plot)).into_drawing_area();
        whole.fill(&WHITE)?;
        let (above, below) = whole.split_vertically(legend);
        for (index, series) in chart.series.iter().enumerate() {
            let (x, y) = (12 + index as i32 % 3 * 210, 6 + (index as u32 / 3 * LEGEND_ROW) as i32);
            above
                .draw(&Rectangle::new([(x, y), (x + 12, y + 12)], colour(chart, index).filled()))?;
            above.draw(&Text::new(&series.name[..], (x + 18, y), FONT))?;
        }
        let values = || chart.series.iter().flat_map(|series| &series.points).map(|point| point.1);
        let range = 1.05 * values().fold(0.0, f64::min)..1.05 * values().fold(1e-3, f64::max);
        if has_bars {
            bars(&below, chart, &places, range)
        } else {
            lines(&below, chart, &places, range)
        }?;
        whole.present()?;
    }
    Ok(text)
}

fn lines(area: &Area, chart: &Chart, places: &[X], range: std::ops::Range<f64>) -> Result<()> {
    let position =
        |x: &X| if let X::Number(number) = x { (*number.max(&1) as f64).log2() } else { 0.0 };
    let (first, last) =
        (places.first().map_or(0.0, position).floor(), places.last().map_or(0.0, position).ceil());
    let mut builder = ChartBuilder::on(area);
    builder.margin_right(30).x_label_area_size(44).y_label_area_size(64);
    let mut plot = builder.build_cartesian_2d(first..last.max(first + 1.0), range)?;
    let name = |power: &f64| {
        if power.fract() == 0.0 {
            chart.name(&X::Number(power.exp2() as u64))
        } else {
            String::new()
        }
    };
    let mut mesh = plot.configure_mesh();
    mesh.max_light_lines(0)
        .bold_line_style(GRID)
        .label_style(FONT)
        .x_labels(9)
        .x_label_formatter(&name);
    mesh.y_label_formatter(&|y| format!("{}", (y * 1e4).round() / 1e4))
        .x_desc(chart.x_label)
        .y_desc(chart.y_label)
        .draw()?;
    for (index, series) in chart.series.iter().enumerate() {
        let mut points = Vec::from_iter(series.points.iter().map(|(x, y)| (position(x), *y)));
        points.sort_by(|a, b| a.0.total_cmp(&b.0));
        let style = colour(chart, index).stroke_width(2);
        match series.name == CEILING {
            true => plot.draw_series(DashedLineSeries::new(points, 6, 5, style))?,
            false => plot.draw_series(LineSeries::new(points, style.filled()).point_size(2))?,
        };
    }
    Ok(())
}

fn bars(area: &Area, chart: &Chart, places: &[X], range: std::ops::Range<f64>) -> Result<()> {
    let mut builder = ChartBuilder::on(area);
    builder.margin_right(30).x_label_area_size(44).y_label_area_size(220);
    let mut plot = builder.build_cartesian_2d(range, places.len() as f64..0.0)?;
    let mut mesh = plot.configure_mesh();
    mesh.disable_y_mesh().y_labels(0).max_light_lines(0).bold_line_style(GRID).label_style(FONT);
    mesh.x_label_formatter(&|x| format!("{}", (x * 1e4).round() / 1e4))
        .x_desc(chart.y_label)
        .draw()?;
    for (row, place) in places.iter().enumerate() {
        let (_, y) = plot.backend_coord(&(0.0, row as f64 + 0.5));
        area.draw(&Text::new(chart.name(place), (8, y - area.get_base_pixel().1 - 6), FONT))?;
    }
    let thickness = 0.7 / chart.series.len() as f64;
    for (index, series) in chart.series.iter().enumerate() {
        plot.draw_series(series.points.iter().map(|(x, value)| {
            let top = places.iter().position(|place| place == x).unwrap_or(0) as f64
                + 0.15
                + index as f64 * thickness;
            Rectangle::new([(0.0, top), (*value, top + thickness)], colour(chart, index).filled())
        }))?;
    }
    Ok(())
}
