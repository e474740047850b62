#!/usr/bin/env python3
"""Times a device's copies, and transformers on a model's shape with random weights, and prints JSON."""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

REPEAT_COUNT = 9


def measure_median_seconds(device: str, operation: Callable[[], Any]) -> float:
    seconds = []
    for _ in range(1 + REPEAT_COUNT):
        start_time = time.perf_counter()
        operation()
        if device != "cpu":
            torch.cuda.synchronize(device)
        seconds.append(time.perf_counter() - start_time)
    return statistics.median(seconds[1:])


def measure_copy_bandwidth(device: str) -> float:
    """Counts the bytes read and the bytes written."""
    source = torch.ones((64 if device == "cpu" else 4096) << 20, dtype=torch.uint8, device=device)
    target = torch.empty_like(source)
    return float(2 * source.numel() / measure_median_seconds(device, lambda: target.copy_(source)))


def time_forward_pass(model: Any, device: str, shape: dict[str, int]) -> float:
    def make_random_tokens(count: int) -> Any:
        return torch.randint(model.config.vocab_size, (shape["sequences"], count), device=device)

    cache = (
        model(make_random_tokens(shape["context"]), logits_to_keep=1).past_key_values
        if shape["context"]
        else None
    )
    input_ids = make_random_tokens(shape["new_tokens"])

    def run_forward_pass() -> None:
        output = model(input_ids, past_key_values=cache, logits_to_keep=shape["sampled_rows"])
        output.logits.argmax(-1).tolist()
        if cache is not None:
            cache.crop(-shape["new_tokens"])

    return measure_median_seconds(device, run_forward_pass)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device")
    parser.add_argument("model", type=Path, help="a directory with config.json")
    parser.add_argument("passes", type=json.loads, help="a JSON list, as for `sgr-gpu time`")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    bandwidth = measure_copy_bandwidth(arguments.device)
    with torch.device(arguments.device):
        config = AutoConfig.from_pretrained(arguments.model)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    seconds = [time_forward_pass(model, arguments.device, shape) for shape in arguments.passes]
    print(json.dumps({"copy_bytes_per_s": bandwidth, "seconds": seconds}))


if __name__ == "__main__":
    main()
