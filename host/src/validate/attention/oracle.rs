//! Attention in f64, a row at a time.

use std::ops::Range;

use super::problem::Problem;
use crate::AttentionShape;

/// The right answer for one query.
pub struct Row {
    pub out: Vec<f64>,
    pub log_sum_exp: f64,
}

impl Problem {
    pub fn oracle(&self, place: [usize; 3]) -> Row {
        self.attend(place, (self.job.shape.dim as f64).sqrt().recip(), 0..usize::MAX)
    }

    /// With any scale and only some `keys`, for tests of the judge.
    pub fn attend(
        &self,
        place @ [batch, head, query]: [usize; 3],
        scale: f64,
        keys: Range<usize>,
    ) -> Row {
        let AttentionShape { heads, kv_heads, .. } = self.job.shape;
        let read = |tensor: usize, place: [usize; 3]| {
            let (placement, scale) = (&self.placements[tensor], self.scale(tensor, place[1]));
            let first = placement.offset(place);
            (first..first + placement.dim).map(move |at| scale * self.inputs[tensor].get(at))
        };
        let of_key = |key| [batch, head / (heads / kv_heads), key];
        let at = |[a, b, c, d]: [usize; 4], key: usize| a * batch + b * head + c * query + d * key;
        let shows = |key: &usize| {
            keys.contains(key) && (self.mask.is_empty() || self.mask[at(self.mask_strides(), *key)])
        };
        let q: Vec<_> = read(0, place).collect();
        let logit = |key| {
            let score = scale * read(1, of_key(key)).zip(&q).map(|(k, q)| k * q).sum::<f64>();
            let score =
                self.job.softcap.map(f64::from).map_or(score, |cap| cap * (score / cap).tanh());
            let bias =
                self.job.bias.map(|(_, varies)| self.bias.get(at(self.strides(varies).0, key)));
            (key, score + bias.unwrap_or(0.0))
        };
        let logits: Vec<_> = self.window(batch, query).filter(shows).map(logit).collect();
        let sink = if self.job.has_sinks { self.sinks.get(head) } else { f64::NEG_INFINITY };
        let top = logits.iter().fold(sink.max(f64::MIN), |top, &(_, logit)| top.max(logit));
        let sum =
            logits.iter().fold((sink - top).exp(), |sum, (_, logit)| sum + (logit - top).exp());
        let mut out = vec![0.0; self.placements[2].dim];
        for (key, logit) in logits.into_iter().filter(|(_, logit)| logit.is_finite()) {
            let weight = (logit - top).exp() / sum;
            out.iter_mut()
                .zip(read(2, of_key(key)))
                .for_each(|(out, value)| *out += weight * value);
        }
        Row { out, log_sum_exp: top + sum.ln() }
    }
}
