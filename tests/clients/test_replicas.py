"""Two replicas behind smg, as docs/operations.md sets them up."""

import contextlib
import json
import socket
import subprocess
import time

import pytest
from conftest import API_KEY, get_metric, run_server, send_request


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def send_chat_request(router, system_prompt, question="Go"):
    names = ["why", "2", "answer", "1"]
    schema = {
        "type": "object",
        "properties": {name: {"type": "boolean"} for name in names},
        "required": sorted(names),
    }
    body = {
        "model": "local",
        "messages": [{"role": "system", "content": system_prompt}, {"role": "user", "content": question}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "output", "schema": schema}},
        "structured_outputs": {"disable_any_whitespace": True},
    }
    response = json.loads(send_request(f"{router}/v1/chat/completions", body))
    text = response["choices"][0]["message"]["content"]
    assert list(json.loads(text)) == names and " " not in text
    return response["usage"]


@pytest.fixture
def cluster(random_model_arguments, tmp_path):
    with contextlib.ExitStack() as stack:
        replicas = [stack.enter_context(run_server(*random_model_arguments)) for _ in range(2)]
        port, metrics_port = find_free_port(), find_free_port()
        flags = (
            f"--host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {metrics_port} "
            f"--policy cache_aware --api-key {API_KEY} --log-level warn --worker-urls"
        )
        router = subprocess.Popen(
            ["smg", "launch", *flags.split(), *(url for _, url in replicas)], cwd=tmp_path
        )
        stack.callback(router.wait)
        stack.callback(router.kill)
        base_url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 90
        while time.monotonic() < deadline and router.poll() is None:
            with contextlib.suppress(OSError):
                workers = json.loads(send_request(f"{base_url}/workers"))["workers"]
                if sum(worker["is_healthy"] for worker in workers) == len(replicas):
                    break
            time.sleep(0.2)
        yield base_url, f"http://127.0.0.1:{metrics_port}", replicas


def test_router_keeps_prefix_affinity_and_survives_replica_failure(cluster):
    router, router_metrics, replicas = cluster
    system_prompts = [
        f"{tenant} " * 200 for tenant in ["apples", "bricks", "clouds", "drums", "eels", "forks"]
    ]
    for system_prompt in system_prompts:
        send_chat_request(router, system_prompt)
    for round_index in range(4):
        for system_prompt in system_prompts[round_index:] + system_prompts[:round_index]:
            usage = send_chat_request(router, system_prompt, f"Question {round_index}")
            assert usage["prompt_tokens_details"]["cached_tokens"] > 0.8 * usage["prompt_tokens"]
    assert all(get_metric(url, "vllm:request_success_total") > 0 for _, url in replicas)
    assert "smg_" in send_request(f"{router_metrics}/metrics")

    replicas[0][0].kill()
    for system_prompt in system_prompts * 3:
        send_chat_request(router, system_prompt)
