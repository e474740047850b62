//! The grammar engines under test, behind a trait with the calls that a decoding loop makes.

use std::sync::Arc;

use anyhow::Result;
use llguidance::ParserFactory;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use sgr_grammar::{Grammar, MaskCache, Matcher, Vocabulary};

use crate::support;

pub trait GrammarEngine {
    type Matcher;

    /// Returns a matcher in its initial state, or `None` if the schema is rejected.
    fn compile_schema(&self, schema: &str) -> Option<Self::Matcher>;
    /// Returns a copy of `matcher` that shares its caches.
    fn clone_matcher(matcher: &Self::Matcher) -> Self::Matcher;
    fn fill_mask(matcher: &mut Self::Matcher, mask: &mut [u32]) -> bool;
    fn accept_token(matcher: &mut Self::Matcher, token: u32) -> bool;
    fn is_accepting(matcher: &mut Self::Matcher) -> bool;
}

pub struct SgrEngine(pub Arc<MaskCache>);

impl GrammarEngine for SgrEngine {
    type Matcher = Matcher;

    fn compile_schema(&self, schema: &str) -> Option<Matcher> {
        let grammar =
            Grammar::json_schema(&serde_json::from_str(schema).ok()?, &support::make_permissive_options())
                .ok()?;
        Some(Matcher::new(&grammar, &self.0))
    }

    fn clone_matcher(matcher: &Matcher) -> Matcher {
        matcher.clone()
    }

    fn fill_mask(matcher: &mut Matcher, mask: &mut [u32]) -> bool {
        matcher.fill_mask(mask).is_ok()
    }

    fn accept_token(matcher: &mut Matcher, token: u32) -> bool {
        matcher.accept(token).is_ok()
    }

    fn is_accepting(matcher: &mut Matcher) -> bool {
        matcher.is_accepting()
    }
}

pub struct LlguidanceEngine(ParserFactory);

impl LlguidanceEngine {
    /// Uses llguidance's default token slices.
    pub fn new(vocabulary: &Vocabulary) -> Result<Self> {
        let get_token_bytes = |token| match vocabulary.bytes(token) {
            [] => [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<[{token}]>").as_bytes()].concat(),
            bytes => bytes.to_vec(),
        };
        let tokens: Vec<Vec<u8>> = (0..vocabulary.len() as u32).map(get_token_bytes).collect();
        let trie =
            TokTrie::from(&TokRxInfo::new(tokens.len() as u32, vocabulary.eos_token_ids()[0]), &tokens);
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&environment)?;
        factory.quiet();
        Ok(Self(factory))
    }
}

impl GrammarEngine for LlguidanceEngine {
    type Matcher = llguidance::Matcher;

    fn compile_schema(&self, schema: &str) -> Option<Self::Matcher> {
        let parser = self
            .0
            .create_parser(TopLevelGrammar::from_json_schema(serde_json::from_str(schema).ok()?))
            .ok()?;
        Some(llguidance::Matcher::new(Ok(parser)))
    }

    fn clone_matcher(matcher: &Self::Matcher) -> Self::Matcher {
        matcher.clone()
    }

    fn fill_mask(matcher: &mut Self::Matcher, mask: &mut [u32]) -> bool {
        matcher.compute_mask_or_eos().map(|bits| mask.copy_from_slice(&bits.as_slice()[..mask.len()])).is_ok()
    }

    fn accept_token(matcher: &mut Self::Matcher, token: u32) -> bool {
        matcher.consume_token(token).is_ok()
    }

    fn is_accepting(matcher: &mut Self::Matcher) -> bool {
        matcher.is_accepting().unwrap_or(false)
    }
}
