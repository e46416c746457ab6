//! What each config class of transformers gives a field that a saved config leaves out.

use serde::Deserialize;
use serde_json::{Map, Value};

const COLUMNS: [&str; 5] =
    ["num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim"];

#[derive(Default, Deserialize)]
pub struct Defaults {
    /// Why no config of this type can be sized.
    pub refused: Option<String>,
    /// The layers' kinds, as `first|repeated`, where the config lists none.
    pub pattern: Option<String>,
    #[serde(flatten)]
    pub fields: Map<String, Value>,
}

fn rows() -> impl Iterator<Item = (&'static str, &'static str)> {
    let rows = include_str!("defaults.txt").lines().filter(|line| !line.starts_with('#'));
    rows.filter_map(|row| row.split_once(' '))
}

pub fn of(model_type: &str) -> Option<Defaults> {
    let (_, row) = rows().find(|&(name, _)| name == model_type)?;
    let (columns, rest) = row.split_at(row.find('{').unwrap_or(row.len()));
    let mut defaults = match rest {
        "" => Defaults::default(),
        json => serde_json::from_str(json).expect("a test parses every row"),
    };
    for (name, cell) in COLUMNS.into_iter().zip(columns.split_whitespace()) {
        defaults.fields.extend(cell.parse::<u32>().ok().map(|size| (name.into(), size.into())));
    }
    Some(defaults)
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_row_parses_and_is_the_only_one_of_its_type() {
        let names = Vec::from_iter(super::rows().map(|(name, _)| name));
        assert!(names.is_sorted_by(|first, second| first < second));
        assert!(names.iter().all(|name| super::of(name).is_some()));
    }
}
