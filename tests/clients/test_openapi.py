"""Fuzzes the server with Schemathesis, using requests that conform to /openapi.json and ones that do not."""

import subprocess

from conftest import API_KEY, run_server, send_request


def test_fuzzed_requests_never_return_5xx(random_model_arguments, tmp_path):
    with run_server(*random_model_arguments, "--max-model-len", "256") as (_, base_url):
        options = {
            "--checks": "not_a_server_error,content_type_conformance,response_schema_conformance",
            "--phases": "coverage,fuzzing",
            "--header": f"Authorization: Bearer {API_KEY}",
            "--max-examples": "60",
            "--seed": "1",
            "--suppress-health-check": "all",
        }
        flags = [f"{name}={value}" for name, value in options.items()]
        subprocess.run(["schemathesis", "run", f"{base_url}/openapi.json", *flags], check=True, cwd=tmp_path)
        send_request(f"{base_url}/health")
