//! A thread pool for parallel loops, with the microsecond dispatch latency that a decode step needs.
//!
//! Each thread starts on its own contiguous range of indices, so that it reads memory sequentially, and then
//! steals work from the other ranges. The caller runs tasks too, and waits only for workers that have joined
//! the loop, so a parked or descheduled worker does not delay it.

use std::cell::{Cell, UnsafeCell};
use std::marker::PhantomData;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::LoadError;

/// Longer than the gap between two operations, so that a step makes no system calls.
const SPIN_DURATION: Duration = Duration::from_micros(50);
/// Longer than the gap between two steps. Until then a waiting thread yields instead of parking.
const PARK_TIMEOUT: Duration = Duration::from_micros(500);

// `SharedState::state` holds the loop's number, whether it may be joined, and how many workers are in it.
const LOOP_ID_INCREMENT: u64 = 1 << 32;
const OPEN_FLAG: u64 = 1 << 31;
const WORKER_COUNT_MASK: u64 = OPEN_FLAG - 1;

type Body<'a> = &'a (dyn Fn(usize) + Sync);

pub(crate) struct ThreadPool {
    shared: Arc<SharedState>,
    workers: Vec<JoinHandle<()>>,
    /// Not `Sync`, so that loops can neither nest nor overlap.
    _not_sync: PhantomData<Cell<()>>,
}

struct SharedState {
    state: AtomicU64,
    body: UnsafeCell<Option<Body<'static>>>,
    ranges: Vec<IndexRange>,
    parked_count: AtomicUsize,
    is_stopping: AtomicBool,
    panic: Mutex<Option<Box<dyn std::any::Any + Send>>>,
}

// SAFETY: `body` is written only while the loop is closed and empty, and read only by those in the loop.
unsafe impl Sync for SharedState {}

/// One thread's indices, on cache lines of their own.
#[derive(Default)]
#[repr(align(128))]
struct IndexRange {
    next: AtomicUsize,
    end: AtomicUsize,
}

impl ThreadPool {
    /// `thread_count` counts the caller.
    pub fn new(thread_count: usize) -> Result<Self, LoadError> {
        let shared = Arc::new(SharedState {
            state: AtomicU64::new(0),
            body: UnsafeCell::new(None),
            ranges: (0..thread_count).map(|_| IndexRange::default()).collect(),
            parked_count: AtomicUsize::new(0),
            is_stopping: AtomicBool::new(false),
            panic: Mutex::new(None),
        });
        let mut pool = Self { shared, workers: Vec::new(), _not_sync: PhantomData };
        for index in 1..thread_count {
            let shared = Arc::clone(&pool.shared);
            let worker =
                thread::Builder::new().name(format!("model-{index}")).spawn(move || shared.run_worker(index));
            pool.workers.push(worker.map_err(LoadError::Thread)?);
        }
        Ok(pool)
    }

    pub fn get_thread_count(&self) -> usize {
        self.shared.ranges.len()
    }

    /// Calls `body` once with each index below `count`.
    pub fn for_each(&self, count: usize, body: impl Fn(usize) + Sync) {
        if count <= 1 || self.workers.is_empty() {
            (0..count).for_each(body);
        } else {
            self.run_in_parallel(count, &body);
        }
    }

    /// Calls `body` once with each chunk of `items` and its index.
    pub fn for_each_chunk<T: Send>(
        &self,
        items: &mut [T],
        chunk_size: usize,
        body: impl Fn(usize, &mut [T]) + Sync,
    ) {
        let len = items.len();
        let items = DisjointSlice::new(items);
        self.for_each(len.div_ceil(chunk_size), |index| {
            // SAFETY: each index is visited once, and chunks do not overlap.
            body(index, unsafe {
                items.get_slice_mut(index * chunk_size..len.min((index + 1) * chunk_size))
            });
        });
    }

    fn run_in_parallel(&self, count: usize, body: Body<'_>) {
        let shared = &*self.shared;
        for (index, range) in shared.ranges.iter().enumerate() {
            range.next.store(count * index / self.get_thread_count(), Relaxed);
            range.end.store(count * (index + 1) / self.get_thread_count(), Relaxed);
        }
        // SAFETY: the last loop is closed and empty, so nobody reads the cell. This function cannot unwind or
        // return until that holds again, so `body` outlives every use.
        unsafe { *shared.body.get() = Some(std::mem::transmute::<Body<'_>, Body<'static>>(body)) };
        shared.state.fetch_add(LOOP_ID_INCREMENT | OPEN_FLAG, SeqCst);
        if shared.parked_count.load(SeqCst) > 0 {
            self.workers.iter().for_each(|worker| worker.thread().unpark());
        }
        shared.run_tasks(0, body);
        shared.state.fetch_and(!OPEN_FLAG, SeqCst);
        while !spin_until(|| shared.state.load(SeqCst) & WORKER_COUNT_MASK == 0) {
            // A worker was descheduled during a task. Sleeping lets the OS migrate it to this core.
            thread::sleep(SPIN_DURATION);
        }
        let panic = shared.panic.lock().expect("nothing panics under this lock").take();
        if let Some(panic) = panic {
            resume_unwind(panic);
        }
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.shared.is_stopping.store(true, SeqCst);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // A worker's panics have already been passed to the caller.
            let _ = worker.join();
        }
    }
}

impl SharedState {
    fn run_worker(&self, index: usize) {
        let mut last_loop_id = 0;
        while !self.is_stopping.load(SeqCst) {
            let is_new = || self.state.load(SeqCst) / LOOP_ID_INCREMENT != last_loop_id;
            if !spin_until(is_new) {
                self.parked_count.fetch_add(1, SeqCst);
                if !is_new() {
                    thread::park();
                }
                self.parked_count.fetch_sub(1, SeqCst);
            }
            let joined =
                self.state.try_update(SeqCst, SeqCst, |state| (state & OPEN_FLAG != 0).then_some(state + 1));
            let (Ok(state) | Err(state)) = joined;
            last_loop_id = state / LOOP_ID_INCREMENT;
            if joined.is_ok() {
                // SAFETY: this worker is counted in `state`, so the caller neither writes the cell nor drops its body.
                if let Some(body) = unsafe { *self.body.get() } {
                    self.run_tasks(index, body);
                }
                self.state.fetch_sub(1, SeqCst);
            }
        }
    }

    fn run_tasks(&self, thread_index: usize, body: Body<'_>) {
        let result = catch_unwind(AssertUnwindSafe(|| {
            for range in self.ranges[thread_index..].iter().chain(&self.ranges[..thread_index]) {
                let end = range.end.load(Relaxed);
                while let Ok(index) =
                    range.next.try_update(Relaxed, Relaxed, |next| (next < end).then_some(next + 1))
                {
                    body(index);
                }
            }
        }));
        if let Err(panic) = result {
            self.panic.lock().expect("nothing panics under this lock").get_or_insert(panic);
        }
    }
}

/// Returns whether `is_ready` became true within `PARK_TIMEOUT`.
fn spin_until(is_ready: impl Fn() -> bool) -> bool {
    let start = Instant::now();
    while !is_ready() {
        match start.elapsed() {
            waited if waited < SPIN_DURATION => std::hint::spin_loop(),
            waited if waited < PARK_TIMEOUT => thread::yield_now(),
            _ => return false,
        }
    }
    true
}

/// A slice whose parts are written by different threads.
pub(crate) struct DisjointSlice<'a, T> {
    start: *mut T,
    len: usize,
    _borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: `slice` gives each item to one thread at a time, which is sending it.
unsafe impl<T: Send> Sync for DisjointSlice<'_, T> {}

impl<'a, T> DisjointSlice<'a, T> {
    pub fn new(items: &'a mut [T]) -> Self {
        Self { start: items.as_mut_ptr(), len: items.len(), _borrow: PhantomData }
    }

    /// # Safety
    /// Slices that are in use at one time must not overlap.
    pub unsafe fn get_slice_mut(&self, range: Range<usize>) -> &'a mut [T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is inside the borrowed slice, and the caller guarantees that it is not shared.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn for_each_visits_each_index_once_with_more_threads_than_cores() {
        let pool = ThreadPool::new(9).unwrap();
        for round in 0..2000 {
            let mut counts = vec![0; round % 50];
            pool.for_each_chunk(&mut counts, 3, |_, chunk| chunk.iter_mut().for_each(|count| *count += 1));
            assert!(counts.iter().all(|&count| count == 1));
        }
    }

    #[test]
    fn idle_workers_park_and_wake_for_next_loop() {
        let pool = ThreadPool::new(3).unwrap();
        while pool.shared.parked_count.load(SeqCst) < 2 {
            thread::sleep(PARK_TIMEOUT);
        }
        let barrier = std::sync::Barrier::new(3);
        let leader_count = AtomicUsize::new(0);
        pool.for_each(3, |_| _ = leader_count.fetch_add(barrier.wait().is_leader().into(), SeqCst));
        assert_eq!(leader_count.into_inner(), 1);
    }

    #[test]
    fn task_panic_propagates_to_caller_and_pool_stays_usable() {
        let pool = ThreadPool::new(3).unwrap();
        assert!(catch_unwind(AssertUnwindSafe(|| pool.for_each(30, |index| assert_ne!(index, 29)))).is_err());
        let sum = AtomicUsize::new(0);
        pool.for_each(30, |index| _ = sum.fetch_add(index, SeqCst));
        assert_eq!(sum.into_inner(), 435);
    }
}
