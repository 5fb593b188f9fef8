"""LoRA on a 4-bit language model, beside PyTorch with PEFT on its float32 checkpoint.

python -m benchmarks.language_model MODEL.onnx CHECKPOINT --torch-python PYTHON

Each row is a process of its own. The peers take turns, and each row shows its median round.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.machine import cpu_name, instruction_set, pin_to_cores

PEER = Path(__file__).parent / "peers" / "lora_peer.py"
TOKENS, LONGER = 512, (1024, 2048)
WORDS = ("the", "small", "board", "learns", "from", "its", "own", "text", "every", "day")
Result = dict[str, Any]


def run(command: list[str]) -> tuple[str, float]:
    """Its output, and its peak resident memory in MiB."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{' '.join(command)} failed:\n{output}")
    return output, usage.ru_maxrss / 1024


def steps(python: str, peer: str, path: Path, tokens: int, *flags: str) -> Result:
    started = time.time()
    output, peak = run([python, str(PEER), peer, str(path), str(tokens), *flags])
    ends = json.loads(output.splitlines()[-1])
    seconds = float(np.median(np.diff(ends)))
    return {"rate": tokens / seconds, "peak": peak, "first": ends[0] - started}


def whole_command(model: Path, memory: str, threads: int) -> float:
    """The peak of `circlet train`, from a text file to the saved model."""
    with tempfile.TemporaryDirectory() as folder:
        text, rng = Path(folder) / "texts.jsonl", np.random.default_rng(0)
        samples = ({"text": " ".join(rng.choice(WORDS, TOKENS - 1))} for _ in range(20))
        text.write_text("\n".join(map(json.dumps, samples)))
        flags = ["--memory", memory, "--threads", str(threads), "--epochs", "1"]
        flags += ["--max-tokens", str(TOKENS), "-o", f"{folder}/tuned/model.onnx"]
        command = Path(sys.executable).with_name("circlet")
        return run([str(command), "train", str(model), str(text), *flags])[1]


def show(name: str, tokens: int, rounds: list[Result], peer_rate: float | None = None) -> float:
    rate, peak, first = (statistics.median(r[key] for r in rounds) for key in rounds[0])
    ratio = f"{rate / peer_rate:.2f}" if peer_rate else ""
    print(f"| {name} | {tokens:,} | {rate:.0f} | {ratio} | {peak:,.0f} | {first:.1f} |", flush=True)
    return float(rate)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("checkpoint", type=Path, help="the folder that the model was built from")
    parser.add_argument("--torch-python", required=True, help="one with torch and peft")
    parser.add_argument("--memory", default="85MiB", help="the budget of the lean rows")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    pin_to_cores(given.threads)
    threads = "--threads", str(given.threads)

    def ours(tokens: int, *flags: str) -> Result:
        return steps(sys.executable, "circlet", given.model, tokens, *threads, *flags)

    theirs, free, lean = [], [], []
    for _ in range(given.rounds):
        theirs.append(steps(given.torch_python, "torch", given.checkpoint, TOKENS, *threads))
        free.append(ours(TOKENS))
        lean.append(ours(TOKENS, "--memory", given.memory))

    print(f"{cpu_name()}, {instruction_set()}, {given.threads} threads\n")
    print("| System | Tokens | Tokens/s | Over PyTorch | Peak MiB | First step done, s |")
    print("|---|---:|---:|---:|---:|---:|")
    peer_rate = show("PyTorch with PEFT", TOKENS, theirs)
    show("Circlet", TOKENS, free, peer_rate)
    show(f"Circlet, `--memory {given.memory}`", TOKENS, lean, peer_rate)
    for tokens in LONGER:
        show("Circlet", tokens, [ours(tokens, "--steps", "2")])
    peak = whole_command(given.model, given.memory, given.threads)
    print(f"\nThe whole command with --memory {given.memory} peaks at {peak:.0f} MiB.")


if __name__ == "__main__":
    main()
