//! A DFA in which every state can reach a match state.

use std::collections::VecDeque;
use std::hash::{BuildHasher, Hash, Hasher, RandomState};
use std::sync::LazyLock;

use indexmap::IndexSet;

use super::Alphabet;
use crate::budget::Budget;
use crate::byte_set::ByteSet;
use crate::decoder::{CharDecoder, Decoded};
use crate::error::CompileErrorKind;

pub type StateId = u32;

const DEAD: StateId = StateId::MAX;
const UNREACHABLE: u32 = u32::MAX;
const MAX_STATES: usize = 250_000;

#[derive(Debug)]
pub struct Dfa {
    alphabet: Alphabet,
    /// The transition table: one row for each state, indexed by class.
    transitions: Vec<StateId>,
    /// The minimum number of characters from each state to a match state.
    distances: Vec<u32>,
    /// The UTF-8 lead bytes of the characters in each class.
    lead_bytes: Vec<ByteSet>,
    /// Whether any state has a transition on each class.
    is_used: Vec<bool>,
    /// A hash of the content, so that schemas share their cached masks.
    fingerprint: u128,
}

impl Dfa {
    pub const START: StateId = 0;
    pub const DEAD: StateId = DEAD;

    /// Builds the DFA whose states are the keys reachable from `start`, and returns the keys by state id.
    /// `expand` pushes a key's successor for each class, and returns whether the key is a match state.
    pub fn from_reachable_states<K: Hash + Eq + Clone>(
        alphabet: Alphabet,
        start: K,
        budget: &Budget,
        mut expand: impl FnMut(&K, &[char], &mut Vec<Option<K>>) -> Result<bool, CompileErrorKind>,
    ) -> Result<(Self, Vec<K>), CompileErrorKind> {
        let mut keys = IndexSet::<K, foldhash::fast::RandomState>::from_iter([start]);
        let (mut transitions, mut distances, mut row) = (Vec::new(), Vec::new(), Vec::new());
        while let Some(key) = keys.get_index(distances.len()) {
            budget.consume_steps(2 * alphabet.len())?;
            if keys.len() > MAX_STATES {
                let subject = "the number of states in the automaton of one string";
                return Err(CompileErrorKind::TooLarge {
                    subject,
                    limit: MAX_STATES,
                    suggestion: "use smaller counted repeats, fewer choices, or no maxLength on keys",
                });
            }
            distances.push(if expand(key, alphabet.representatives(), &mut row)? { 0 } else { UNREACHABLE });
            transitions
                .extend(row.drain(..).map(|key| key.map_or(DEAD, |key| keys.insert_full(key).0 as StateId)));
        }
        let stride = alphabet.len();
        compute_distances(&transitions, stride, &mut distances);

        // The start state is kept even if the language is empty.
        let kept_states: Vec<usize> =
            (0..distances.len()).filter(|&state| state == 0 || distances[state] != UNREACHABLE).collect();
        let mut new_ids = vec![DEAD; distances.len()];
        for (new, &old) in kept_states.iter().enumerate().filter(|&(_, &old)| distances[old] != UNREACHABLE) {
            new_ids[old] = new as StateId;
        }
        let rows = kept_states.iter().flat_map(|&old| &transitions[old * stride..][..stride]);
        let transitions: Vec<StateId> =
            rows.map(|&old| new_ids.get(old as usize).copied().unwrap_or(DEAD)).collect();
        let distances: Vec<u32> = kept_states.iter().map(|&old| distances[old]).collect();
        let keys = keys.into_iter().zip(0..).filter(|&(_, old)| old == 0 || new_ids[old] != DEAD);

        // The hash is keyed, so that no client can craft a pattern that collides with another pattern's
        // cached masks.
        static KEYS: LazyLock<[RandomState; 2]> = LazyLock::new(Default::default);
        let [high, low] =
            KEYS.each_ref().map(|key| u128::from(key.hash_one((&alphabet, &transitions, &distances))));
        let lead_bytes = compute_lead_bytes(&alphabet);
        let is_used = |class| transitions.iter().skip(class).step_by(stride).any(|&target| target != DEAD);
        let is_used = (0..stride).map(is_used).collect();
        let dfa =
            Self { alphabet, transitions, distances, lead_bytes, is_used, fingerprint: high << 64 | low };
        Ok((dfa, keys.map(|(key, _)| key).collect()))
    }

    pub fn alphabet(&self) -> &Alphabet {
        &self.alphabet
    }

    pub fn fingerprint(&self) -> u128 {
        self.fingerprint
    }

    pub fn state_count(&self) -> usize {
        self.distances.len()
    }

    pub fn is_empty(&self) -> bool {
        self.get_distance(Self::START) == UNREACHABLE
    }

    #[inline]
    pub fn get_distance(&self, state: StateId) -> u32 {
        self.distances[state as usize]
    }

    #[inline]
    pub fn is_match_state(&self, state: StateId) -> bool {
        self.get_distance(state) == 0
    }

    /// Whether the state matches every suffix.
    pub fn is_universal_state(&self, state: StateId) -> bool {
        self.is_match_state(state)
            && self.list_transitions(state).filter(|&(_, target)| target == state).count()
                == self.alphabet.len()
    }

    #[inline]
    pub fn get_transition(&self, state: StateId, class: usize) -> Option<StateId> {
        Some(self.transitions[state as usize * self.alphabet.len() + class]).filter(|&target| target != DEAD)
    }

    /// [`Self::get_transition`] for tight loops: it accepts and returns [`Self::DEAD`], whose row is out of
    /// bounds.
    #[inline]
    pub fn next_state_or_dead(&self, state: StateId, class: u32) -> StateId {
        self.transitions.get(state as usize * self.alphabet.len() + class as usize).copied().unwrap_or(DEAD)
    }

    #[inline]
    pub fn next_state(&self, state: StateId, c: char) -> Option<StateId> {
        self.get_transition(state, self.alphabet.get_class(c))
    }

    /// The outgoing transitions of `state`, as a class and a target.
    pub fn list_transitions(&self, state: StateId) -> impl Iterator<Item = (usize, StateId)> {
        (0..self.alphabet.len()).filter_map(move |class| Some((class, self.get_transition(state, class)?)))
    }

    pub fn consume_text(&self, state: StateId, text: &str) -> Option<StateId> {
        text.chars().try_fold(state, |state, c| self.next_state(state, c))
    }

    pub fn is_match(&self, text: &str) -> bool {
        self.consume_text(Self::START, text).is_some_and(|state| self.is_match_state(state))
    }

    /// The state after a byte, and the minimum number of characters to a match after the current character.
    /// The state changes only once the character is complete.
    #[inline]
    pub fn next_state_decoded(&self, state: StateId, decoded: Decoded) -> Option<(StateId, u32)> {
        match decoded {
            Decoded::Character(c) => self.next_state(state, c).map(|next| (next, self.get_distance(next))),
            Decoded::Partial(decoder) => Some((state, self.get_distance_after_partial(state, decoder)?)),
        }
    }

    /// The minimum number of characters to a match, after the partial character in `decoder` if there is one.
    pub fn get_distance_from(&self, state: StateId, decoder: CharDecoder) -> Option<u32> {
        match decoder {
            CharDecoder::BetweenCharacters => Some(self.get_distance(state)),
            _ => self.get_distance_after_partial(state, decoder),
        }
    }

    fn get_distance_after_partial(&self, state: StateId, decoder: CharDecoder) -> Option<u32> {
        let classes = decoder.list_candidate_ranges().flat_map(|range| self.alphabet.list_classes_in(range));
        classes
            .filter_map(|class| self.get_transition(state, class))
            .map(|target| self.get_distance(target))
            .min()
    }

    pub fn is_used(&self, class: usize) -> bool {
        self.is_used[class]
    }

    /// The lead bytes of every character that has a transition from some state.
    pub fn list_used_lead_bytes(&self) -> ByteSet {
        let used = (0..self.alphabet.len()).filter(|&class| self.is_used(class));
        used.fold(ByteSet::EMPTY, |bytes, class| bytes | self.lead_bytes[class])
    }

    pub fn get_lead_bytes(&self, class: usize) -> ByteSet {
        self.lead_bytes[class]
    }

    /// The lead bytes of the characters that have a transition from `state`.
    pub fn list_next_bytes(&self, state: StateId) -> ByteSet {
        self.list_transitions(state).fold(ByteSet::EMPTY, |bytes, (class, _)| bytes | self.lead_bytes[class])
    }
}

impl PartialEq for Dfa {
    fn eq(&self, other: &Self) -> bool {
        self.fingerprint == other.fingerprint
    }
}

impl Eq for Dfa {}

impl Hash for Dfa {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.fingerprint.hash(hasher);
    }
}

/// Runs a reverse breadth-first search from the match states, whose distance is already zero.
fn compute_distances(transitions: &[StateId], stride: usize, distances: &mut [u32]) {
    // The edges into each state, as linked lists threaded through the table.
    let mut last_incoming = vec![usize::MAX; distances.len()];
    let mut previous = vec![usize::MAX; transitions.len()];
    for (edge, &target) in transitions.iter().enumerate().filter(|&(_, &target)| target != DEAD) {
        previous[edge] = std::mem::replace(&mut last_incoming[target as usize], edge);
    }
    let mut queue: VecDeque<usize> = (0..distances.len()).filter(|&state| distances[state] == 0).collect();
    while let Some(state) = queue.pop_front() {
        let mut edge = last_incoming[state];
        while edge != usize::MAX {
            if distances[edge / stride] == UNREACHABLE {
                distances[edge / stride] = distances[state] + 1;
                queue.push_back(edge / stride);
            }
            edge = previous[edge];
        }
    }
}

fn compute_lead_bytes(alphabet: &Alphabet) -> Vec<ByteSet> {
    let get_lead_byte =
        |code: u32| char::from_u32(code).unwrap_or('\u{d7ff}').encode_utf8(&mut [0; 4]).as_bytes()[0];
    let mut sets = vec![ByteSet::EMPTY; alphabet.len()];
    for (range, class) in alphabet.list_ranges() {
        sets[class] |= ByteSet::from_range(get_lead_byte(range.start), get_lead_byte(range.end - 1))
            - const { ByteSet::from_range(0x80, 0xc1) };
    }
    sets
}
