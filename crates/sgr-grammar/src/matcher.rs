//! Matches one output against a grammar, token by token.

use std::sync::Arc;

use crate::deadline::{Deadline, NoDeadline};
use crate::ebnf::{self, Chart, EarleyRecognizer, Rules};
use crate::error::MatchError;
use crate::grammar::{Grammar, GrammarKind};
use crate::json::{self, Alternatives, JsonAutomaton, JsonRecognizer, StateArena};
use crate::mask::{MaskCache, TrieWalker, Vocabulary};
use crate::recognizer::Recognizer;

/// The state of one output in a [`Grammar`]. To test a continuation, use [`Self::accept_tentatively`] or a
/// clone.
#[derive(Clone)]
pub struct Matcher {
    cache: Arc<MaskCache>,
    state: GrammarState,
    status: Status,
    /// The state and status before each uncommitted token, such as a draft, from `accept_tentatively`.
    checkpoints: Vec<(Checkpoint, Status)>,
    grammar_id: u64,
}

#[derive(Clone)]
enum GrammarState {
    Json(Arc<JsonAutomaton>, StateArena, json::ParserState),
    Ebnf(Arc<Rules>, Chart, ebnf::ParserState),
}

/// A saved [`GrammarState`], which is valid until the next commit.
#[derive(Clone)]
enum Checkpoint {
    Json(json::TokenCheckpoint, json::ParserState),
    Ebnf(ebnf::Checkpoint, ebnf::ParserState),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Status {
    /// The output does not satisfy the constraint yet.
    Incomplete,
    /// The output satisfies the constraint, and may continue.
    Accepting,
    /// Only an EOS token may follow.
    Finished,
    /// An EOS token has been accepted.
    Terminated,
}

/// Evaluates `$body` with the recognizer and parser state of either grammar kind.
macro_rules! with_recognizer {
    ($state:expr, |$recognizer:ident, $parser_state:ident| $body:expr) => {
        match $state {
            GrammarState::Json(automaton, arena, $parser_state) => {
                let $recognizer = &mut JsonRecognizer::new(automaton, arena);
                $body
            }
            GrammarState::Ebnf(rules, chart, $parser_state) => {
                let $recognizer = &mut EarleyRecognizer::new(rules, chart);
                $body
            }
        }
    };
}

impl Matcher {
    /// A matcher in the start state, which fills masks for the vocabulary of `cache`.
    pub fn new(grammar: &Grammar, cache: &Arc<MaskCache>) -> Self {
        let mut state = match &grammar.kind {
            GrammarKind::Json(automaton) => {
                let mut arena = StateArena::default();
                let parser_state = JsonRecognizer::new(automaton, &mut arena).create_start_state();
                GrammarState::Json(automaton.clone(), arena, parser_state)
            }
            GrammarKind::Ebnf(rules) => {
                let mut chart = Chart::default();
                let parser_state = EarleyRecognizer::new(rules, &mut chart).create_start_state();
                GrammarState::Ebnf(rules.clone(), chart, parser_state)
            }
        };
        let status =
            with_recognizer!(&mut state, |recognizer, parser_state| compute_status(recognizer, parser_state));
        Self { cache: cache.clone(), state, status, checkpoints: Vec::new(), grammar_id: grammar.id }
    }

    /// An id shared by the matchers of one [`Grammar`] and its clones, and by no other matcher in this
    /// process.
    pub fn grammar_id(&self) -> u64 {
        self.grammar_id
    }

    /// The vocabulary of its masks.
    pub fn vocabulary(&self) -> &Vocabulary {
        self.cache.vocabulary()
    }

    /// Overwrites `mask` with the allowed next tokens: token `t` is bit `t % 32` of word `t / 32`.
    pub fn fill_mask(&mut self, mask: &mut [u32]) -> Result<(), MatchError> {
        self.fill_mask_with_deadline(mask, &NoDeadline)
    }

    /// Like [`Self::fill_mask`], but fails with [`MatchError::DeadlineExceeded`] once `deadline` is exceeded.
    /// The call may then be retried.
    pub fn fill_mask_with_deadline(
        &mut self,
        mask: &mut [u32],
        deadline: &dyn Deadline,
    ) -> Result<(), MatchError> {
        let vocabulary = self.cache.vocabulary();
        if mask.len() != vocabulary.mask_words() {
            return Err(MatchError::MaskLength { expected: vocabulary.mask_words(), found: mask.len() });
        }
        if self.is_finished() {
            TrieWalker::fill_eos_mask(vocabulary, mask);
            return Ok(());
        }
        with_recognizer!(&mut self.state, |recognizer, parser_state| {
            TrieWalker::fill_mask(&self.cache, recognizer, parser_state, mask, deadline)?;
            recognizer.check_work_limit()
        })
    }

    /// Consumes `token`, and commits it along with any tentative tokens. A token that is not allowed returns
    /// an error and leaves the state unchanged.
    pub fn accept(&mut self, token: u32) -> Result<(), MatchError> {
        self.consume_token(token).map(|()| self.commit_tokens())
    }

    /// Like [`Self::accept`], but [`Self::rollback`] can remove the token again.
    pub fn accept_tentatively(&mut self, token: u32) -> Result<(), MatchError> {
        let checkpoint = match &mut self.state {
            GrammarState::Json(_, arena, parser_state) => {
                Checkpoint::Json(arena.create_token_checkpoint(), *parser_state)
            }
            GrammarState::Ebnf(rules, chart, parser_state) => {
                Checkpoint::Ebnf(EarleyRecognizer::new(rules, chart).create_checkpoint(), *parser_state)
            }
        };
        let status = self.status;
        self.consume_token(token).map(|()| self.checkpoints.push((checkpoint, status)))
    }

    /// Removes the last `token_count` tentative tokens, or all of them if there are fewer.
    pub fn rollback(&mut self, token_count: usize) {
        let kept_count = self.checkpoints.len().saturating_sub(token_count);
        let Some((checkpoint, status)) = self.checkpoints.drain(kept_count..).next() else { return };
        self.status = status;
        match (&mut self.state, checkpoint) {
            (GrammarState::Json(_, arena, parser_state), Checkpoint::Json(checkpoint, saved_state)) => {
                arena.rollback_to_token_checkpoint(checkpoint);
                *parser_state = saved_state;
            }
            (GrammarState::Ebnf(rules, chart, parser_state), Checkpoint::Ebnf(checkpoint, saved_state)) => {
                EarleyRecognizer::new(rules, chart).rollback_to(checkpoint);
                *parser_state = saved_state;
            }
            _ => unreachable!("a checkpoint has the same grammar kind as its matcher"),
        }
    }

    fn commit_tokens(&mut self) {
        self.checkpoints.clear();
        with_recognizer!(&mut self.state, |recognizer, parser_state| recognizer.commit_state(parser_state));
    }

    fn consume_token(&mut self, token: u32) -> Result<(), MatchError> {
        let vocabulary = self.cache.vocabulary();
        let is_accepted = if vocabulary.eos_token_ids().contains(&token) {
            self.is_accepting().then(|| self.status = Status::Terminated).is_some()
        } else {
            consume_if_allowed(&mut self.state, &mut self.status, vocabulary.bytes(token))?
        };
        if is_accepted { Ok(()) } else { Err(MatchError::TokenRejected(token)) }
    }

    /// Whether `token` is allowed next, without consuming it. For a few tokens, this is cheaper than filling
    /// a mask.
    pub fn validate_token(&mut self, token: u32) -> bool {
        let vocabulary = self.cache.vocabulary();
        if vocabulary.eos_token_ids().contains(&token) {
            return self.is_accepting();
        }
        let bytes = vocabulary.bytes(token);
        !bytes.is_empty()
            && !self.is_finished()
            && with_recognizer!(&mut self.state, |recognizer, parser_state| recognizer
                .run_and_rollback(|recognizer| recognizer.consume_bytes(parser_state, bytes).is_some()))
    }

    /// The bytes that the grammar forces next, up to `max_bytes` of them, for jump-forward decoding.
    pub fn compute_forced_bytes(&mut self, max_bytes: usize) -> Vec<u8> {
        with_recognizer!(&mut self.state, |recognizer, parser_state| recognizer
            .run_and_rollback(|recognizer| collect_forced_bytes(recognizer, *parser_state, max_bytes)))
    }

    /// Consumes the longest allowed prefix of `bytes`, regardless of tokenization, and returns its length.
    pub fn accept_bytes(&mut self, bytes: &[u8]) -> Result<usize, MatchError> {
        for (byte_count, byte) in bytes.chunks(1).enumerate() {
            if !consume_if_allowed(&mut self.state, &mut self.status, byte)? {
                return Ok(byte_count);
            }
            self.commit_tokens();
        }
        Ok(bytes.len())
    }

    /// Whether the output so far satisfies the constraint, so that an EOS token is allowed.
    pub fn is_accepting(&self) -> bool {
        self.status >= Status::Accepting
    }

    /// Whether the matcher is accepting and only an EOS token may follow.
    pub fn is_finished(&self) -> bool {
        self.status >= Status::Finished
    }

    /// The allowed next bytes, in ascending order.
    pub fn list_allowed_bytes(&mut self) -> Vec<u8> {
        if self.is_finished() {
            return Vec::new();
        }
        with_recognizer!(&mut self.state, |recognizer, parser_state| {
            recognizer
                .list_next_bytes(parser_state)
                .iter()
                .filter(|&byte| recognizer.is_byte_allowed(parser_state, byte))
                .collect()
        })
    }

    /// A short suffix that leads to an accepting state, or `None` if none was found within `max_bytes`.
    pub fn find_completion_bytes(
        &self,
        max_bytes: usize,
        deadline: &dyn Deadline,
    ) -> Result<Option<Vec<u8>>, MatchError> {
        let mut completion = Vec::new();
        with_recognizer!(&mut self.state.clone(), |recognizer, parser_state| {
            while !recognizer.is_accepting(parser_state) {
                if deadline.is_exceeded() {
                    return Err(MatchError::DeadlineExceeded);
                }
                let byte = recognizer
                    .choose_completion_byte(parser_state, completion.len())
                    .filter(|_| completion.len() < max_bytes);
                let Some(byte) = byte else { return Ok(None) };
                let Some(_) = advance_state(recognizer, parser_state, &[byte])? else { return Ok(None) };
                recognizer.commit_state(parser_state);
                completion.push(byte);
            }
        });
        Ok(Some(completion))
    }

    /// [`Self::find_completion_bytes`] in the fewest tokens that encode it.
    pub fn find_completion_tokens(
        &self,
        max_bytes: usize,
        deadline: &dyn Deadline,
    ) -> Result<Option<Vec<u32>>, MatchError> {
        let completion = self.find_completion_bytes(max_bytes, deadline)?;
        Ok(completion.and_then(|bytes| self.vocabulary().tokenize_shortest(&bytes)))
    }

    /// Whether consuming `tokens` would lead to an accepting state.
    pub fn is_completed_by(&mut self, tokens: &[u32]) -> bool {
        let bytes =
            Vec::from_iter(tokens.iter().flat_map(|&token| self.cache.vocabulary().bytes(token)).copied());
        with_recognizer!(&mut self.state, |recognizer, parser_state| recognizer.run_and_rollback(
            |recognizer| recognizer
                .consume_bytes(parser_state, &bytes)
                .is_some_and(|end| recognizer.is_accepting(&end))
        ))
    }

    /// The distance to an accepting state after `token`, for ranking tokens: lower is closer. `None` if the
    /// token is rejected, or is whitespace that leaves the distance unchanged.
    pub fn compute_distance_after(&mut self, token: u32) -> Option<u64> {
        let bytes = self.cache.vocabulary().bytes(token);
        with_recognizer!(&mut self.state, |recognizer, parser_state| {
            let distance = recognizer.run_and_rollback(|recognizer| {
                recognizer.consume_bytes(parser_state, bytes).map(|next| recognizer.compute_distance(&next))
            });
            distance.filter(|&distance| {
                distance != recognizer.compute_distance(parser_state) || !bytes.trim_ascii().is_empty()
            })
        })
    }

    /// Whether the grammar forces every byte of `token`, ignoring optional whitespace and escapes.
    pub fn is_token_forced(&mut self, token: u32) -> bool {
        let bytes = self.cache.vocabulary().bytes(token);
        with_recognizer!(&mut self.state, |recognizer, parser_state| recognizer
            .run_and_rollback(|recognizer| are_bytes_forced(recognizer, *parser_state, bytes)))
    }

    /// The JSON values that may start at the next byte, if they are an enumeration of at most `limit`
    /// scalars.
    pub fn list_alternatives(&mut self, limit: usize) -> Alternatives {
        let GrammarState::Json(automaton, arena, parser_state) = &mut self.state else {
            return Alternatives::NotEnumerable;
        };
        JsonRecognizer::new(automaton, arena)
            .run_and_rollback(|recognizer| recognizer.list_alternatives(parser_state, limit))
    }

    /// Whether the output is inside a JSON string that `maxLength` prevents from growing.
    pub fn is_at_max_length(&mut self) -> bool {
        let GrammarState::Json(automaton, arena, parser_state) = &mut self.state else { return false };
        JsonRecognizer::new(automaton, arena).is_at_max_length(parser_state)
    }
}

/// Returns whether `bytes` were consumed.
fn consume_if_allowed(
    state: &mut GrammarState,
    status: &mut Status,
    bytes: &[u8],
) -> Result<bool, MatchError> {
    if bytes.is_empty() || *status >= Status::Finished {
        return Ok(false);
    }
    let next_status =
        with_recognizer!(state, |recognizer, parser_state| advance_state(recognizer, parser_state, bytes))?;
    Ok(next_status.map(|next_status| *status = next_status).is_some())
}

/// Consumes `bytes` without committing. Returns `None`, with the state unchanged, if they are rejected.
fn advance_state<R: Recognizer>(
    recognizer: &mut R,
    parser_state: &mut R::ParserState,
    bytes: &[u8],
) -> Result<Option<Status>, MatchError> {
    let checkpoint = recognizer.create_checkpoint();
    let next =
        recognizer.consume_bytes(parser_state, bytes).map(|next| (next, compute_status(recognizer, &next)));
    let Some((next, status)) = next.filter(|_| recognizer.check_work_limit().is_ok()) else {
        recognizer.rollback_to(checkpoint);
        return recognizer.check_work_limit().map(|()| None);
    };
    *parser_state = next;
    Ok(Some(status))
}

fn collect_forced_bytes<R: Recognizer>(
    recognizer: &mut R,
    mut parser_state: R::ParserState,
    max_bytes: usize,
) -> Vec<u8> {
    let mut bytes = Vec::new();
    while bytes.len() < max_bytes && !recognizer.is_accepting(&parser_state) {
        let mut allowed_bytes = recognizer
            .list_next_bytes(&parser_state)
            .iter()
            .filter(|&byte| recognizer.is_byte_allowed(&parser_state, byte));
        let (Some(byte), None) = (allowed_bytes.next(), allowed_bytes.next()) else { break };
        drop(allowed_bytes);
        let Some(next) = recognizer.consume_bytes(&parser_state, &[byte]) else { break };
        bytes.push(byte);
        parser_state = next;
    }
    bytes
}

fn are_bytes_forced<R: Recognizer>(recognizer: &mut R, parser_state: R::ParserState, bytes: &[u8]) -> bool {
    let consume_forced_byte = |parser_state: R::ParserState, &byte: &u8| {
        let can_stop = recognizer.is_accepting(&parser_state);
        let allowed_count = recognizer
            .list_canonical_bytes(&parser_state)
            .iter()
            .filter(|&candidate| recognizer.is_byte_allowed(&parser_state, candidate))
            .take(2)
            .count();
        recognizer.consume_bytes(&parser_state, &[byte]).filter(|_| allowed_count == 1 && !can_stop)
    };
    !bytes.is_empty() && bytes.iter().try_fold(parser_state, consume_forced_byte).is_some()
}

fn compute_status<R: Recognizer>(recognizer: &mut R, parser_state: &R::ParserState) -> Status {
    if !recognizer.is_accepting(parser_state) {
        Status::Incomplete
    } else if recognizer
        .list_next_bytes(parser_state)
        .iter()
        .any(|byte| recognizer.is_byte_allowed(parser_state, byte))
    {
        Status::Accepting
    } else {
        Status::Finished
    }
}

impl std::fmt::Debug for Matcher {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Matcher").field("is_accepting", &self.is_accepting()).finish_non_exhaustive()
    }
}
