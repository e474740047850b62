#!/usr/bin/env python3
"""Compares the server's log-probabilities with those of transformers in float32, and prints JSON."""

import argparse
import json
import random
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from server import Server, run_server
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen2Config, Qwen2ForCausalLM

# The largest difference allowed. bfloat16 rounds a logit near 8 by up to 0.03 in the LM head's GEMM alone.
TOLERANCE = {"float32": 0.01, "bfloat16": 0.3}
LATE_POSITION = 4096
OUTPUT_TOKEN_COUNT = 4


def save_random_qwen2(model_directory: Path, vocab_size: int) -> None:
    """Saves a sharded model with Qwen2.5-7B's head size and its 7 query heads per KV head."""
    torch.manual_seed(0)
    config = Qwen2Config(
        vocab_size=vocab_size,
        hidden_size=224,
        intermediate_size=608,
        num_hidden_layers=2,
        num_attention_heads=14,
        num_key_value_heads=2,
        head_dim=128,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
    )
    model = Qwen2ForCausalLM(config)
    # The default initialization hides bugs: zero biases, unit norm weights and near-uniform attention.
    for name, parameter in model.named_parameters():
        if parameter.dim() == 2:
            parameter.normal_(std=1.3 / parameter.shape[1] ** 0.5)
        else:
            parameter.normal_(mean=float(name.endswith("weight")), std=0.2)
    model.to(torch.bfloat16).save_pretrained(model_directory, max_shard_size="50MB")


def compute_expected_logprobs(model: Any, prompt: list[int]) -> Any:
    """Returns a row for each token after the first: its log-probability, and the position's maximum."""
    tokens = torch.tensor(prompt, device=model.device)
    hidden = model.model(tokens[None, :-1], use_cache=False).last_hidden_state[0]
    rows = []
    for states, targets in zip(hidden.split(256), tokens[1:].split(256), strict=True):
        logprobs = model.lm_head(states).log_softmax(-1)
        rows.append(torch.cat([logprobs.gather(1, targets[:, None]), logprobs.amax(1, keepdim=True)], 1))
    return torch.cat(rows).cpu()


def fetch_prompt_logprobs(server: Server, prompt: list[int]) -> Any:
    body = {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": 0}
    logprobs = server.post_json("/v1/completions", body)["choices"][0]["logprobs"]
    pairs = zip(logprobs["token_logprobs"][1:], logprobs["top_logprobs"][1:], strict=True)
    return torch.tensor([[chosen, max(top.values())] for chosen, top in pairs])


def fetch_generated_logprobs(server: Server, prompt: list[int]) -> tuple[list[int], list[float]]:
    body = {"prompt": prompt, "logprobs": 0, "max_tokens": OUTPUT_TOKEN_COUNT, "temperature": 0}
    flags = {"ignore_eos": True, "return_tokens_as_token_ids": True}
    logprobs = server.post_json("/v1/completions", body | flags)["choices"][0]["logprobs"]
    return [int(name.removeprefix("token_id:")) for name in logprobs["tokens"]], logprobs["token_logprobs"]


def compare_logprobs(
    arguments: argparse.Namespace, model_directory: Path, tokenizer: Path, vocab_size: int
) -> dict[str, Any]:
    # The prompt repeats itself, so that a trained model attends far back.
    passage = random.Random(0).choices(range(vocab_size), k=arguments.tokens * 2 // 3)
    prompt = (passage * 2)[: arguments.tokens]
    short_prompts = [prompt[length : 2 * length] for length in (1, 15, 40, 97)]

    options = ["--tokenizer", str(tokenizer), "--device", arguments.device, "--dtype", arguments.dtype]
    options += ["--kernels", arguments.kernels]
    with run_server(arguments.server, model_directory, *options) as server, ThreadPoolExecutor() as pool:
        actual = fetch_prompt_logprobs(server, prompt)
        outputs = list(
            pool.map(lambda short_prompt: fetch_generated_logprobs(server, short_prompt), short_prompts)
        )

    model = AutoModelForCausalLM.from_pretrained(model_directory, dtype=torch.float32).to(arguments.device)
    expected = compute_expected_logprobs(model, prompt)
    if actual.shape != expected.shape:
        raise ValueError(f"expected log-probabilities for {len(expected)} tokens, but got {len(actual)}")
    # The server's own tokens are scored, since rounding can change the argmax.
    decode_differences = [
        torch.tensor(logprobs) - compute_expected_logprobs(model, short_prompt + tokens)[-len(tokens) :, 0]
        for short_prompt, (tokens, logprobs) in zip(short_prompts, outputs, strict=True)
    ]
    differences = {
        "prompt": actual - expected,
        f"prompt_past_{LATE_POSITION}": (actual - expected)[LATE_POSITION:],
        "concurrent_decoding": torch.cat(decode_differences),
    }
    max_differences = {
        name: float(difference.abs().max()) for name, difference in differences.items() if len(difference)
    }
    tolerance = arguments.tolerance or TOLERANCE[arguments.dtype]
    return {
        # Written so that NaN fails.
        "passed": all(difference <= tolerance for difference in max_differences.values()),
        "tokens": len(prompt),
        "tolerance": tolerance,
        "largest_difference": max_differences,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", type=Path, help="a model's directory (default: a random Qwen2)")
    parser.add_argument("--server", type=Path, default=Path("target/release/sgr-serve"), help="the binary")
    parser.add_argument("--tokenizer", type=Path, help="a tokenizer's directory (default: the model's)")
    parser.add_argument("--device", default="cpu", help="cpu (default), cuda or cuda:N")
    parser.add_argument("--dtype", choices=TOLERANCE, default="float32", help="the server's --dtype")
    parser.add_argument("--kernels", default="auto", help="the server's --kernels")
    parser.add_argument("--tokens", type=int, default=4400, help="the prompt's length (default: 4400)")
    parser.add_argument("--tolerance", type=float, help=f"the largest difference (default: {TOLERANCE})")
    arguments = parser.parse_args()
    tokenizer = arguments.tokenizer or arguments.model
    if tokenizer is None:
        parser.error("a random model needs --tokenizer")
    if arguments.tokens < 200:
        parser.error(f"--tokens is {arguments.tokens}, but must be at least 200")

    torch.set_grad_enabled(False)
    vocab_size = len(AutoTokenizer.from_pretrained(tokenizer))
    with tempfile.TemporaryDirectory() as temporary_directory:
        if arguments.model is None:
            save_random_qwen2(Path(temporary_directory), vocab_size)
        result = compare_logprobs(
            arguments, arguments.model or Path(temporary_directory), tokenizer, vocab_size
        )
    print(json.dumps(result))
    return 0 if result["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
