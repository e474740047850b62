"""The requests that benches/gpu/run sends to the real server."""

import importlib
import itertools
import json
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from server import Server

# The schemas bound every string and list, so that even random weights finish well within this.
MAX_TOKENS = 1500
SCHEMA_COUNT = 32
# Qwen2.5's defaults.
SAMPLING_PARAMS = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}

Report = dict[str, Any]


def send_concurrently(
    server: Server, path: str, bodies: list[Report], client_count: int
) -> tuple[list[Any], float]:
    """Returns the responses, and the throughput in output tokens per second."""
    start_time = time.monotonic()
    with ThreadPoolExecutor(client_count) as pool:
        responses = list(pool.map(lambda body: server.post_json(path, body), bodies))
    token_count = sum(response["usage"]["completion_tokens"] for response in responses)
    return responses, token_count / (time.monotonic() - start_time)


def replay_schemas(server: Server, schemas: list[Any], client_count: int) -> Report:
    # Imported here, because the bundle is added to `sys.path` after this module loads.
    validator = importlib.import_module("fastjsonschema")
    bodies = [
        {
            "messages": [{"role": "user", "content": f"Reply in JSON to this schema: {json.dumps(schema)}"}],
            "structured_outputs": {"json": schema},
            "max_tokens": MAX_TOKENS,
            "seed": seed,
        }
        for seed, schema in enumerate(schemas)
    ]
    responses, throughput = send_concurrently(server, "/v1/chat/completions", bodies, client_count)
    errors = []
    for schema, response in zip(schemas, responses, strict=True):
        choice = response["choices"][0]
        try:
            if choice["finish_reason"] != "stop":
                raise ValueError(f"finish_reason is {choice['finish_reason']}")
            validator.validate(schema, json.loads(choice["message"]["content"]))
        except ValueError as error:
            errors.append({"fault": str(error), "reply": choice["message"]["content"]})
    return {
        "clients": client_count,
        "requests": len(responses),
        "tokens_per_s": round(throughput, 1),
        "faults": errors,
    }


def make_unfinishable_schema(index: int) -> Report:
    """`minItems` exceeds what `max_tokens` allows, so every output has `max_tokens` tokens."""
    fields = {
        f"analysis_{index}": {"type": "string", "maxLength": 24 - index % 8},
        "score": {"type": "integer", "minimum": 0, "maximum": 10 + index},
        "decision": {"enum": ["approve", "reject", f"refer_{index}"]},
    }
    item = {"type": "object", "properties": fields, "required": list(fields)}
    return {"type": "array", "items": item, "minItems": 1000}


def is_valid_prefix(server: Server, body: Report, response: Report) -> bool:
    # The last token may end inside a character.
    text = response["choices"][0]["text"].rstrip("\ufffd")
    check = {"structured_outputs": body["structured_outputs"], "texts": [text]}
    return bool(server.post_json("/v1/structured_outputs/check", check)["results"][0]["offset"] == len(text))


def measure_constrained_share(
    server: Server, client_count: int, token_count: int, round_count: int
) -> Report:
    """Measures the ratio of constrained to unconstrained throughput, in alternating rounds."""
    unconstrained_bodies: list[Report] = [
        {"prompt": f"Case {seed}:", "max_tokens": token_count, "ignore_eos": True, "seed": seed}
        | SAMPLING_PARAMS
        for seed in range(client_count)
    ]
    constrained_bodies = [
        body | {"structured_outputs": {"json": make_unfinishable_schema(body["seed"] % SCHEMA_COUNT)}}
        for body in unconstrained_bodies
    ]
    throughputs: dict[str, list[float]] = {"without": [], "with": []}
    errors = []
    for _ in range(round_count):
        for name, bodies in (("without", unconstrained_bodies), ("with", constrained_bodies)):
            responses, throughput = send_concurrently(server, "/v1/completions", bodies, client_count)
            throughputs[name].append(throughput)
            errors += [
                response for response in responses if response["usage"]["completion_tokens"] != token_count
            ]
    for body, response in zip(constrained_bodies, responses, strict=True):
        if not is_valid_prefix(server, body, response):
            errors.append(response)
    throughput_ratio = statistics.median(throughputs["with"]) / statistics.median(throughputs["without"])
    return {
        "passed": not errors,
        "faults": errors[:3],
        "tokens_per_s": throughputs,
        "metrics": {"constrained_share": throughput_ratio},
    }


def measure_busy_share(server: Server, client_count: int, mean_token_count: int, seconds: float) -> Report:
    """Measures the fraction of `seconds` that the device is busy under a closed-loop constrained load."""
    indices, has_response, is_done = itertools.count(), threading.Event(), threading.Event()

    def run_client(_: int) -> list[tuple[Report, Report]]:
        exchanges = []
        try:
            while not is_done.is_set():
                index = next(indices)
                body: Report = {
                    "prompt": f"Case {index}:",
                    "structured_outputs": {"json": make_unfinishable_schema(index % SCHEMA_COUNT)},
                    "max_tokens": mean_token_count // 2 + index * 37 % mean_token_count,
                    "seed": index,
                } | SAMPLING_PARAMS
                exchanges.append((body, server.post_json("/v1/completions", body)))
                has_response.set()
        finally:
            has_response.set()
        return exchanges

    with ThreadPoolExecutor(client_count) as pool:
        results = pool.map(run_client, range(client_count))
        try:
            has_response.wait()
            before, start_time = server.read_metrics(), time.monotonic()
            time.sleep(seconds)
            after, elapsed_s = server.read_metrics(), time.monotonic() - start_time
        finally:
            is_done.set()
        exchanges = list(itertools.chain.from_iterable(results))
    deltas = {name: after[name] - value for name, value in before.items()}
    errors = [response for body, response in exchanges if not is_valid_prefix(server, body, response)]
    step_count = max(deltas["sgr_passes_total"], 1)
    return {
        "passed": not errors,
        "faults": errors[:3],
        "tokens_per_s": deltas["vllm:generation_tokens_total"] / elapsed_s,
        "step_ms": 1e3 * elapsed_s / step_count,
        "host_ms_per_step": 1e3 * deltas["sgr_host_seconds_total"] / step_count,
        "metrics": {"device_busy_share": deltas["sgr_device_seconds_total"] / elapsed_s},
    }


def measure_shared_prefix_throughput(
    server: Server, client_count: int, prefix_len: int, token_count: int
) -> float:
    """Returns tokens per second for prompts that differ only in the token after a cached prefix."""
    prefix = [position * 37 % 251 for position in range(prefix_len)]
    bodies: list[Report] = [
        {"prompt": [*prefix, seed], "max_tokens": token_count, "ignore_eos": True, "seed": seed}
        | SAMPLING_PARAMS
        for seed in range(client_count)
    ]
    server.post_json("/v1/completions", bodies[0] | {"max_tokens": 1})
    responses, throughput = send_concurrently(server, "/v1/completions", bodies, client_count)
    for usage in (response["usage"] for response in responses):
        if (usage["completion_tokens"], usage["prompt_tokens_details"]["cached_tokens"]) != (
            token_count,
            prefix_len,
        ):
            raise ValueError(
                f"expected {token_count} tokens after {prefix_len} cached ones, but usage is {usage}"
            )
    return throughput
