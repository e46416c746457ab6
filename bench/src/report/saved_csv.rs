//! Charts from a CSV that `kv` or Dynamo's kvbench wrote, and a spreadsheet may have saved again.

use anyhow::{Context, Result, bail, ensure};

use super::figures::{Chart, X, chart_for};

const COLUMNS: [&str; 6] =
    ["direction", "pattern", "backend", "tokens_per_block", "total_bytes", "bandwidth_gbps"];
const MAX_ROWS: usize = 10_000;
const MAX_CHARTS: usize = 64;
const MAX_SERIES: usize = 36;

/// A row's line, and its cells in the order of [`COLUMNS`].
type Row = (u64, [String; 6]);

fn column_of(header: &csv::StringRecord, name: &str) -> Option<usize> {
    header.iter().position(|cell| cell.replace(' ', "_").eq_ignore_ascii_case(name))
}

/// The rows after the header. The delimiter is the one under which there is a header.
fn rows(text: &str) -> Result<Vec<Row>> {
    for delimiter in *b",;\t|" {
        let mut builder = csv::ReaderBuilder::new();
        let reader = builder
            .delimiter(delimiter)
            .has_headers(false)
            .flexible(true)
            .trim(csv::Trim::All)
            .from_reader(text.as_bytes());
        let mut records = reader.into_records().map_while(Result::ok);
        let is_header = |record: &csv::StringRecord| {
            COLUMNS.iter().filter(|name| column_of(record, name).is_some()).count() > 1
        };
        let Some(header) = records.find(is_header) else { continue };
        let columns = COLUMNS.iter().map(|name| {
            column_of(&header, name).with_context(|| format!("the column `{name}` is missing"))
        });
        let columns = columns.collect::<Result<Vec<_>>>()?;
        let mut rows = Vec::new();
        // A header comes again where the output of two runs was joined.
        for record in
            records.filter(|record| record.iter().any(|cell| !cell.is_empty()) && *record != header)
        {
            let line = record.position().map_or(0, csv::Position::line);
            ensure!(
                record.iter().skip(header.len()).all(str::is_empty),
                "line {line} has more cells than the header"
            );
            ensure!(rows.len() < MAX_ROWS, "it has over {MAX_ROWS} rows");
            rows.push((
                line,
                std::array::from_fn(|at| record.get(columns[at]).unwrap_or_default().to_owned()),
            ));
        }
        return Ok(rows);
    }
    bail!("no line has the columns {}", COLUMNS.join(", "))
}

/// `cell`, if `mark` is its decimal mark and any other marks part groups of three digits.
fn number(cell: &str, mark: char) -> Option<f64> {
    let (whole, fraction) = cell.split_once(mark).unwrap_or((cell, ""));
    let groups = Vec::from_iter(whole.split(['.', ',', ' ', '\'', '’', '\u{a0}', '\u{202f}']));
    let is_grouped = (1..=3).contains(&groups[0].len())
        && !whole.starts_with('0')
        && groups[1..].iter().all(|group| group.len() == 3);
    let plain = if cell.contains(mark) {
        format!("{}.{fraction}", groups.concat())
    } else {
        groups.concat()
    };
    plain
        .parse()
        .ok()
        .filter(|number: &f64| (groups.len() == 1 || is_grouped) && (0.0..1e19).contains(number))
}

/// The numbers of each row. They are read with the one decimal mark that suits them all.
fn numbers(rows: &[Row]) -> Result<Vec<[f64; 3]>> {
    let read = |mark| {
        let row = |(line, cells): &Row| {
            let cell = |at: usize| {
                let found =
                    number(&cells[at], mark).filter(|number| at == 5 || number.fract() == 0.0);
                found.ok_or_else(|| {
                    (
                        *line,
                        format!(
                            "`{}` on line {line} is `{:.40}`, but must be a number",
                            COLUMNS[at], cells[at]
                        ),
                    )
                })
            };
            Ok([cell(3)?, cell(4)?, cell(5)?])
        };
        rows.iter().map(row).collect::<Result<Vec<_>, (u64, String)>>()
    };
    match (read('.'), read(',')) {
        (Ok(point), Ok(comma)) => match point.iter().zip(&comma).position(|(a, b)| a != b) {
            Some(at) => bail!(
                "line {} has `{}`, whose mark may part decimals or thousands; save it without thousands separators, and with two decimals",
                rows[at].0,
                rows[at].1[4..].join("` and `")
            ),
            None => Ok(point),
        },
        (Ok(numbers), _) | (_, Ok(numbers)) => Ok(numbers),
        // The mark that gets further is the likelier one.
        (Err(point), Err(comma)) => bail!(if comma.0 > point.0 { comma.1 } else { point.1 }),
    }
}

pub fn charts(text: &str) -> Result<Vec<Chart>> {
    let (rows, mut charts) = (rows(text)?, Vec::new());
    ensure!(!rows.is_empty(), "it has no rows");
    for ((_, [direction, pattern, backend, ..]), [tokens, bytes, rate]) in
        rows.iter().zip(numbers(&rows)?)
    {
        let chart = chart_for(
            &mut charts,
            Chart::new(format!("{direction}, {pattern}"), "bytes in the transfer", "GB/s"),
        );
        chart.add(&format!("{backend}, {tokens} tokens"), X::Number(bytes as u64), rate);
        ensure!(
            chart.series.len() <= MAX_SERIES,
            "it has over {MAX_SERIES} pairs of back end and block size"
        );
        ensure!(
            charts.len() <= MAX_CHARTS,
            "it has over {MAX_CHARTS} pairs of direction and pattern"
        );
    }
    Ok(charts)
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEADER: &str = "tokens_per_block,pattern,direction,backend,total_bytes,bandwidth_gbps";

    fn points(text: &str) -> Result<String> {
        let text = text.replace("HEADER;", &HEADER.replace(',', ";")).replace("HEADER", HEADER);
        Ok(serde_json::to_string(&charts(&text)?[0].series)?)
    }

    #[test]
    fn spreadsheets_change_nothing() {
        for text in [
            "HEADER\n16,fc,d2d,vec,5242880,1234.5\n",
            "My run,,\r\n\r\nHEADER,,\r\n,,,\r\n16,fc,d2d,vec,5.24288E+06,1234.50,,\r\nHEADER,,\r\n",
            "sep=;\nHEADER;\n16;fc;d2d;vec;5242880;1234,5",
            "HEADER;\n16;fc;d2d;vec;5.242.880;1.234,50",
            "HEADER;\n16,0;fc;d2d;vec;5\u{a0}242\u{a0}880;1\u{a0}234,5",
            "HEADER\n\"16\",\"fc\",\"d2d\",\"vec\",\"5,242,880\",\"1,234.50\"",
            "Bandwidth GBps\tnote\tbackend\tdirection\tpattern\ttotal_bytes\ttokens_per_block\n1234.5\tok\tvec\td2d\tfc\t5242880\t16",
        ] {
            assert_eq!(
                points(text).unwrap(),
                r#"[{"name":"vec, 16 tokens","points":[[5242880,1234.5]]}]"#,
                "{text}"
            );
        }
    }

    #[test]
    fn what_cannot_be_read_is_named() {
        for (text, complaint) in [
            ("a,b\n1,2", "no line has the columns"),
            ("pattern,direction\nfc,d2d", "the column `backend` is missing"),
            ("HEADER", "no rows"),
            (
                "HEADER\n16,fc,d2d,vec,1,2.5\n16,fc,d2d,vec,1,#N/A",
                "`bandwidth_gbps` on line 3 is `#N/A`",
            ),
            ("HEADER\n16,fc,d2d,vec,1,inf", "is `inf`"),
            ("HEADER\n16,fc,d2d,vec,1,2,5", "line 2 has more cells"),
            ("HEADER;\n16;fc;d2d;vec;1;1.234", "decimals or thousands"),
        ] {
            let message = points(text).unwrap_err().to_string();
            assert!(message.contains(complaint), "{message}");
        }
    }
}
