//! Selects the character class on which a DFA loops. The choice affects only speed.

use std::ops::Range;

use foldhash::HashMap;
use foldhash::fast::RandomState;
use indexmap::IndexSet;

use super::MaskQuery;
use super::vocabulary::CharClass;
use crate::automata::{Dfa, StateId};
use crate::byte_set::ByteSet;
use crate::decoder::{Encoding, MUST_ESCAPE};

/// Characters that are representative of most tokens in the vocabulary.
const PROBE_CHARS: [char; 3] = ['e', 'E', '中'];
/// The number of states near the start that are checked for members with no transition.
const MAX_NEARBY_STATES: usize = 32;
/// Above this many transitions, the analysis is slower than traversing the trie.
const MAX_ANALYZED_TRANSITIONS: usize = 8192;

pub struct LoopCharClass {
    /// Its equivalence classes in the DFA's alphabet, sorted.
    pub members: Vec<usize>,
    /// The members that need no escape.
    pub char_class: CharClass,
    /// The lead bytes whose characters are all in `char_class`.
    pub member_only_lead_bytes: ByteSet,
    /// The lead bytes of the other characters that have a transition from some state.
    pub non_member_lead_bytes: ByteSet,
}

/// A bit set over the first 128 members of a class, by index.
pub type RejectedMemberSet = u128;

impl LoopCharClass {
    pub fn from_query(query: &MaskQuery) -> Option<Self> {
        let (dfa, members) = (query.dfa, find_members(query.dfa, query.state)?);
        let is_member = |class: &usize| members.binary_search(class).is_ok();
        let (mut lead_bytes, mut other_lead_bytes, mut non_member_lead_bytes) =
            (ByteSet::EMPTY, ByteSet::EMPTY, ByteSet::EMPTY);
        for class in 0..dfa.alphabet().len() {
            *if is_member(&class) { &mut lead_bytes } else { &mut other_lead_bytes } |=
                dfa.get_lead_bytes(class);
            if !is_member(&class) && dfa.is_used(class) {
                non_member_lead_bytes |= dfa.get_lead_bytes(class);
            }
        }
        if query.encoding == Encoding::JsonString {
            lead_bytes = lead_bytes - MUST_ESCAPE;
            non_member_lead_bytes =
                (non_member_lead_bytes - MUST_ESCAPE) | const { ByteSet::from_bytes(b"\\") };
        }
        let mut excluded_ranges: Vec<Range<u32>> = Vec::new();
        if !(lead_bytes & other_lead_bytes).is_empty() {
            excluded_ranges.extend(
                dfa.alphabet()
                    .list_ranges()
                    .filter(|(range, class)| range.end > 0x80 && !is_member(class))
                    .map(|(range, _)| range),
            );
            excluded_ranges.dedup_by(|later, earlier| {
                (earlier.end == later.start).then(|| earlier.end = later.end).is_some()
            });
        }
        Some(Self {
            member_only_lead_bytes: lead_bytes - other_lead_bytes,
            char_class: CharClass { lead_bytes, excluded_ranges },
            non_member_lead_bytes,
            members,
        })
    }

    /// For each state reachable from `start`, the members that occur in every string of members rejected from
    /// there. A pattern that forbids one word rejects short strings, but only those with all of its letters.
    pub fn compute_rejected_members(&self, dfa: &Dfa, start: StateId) -> HashMap<StateId, RejectedMemberSet> {
        let max_states = MAX_ANALYZED_TRANSITIONS / dfa.alphabet().len();
        let states = find_reachable_states(dfa, start, max_states, |_| true);
        if states.len() > max_states {
            return HashMap::default();
        }
        let mut rejected_members: HashMap<StateId, RejectedMemberSet> =
            states.iter().map(|&state| (state, RejectedMemberSet::MAX)).collect();
        let mut has_converged = false;
        while !std::mem::replace(&mut has_converged, true) {
            for &state in states.iter().rev() {
                let members_on_path = |(&class, index): (&usize, u32)| {
                    1u128.unbounded_shl(index)
                        | dfa.get_transition(state, class).map_or(0, |target| rejected_members[&target])
                };
                let common = self
                    .members
                    .iter()
                    .zip(0..)
                    .map(members_on_path)
                    .fold(RejectedMemberSet::MAX, |common, members_on_path| common & members_on_path);
                has_converged &= rejected_members.insert(state, common) == Some(common);
            }
        }
        rejected_members
    }

    /// Whether text with only `lead_bytes` lacks one of `rejected_members`, so that it cannot be rejected.
    pub fn avoids_rejection(
        &self,
        dfa: &Dfa,
        mut rejected_members: RejectedMemberSet,
        lead_bytes: ByteSet,
    ) -> bool {
        while let Some(&class) =
            self.members.get(rejected_members.trailing_zeros() as usize).filter(|_| rejected_members != 0)
        {
            if (dfa.get_lead_bytes(class) & lead_bytes).is_empty() {
                return true;
            }
            rejected_members &= rejected_members - 1;
        }
        false
    }
}

/// The equivalence classes that behave like a common letter, one character after `start`.
fn find_members(dfa: &Dfa, start: StateId) -> Option<Vec<usize>> {
    let find_probe_char = |state| PROBE_CHARS.into_iter().find(|&c| dfa.next_state(state, c).is_some());
    let loop_state = dfa.next_state(start, find_probe_char(start).unwrap_or(' '))?;
    let letter = find_probe_char(loop_state)?;
    let letter_target = dfa.next_state(loop_state, letter)?;
    let outgoing_classes = |state| dfa.list_transitions(state).map(|(class, _)| class);
    let is_similar = |&(_, target): &(usize, StateId)| {
        target == letter_target || outgoing_classes(target).eq(outgoing_classes(letter_target))
    };
    let mut members: Vec<usize> =
        dfa.list_transitions(loop_state).filter(is_similar).map(|(class, _)| class).collect();

    // A member that is rejected where the letter is not would shorten the initial mask, so it is dropped.
    // Letters are too common to drop, unless `start` rejects them.
    let nearby =
        find_reachable_states(dfa, start, MAX_NEARBY_STATES, |class| members.binary_search(&class).is_ok());
    for state in nearby.into_iter().filter(|&state| dfa.next_state(state, letter).is_some()) {
        let has_letters =
            |class| !(dfa.get_lead_bytes(class) & const { ByteSet::from_range(b'a', b'z') }).is_empty();
        members.retain(|&class| {
            dfa.get_transition(state, class).is_some() || (state != start && has_letters(class))
        });
    }
    Some(members)
}

/// In breadth-first order. It stops after more than `limit` states.
fn find_reachable_states(
    dfa: &Dfa,
    start: StateId,
    limit: usize,
    should_follow: impl Fn(usize) -> bool,
) -> IndexSet<StateId, RandomState> {
    let mut states = IndexSet::from_iter([start]);
    let mut processed_count = 0;
    while let Some(&state) = states.get_index(processed_count).filter(|_| states.len() <= limit) {
        states.extend(
            dfa.list_transitions(state).filter(|&(class, _)| should_follow(class)).map(|(_, target)| target),
        );
        processed_count += 1;
    }
    states
}
