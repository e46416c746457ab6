//! What a report says. `--json` writes it as it is, so a change here needs a new version.

use serde::Serialize;

pub const VERSION: u32 = 1;

#[derive(Serialize)]
pub struct Report {
    pub version: u32,
    /// Both are absent if nothing was measured.
    pub device: Option<String>,
    pub model: Option<String>,
    pub sections: Vec<Section>,
}

#[derive(Serialize)]
pub struct Section {
    pub title: String,
    pub notes: Vec<String>,
    pub charts: Vec<Chart>,
}

#[derive(Serialize)]
pub struct Chart {
    pub title: String,
    pub x_label: &'static str,
    pub y_label: &'static str,
    pub series: Vec<Series>,
}

#[derive(Serialize)]
pub struct Series {
    pub name: String,
    pub points: Vec<(X, f64)>,
}

/// A chart's points all have one kind. Numbers make lines on a log scale, and cases make bars.
#[derive(Clone, PartialEq, PartialOrd, Serialize)]
#[serde(untagged)]
pub enum X {
    Number(u64),
    Case(String),
}

/// The series that is drawn as a dashed line.
pub const CEILING: &str = "ceiling";

impl Chart {
    pub fn new(title: impl Into<String>, x_label: &'static str, y_label: &'static str) -> Self {
        Self { title: title.into(), x_label, y_label, series: Vec::new() }
    }

    pub fn add(&mut self, name: &str, x: X, y: f64) {
        match self.series.iter_mut().find(|series| series.name == name) {
            Some(series) => series.points.push((x, y)),
            None => self.series.push(Series { name: name.into(), points: vec![(x, y)] }),
        }
    }

    /// Each x once: numbers in order, and cases as they came.
    pub fn places(&self) -> Vec<X> {
        let mut places = Vec::new();
        for (x, _) in self.series.iter().flat_map(|series| &series.points) {
            if !places.contains(x) {
                places.push(x.clone());
            }
        }
        places.sort_by_key(|x| if let X::Number(number) = x { *number } else { 0 });
        places
    }

    pub fn name(&self, x: &X) -> String {
        match x {
            X::Number(bytes) if self.x_label.contains("bytes") => crate::table::size(*bytes),
            X::Number(number) => number.to_string(),
            X::Case(case) => case.clone(),
        }
    }
}

/// The chart with this title, which is added if there is none.
pub fn chart_for(charts: &mut Vec<Chart>, new: Chart) -> &mut Chart {
    match charts.iter().position(|chart| chart.title == new.title) {
        Some(index) => &mut charts[index],
        None => charts.push_mut(new),
    }
}
