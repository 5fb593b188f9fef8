"""Some LoRA steps of rank 8 on one sequence. It prints the time at which each ended."""

import argparse
import json
import time
from collections.abc import Callable

import numpy as np

RANK, RATE = 8, 1e-4
Step = Callable[[], object]


def circlet_step(given: argparse.Namespace, ids: np.ndarray) -> Step:
    import circlet

    trainer = circlet.Trainer(
        circlet.load(given.path),
        loss="next_token",
        trainable=f"lora:{RANK}",
        optimizer=circlet.Adam(RATE),
        batch_size=1,
        memory=given.memory,
        threads=given.threads,
    )
    return lambda: trainer.step(ids)


def torch_step(given: argparse.Namespace, ids: np.ndarray) -> Step:
    import peft
    import torch
    import transformers

    torch.set_num_threads(given.threads)
    base = transformers.AutoModelForCausalLM.from_pretrained(given.path, dtype=torch.float32)
    settings = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear")
    model = peft.get_peft_model(base, settings).train()
    factors = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, tokens = torch.optim.Adam(factors, RATE, fused=True), torch.from_numpy(ids)

    def step() -> None:
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def main() -> None:
    peers = {"circlet": circlet_step, "torch": torch_step}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=peers)
    parser.add_argument("path")
    parser.add_argument("tokens", type=int)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--memory")
    given = parser.parse_args()
    ids = np.random.default_rng(0).integers(100, 10_000, (1, given.tokens))
    step, ends = peers[given.peer](given, ids), []
    for _ in range(given.steps):
        step()
        ends.append(time.time())
    print(json.dumps(ends))


if __name__ == "__main__":
    main()
