//! A byte-level Earley recognizer whose terminals are DFAs.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use foldhash::HashSet;

use super::rules::{Rules, Symbol, Terminal};
use crate::automata::{Dfa, StateId};
use crate::byte_set::ByteSet;
use crate::decoder::{CharDecoder, Decoded, Encoding};
use crate::error::MatchError;
use crate::mask::{MaskQuery, TrieNode, TrieWalker};
use crate::recognizer::{Recognizer, pack_distance};

/// The work limit for one mask or token. Reaching it takes a large fraction of a second.
const MAX_WORK: usize = 20_000_000;

/// Each exit of a cached mask is traversed separately, so exits multiply in an ambiguous grammar. Above
/// either limit the trie is traversed byte by byte instead, which merges the parses.
const MAX_CACHED_MASK_DEPTH: usize = 2;
const MAX_AMBIGUOUS_EXITS: usize = 32;

/// An Earley item: a position in a production that started at the Earley set `origin`.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Item {
    dot: u32,
    origin: u32,
}

/// An item that is matching its next terminal, with the state of that terminal's DFA.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Scan {
    terminal: u32,
    state: StateId,
    item: Item,
}

#[derive(Clone, Default)]
pub struct Chart {
    /// The items whose next symbol is a rule, keyed by that rule. Each set is sorted.
    waiting: Vec<(u32, Item)>,
    /// Where each set starts in `waiting`.
    set_offsets: Vec<u32>,
    scans: Vec<Scan>,
}

#[derive(Clone, Copy)]
pub struct ParserState {
    first_scan: usize,
    scans_end: usize,
    decoder: CharDecoder,
    is_accepting: bool,
}

/// The lengths of a chart's lists.
pub type Checkpoint = [usize; 3];

pub struct EarleyRecognizer<'a> {
    rules: &'a Rules,
    chart: &'a mut Chart,
    pending: Vec<Item>,
    visited: HashSet<Item>,
    work_count: usize,
    cached_mask_depth: usize,
}

impl<'a> EarleyRecognizer<'a> {
    pub fn new(rules: &'a Rules, chart: &'a mut Chart) -> Self {
        Self {
            rules,
            chart,
            pending: Vec::new(),
            visited: HashSet::default(),
            work_count: 0,
            cached_mask_depth: 0,
        }
    }

    pub fn create_start_state(&mut self) -> ParserState {
        self.pending.extend(self.rules.starts[0].iter().map(|&dot| Item { dot, origin: 0 }));
        self.compute_closure(0)
    }

    fn get_terminal(&self, scan: &Scan) -> &'a Terminal {
        &self.rules.terminals[scan.terminal as usize]
    }

    fn get_scans(&self, parser_state: &ParserState) -> &[Scan] {
        &self.chart.scans[parser_state.first_scan..parser_state.scans_end]
    }

    /// Runs prediction and completion on the `pending` items. The new state's scans start at `first_scan`.
    fn compute_closure(&mut self, first_scan: usize) -> ParserState {
        let (rules, chart) = (self.rules, &mut *self.chart);
        let (set, first_waiting) = (chart.set_offsets.len() as u32, chart.waiting.len());
        chart.set_offsets.push(first_waiting as u32);
        let mut is_accepting = false;
        self.visited.clear();
        while let Some(item) = self.pending.pop() {
            self.work_count += 2;
            if !self.visited.insert(item) {
                continue;
            }
            let dot = rules.dots[item.dot as usize];
            match dot.next {
                Some(Symbol::Terminal(terminal)) => {
                    chart.scans.push(Scan { terminal, state: Dfa::START, item })
                }
                Some(Symbol::Rule(rule)) => {
                    chart.waiting.push((rule, item));
                    self.pending
                        .extend(rules.starts[rule as usize].iter().map(|&dot| Item { dot, origin: set }));
                }
                None => {
                    is_accepting |= dot.rule == 0 && item.origin == 0;
                    if item.origin != set {
                        self.pending
                            .extend(chart.list_waiting_items(dot.rule, item.origin).map(Item::advance_dot));
                    }
                }
            }
            // Nullable symbols are skipped now, so that no item has to complete into this unfinished set.
            if dot.next.is_some() && dot.cost == rules.dots[item.dot as usize + 1].cost {
                self.pending.push(item.advance_dot());
            }
        }
        chart.waiting[first_waiting..].sort_unstable();
        // A set with no waiting items is no item's origin, unless it is the first.
        if chart.waiting.len() == first_waiting && set > 0 {
            chart.set_offsets.pop();
        }
        ParserState { is_accepting, ..self.make_state(first_scan, CharDecoder::default()) }
    }

    fn make_state(&mut self, first_scan: usize, decoder: CharDecoder) -> ParserState {
        if self.chart.scans.len() > first_scan + 1 {
            let mut scans = self.chart.scans.split_off(first_scan);
            scans.sort_unstable();
            scans.dedup();
            self.chart.scans.append(&mut scans);
        }
        ParserState { first_scan, scans_end: self.chart.scans.len(), decoder, is_accepting: false }
    }
}

impl Item {
    fn advance_dot(self) -> Self {
        Self { dot: self.dot + 1, ..self }
    }
}

impl Chart {
    fn list_waiting_items(&self, rule: u32, set: u32) -> impl Iterator<Item = Item> {
        let end = self.set_offsets.get(set as usize + 1).map_or(self.waiting.len(), |&end| end as usize);
        let waiting = &self.waiting[self.set_offsets[set as usize] as usize..end];
        let from_rule = waiting[waiting.partition_point(|&(next_rule, _)| next_rule < rule)..].iter();
        from_rule.take_while(move |&&(next_rule, _)| next_rule == rule).map(|&(_, item)| item)
    }
}

impl Recognizer for EarleyRecognizer<'_> {
    type ParserState = ParserState;
    type Checkpoint = Checkpoint;

    fn create_checkpoint(&self) -> Self::Checkpoint {
        [self.chart.waiting.len(), self.chart.set_offsets.len(), self.chart.scans.len()]
    }

    fn rollback_to(&mut self, [waiting_count, set_count, scan_count]: Self::Checkpoint) {
        self.chart.waiting.truncate(waiting_count);
        self.chart.set_offsets.truncate(set_count);
        self.chart.scans.truncate(scan_count);
    }

    fn commit_state(&mut self, parser_state: &mut ParserState) {
        self.chart.scans.truncate(parser_state.scans_end);
        self.chart.scans.drain(..parser_state.first_scan);
        (parser_state.first_scan, parser_state.scans_end) = (0, self.chart.scans.len());
    }

    fn next_state(&mut self, parser_state: &ParserState, byte: u8) -> Option<ParserState> {
        self.work_count += 1 + self.get_scans(parser_state).len();
        let decoded =
            parser_state.decoder.push_byte(byte, Encoding::Utf8).filter(|_| self.work_count < MAX_WORK)?;
        let first_scan = self.chart.scans.len();
        for index in parser_state.first_scan..parser_state.scans_end {
            let scan = self.chart.scans[index];
            if let Some((state, distance)) =
                self.get_terminal(&scan).dfa.next_state_decoded(scan.state, decoded)
            {
                self.chart.scans.push(Scan { state, ..scan });
                if distance == 0 && matches!(decoded, Decoded::Character(_)) {
                    self.pending.push(scan.item.advance_dot());
                }
            }
        }
        (self.chart.scans.len() > first_scan).then(|| match decoded {
            Decoded::Partial(decoder) => self.make_state(first_scan, decoder),
            Decoded::Character(_) if self.pending.is_empty() => {
                self.make_state(first_scan, CharDecoder::default())
            }
            Decoded::Character(_) => self.compute_closure(first_scan),
        })
    }

    fn list_next_bytes(&self, parser_state: &ParserState) -> ByteSet {
        if !parser_state.decoder.is_between_characters() {
            return parser_state.decoder.list_next_bytes();
        }
        self.get_scans(parser_state).iter().fold(ByteSet::EMPTY, |bytes, scan| {
            bytes | self.get_terminal(scan).dfa.list_next_bytes(scan.state)
        })
    }

    fn is_accepting(&mut self, parser_state: &ParserState) -> bool {
        parser_state.is_accepting
    }

    /// Runs Dijkstra's algorithm from the scans, through the items that wait for them, to the root.
    fn compute_distance(&self, parser_state: &ParserState) -> u64 {
        let make_queue_entry = |base_cost: u32, item: Item| {
            let dot = self.rules.dots[item.dot as usize + 1];
            Reverse((base_cost.saturating_add(dot.cost), dot.rule, item.origin))
        };
        let from_scan = |scan: &Scan| {
            Some(make_queue_entry(
                self.get_terminal(scan).dfa.get_distance_from(scan.state, parser_state.decoder)?,
                scan.item,
            ))
        };
        let mut queue: BinaryHeap<_> = self.get_scans(parser_state).iter().filter_map(from_scan).collect();
        let mut completed = HashSet::default();
        while let Some(Reverse((cost, rule, origin))) = queue.pop() {
            if (rule, origin) == (0, 0) {
                return pack_distance(cost, parser_state.decoder.get_max_remaining_bytes());
            }
            if completed.insert((rule, origin)) {
                queue.extend(
                    self.chart.list_waiting_items(rule, origin).map(|item| make_queue_entry(cost, item)),
                );
            }
        }
        0
    }

    fn apply_cached_mask(
        &mut self,
        walker: &mut TrieWalker,
        node: TrieNode,
        parser_state: &ParserState,
    ) -> ByteSet {
        let scans = self.get_scans(parser_state).to_vec();
        let mut needs_full_walk = self.cached_mask_depth == MAX_CACHED_MASK_DEPTH;
        let mut exiting_scans = Vec::new();
        for scan_group in scans.chunk_by(|a, b| (a.terminal, a.state) == (b.terminal, b.state)) {
            let (Terminal { dfa, follow_bytes }, state) =
                (self.get_terminal(&scan_group[0]), scan_group[0].state);
            self.work_count += 256;
            if self.work_count >= MAX_WORK
                || !walker.should_continue()
                || dfa.list_transitions(state).next().is_none()
            {
                continue;
            }
            let query = MaskQuery {
                dfa,
                state,
                decoder: parser_state.decoder,
                encoding: Encoding::Utf8,
                follow_bytes: *follow_bytes,
                grammar_lead_bytes: self.rules.grammar_lead_bytes,
            };
            let adaptive_mask = walker.allow_interior_tokens(node, &query, u32::MAX);
            let ambiguous = adaptive_mask
                .exits
                .iter()
                .filter(|&&(_, state)| !(dfa.list_next_bytes(state) & *follow_bytes).is_empty());
            needs_full_walk |= ambiguous.count() > MAX_AMBIGUOUS_EXITS;
            exiting_scans.extend((!adaptive_mask.exits.is_empty()).then_some((scan_group, adaptive_mask)));
        }
        if needs_full_walk && !exiting_scans.is_empty() {
            walker.walk_unset_tokens(self, node, parser_state);
            return ByteSet::EMPTY;
        }
        self.cached_mask_depth += 1;
        for (scan_group, adaptive_mask) in exiting_scans {
            self.run_and_rollback(|recognizer| {
                recognizer.pending.extend(scan_group.iter().map(|scan| scan.item.advance_dot()));
                let next = recognizer.compute_closure(recognizer.chart.scans.len());
                adaptive_mask
                    .exits
                    .iter()
                    .for_each(|&(exit, _)| walker.walk_subtree(recognizer, exit, &next));
            });
        }
        self.cached_mask_depth -= 1;
        ByteSet::EMPTY
    }

    fn check_work_limit(&self) -> Result<(), MatchError> {
        if self.work_count < MAX_WORK { Ok(()) } else { Err(MatchError::WorkLimitExceeded(MAX_WORK)) }
    }
}
