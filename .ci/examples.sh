#!/usr/bin/env bash
# Runs both examples against the real server. Needs `cargo build --bins --examples`, and a `python3`
# that has examples/requirements.txt.
set -euo pipefail
cd "$(dirname "$0")/.."

binary_directory=${CARGO_TARGET_DIR:-target}/debug
log_file=$(mktemp)
"$binary_directory/sgr-serve" --model HuggingFaceTB/SmolLM2-135M-Instruct --port 0 2>"$log_file" &
server_pid=$!

stop_server() {
    local status=$?
    kill "$server_pid" 2>/dev/null || true
    wait "$server_pid" || true
    if ((status != 0)); then cat "$log_file" >&2; fi
    rm "$log_file"
}
trap stop_server EXIT

until address=$(grep -Eo 'listening on http://[0-9.]+:[0-9]+' "$log_file"); do
    if ! kill -0 "$server_pid" 2>/dev/null || ((SECONDS > 300)); then
        echo "the server did not start" >&2
        exit 1
    fi
    sleep 0.2
done
export SGR_SERVE_URL=${address#listening on }/v1

timeout 300 python3 examples/sgr_patterns.py

audit=$(timeout 300 "$binary_directory/examples/pricing_agent" "I want a discount or I'm leaving!" user_102)
echo "$audit"
if ! grep -Eq '^Approved: +[0-9]+\.[0-9]{2}%' <<<"$audit"; then
    echo "the pricing agent did not approve a discount" >&2
    exit 1
fi
