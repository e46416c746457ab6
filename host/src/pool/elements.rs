//! The types of a pool's elements.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use super::Inner;
use super::component::Component;
use super::packed::Packed;
use crate::error::check_equal;
use crate::types::ranges::intersect;
use crate::{Axis, Codec, Element, Error, Pool, Result, Side};

/// The type of all of a pool's elements, if it has just one.
pub(super) fn common(components: &[Component], packed: Option<&Packed>) -> Option<Element> {
    let first = components[0]
        .element
        .filter(|&first| components.iter().all(|each| each.element == Some(first)));
    packed.map_or(first, |packed| {
        let mut all =
            packed.format.layers().flat_map(|layer| &layer.shape.halves).map(|half| half.element);
        all.next().filter(|&first| all.all(|other| other == first))
    })
}

/// Some layers' K, V or both, which have one type.
struct Typed {
    member: usize,
    layers: Range<usize>,
    kv: Range<usize>,
    element: Element,
    is_rounded: bool,
}

impl Pool<'_> {
    /// The same pool, with elements of this type. For layers of several types, give each its own
    /// and then [`concat`](Self::concat) them.
    ///
    /// A transfer converts nothing, so it refuses two different types unless one is an integer.
    /// A pool that has not been given a type can carry any bits.
    pub fn with_element(&self, element: Element) -> Result<Self> {
        self.check_is_plain("the pool to give a type")?;
        let mut inner = Inner { element: Some(element), ..Inner::clone(&self.inner) };
        for component in &mut inner.components {
            let what = format_args!("the element size of a pool of {element}");
            check_equal(what, component.whole.element_bytes, element.bytes())?;
            component.element = Some(element);
        }
        Ok(Self { inner: Arc::new(inner), memory: PhantomData })
    }

    /// The type of its elements, if it is known and they all have the same.
    pub fn element(&self) -> Option<Element> {
        self.inner.element
    }

    fn typed(&self) -> Vec<Typed> {
        if let Some(Packed { format, .. }) = self.inner.packed.as_deref() {
            let mut runs = Vec::<Typed>::new();
            for (member, layers) in format.members.iter().enumerate() {
                for (kv, (number, layer)) in
                    (0..2).flat_map(|kv| layers.iter().enumerate().map(move |own| (kv, own)))
                {
                    let Some(half) = layer.shape.halves.get(kv) else { continue };
                    let is_rounded =
                        layer.parts.iter().any(|part| part.kv == kv && part.coding.is_lossy());
                    let (layers, element) = (number..number + 1, half.element);
                    match runs.last_mut().filter(|last| last.layers.end == number) {
                        Some(last) if (last.element, last.is_rounded) == (element, is_rounded) => {
                            last.layers.end += 1
                        }
                        _ => {
                            runs.push(Typed { member, layers, kv: kv..kv + 1, element, is_rounded })
                        }
                    }
                }
            }
            return runs;
        }
        let typed = |each: &Component| {
            let (layers, kv) = (each.range(Axis::Layer), each.range(Axis::Kv));
            Some(Typed {
                member: each.member,
                layers,
                kv,
                element: each.element?,
                is_rounded: false,
            })
        };
        self.inner.components.iter().filter_map(typed).collect()
    }

    /// Fails if packing it as `element` would take other numbers, or integers, for that type.
    pub(super) fn check_packs_as(&self, codec: Codec, element: Element) -> Result<()> {
        let wrong = self
            .typed()
            .into_iter()
            .find(|own| !suit([own.element, element], codec != Codec::Lossless));
        wrong.map_or(Ok(()), |Typed { member, layers, element: found, .. }| {
            let what =
                format_args!("{} of the pool to pack", self.name_layer(member, layers.start));
            Err(Error::wrong_type(what, found, element))
        })
    }

    /// Fails if a transfer from this pool to `dst`, of the `layers` that each side gives, would turn
    /// some numbers into others.
    pub(crate) fn check_types(
        &self,
        dst: &Self,
        layers: impl FnOnce() -> Result<[Range<usize>; 2]>,
    ) -> Result<()> {
        if self.element().is_some() && self.element() == dst.element() {
            return Ok(());
        }
        let sources = self.typed();
        let destinations = if sources.is_empty() { return Ok(()) } else { dst.typed() };
        let layers = layers()?;
        // The layers of the transfer that an array takes part in, counted from the first.
        let steps = |own: &Typed, side: Side| {
            let Range { start, end } = layers[side];
            own.layers.start.clamp(start, end) - start..own.layers.end.clamp(start, end) - start
        };
        for (from, to) in
            sources.iter().flat_map(|from| destinations.iter().map(move |to| (from, to)))
        {
            let (read, written) = (steps(from, Side::Source), steps(to, Side::Destination));
            let meet = from.member == to.member
                && intersect(&from.kv, &to.kv)
                && intersect(&read, &written);
            if meet && !suit([from.element, to.element], from.is_rounded || to.is_rounded) {
                let [source, destination] =
                    layers.map(|range| range.start + read.start.max(written.start));
                return Err(Error::wrong_type(
                    format_args!("{} of the destination", dst.name_layer(to.member, destination)),
                    to.element,
                    format_args!(
                        "{} like layer {source} of the source, as nothing is converted",
                        from.element
                    ),
                ));
            }
        }
        Ok(())
    }

    fn name_layer(&self, member: usize, layer: usize) -> String {
        match self.members().len() {
            1 => format!("layer {layer}"),
            _ => format!("layer {layer} of joined pool {member}"),
        }
    }
}

/// Integers can carry the bits of floats, but to round them as floats would be a mistake.
fn suit([a, b]: [Element; 2], is_lossy: bool) -> bool {
    let is_integer = |element| matches!(element, Element::Integer(_));
    a == b || !is_lossy && (is_integer(a) || is_integer(b))
}
