//! Turns each candidate token's features into the probability that the model samples it.
//!
//! It is a softmax over the candidates and "none of them", with a weight for each feature, trained by
//! gradient descent from every token. The weights hold no text, so all scopes share them.

use sgr_executor::TokenId;

use super::ngram_cache::{ORDERS, STYLE_ORDERS};

/// Longer matches count as this long.
pub(super) const MAX_MATCH: usize = 8;
const AGREEMENTS: [Agreement; 4] =
    [Agreement::Minority, Agreement::Majority, Agreement::AllOfFew, Agreement::AllOfMany];
const LEARNING_RATE: f32 = 0.06;
/// Keeps a run of easy tokens from making a weight slow to correct.
const MAX_WEIGHT: f32 = 8.0;

/// The same feature counts for more where the grammar leaves less choice.
#[derive(Clone, Copy)]
pub(super) enum ConstraintState {
    FreeText,
    Open,
    Forced,
}

/// How many of a context's occurrences were followed by one token.
#[derive(Clone, Copy)]
pub(super) enum Agreement {
    Minority,
    Majority,
    AllOfFew,
    AllOfMany,
}

impl Agreement {
    pub fn from_counts(count: u16, total: u16) -> Self {
        match (10 * count / total.max(1), count) {
            (..5, _) => Self::Minority,
            (5..9, _) => Self::Majority,
            (_, ..4) => Self::AllOfFew,
            _ => Self::AllOfMany,
        }
    }
}

#[derive(Clone, Copy)]
pub(super) enum Feature {
    /// Every candidate has this.
    Proposed,
    /// The longest token that the forced text begins with.
    LongestForced,
    /// The longest such token that the prompt or the output has.
    ForcedAndInText,
    MatchedOften,
    LongestMatch,
    /// It followed the last `length` tokens before.
    Match {
        length: usize,
        is_in_output: bool,
    },
    /// `order` is an index into the n-gram cache's orders.
    CachedNgram {
        order: usize,
        agreement: Agreement,
    },
    Style {
        order: usize,
        agreement: Agreement,
    },
}

impl Feature {
    fn list_all() -> impl Iterator<Item = Self> {
        let by_order =
            |orders: usize| (0..orders).flat_map(|order| AGREEMENTS.map(|agreement| (order, agreement)));
        [Self::Proposed, Self::LongestForced, Self::ForcedAndInText, Self::MatchedOften, Self::LongestMatch]
            .into_iter()
            .chain(
                (1..=MAX_MATCH).flat_map(|length| {
                    [false, true].map(|is_in_output| Self::Match { length, is_in_output })
                }),
            )
            .chain(by_order(ORDERS.len()).map(|(order, agreement)| Self::CachedNgram { order, agreement }))
            .chain(by_order(STYLE_ORDERS.len()).map(|(order, agreement)| Self::Style { order, agreement }))
    }

    /// Its index in [`Self::list_all`].
    fn get_index(self) -> usize {
        const HISTORY: usize = 5 + 2 * MAX_MATCH;
        match self {
            Self::Proposed => 0,
            Self::LongestForced => 1,
            Self::ForcedAndInText => 2,
            Self::MatchedOften => 3,
            Self::LongestMatch => 4,
            Self::Match { length, is_in_output } => 5 + 2 * (length - 1) + usize::from(is_in_output),
            Self::CachedNgram { order, agreement } => HISTORY + AGREEMENTS.len() * order + agreement as usize,
            Self::Style { order, agreement } => {
                HISTORY + AGREEMENTS.len() * (ORDERS.len() + order) + agreement as usize
            }
        }
    }

    /// Its weight before training, in log-odds.
    fn get_prior_weight(self, constraint_state: ConstraintState) -> f32 {
        match self {
            Self::Proposed => [-3.4, -2.8, -1.0][constraint_state as usize],
            Self::LongestForced => 1.2,
            Self::ForcedAndInText => 2.2,
            Self::MatchedOften => 0.4,
            Self::LongestMatch => 0.7,
            Self::Match { length, .. } => 0.9 + 1.3 * (length as f32).ln(),
            Self::CachedNgram { agreement, .. } => [0.3, 0.8, 1.0, 1.3][agreement as usize],
            Self::Style { agreement, .. } => [0.1, 0.7, 0.9, 1.3][agreement as usize],
        }
    }
}

struct Candidate {
    token: TokenId,
    /// A bit for each [`Feature`]. None for a token that the grammar rejects.
    feature_bits: u64,
    probability: f32,
}

impl Candidate {
    fn list_feature_indices(&self) -> impl Iterator<Item = usize> {
        let rest = std::iter::successors(Some(self.feature_bits), |bits| Some(bits & bits.wrapping_sub(1)));
        rest.take_while(|&bits| bits != 0).map(|bits| bits.trailing_zeros() as usize)
    }
}

/// The candidates for one position.
pub(super) struct DraftCandidates {
    constraint_state: ConstraintState,
    entries: Vec<Candidate>,
}

impl DraftCandidates {
    pub fn new(constraint_state: ConstraintState) -> Self {
        Self { constraint_state, entries: Vec::with_capacity(8) }
    }

    /// Returns whether the token is allowed, and calls `is_allowed` once for each token.
    pub fn add_candidate(
        &mut self,
        token: TokenId,
        feature: Feature,
        is_allowed: &mut impl FnMut(TokenId) -> bool,
    ) -> bool {
        let index = self.entries.iter().position(|candidate| candidate.token == token).unwrap_or_else(|| {
            let feature_bits = u64::from(is_allowed(token)) << Feature::Proposed.get_index();
            self.entries.push(Candidate { token, feature_bits, probability: 0.0 });
            self.entries.len() - 1
        });
        let bits = &mut self.entries[index].feature_bits;
        *bits |= u64::from(*bits != 0) << feature.get_index();
        *bits != 0
    }
}

pub(super) struct AcceptanceModel {
    weights: [Vec<f32>; 3],
}

impl AcceptanceModel {
    pub fn new() -> Self {
        let constraint_states = [ConstraintState::FreeText, ConstraintState::Open, ConstraintState::Forced];
        Self {
            weights: constraint_states.map(|constraint_state| {
                Feature::list_all().map(|feature| feature.get_prior_weight(constraint_state)).collect()
            }),
        }
    }

    /// Sets the probabilities, and returns the most likely token with its own.
    pub fn score_candidates(&self, candidates: &mut DraftCandidates) -> Option<(TokenId, f32)> {
        let (weights, mut total) = (&self.weights[candidates.constraint_state as usize], 1.0);
        candidates.entries.retain(|candidate| candidate.feature_bits != 0);
        for candidate in &mut candidates.entries {
            candidate.probability =
                candidate.list_feature_indices().map(|index| weights[index]).sum::<f32>().min(30.0).exp();
            total += candidate.probability;
        }
        candidates.entries.iter_mut().for_each(|candidate| candidate.probability /= total);
        let best = candidates.entries.iter().max_by(|a, b| a.probability.total_cmp(&b.probability))?;
        Some((best.token, best.probability))
    }

    pub fn update_weights(&mut self, candidates: &DraftCandidates, sampled_token_id: TokenId) {
        let weights = &mut self.weights[candidates.constraint_state as usize];
        for candidate in &candidates.entries {
            let step =
                LEARNING_RATE * (f32::from(candidate.token == sampled_token_id) - candidate.probability);
            candidate
                .list_feature_indices()
                .for_each(|index| weights[index] = (weights[index] + step).clamp(-MAX_WEIGHT, MAX_WEIGHT));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_feature_has_its_own_bit() {
        let indices = Vec::from_iter(Feature::list_all().map(Feature::get_index));
        assert_eq!(indices, Vec::from_iter(0..indices.len().min(u64::BITS as usize)));
    }

    #[test]
    fn probabilities_converge_to_the_acceptance_rate() {
        for share in [0.05, 0.5, 0.95] {
            let (mut model, mut random, mut sum) = (AcceptanceModel::new(), fastrand::Rng::with_seed(1), 0.0);
            for round in 0..3000 {
                let mut candidates = DraftCandidates::new(ConstraintState::Open);
                candidates.add_candidate(7, Feature::LongestMatch, &mut |_| true);
                candidates.add_candidate(8, Feature::LongestForced, &mut |_| false);
                let (token, probability) = model.score_candidates(&mut candidates).unwrap();
                sum += if round >= 1000 { probability } else { 0.0 };
                model.update_weights(&candidates, if random.f32() < share { token } else { 9 });
            }
            assert!((sum / 2000.0 - share).abs() < 0.03, "{share}: {sum}");
        }
    }
}
