//! The step limit for compiling one constraint.

use std::cell::Cell;

use crate::Grammar;
use crate::error::CompileErrorKind;

/// The most memory that one step may add to the grammar. `tests/memory.rs` checks this on real grammars.
const BYTES_PER_STEP: usize = 16;

/// A step is roughly one table entry written, so this also bounds the memory that a grammar keeps.
pub struct Budget {
    limit: usize,
    consumed_steps: Cell<usize>,
}

impl Budget {
    pub fn new() -> Self {
        Self::with_limit(Grammar::MAX_STEPS)
    }

    pub fn with_limit(limit: usize) -> Self {
        Self { limit, consumed_steps: Cell::new(0) }
    }

    /// An upper bound on the memory of what has been compiled so far.
    pub fn max_bytes(&self) -> usize {
        (self.consumed_steps.get() + 256) * BYTES_PER_STEP
    }

    pub fn consume_steps(&self, steps: usize) -> Result<(), CompileErrorKind> {
        self.consumed_steps.set(self.consumed_steps.get().saturating_add(steps));
        if self.consumed_steps.get() < self.limit {
            Ok(())
        } else {
            Err(CompileErrorKind::StepLimitExceeded(self.limit))
        }
    }
}
