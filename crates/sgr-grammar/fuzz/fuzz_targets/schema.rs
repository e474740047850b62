#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(schema) = serde_json::from_str(text)
        && let Ok(grammar) = sgr_grammar::Grammar::json_schema(&schema, &Default::default())
    {
        sgr_grammar_fuzz::run_random_walk(&grammar, text);
    }
});
