#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(grammar) = sgr_grammar::Grammar::from_regex(text) {
        sgr_grammar_fuzz::run_random_walk(&grammar, text);
    }
});
