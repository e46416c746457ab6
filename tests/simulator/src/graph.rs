//! Graphs, whose nodes keep to their edges and to no other order.

use std::sync::Arc;

use crate::machine::{Handle, Point, Work};
use crate::memory::Allocations;

/// Calls its destructor when the last graph lets go.
pub struct UserObject(pub usize, pub unsafe extern "C" fn(usize));

impl Drop for UserObject {
    fn drop(&mut self) {
        // SAFETY: this is the pair that the object was created with.
        unsafe { self.1(self.0) }
    }
}

#[derive(Clone)]
pub struct Node {
    pub work: Work,
    /// The earlier nodes that it depends on.
    pub after: Vec<usize>,
    /// The stream that it was captured from.
    pub stream: Handle,
}

#[derive(Clone, Default)]
pub struct Graph {
    pub gpu: usize,
    pub nodes: Vec<Node>,
    pub objects: Vec<Arc<UserObject>>,
    pub launches: usize,
    /// The end of its latest launch, which the next one waits for on any stream.
    pub end: Option<Point>,
}

impl Graph {
    /// Those of `nodes` and their ancestors that are not yet `seen`, in the order of capture.
    pub fn reach(&self, mut nodes: Vec<usize>, seen: &mut [bool]) -> Vec<usize> {
        let mut reached = Vec::new();
        while let Some(node) = nodes.pop() {
            if !std::mem::replace(&mut seen[node], true) {
                reached.push(node);
                nodes.extend(&self.nodes[node].after);
            }
        }
        reached.sort_unstable();
        reached
    }

    /// One stream's nodes run as early as the edges allow. The streams take turns at that from one
    /// launch to the next, so two launches show any edge that is missing between two streams.
    pub fn run(&self, memory: &Allocations) {
        let mut streams = Vec::from_iter(self.nodes.iter().map(|node| node.stream));
        streams.sort_unstable();
        streams.dedup();
        let eager = streams.iter().rev().cycle().nth(self.launches);
        let mut order = Vec::from_iter(0..self.nodes.len());
        order.sort_by_key(|&node| Some(&self.nodes[node].stream) != eager);
        let mut done = vec![false; self.nodes.len()];
        for wanted in order {
            for node in self.reach(vec![wanted], &mut done) {
                (self.nodes[node].work)(memory);
            }
        }
    }
}
