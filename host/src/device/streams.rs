//! What kvferry keeps for each stream that it has queued work on.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once};
use std::time::Duration;

use parking_lot::{Mutex, ReentrantMutex, RwLock};

use crate::driver::{self, Call, Context, Node};
use crate::{Event, Result, Stream};

/// Polling spares each caller the system call that would wake the thread.
const SWEEP_PERIOD: Duration = Duration::from_millis(50);
/// A call asks the driver only once its stream has this many submissions, and then about the middle
/// one, whose end also stands for those before it. The sweeper takes the rest.
const BACKLOG: usize = 12;
/// Nothing says when a caller destroys a stream, so beyond this many the idle ones are forgotten.
const MAX_STREAMS: usize = 256;

/// Whatever has to live until some work is done.
pub type Owners = Vec<Box<dyn Send>>;

#[derive(Default)]
pub struct StreamState {
    /// The end of each submission that holds something, oldest first.
    in_flight: Mutex<VecDeque<(Arc<Event>, Owners)>>,
    nodes: Mutex<Vec<Node>>,
    /// Takes the time at which work starts, and never carries a DMA.
    pub clock: Mutex<Option<Branch>>,
    /// Carries batches for the legacy stream, on which the driver refuses them.
    pub batches: Mutex<Option<Branch>>,
}

/// A stream that does a part of another's work.
pub struct Branch {
    pub stream: Stream,
    /// Forks it from the other, and joins it again.
    pub event: Event,
}

impl Branch {
    pub fn in_slot(slot: &mut Option<Self>, context: Context) -> Result<&Self> {
        let new = || Ok(Self { stream: Stream::new(context)?, event: Event::new(context, false)? });
        let branch = slot.take().map_or_else(new, Result::Ok)?;
        Ok(slot.insert(branch))
    }
}

/// By GPU and [`Stream::key`].
static STREAMS: RwLock<BTreeMap<(usize, usize), Arc<StreamState>>> = RwLock::new(BTreeMap::new());

/// A caller that needs the memory back waits for a sweep under way. An owner's drop may sweep.
static SWEEPING: ReentrantMutex<()> = ReentrantMutex::new(());
static IS_EXITING: AtomicBool = AtomicBool::new(false);

impl StreamState {
    /// Drops what has finished, `count` submissions at a time, but for the `unasked` latest.
    fn release_finished(&self, count: usize, unasked: usize) {
        if self.in_flight.lock().len() < count + unasked {
            return;
        }
        let _ = driver::in_relaxed_mode(|| {
            let (mut in_flight, mut finished) = (self.in_flight.lock(), Vec::new());
            while in_flight.len() >= count + unasked && in_flight[count - 1].0.is_done() == Ok(true)
            {
                finished.extend(in_flight.drain(..count));
            }
            // An owner's drop may wait for another lock.
            drop(in_flight);
            driver::drop_beside_capture(finished);
        });
    }
}

/// Drops all that streams and graphs have finished with.
pub fn release_finished() {
    let states = Vec::from_iter(STREAMS.read().values().cloned());
    states.into_iter().for_each(|state| state.release_finished(1, 0));
    driver::release_retired();
}

/// As [`release_finished`], and if it `is_thorough` it forgets the streams that are idle.
pub fn sweep(is_thorough: bool) {
    let _sweeping = SWEEPING.lock();
    release_finished();
    if is_thorough || STREAMS.read().len() > MAX_STREAMS {
        let is_idle = |_: &_, state: &mut Arc<StreamState>| {
            Arc::get_mut(state).is_some_and(|state| state.in_flight.get_mut().is_empty())
        };
        let idle = Vec::from_iter(STREAMS.write().extract_if(.., is_idle));
        drop(idle);
    }
}

fn sweep_until_exit() {
    loop {
        std::thread::sleep(SWEEP_PERIOD);
        let _sweeping = SWEEPING.lock();
        if IS_EXITING.load(Ordering::SeqCst) {
            return;
        }
        sweep(false);
    }
}

/// Keeps the sweeper out of the driver, whose own exit handler is older and so runs later.
extern "C" fn stop_sweeper() {
    IS_EXITING.store(true, Ordering::SeqCst);
    // In a forked child, a sweep under way never ends.
    drop(SWEEPING.try_lock_for(Duration::from_secs(1)));
}

fn start_sweeper() {
    unsafe extern "C" {
        safe fn atexit(handler: extern "C" fn()) -> i32;
    }
    static SWEEPER: Once = Once::new();
    SWEEPER.call_once(|| {
        atexit(stop_sweeper);
        // Without the thread, later calls still drop what has finished.
        let _ = std::thread::Builder::new().name("kvferry".into()).spawn(sweep_until_exit);
    });
}

impl Stream {
    pub(crate) fn state(&self) -> Arc<StreamState> {
        let key = (self.context.ordinal, self.key());
        let known = STREAMS.read().get(&key).cloned();
        known.unwrap_or_else(|| {
            start_sweeper();
            STREAMS.write().entry(key).or_default().clone()
        })
    }

    /// Launches from a graph, which leaves other graphs as fast as they were.
    ///
    /// # Safety
    /// As for [`Node::launch`].
    pub(crate) unsafe fn launch_as_node(&self, call: &Call) -> Result<()> {
        let state = self.state();
        let mut nodes = state.nodes.lock();
        let node = match nodes.iter().position(|node| node.function == call.function) {
            Some(index) => &mut nodes[index],
            None => nodes.push_mut(Node::new(self.context, call.function)),
        };
        // SAFETY: the same contract.
        unsafe { node.launch(self, call) }
    }

    /// Drops `owner` once the work queued so far has finished or, under capture, once the graph
    /// has been destroyed. That happens in a later call or on a background thread, in the relaxed
    /// capture mode, so `owner` may free memory without breaking a capture.
    ///
    /// It is how a binding meets the contract of [`Plan::enqueue`](crate::Plan::enqueue) without
    /// waiting. If it fails, it has waited for the stream or leaked `owner`.
    pub fn keep_alive(&self, owner: impl Send + 'static) -> Result<()> {
        let owner = Box::new(owner);
        // Captured work cannot be waited for.
        match self.is_capturing().and_then(|is| is.then(|| self.owners_of_graph()).transpose()) {
            Ok(None) => drop(self.keep_until_done(vec![owner], false)?),
            Ok(Some(of_graph)) => of_graph.lock().push(owner),
            Err(error) => {
                std::mem::forget(owner);
                return Err(error);
            }
        }
        Ok(())
    }

    /// A list that the graph being captured keeps.
    pub(crate) fn owners_of_graph(&self) -> Result<Arc<Mutex<Owners>>> {
        start_sweeper();
        // A program that captures graph after graph must not outrun the sweeper.
        driver::release_retired();
        let owners = Arc::<Mutex<Owners>>::default();
        self.give_to_graph(owners.clone()).map(|()| owners)
    }

    /// Marks the end of the work so far, and keeps `owners` until then. The stream is not under capture.
    pub(crate) fn keep_until_done(&self, owners: Owners, is_timed: bool) -> Result<Arc<Event>> {
        let end = Event::reused(self.context, is_timed).inspect_err(|_| drop(self.drain()))?;
        if owners.is_empty() {
            return self.record_or_drain(&end).map(|()| Arc::new(end));
        }
        // The lock keeps the list in the stream's order.
        let state = self.state();
        let mut in_flight = state.in_flight.lock();
        let end = self.record_or_drain(&end).map(|()| Arc::new(end))?;
        in_flight.push_back((end.clone(), owners));
        drop(in_flight);
        state.release_finished(BACKLOG / 2, BACKLOG / 2);
        Ok(end)
    }
}
