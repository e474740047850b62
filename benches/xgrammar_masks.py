#!/usr/bin/env python3
"""Time XGrammar in the same way as the `masks` benchmark. Needs `pip install xgrammar transformers`."""

import argparse
import gzip
import itertools
import json
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tokenizers
import transformers
import xgrammar

# Whether any whitespace is allowed, and whether masks are compiled on demand.
MODES = {"default": (True, False), "fixed-whitespace": (False, False), "dynamic": (True, True)}


def load_cases(path: Path, stride: int) -> Iterator[dict[str, Any]]:
    with gzip.open(path, "rb") if path.suffix == ".gz" else path.open("rb") as lines:
        yield from map(json.loads, itertools.islice(lines, 0, None, stride))


def time_token_masks(grammar: Any, tokens: list[int], mask: Any) -> list[float] | None:
    """Returns the microseconds for each token, or None if the grammar rejects a token."""
    matcher = xgrammar.GrammarMatcher(grammar, terminate_without_stop_token=True)
    times = []
    for token in tokens:
        start_time = time.perf_counter_ns()
        matcher.fill_next_token_bitmask(mask)
        is_accepted = matcher.accept_token(token)
        times.append((time.perf_counter_ns() - start_time) / 1e3)
        if not is_accepted:
            return None
    return times


def compute_statistics(name: str, times: list[float]) -> dict[str, Any]:
    times.sort()
    quantiles = [times[round((len(times) - 1) * step / 1000)] for step in range(1001)]
    summary = {"p50": quantiles[500], "p99": quantiles[990], "p999": quantiles[999], "max": times[-1]}
    summary["mean"] = statistics.fmean(times)
    return {f"{name}_{key}": value for key, value in summary.items()} | {f"{name}_quantiles": quantiles}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=Path, required=True)
    parser.add_argument("--tokenizer", type=Path, required=True, help="a directory with tokenizer.json")
    parser.add_argument(
        "--mode", choices=MODES, default="fixed-whitespace", help="the default has the fastest masks"
    )
    parser.add_argument("--every", type=int, default=1, help="only every Nth case")
    parser.add_argument("--json", type=Path, help="write the statistics to this file")
    args = parser.parse_args()

    tokenizer = tokenizers.Tokenizer.from_file(str(args.tokenizer / "tokenizer.json"))
    tokenizer.normalizer = tokenizers.normalizers.Sequence([])
    tokenizer_info = xgrammar.TokenizerInfo.from_huggingface(
        transformers.AutoTokenizer.from_pretrained(args.tokenizer)
    )
    any_whitespace, is_dynamic = MODES[args.mode]
    compiler = xgrammar.GrammarCompiler(tokenizer_info, max_threads=1, enable_dynamic_compilation=is_dynamic)
    mask = xgrammar.allocate_token_bitmask(1, tokenizer_info.vocab_size)

    mask_times: list[float] = []
    first_mask_times: list[float] = []
    for case in load_cases(args.cases, args.every):
        schema = json.dumps(case["schema"])
        start_time = time.perf_counter_ns()
        try:
            grammar = compiler.compile_json_schema(schema, any_whitespace=any_whitespace, strict_mode=False)
        except RuntimeError:
            continue
        xgrammar.GrammarMatcher(grammar).fill_next_token_bitmask(mask)
        first_mask_time = (time.perf_counter_ns() - start_time) / 1e3
        text_times = [time_token_masks(grammar, tokenizer.encode(text).ids, mask) for text in case["valid"]]
        if None not in text_times:
            first_mask_times.append(first_mask_time)
            mask_times.extend(micros for times in text_times for micros in times or [])

    report = {
        "schemas": len(first_mask_times),
        **compute_statistics("mask", mask_times),
        **compute_statistics("first_mask", first_mask_times),
    }
    print({key: round(value, 1) for key, value in report.items() if not key.endswith("quantiles")})
    if args.json:
        args.json.write_text(json.dumps({"xgrammar": report}))


if __name__ == "__main__":
    main()
