"""Starts the real binary for the tests that drive it with real clients."""

import contextlib
import json
import os
import subprocess
import sys
import threading
import urllib.request
from pathlib import Path

import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[2]
TARGET_DIRECTORY = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"))
SERVER_BINARY = os.environ.get("SGR_SERVE_BINARY", TARGET_DIRECTORY / "debug" / "sgr-serve")
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
API_KEY = "secret"
HTTP_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def send_request(url, body=None):
    headers = {"Authorization": f"Bearer {API_KEY}", "Content-Type": "application/json"}
    with HTTP_OPENER.open(
        urllib.request.Request(url, body and json.dumps(body).encode(), headers), timeout=60
    ) as response:
        return response.read().decode()


def get_metric(base_url, name):
    """Returns the sum of the metric `name` over all its label sets."""
    families = text_string_to_metric_families(send_request(f"{base_url}/metrics"))
    values = [sample.value for family in families for sample in family.samples if sample.name == name]
    assert values, name
    return sum(values)


@contextlib.contextmanager
def run_server(model, *flags):
    """Yields the server's process and its base URL, such as http://127.0.0.1:4321."""
    command = [
        SERVER_BINARY,
        model,
        "--port",
        "0",
        "--served-model-name",
        "local",
        "--api-key",
        API_KEY,
        *flags,
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while "listening on " not in log:
                line = process.stderr.readline()
                assert line, log
                log += line
            non_info_lines = (line for line in process.stderr if " INFO " not in line)
            reader = threading.Thread(target=sys.__stderr__.writelines, args=(non_info_lines,))
            reader.start()
            yield process, log.split("listening on ")[1].strip()
        finally:
            process.kill()
        reader.join()


@pytest.fixture(scope="session")
def real_model_url():
    with run_server(SMOLLM2) as (_, base_url):
        yield base_url


@pytest.fixture(scope="session")
def random_model_arguments(tmp_path_factory):
    """The arguments that serve a tiny model with random weights and a real tokenizer."""
    model_directory = tmp_path_factory.mktemp("random_model")
    config = json.loads((ROOT / "models/SmolLM2-360M-Instruct/config.json").read_text())
    tiny_sizes = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
    }
    (model_directory / "config.json").write_text(json.dumps(config | tiny_sizes | {"num_hidden_layers": 1}))
    return [model_directory, "--tokenizer", SMOLLM2, "--load-format", "dummy"]


@pytest.fixture(scope="session")
def random_model_url(random_model_arguments):
    with run_server(*random_model_arguments) as (_, base_url):
        yield base_url
