//! Decides whether an attention's result is right.

use super::AttentionErrors;
use super::oracle::Row;
use super::problem::Problem;
use crate::validate::floats::{Floats, in_parallel, roundoff, sample, wrong};
use crate::{AttentionShape, Result};

/// The oracle's budget of multiplications for each of its two products.
const ORACLE_WORK: usize = 1 << 27;
/// Rounding a scaled score of up to about 6 shifts its weight by that many roundoffs, and values
/// reach about 5.
const NAIVE_ROUNDOFFS: f64 = 32.0;
/// Scores are sums in f32, and the exponentials are good to a few of its last bits.
const LOG_SUM_EXP_ERROR: f64 = 1e-4;

pub struct Judge {
    /// Batch, head and query, with the oracle's answer.
    rows: Vec<([usize; 3], Row)>,
    naive: Floats,
    naive_error: f64,
}

fn name(whose: &str, [batch, head, query]: [usize; 3], column: usize) -> String {
    format!("the {whose} output at sequence {batch}, head {head}, query {query}, element {column}")
}

/// NaN is within no limit.
fn check(what: impl FnOnce() -> String, found: f64, expected: f64, limit: f64) -> Result<f64> {
    match (found - expected).abs() {
        error if error <= limit => Ok(error),
        _ if found == expected => Ok(0.0),
        _ => Err(wrong(what(), found, format_args!("{expected} within {limit:.2e}"))),
    }
}

impl Judge {
    /// Fails unless the naive result is itself plausible.
    pub fn new(problem: &Problem, naive: Floats) -> Result<Self> {
        let AttentionShape { batch, heads, queries, keys, dim, .. } = problem.job.shape;
        let out = &problem.placements[3];
        let ends = (0..batch).take(4).flat_map(|at| {
            [0, out.length(at).saturating_sub(1)].map(|query| at * heads * queries + query)
        });
        let mut chosen =
            sample(batch * heads * queries, (ORACLE_WORK / (keys.max(1) * dim)).max(64), ends);
        chosen.retain(|&index| index % queries < out.length(out.place(index)[0]));
        let rows =
            in_parallel(&chosen, |index| (out.place(index), problem.oracle(out.place(index))));
        let mut judge = Self { rows, naive, naive_error: 0.0 };
        judge.naive_error =
            judge.check_rows("naive", problem, &judge.naive, Self::naive_limit(problem))?;
        judge.check_all("naive", problem, judge.naive.clone()).map(|()| judge)
    }

    fn naive_limit(problem: &Problem) -> f64 {
        NAIVE_ROUNDOFFS * roundoff(problem.job.element)
    }

    pub fn check(&self, problem: &Problem, fused: Floats) -> Result<AttentionErrors> {
        let error = self.check_rows("fused", problem, &fused, 2.0 * self.naive_error)?;
        self.check_all("fused", problem, fused)?;
        Ok(AttentionErrors { fused: error, naive: self.naive_error, rows: self.rows.len() })
    }

    /// Against the oracle. Returns the largest error.
    fn check_rows(&self, whose: &str, problem: &Problem, out: &Floats, limit: f64) -> Result<f64> {
        let mut largest = 0f64;
        for (place, row) in &self.rows {
            let first = problem.placements[3].offset(*place);
            for (column, &expected) in row.out.iter().enumerate() {
                largest = largest.max(check(
                    || name(whose, *place, column),
                    out.get(first + column),
                    expected,
                    limit,
                )?);
            }
        }
        Ok(largest)
    }

    /// Every row is near the naive one or, as padding, zero; and nothing else was written.
    fn check_all(&self, whose: &str, problem: &Problem, mut out: Floats) -> Result<()> {
        let (placement, dim, limit) =
            (&problem.placements[3], problem.placements[3].dim, Self::naive_limit(problem));
        for place in placement.places() {
            let is_padding = place[2] >= placement.length(place[0]);
            if is_padding && !placement.is_padded() {
                continue;
            }
            let first = placement.offset(place);
            for column in 0..dim {
                let (expected, limit) =
                    if is_padding { (0.0, 0.0) } else { (self.naive.get(first + column), limit) };
                check(|| name(whose, place, column), out.get(first + column), expected, limit)?;
            }
            out.poison(first, dim);
        }
        out.check_untouched("the output")
    }

    pub fn check_log_sum_exp(&self, problem: &Problem, found: &Floats) -> Result<()> {
        let AttentionShape { heads, queries, .. } = problem.job.shape;
        let out = &problem.placements[3];
        let padding = out
            .places()
            .filter(|place| place[2] >= out.length(place[0]))
            .map(|place| (place, f64::NEG_INFINITY));
        for ([batch, head, query], expected) in
            self.rows.iter().map(|(place, row)| (*place, row.log_sum_exp)).chain(padding)
        {
            let what =
                || format!("the log-sum-exp at sequence {batch}, head {head}, query {query}");
            check(
                what,
                found.get((batch * heads + head) * queries + query),
                expected,
                LOG_SUM_EXP_ERROR,
            )?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::validate::{AttentionJob, MaskPattern};

    const SHAPE: AttentionShape =
        AttentionShape { batch: 2, heads: 4, kv_heads: 2, queries: 24, keys: 200, dim: 64 };

    fn problem(mask: MaskPattern) -> Problem {
        Problem::new(&AttentionJob { mask, is_ragged: [true; 2], ..AttentionJob::new(SHAPE) })
            .unwrap()
    }

    fn result(problem: &Problem, scale: f64) -> Floats {
        rounded(problem, |place| problem.attend(place, scale, 0..usize::MAX).out)
    }

    fn rounded(problem: &Problem, answer: impl Fn([usize; 3]) -> Vec<f64>) -> Floats {
        let placement = &problem.placements[3];
        let mut out = Floats::poisoned(problem.job.element, placement.len);
        for place in placement.places() {
            let row =
                if place[2] < placement.length(place[0]) { answer(place) } else { vec![0.0; 64] };
            row.iter().enumerate().for_each(|(column, &value)| {
                out.set(placement.offset(place) + column, value as f32)
            });
        }
        out
    }

    #[test]
    fn it_rejects_a_wrong_merge_and_a_dropped_split() {
        let shape = AttentionShape { queries: 1, keys: 4096, ..SHAPE };
        let problem = Problem::new(&AttentionJob::new(shape)).unwrap();
        let judge = Judge::new(&problem, result(&problem, 0.125)).unwrap();
        let merged = |splits: usize, weigh: fn(f64) -> f64| {
            let out = rounded(&problem, |place| {
                let rows = Vec::from_iter(
                    (0..splits).map(|at| problem.attend(place, 0.125, 128 * at..128 * (at + 1))),
                );
                let sum = |of: &dyn Fn(&Row) -> f64| {
                    rows.iter().map(|row| weigh(row.log_sum_exp) * of(row)).sum::<f64>()
                };
                (0..64).map(|column| sum(&|row| row.out[column]) / sum(&|_| 1.0)).collect()
            });
            judge.check(&problem, out)
        };
        assert!(merged(32, f64::exp).is_ok());
        assert!(merged(31, f64::exp).is_err(), "a split was dropped");
        assert!(
            merged(32, f64::exp2).is_err() && merged(32, |_| 1.0).is_err(),
            "the weights are wrong"
        );
    }

    #[test]
    fn it_rejects_a_result_that_lacks_a_feature() {
        let plain = problem(MaskPattern::None);
        for job in [
            AttentionJob { softcap: Some(8.0), ..plain.job },
            AttentionJob { has_sinks: true, ..plain.job },
            AttentionJob { fp8_cache: Some(crate::Fp8::E4M3), ..plain.job },
            AttentionJob { fp8_cache: Some(crate::Fp8::E5M2), ..plain.job },
            AttentionJob { has_values_in_keys: true, ..plain.job },
            AttentionJob {
                bias: Some((crate::Element::F16, [false, true, false, true])),
                ..plain.job
            },
            AttentionJob { mask: MaskPattern::RandomByHead, ..plain.job },
        ] {
            let problem = Problem::new(&job).unwrap();
            let judge = Judge::new(&problem, result(&problem, 0.125)).unwrap();
            assert!(judge.check(&problem, result(&plain, 0.125)).is_err(), "{job:?}");
        }
    }

    #[test]
    fn it_accepts_the_right_result_and_rejects_each_wrong_one() {
        let (masked, unmasked) = (problem(MaskPattern::Random), problem(MaskPattern::None));
        let right = result(&masked, 0.125);
        let judge = Judge::new(&masked, right.clone()).unwrap();
        assert!(judge.check(&masked, right.clone()).unwrap().fused > 0.0);

        let changed = |at: usize, change: fn(f32) -> f32| {
            let mut out = right.clone();
            out.set(at, change(right.get(at) as f32));
            out
        };
        let last_of_shorter =
            (0..2).find(|&batch| masked.placements[3].length(batch) < 24).unwrap();
        let padding = masked.placements[3].offset([last_of_shorter, 0, 23]);
        for (wrong, complaint) in [
            (result(&unmasked, 0.125), "sequence 0, head 0, query 0, element 0"),
            (result(&masked, 0.0), "sequence 0, head 0, query 0, element 0"),
            (
                changed((24 + 3) * 64 + 5, |value| value + 0.002),
                "sequence 0, head 1, query 3, element 5",
            ),
            (changed(70, |_| f32::NAN), "query 1, element 6 is NaN"),
            (changed(padding, |_| 1e-6), "query 23, element 0"),
        ] {
            let message = judge.check(&masked, wrong).unwrap_err().to_string();
            assert!(message.contains(complaint), "{message}");
        }
        assert!(
            Judge::new(&masked, result(&unmasked, 0.125)).is_err(),
            "the naive result is checked too"
        );
    }
}
