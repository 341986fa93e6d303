"""The time of `generate` under `--memory`, where it fits, as a multiple of plain Python's.

python benchmarks/generation.py [--rounds K] [CASE ...]

Each run is a new process on one thread, and times its one call of `generate`, so all that `--fit` learns is counted.
"""

import argparse
import os
import subprocess
import sys
import time

# Width, layers, rows, the prompt's length, and the tokens that are added.
CASES = {"wide batch": (256, 2, 1024, 8, 16), "deep": (128, 24, 4, 32, 128), "long prompt": (256, 4, 8, 512, 64)}


def generate(case):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    width, layers, rows, prompt, more = CASES[case]
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": layers}
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=1000, num_attention_heads=4, **sizes)).to(device).eval()
    tokens, started = torch.randint(4, 1000, (rows, prompt)).to(device), time.perf_counter()
    text = model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=more, eos_token_id=None)
    assert text.shape[1] == prompt + more
    print(text.sum().item(), time.perf_counter() - started)


def run(launcher, case):
    command = [sys.executable, *launcher, __file__, "--generate", case]
    done = subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    total, seconds = done.stdout.split()
    return total, float(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)} (default: all)")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--generate", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.generate:
        return generate(*options.cases)
    print("| | Plain | `--memory 2GiB` |\n|---|---|---|")
    for case in options.cases or CASES:
        launchers = [], ["-m", "abreast", "run", "-n", "1", "--memory", "2GiB"]
        plain, fitted = zip(*([run(each, case) for each in launchers] for _ in range(options.rounds)), strict=True)
        assert len({total for total, _ in plain + fitted}) == 1
        seconds = [min(each for _, each in runs) for runs in (plain, fitted)]
        print(f"| {case} | {seconds[0]:.2f} s | {seconds[1] / seconds[0]:.2f}× |", flush=True)


if __name__ == "__main__":
    main()
