//! Proves that two strided arrays share no byte, even where they interleave.

/// The bytes of a strided array.
pub struct Footprint {
    start: i128,
    /// Strides above 0 and their extents, the largest stride first.
    axes: Vec<(i128, i128)>,
    element_bytes: i128,
}

impl Footprint {
    /// `first` is the address of the element whose indices are all 0. No extent is 0.
    pub fn new(first: u64, axes: impl Iterator<Item = (i64, usize)>, element_bytes: usize) -> Self {
        let axes = axes.map(|(stride, extent)| (i128::from(stride), extent as i128));
        let mut axes = Vec::from_iter(axes.filter(|&(stride, extent)| stride != 0 && extent > 1));
        let backwards: i128 =
            axes.iter().map(|&(stride, extent)| stride.min(0) * (extent - 1)).sum();
        axes.iter_mut().for_each(|(stride, _)| *stride = stride.abs());
        axes.sort_unstable_by(|a, b| b.cmp(a));
        Self { start: i128::from(first) + backwards, axes, element_bytes: element_bytes as i128 }
    }

    /// False only if they are proved apart.
    pub fn may_meet(&self, other: &Self) -> bool {
        let bytes = [self.element_bytes, other.element_bytes];
        may_meet(other.start - self.start, [&self.axes, &other.axes], bytes)
    }
}

/// Whether it is proved that no two share a byte.
pub fn are_apart(mut all: Vec<Footprint>) -> bool {
    all.sort_unstable_by_key(|footprint| footprint.start);
    all.iter().enumerate().all(|(index, first)| {
        let end = first.start + reach(&first.axes, first.element_bytes);
        all[index + 1..]
            .iter()
            .take_while(|next| next.start < end)
            .all(|next| !first.may_meet(next))
    })
}

fn reach(axes: &[(i128, i128)], element_bytes: i128) -> i128 {
    axes.iter().fold(element_bytes, |reach, (stride, extent)| reach + stride * (extent - 1))
}

/// The second array starts `distance` after the first. Steps along the largest stride only change
/// that distance, and few of them bring the rest of both arrays together.
fn may_meet(distance: i128, axes: [&[(i128, i128)]; 2], bytes: [i128; 2]) -> bool {
    let reach = |axes: [&[(i128, i128)]; 2], side: usize| reach(axes[side], bytes[side]);
    if distance >= reach(axes, 0) || -distance >= reach(axes, 1) {
        return false;
    }
    let Some(stride) = axes.iter().filter_map(|axes| Some(axes.first()?.0)).max() else {
        return true;
    };
    let [(first_steps, first), (second_steps, second)] = axes.map(|axes| match axes {
        [(own, extent), rest @ ..] if *own == stride => (extent - 1, rest),
        _ => (0, axes),
    });
    let rest = [first, second];
    let least = ((-reach(rest, 1) - distance).div_euclid(stride) + 1).max(-first_steps);
    let most = (reach(rest, 0) - 1 - distance).div_euclid(stride).min(second_steps);
    most - least > 1 || (least..=most).any(|steps| may_meet(distance + steps * stride, rest, bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn never_clears_arrays_that_share_a_byte() {
        let axes = [-7, 0, 2, 3, 8].into_iter().flat_map(|stride| [(stride, 2), (stride, 3)]);
        let arrays = Vec::from_iter(axes.clone().flat_map(|a| axes.clone().map(move |b| [a, b])));
        let bytes = |first: i64, [a, b]: [(i64, usize); 2]| {
            let starts =
                (0..a.1 * b.1).map(|n| first + a.0 * (n / b.1) as i64 + b.0 * (n % b.1) as i64);
            starts.fold(0u128, |bytes, start| bytes | 0b11 << start)
        };
        for (a, b, first) in arrays.iter().flat_map(|&a| {
            arrays.iter().flat_map(move |&b| (40..60).map(move |first| (a, b, first)))
        }) {
            let [one, other] = [(50, a), (first, b)]
                .map(|(first, axes)| Footprint::new(first as u64, axes.into_iter(), 2));
            assert!(
                one.may_meet(&other) || bytes(50, a) & bytes(first, b) == 0,
                "{a:?} {b:?} at {first}"
            );
        }
    }

    #[test]
    fn clears_keys_and_values_that_share_each_row() {
        let columns =
            |first, dim| Footprint::new(first, [(1 << 20, 99), (640, 64), (2, dim)].into_iter(), 2);
        assert!(!columns(0, 192).may_meet(&columns(384, 128)));
        assert!(
            columns(0, 192).may_meet(&columns(384, 129))
                && columns(0, 193).may_meet(&columns(384, 128))
        );
    }
}
