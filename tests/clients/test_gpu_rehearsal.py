"""Packs the GPU bundle for the emulator, and runs the parts of benches/gpu/run that need no PyTorch."""

import json
import subprocess
import sys

from conftest import ROOT

PARTS = ["full_size_layer", "serving", "passes", "constraints", "busy_share", "shared_prefix"]
METRIC_KEYS = [
    "passes_per_s_batch_1",
    "pass_cost_8_rows",
    "pass_cost_16_rows",
    "tokens_per_s_batch_64",
    "prefill_tokens_per_s",
    "constrained_share",
    "device_busy_share",
    "shared_prefix_speedup",
]


def write_tiny_model(directory):
    """A model whose tokens are bytes, since the emulator's time grows with the vocabulary."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    replacement_code_points = iter(range(0x100, 0x200))
    vocab = {chr(byte if byte in printable else next(replacement_code_points)): byte for byte in range(256)}
    eos_token = {"id": 256, "content": "<|im_end|>", "special": True}
    eos_token |= dict.fromkeys(["normalized", "single_word", "lstrip", "rstrip"], False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = json.loads((ROOT / "models/Qwen2-tiny/config.json").read_text())
    files = {
        "config.json": config
        | sizes
        | {"head_dim": 64, "num_hidden_layers": 1, "vocab_size": 260, "eos_token_id": 256},
        "tokenizer.json": {
            "added_tokens": [eos_token],
            "pre_tokenizer": byte_level,
            "decoder": byte_level,
            "model": {"type": "BPE", "vocab": vocab, "merges": []},
        },
        "tokenizer_config.json": {
            "eos_token": "<|im_end|>",
            "chat_template": "{{ messages[0].content[:40] }}",
        },
    }
    for name, content in files.items():
        (directory / name).write_text(json.dumps(content))


def test_gpu_benchmark_reports_every_metric_on_emulator(tmp_path):
    write_tiny_model(tmp_path)
    bundle, report_path = tmp_path / "bundle.tar.gz", tmp_path / "report.json"
    subprocess.run(
        [ROOT / "benches/gpu/pack", "--cpu", "--profile", "dev", "--output", bundle, tmp_path], check=True
    )
    flags = [
        "--device=cpu",
        f"--shape={tmp_path}",
        f"--output={report_path}",
        *(f"--only={part}" for part in PARTS),
    ]
    subprocess.run([sys.executable, ROOT / "benches/gpu/run", bundle, *flags], check=True)
    report = json.loads(report_path.read_text())
    assert report["correct"]
    assert [name for name in METRIC_KEYS if not report[name] > 0] == []
