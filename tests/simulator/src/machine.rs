//! Streams and events. Work stays queued until something waits for it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use crate::capture::Capture;
use crate::codes::*;
use crate::graph::{Graph, UserObject};
use crate::memory::Allocations;

pub type Handle = usize;
pub type Work = Arc<dyn Fn(&Allocations) + Send + Sync>;

/// 0 and 1 name the legacy stream of the current context, and 2 its per-thread stream.
const PER_THREAD_STREAM: Handle = 2;

/// A thread that asks about an event this often is waiting for it.
const PATIENCE: usize = 10_000;

/// The first `position` steps of a stream.
#[derive(Clone, Copy)]
pub struct Point {
    stream: Handle,
    position: usize,
}

enum Step {
    Run(Work),
    Wait(Point),
}

#[derive(Default)]
struct Stream {
    gpu: usize,
    pending: VecDeque<Step>,
    done: usize,
    /// Queries that have found it unfinished since it last moved.
    polls: usize,
}

#[derive(Clone)]
enum Recorded {
    At(Point),
    InGraph(Handle, Vec<usize>),
}

#[derive(Default)]
pub struct Machine {
    /// The GPU whose context is current for the call in hand.
    pub gpu: usize,
    /// Whether work has always finished by the time that the host asks.
    pub is_prompt: bool,
    /// Kernels that were not launched from a graph, and so would slow every graph down.
    pub direct_launches: usize,
    pub memory: Allocations,
    pub graphs: BTreeMap<Handle, Graph>,
    pub captures: BTreeMap<Handle, Capture>,
    pub objects: BTreeMap<Handle, Arc<UserObject>>,
    streams: BTreeMap<Handle, Stream>,
    events: BTreeMap<Handle, Recorded>,
    /// The GPU of each stream and event that has been created and not destroyed.
    owners: BTreeMap<Handle, usize>,
    handles: usize,
}

impl Machine {
    pub fn new_handle(&mut self) -> Handle {
        self.handles += 1;
        // Below this are the default streams.
        16 + self.handles
    }

    pub fn create(&mut self) -> Handle {
        let handle = self.new_handle();
        self.owners.insert(handle, self.gpu);
        handle
    }

    pub fn destroy(&mut self, handle: Handle) {
        assert!(self.owners.remove(&handle).is_some(), "{handle} was destroyed twice");
        self.events.remove(&handle);
    }

    pub fn live(&self) -> usize {
        self.memory.count() + self.owners.len() + self.graphs.len() + self.objects.len()
    }

    pub fn owner(&self, handle: Handle) -> Outcome<usize> {
        self.owners.get(&handle).copied().ok_or(INVALID_HANDLE)
    }

    /// Fails unless a stream or an event belongs to the current context.
    pub fn check_owns(&self, handle: Handle) -> Outcome {
        require(self.owner(handle)? == self.gpu, INVALID_HANDLE)
    }

    /// The stream that a caller's handle means in the current context.
    pub fn resolve(&mut self, handle: Handle) -> Outcome<Handle> {
        let stream = match handle {
            ..=PER_THREAD_STREAM => 2 * self.gpu + usize::from(handle == PER_THREAD_STREAM),
            _ => self.check_owns(handle).map(|()| handle)?,
        };
        self.stream(stream).gpu = self.gpu;
        Ok(stream)
    }

    fn stream(&mut self, stream: Handle) -> &mut Stream {
        self.streams.entry(stream).or_default()
    }

    fn end_of(&mut self, stream: Handle) -> Point {
        let Stream { pending, done, .. } = self.stream(stream);
        Point { stream, position: *done + pending.len() }
    }

    fn run_to(&mut self, point: Point) {
        while self.stream(point.stream).done < point.position {
            match self.stream(point.stream).pending.pop_front().expect("waits form no cycle") {
                Step::Run(work) => work(&self.memory),
                Step::Wait(other) => self.run_to(other),
            }
            let stream = self.stream(point.stream);
            (stream.done, stream.polls) = (stream.done + 1, 0);
        }
    }

    pub fn push(
        &mut self,
        stream: Handle,
        work: impl Fn(&Allocations) + Send + Sync + 'static,
    ) -> Outcome {
        let (stream, work) = (self.resolve(stream)?, Arc::new(work));
        if let Some(graph) = self.capture_of(stream) {
            return self.add_node(graph, stream, work);
        }
        self.stream(stream).pending.push_back(Step::Run(work));
        Ok(())
    }

    /// A stream under capture cannot be waited for, not even for what it was given before.
    pub fn finish(&mut self, stream: Handle) -> Outcome {
        if let Some(graph) = self.capture_of(stream) {
            return self.spoil(graph, CAPTURE_UNSUPPORTED);
        }
        let end = self.end_of(stream);
        self.run_to(end);
        Ok(())
    }

    pub fn finish_context(&mut self) -> Outcome {
        let own = self.streams.iter().filter(|(_, stream)| stream.gpu == self.gpu);
        let mut own = Vec::from_iter(own.map(|(&handle, _)| handle));
        // A capture fails the call before anything has run.
        own.sort_by_key(|&stream| self.capture_of(stream).is_none());
        own.into_iter().try_for_each(|stream| self.finish(stream))
    }

    pub fn record(&mut self, event: Handle, stream: Handle) -> Outcome {
        let stream = self.check_owns(event).and(self.resolve(stream))?;
        let recorded = match self.capture_of(stream) {
            Some(id) => Recorded::InGraph(id, self.captures[&id].frontiers[&stream].clone()),
            None => Recorded::At(self.end_of(stream)),
        };
        self.events.insert(event, recorded);
        Ok(())
    }

    /// The event may belong to another context.
    pub fn wait(&mut self, stream: Handle, event: Handle) -> Outcome {
        let stream = self.resolve(stream)?;
        match (self.events.get(&event).cloned(), self.capture_of(stream)) {
            (Some(Recorded::At(_)), Some(graph)) => return self.spoil(graph, CAPTURE_ISOLATION),
            (Some(Recorded::At(at)), None) => self.stream(stream).pending.push_back(Step::Wait(at)),
            (Some(Recorded::InGraph(graph, nodes)), _) => return self.join(graph, stream, nodes),
            (None, _) => {}
        }
        Ok(())
    }

    /// Where an event was recorded, for the host to ask about.
    fn point_of(&mut self, event: Handle) -> Outcome<Option<Point>> {
        self.check_capture_mode()?;
        match self.events.get(&event) {
            Some(&Recorded::At(point)) => Ok(Some(point)),
            Some(&Recorded::InGraph(id, _)) if self.captures.contains_key(&id) => {
                self.spoil(id, CAPTURED_EVENT)
            }
            Some(Recorded::InGraph(..)) => Err(INVALID_VALUE),
            None => Ok(None),
        }
    }

    pub fn is_done(&mut self, event: Handle) -> Outcome<bool> {
        let Some(point) = self.point_of(event)? else { return Ok(true) };
        if self.is_prompt {
            self.run_to(point);
        }
        let stream = self.stream(point.stream);
        stream.polls =
            if stream.done < point.position { stream.polls + 1 } else { return Ok(true) };
        if stream.polls > PATIENCE {
            self.run_to(point);
        }
        Ok(false)
    }

    pub fn finish_event(&mut self, event: Handle) -> Outcome {
        self.point_of(event).map(|point| point.into_iter().for_each(|point| self.run_to(point)))
    }

    pub fn launch(&mut self, executable: Handle, stream: Handle) -> Outcome {
        let graph = self.graphs.get_mut(&executable).filter(|graph| graph.gpu == self.gpu);
        let graph = graph.ok_or(INVALID_HANDLE)?;
        let launched = graph.clone();
        graph.launches += 1;
        let (resolved, before) = (self.resolve(stream)?, launched.end);
        self.stream(resolved).pending.extend(before.map(Step::Wait));
        self.push(stream, move |memory| launched.run(memory))?;
        let end = self.end_of(resolved);
        self.graphs.entry(executable).and_modify(|graph| graph.end = Some(end));
        Ok(())
    }

    /// For a kernel, or a copy or fill within the GPU, which the real driver does with a kernel.
    pub fn count_if_direct(&mut self, stream: Handle) -> Outcome {
        let stream = self.resolve(stream)?;
        self.direct_launches += usize::from(self.capture_of(stream).is_none());
        Ok(())
    }
}
