"""Valid and misbehaving clients against a small KV cache and a memory limit, for SOAK_SECONDS seconds."""

import collections
import contextlib
import http.client
import json
import os
import random
import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema_rs
from conftest import API_KEY, get_metric, run_server

DURATION_SECONDS = float(os.environ.get("SOAK_SECONDS", 20))
CLIENT_COUNT = 200
MEMORY_CAP_BYTES = 1 << 30
CHAT_PATH = "/v1/chat/completions"
OVERSIZED_BODY = b" " * (17 << 20)
INVALID_BODIES = [
    b"{",
    b"\xff\xfe",
    b"[" * 100_000,
    b'{"messages": [' + b"0," * 1_000_000 + b"0]}",
    json.dumps({"messages": [{"role": "user", "content": "long " * 3000}]}).encode(),
    *(
        json.dumps({"messages": [{"role": "user", "content": "Hi"}]} | fields).encode()
        for fields in [
            {"guided_json": {"type": "string", "pattern": "(a"}},
            {"guided_json": {"$ref": "#/missing"}},
            {"guided_grammar": "root ::= other"},
            {"temperature": 1e99},
            {"n": 10**9},
        ]
    ),
]


def make_random_schema(rng, depth):
    name = f"{rng.getrandbits(24):x}"
    if depth == 0:
        return rng.choice(
            [
                {"type": "string", "maxLength": rng.randint(1, 30)},
                {"type": "string", "pattern": f"^{name}[a-z]{{1,{rng.randint(1, 9)}}}$"},
                {"type": "integer", "minimum": -rng.randint(0, 999), "maximum": rng.randint(0, 999)},
                {"enum": [name, "yes", None]},
                {"type": "string", "format": "date"},
            ]
        )
    if rng.random() < 0.3:
        return {"type": "array", "items": make_random_schema(rng, depth - 1), "maxItems": rng.randint(1, 3)}
    properties = {
        f"{name}{index}": make_random_schema(rng, rng.randrange(depth)) for index in range(rng.randint(1, 3))
    }
    return {"type": "object", "properties": properties, "required": list(properties)}


def yield_chunks_slowly(data):
    for offset in range(0, len(data), 100):
        yield data[offset : offset + 100]
        time.sleep(0.2)


def send_random_request(connection, rng, behavior):
    """Returns the generated request, even if `behavior` replaces it with an invalid body."""
    schema = make_random_schema(rng, 2)
    options = {"json": schema, "whitespace_pattern": " ?", "field_report": rng.random() < 0.1}
    request = {
        "messages": [{"role": "user", "content": f"{rng.randrange(8)} " * rng.randint(1, 100)}],
        "structured_outputs": options | {"on_length": rng.choice(["cut", "close"])},
        "max_tokens": rng.randint(120, 200),
        "stream": behavior in ("stream", "slow reader") or (behavior == "disconnect" and rng.random() < 0.5),
        "cache_salt": rng.choice([None, "a", "b"]),
    }
    body = json.dumps(request).encode()
    body = {
        "invalid": rng.choice(INVALID_BODIES),
        "oversized": OVERSIZED_BODY,
        "slow sender": yield_chunks_slowly(body),
    }.get(behavior, body)
    # The server may reject a body before it has all been sent.
    with contextlib.suppress(BrokenPipeError, ConnectionResetError):
        connection.request("POST", CHAT_PATH, body, {"Authorization": f"Bearer {API_KEY}"})
    return request


def run_random_request(connection, rng):
    behavior_weights = {
        "non-streaming": 40,
        "stream": 20,
        "disconnect": 15,
        "invalid": 10,
        "slow reader": 5,
        "slow sender": 5,
        "oversized": 0.3,
    }
    [behavior] = rng.choices(list(behavior_weights), list(behavior_weights.values()))
    request = send_random_request(connection, rng, behavior)
    if behavior == "disconnect":
        time.sleep(rng.random())
        return "disconnected"
    time.sleep(3 if behavior == "slow reader" else 0)
    response = connection.getresponse()
    text = response.read().decode()
    if response.status == 429:
        time.sleep(int(response.headers["Retry-After"]))
        return "429"
    if behavior in ("invalid", "oversized") or "completing the output needs" in text:
        assert response.status in (400, 413), text
        return str(response.status)
    assert response.status == 200, text
    if request["stream"]:
        assert text.endswith("data: [DONE]\n\n")
        choices = [json.loads(event[len("data: ") :])["choices"][0] for event in text.split("\n\n")[:-2]]
        content = "".join(choice["delta"]["content"] for choice in choices)
    else:
        choices = json.loads(text)["choices"]
        content = choices[0]["message"]["content"]
    options = request["structured_outputs"]
    if choices[-1]["finish_reason"] == "length" and options["on_length"] == "cut":
        return "truncated"
    jsonschema_rs.validate(options["json"], json.loads(content), validate_formats=True)
    return "valid"


def read_rss_mb(process):
    return int(Path(f"/proc/{process.pid}/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def test_server_under_sustained_load_returns_valid_outputs_without_leaks(random_model_arguments):
    # A token takes 128 bytes, so the cache holds 4,096 tokens, whereas 32 sequences need about 9,000.
    flags = ["--max-model-len", "512", "--kv-cache-memory-bytes", "512K", "--max-num-queued-reqs", "160"]
    with run_server(*random_model_arguments, "--dtype", "float32", *flags) as (process, base_url):
        resource.prlimit(process.pid, resource.RLIMIT_DATA, (MEMORY_CAP_BYTES, MEMORY_CAP_BYTES))
        is_finished = threading.Event()

        def run_client(seed):
            rng, outcomes = random.Random(seed), collections.Counter()
            while not is_finished.is_set():
                connection = http.client.HTTPConnection(base_url.removeprefix("http://"), timeout=120)
                with contextlib.closing(connection):
                    outcomes[run_random_request(connection, rng)] += 1
            return outcomes

        with ThreadPoolExecutor(CLIENT_COUNT) as pool:
            clients, rss_samples = [pool.submit(run_client, seed) for seed in range(CLIENT_COUNT)], []
            try:
                for _ in range(10):
                    time.sleep(DURATION_SECONDS / 10)
                    rss_samples.append(round(read_rss_mb(process)))
            finally:
                is_finished.set()
            outcomes = sum((client.result() for client in clients), collections.Counter())

        compile_count, preemption_count = (
            get_metric(base_url, "sgr_compiles_total"),
            get_metric(base_url, "vllm:num_preemptions_total"),
        )
        print(f"\n{dict(outcomes)}, {compile_count:.0f} schemas, {preemption_count:.0f} preemptions")
        print(f"RSS in MB: {rss_samples}")
        assert preemption_count > 0 and all(outcomes[kind] > 0 for kind in ["valid", "disconnected", "400"])
        gauge_names = ["vllm:kv_cache_usage_perc", "vllm:num_requests_running", "vllm:num_requests_waiting"]
        deadline = time.monotonic() + 30
        while any(get_metric(base_url, name) for name in gauge_names):
            assert time.monotonic() < deadline, "a KV page or a request leaked"
            time.sleep(0.1)
        # The caches take minutes to fill.
        if DURATION_SECONDS >= 600:
            assert compile_count > 2000 and max(rss_samples[7:]) < 1.05 * max(rss_samples[4:7])
