//! Streams, events and graphs. Work stays queued until something waits for it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use crate::memory::Allocations;

pub type Handle = usize;
pub type Work = Arc<dyn Fn(&Allocations) + Send + Sync>;

/// The first `position` steps of a stream.
#[derive(Clone, Copy)]
struct Point {
    stream: Handle,
    position: usize,
}

enum Step {
    Run(Work),
    Wait(Point),
}

#[derive(Default)]
struct Stream {
    pending: VecDeque<Step>,
    done: usize,
    capture: Option<Handle>,
}

#[derive(Clone, Copy)]
enum Recorded {
    At(Point),
    InGraph(Handle),
}

/// Calls its destructor when the last graph lets go.
pub struct UserObject(pub usize, pub unsafe extern "C" fn(usize));

impl Drop for UserObject {
    fn drop(&mut self) {
        // SAFETY: this is the pair that the object was created with.
        unsafe { self.1(self.0) }
    }
}

#[derive(Clone, Default)]
pub struct Graph {
    work: Vec<Work>,
    pub objects: Vec<Arc<UserObject>>,
}

pub struct Machine {
    pub memory: Allocations,
    pub graphs: BTreeMap<Handle, Graph>,
    pub objects: BTreeMap<Handle, Arc<UserObject>>,
    streams: BTreeMap<Handle, Stream>,
    events: BTreeMap<Handle, Recorded>,
    /// Streams and events that have been created and not destroyed.
    owned: BTreeSet<Handle>,
    last_handle: Handle,
}

impl Machine {
    pub const fn new() -> Self {
        Self {
            memory: Allocations::new(),
            graphs: BTreeMap::new(),
            objects: BTreeMap::new(),
            streams: BTreeMap::new(),
            events: BTreeMap::new(),
            owned: BTreeSet::new(),
            // Below this are the names of the default streams.
            last_handle: 16,
        }
    }

    pub fn new_handle(&mut self) -> Handle {
        self.last_handle += 1;
        self.last_handle
    }

    pub fn create(&mut self) -> Handle {
        let handle = self.new_handle();
        self.owned.insert(handle);
        handle
    }

    pub fn destroy(&mut self, handle: Handle) {
        assert!(self.owned.remove(&handle), "{handle} was destroyed twice");
        self.events.remove(&handle);
    }

    pub fn live(&self) -> usize {
        self.memory.count() + self.owned.len() + self.graphs.len() + self.objects.len()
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
            self.stream(point.stream).done += 1;
        }
    }

    pub fn push(&mut self, stream: Handle, work: impl Fn(&Allocations) + Send + Sync + 'static) {
        match self.capture_of(stream) {
            Some(graph) => self.graphs.entry(graph).or_default().work.push(Arc::new(work)),
            None => self.stream(stream).pending.push_back(Step::Run(Arc::new(work))),
        }
    }

    pub fn finish(&mut self, stream: Handle) {
        let end = self.end_of(stream);
        self.run_to(end);
    }

    pub fn finish_all(&mut self) {
        for stream in self.streams.keys().copied().collect::<Vec<_>>() {
            self.finish(stream);
        }
    }

    pub fn record(&mut self, event: Handle, stream: Handle) {
        let recorded = match self.capture_of(stream) {
            Some(graph) => Recorded::InGraph(graph),
            None => Recorded::At(self.end_of(stream)),
        };
        self.events.insert(event, recorded);
    }

    /// False if the wait would cross the edge of a capture.
    pub fn wait(&mut self, stream: Handle, event: Handle) -> bool {
        match (self.events.get(&event).copied(), self.capture_of(stream)) {
            (Some(Recorded::At(_)), Some(_)) => return false,
            (Some(Recorded::At(point)), None) => {
                self.stream(stream).pending.push_back(Step::Wait(point))
            }
            (Some(Recorded::InGraph(graph)), _) => self.stream(stream).capture = Some(graph),
            (None, _) => {}
        }
        true
    }

    pub fn is_done(&mut self, event: Handle) -> bool {
        match self.events.get(&event).copied() {
            Some(Recorded::At(point)) => self.stream(point.stream).done >= point.position,
            _ => true,
        }
    }

    pub fn finish_event(&mut self, event: Handle) {
        if let Some(&Recorded::At(point)) = self.events.get(&event) {
            self.run_to(point);
        }
    }

    pub fn capture_of(&mut self, stream: Handle) -> Option<Handle> {
        self.stream(stream).capture
    }

    pub fn begin_capture(&mut self, stream: Handle) {
        let graph = self.new_handle();
        self.graphs.insert(graph, Graph::default());
        self.stream(stream).capture = Some(graph);
    }

    pub fn end_capture(&mut self, stream: Handle) -> Option<Handle> {
        let graph = self.capture_of(stream)?;
        for stream in self.streams.values_mut() {
            stream.capture.take_if(|capture| *capture == graph);
        }
        Some(graph)
    }

    pub fn launch(&mut self, graph: Handle, stream: Handle) {
        let graph = self.graphs[&graph].clone();
        self.push(stream, move |memory| graph.run(memory));
    }
}

impl Graph {
    fn run(&self, memory: &Allocations) {
        self.work.iter().for_each(|work| work(memory));
    }
}
