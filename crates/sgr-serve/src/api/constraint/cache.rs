//! A cache of compiled grammars, so that a repeated constraint costs only a lookup.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use prometheus_client::metrics::counter::Counter;
use prometheus_client::registry::Registry;
use quick_cache::Weighter;
use quick_cache::sync::{Cache, GuardResult};
use sgr_grammar::{CompileErrorKind, Grammar, JsonOptions};

use super::Constraint;
use crate::api::error::ApiError;
use crate::api::preprocessing::{CompileBudget, GrammarJobError};

const MAX_CACHE_BYTES: u64 = 512 << 20;
const TYPICAL_GRAMMAR_BYTES: u64 = 64 << 10;
const MAX_CONSTRAINT_BYTES: usize = 4 << 20;
/// A few milliseconds, which is enough for nearly every real schema.
const REDUCED_STEP_LIMIT: usize = 200_000;
const REDUCED_WAIT_TIMEOUT: Duration = Duration::from_millis(20);

#[derive(Clone, PartialEq, Eq, Hash)]
struct CacheKey {
    /// A hit is faster than a compile, so without a scope its timing would reveal other clients' schemas.
    cache_scope: Option<Arc<str>>,
    constraint: Arc<str>,
    options: JsonOptions,
}

#[derive(Clone)]
struct ByteWeighter;

impl Weighter<CacheKey, Grammar> for ByteWeighter {
    fn weight(&self, key: &CacheKey, grammar: &Grammar) -> u64 {
        let pattern_len = if let sgr_grammar::Whitespace::Pattern(pattern) = &key.options.whitespace {
            pattern.len()
        } else {
            0
        };
        (2 * key.constraint.len() + pattern_len + grammar.max_bytes()) as u64
    }
}

pub struct GrammarCache {
    grammars: Cache<CacheKey, Grammar, ByteWeighter>,
    compile_count: Counter,
    compile_seconds: Counter<f64, AtomicU64>,
}

impl GrammarCache {
    pub fn new() -> Self {
        let grammars = Cache::with_weighter(
            (MAX_CACHE_BYTES / TYPICAL_GRAMMAR_BYTES) as usize,
            MAX_CACHE_BYTES,
            ByteWeighter,
        );
        Self { grammars, compile_count: Counter::default(), compile_seconds: Counter::default() }
    }

    pub fn register_metrics(&self, registry: &mut Registry) {
        registry.register(
            "sgr_compiles",
            "Constraints that were compiled or rejected",
            self.compile_count.clone(),
        );
        registry.register(
            "sgr_compile_seconds",
            "Time spent compiling constraints",
            self.compile_seconds.clone(),
        );
    }

    /// Blocks the thread. Concurrent requests with the same new constraint compile it once.
    pub fn get_or_compile(
        &self,
        constraint: &Constraint,
        cache_scope: Option<Arc<str>>,
        budget: CompileBudget,
    ) -> Result<Grammar, GrammarJobError> {
        let text = serde_json::to_string(&constraint.kind).expect("a constraint has only string keys");
        if text.len() > MAX_CONSTRAINT_BYTES {
            return Err(ApiError::from_invalid_param(
                constraint.param,
                format!("has {} bytes, but the limit is {MAX_CONSTRAINT_BYTES}", text.len()),
            )
            .into());
        }
        let key = CacheKey { cache_scope, constraint: text.into(), options: constraint.json_options.clone() };
        let is_reduced = budget == CompileBudget::Reduced;
        let guard = match self.grammars.get_value_or_guard(&key, is_reduced.then_some(REDUCED_WAIT_TIMEOUT)) {
            GuardResult::Value(grammar) => return Ok(grammar),
            GuardResult::Guard(guard) => guard,
            GuardResult::Timeout => return Err(GrammarJobError::CompileBudgetExceeded),
        };
        let start_time = Instant::now();
        let compiled =
            constraint.compile_grammar(if is_reduced { REDUCED_STEP_LIMIT } else { Grammar::MAX_STEPS });
        self.compile_seconds.inc_by(start_time.elapsed().as_secs_f64());
        if is_reduced
            && compiled
                .as_ref()
                .is_err_and(|error| matches!(error.kind, CompileErrorKind::StepLimitExceeded(_)))
        {
            return Err(GrammarJobError::CompileBudgetExceeded);
        }
        self.compile_count.inc();
        let grammar = compiled.map_err(|error| constraint.locate_error(error))?;
        let _ = guard.insert(grammar.clone());
        Ok(grammar)
    }
}
