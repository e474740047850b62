//! Spreads the host's work on a large batch over several threads.

use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

/// Less work than this takes about as long as waking a thread.
const MIN_ITEMS_PER_TASK: usize = 16;
const MAX_THREADS: usize = 8;

/// The default runs everything on the calling thread.
#[derive(Default)]
pub(crate) struct BatchPool(Option<ThreadPool>);

impl BatchPool {
    pub fn spawn_workers(thread_count: usize) -> std::io::Result<Self> {
        let builder = ThreadPoolBuilder::new()
            .num_threads(thread_count.min(MAX_THREADS))
            .thread_name(|_| "batch".into());
        Ok(Self((thread_count > 1).then(|| builder.build()).transpose().map_err(std::io::Error::other)?))
    }

    /// Calls `work` on each item, and returns the results in order.
    pub fn map_items<T: Send, R: Send>(
        &self,
        items: &mut [T],
        work: impl Fn(&mut T) -> R + Send + Sync,
    ) -> Vec<R> {
        match &self.0 {
            Some(pool) if items.len() >= 2 * MIN_ITEMS_PER_TASK => {
                pool.install(|| items.par_iter_mut().with_min_len(MIN_ITEMS_PER_TASK).map(work).collect())
            }
            _ => items.iter_mut().map(work).collect(),
        }
    }
}
