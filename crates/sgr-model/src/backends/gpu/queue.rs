//! Records a step's commands, and submits them one by one or as graphs.
//!
//! A graph is replayed only if the commands equal those that it was captured from, so it cannot reuse
//! a stale argument. Everything that differs between steps is in the tables.

use std::ops::Range;
use std::time::Duration;

use candle_core::Result;
use foldhash::HashMap;
use sgr_kernels::Launch;

use super::runtime::{Command, EVENT_COUNT, Runtime, Transfer};
use crate::model::ops::Fence;

pub(super) struct CommandQueue {
    pub runtime: Box<dyn Runtime>,
    pub uses_dependent_launch: bool,
    /// The commands of the current step.
    commands: Vec<Command>,
    submitted_count: usize,
    /// The commands and the index of each graph, by its row count.
    graphs: HashMap<usize, Vec<(Vec<Command>, usize)>>,
    next_fence: Fence,
    /// The device has passed every fence before this one.
    first_pending_fence: Fence,
}

/// A later fence may have reused the event. Waiting for that is slower, but still sufficient.
fn get_event_index(fence: Fence) -> usize {
    (fence.0 % EVENT_COUNT as u64) as usize
}

impl CommandQueue {
    pub fn new(runtime: Box<dyn Runtime>) -> Self {
        Self {
            runtime,
            uses_dependent_launch: false,
            commands: Vec::new(),
            submitted_count: 0,
            graphs: HashMap::default(),
            next_fence: Fence(0),
            first_pending_fence: Fence(0),
        }
    }

    pub fn begin_step(&mut self) {
        self.commands.clear();
        self.submitted_count = 0;
    }

    pub fn get_step_commands(&self) -> &[Command] {
        &self.commands
    }

    /// # Safety
    /// As for [`Runtime::enqueue_command`], from now until the command has been submitted and waited for.
    pub unsafe fn push_command(&mut self, command: Command) {
        self.commands.push(command);
    }

    /// # Safety
    /// As for [`Self::push_command`].
    pub unsafe fn push_launch(&mut self, launch: Launch) {
        // The first launch of a submission follows an upload, and reads the uploaded tables before its wait.
        let is_dependent = self.uses_dependent_launch && self.commands.len() > self.submitted_count;
        self.commands.push(Command::Launch(Launch { is_dependent, ..launch }));
    }

    /// Submits the commands that were pushed since the last call. With a row count, they become a graph.
    pub fn submit_commands(&mut self, graph_row_count: Option<usize>) -> Result<()> {
        let commands = &self.commands[std::mem::replace(&mut self.submitted_count, self.commands.len())..];
        let graphs = graph_row_count.map(|row_count| self.graphs.entry(row_count).or_default());
        if let Some((_, index)) =
            graphs.as_deref().into_iter().flatten().find(|(captured, _)| captured == commands)
        {
            // SAFETY: the graph is exactly these commands, whose memory was guaranteed when they were pushed.
            return unsafe { self.runtime.replay_graph(*index) };
        }
        // SAFETY: their memory was guaranteed when they were pushed.
        commands.iter().try_for_each(|command| unsafe { self.runtime.enqueue_command(command) })?;
        // Enqueuing them has loaded every module that they need, which a capture must not do.
        if let Some(graphs) = graphs {
            graphs.push((commands.to_vec(), self.runtime.capture_graph(commands)?));
        }
        Ok(())
    }

    /// Waits for the device, and then frees the graphs.
    pub fn clear_graphs(&mut self) -> Result<()> {
        self.wait_for_fence(self.next_fence)?;
        self.graphs.clear();
        self.runtime.clear_graphs();
        Ok(())
    }

    /// A fence that comes after everything that has been submitted. It costs nothing unless it is waited for.
    pub fn get_next_fence(&self) -> Fence {
        self.next_fence
    }

    /// Records a fence immediately after everything that has been submitted.
    pub fn record_fence(&mut self) -> Result<Fence> {
        self.runtime.record_event(get_event_index(self.next_fence))?;
        self.next_fence.0 += 1;
        Ok(Fence(self.next_fence.0 - 1))
    }

    pub fn wait_for_fence(&mut self, fence: Fence) -> Result<()> {
        if fence == self.next_fence {
            self.record_fence()?;
        }
        if fence >= self.first_pending_fence {
            self.runtime.wait_for_event(get_event_index(fence))?;
            self.first_pending_fence = Fence(fence.0 + 1);
        }
        Ok(())
    }

    /// Waits for the end of `interval`, and returns its duration on the device.
    pub fn measure_interval(&mut self, interval: Range<Fence>) -> Result<Duration> {
        self.wait_for_fence(interval.end)?;
        if self.next_fence.0 - interval.start.0 > EVENT_COUNT as u64 {
            return Ok(Duration::ZERO);
        }
        self.runtime.get_elapsed_time(get_event_index(interval.start), get_event_index(interval.end))
    }

    /// Copies after everything that has been submitted, and waits.
    ///
    /// # Safety
    /// The transfer's memory must be valid, and the host's side of it not otherwise borrowed.
    pub unsafe fn copy_blocking(
        &mut self,
        direction: fn(Transfer) -> Command,
        transfer: Transfer,
    ) -> Result<()> {
        // SAFETY: the caller guarantees the memory, and the wait comes before this function returns.
        let enqueued = unsafe { self.runtime.enqueue_command(&direction(transfer)) };
        self.wait_for_fence(self.next_fence).and(enqueued)
    }
}
