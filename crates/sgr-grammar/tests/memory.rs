//! Checks `Grammar::max_bytes` against the allocator. Its counters are global, so this is a separate binary.

use std::alloc::System;

use serde_json::{Value, json};
use sgr_grammar::{Grammar, JsonOptions};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

#[test]
fn grammar_memory_is_within_max_bytes() {
    let make_object_schema = |schema: fn(usize) -> Value| json!({"properties": (0..200).map(|n| (format!("k{n}"), schema(n))).collect::<Value>()});
    for schema in [
        json!(true),
        make_object_schema(|n| json!({"minimum": n, "maxLength": n, "maxItems": n, "maxProperties": n})),
        make_object_schema(|n| json!({"type": "string", "pattern": format!("^a{{{n}}}$")})),
        json!({"enum": (0..5000).collect::<Value>()}),
        json!({"enum": (0..5000).map(|n| n.to_string()).collect::<Value>()}),
        json!({"contains": {"type": "null"}, "maxItems": 500, "maxContains": 5}),
    ] {
        // The first compile also builds what all grammars share.
        let compile_schema = || Grammar::json_schema(&schema, &JsonOptions::default()).unwrap();
        compile_schema();
        let region = Region::new(ALLOCATOR);
        let grammar = compile_schema();
        let retained_bytes = region.change().bytes_allocated - region.change().bytes_deallocated;
        assert!(
            retained_bytes <= grammar.max_bytes(),
            "{retained_bytes} > {} for {:.80}",
            grammar.max_bytes(),
            schema.to_string()
        );
    }
}
