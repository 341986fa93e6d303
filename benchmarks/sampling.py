"""The host's time for sampling, beside plain Python, on the stand-in for CUDA. It needs a CUDA build of torch.

The two take turns, until abreast has sampled for long enough that replay can earn its cost. A ratio is
taken turn by turn, and is the median of the first turns or of the last. With --card it runs on real cards.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

import abreast

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import stand_in

ROWS, PROMPT, STEPS = 16, 16, 32  # of each call
_CALLS_IN_TURN, _TURNS_COUNTED = 8, 5  # the first calls of a turn find the followers asleep


def gpt2(*, samples: bool) -> Callable[[], object]:
    from transformers import GPT2Config, GPT2LMHeadModel, logging

    logging.set_verbosity_error()  # its checks of the prompt read flags too
    model = GPT2LMHeadModel(GPT2Config(n_embd=128, n_head=2)).cuda().eval()
    tokens = iter(())

    def goes_on(is_finished: object, *_: object, **__: object) -> bool:
        """The stand-in computes no flag by which `generate` could end. It is read all the same."""
        bool(is_finished)
        return next(tokens, None) is not None

    def generate() -> object:
        nonlocal tokens
        prompt, tokens = torch.randint(1000, (ROWS, PROMPT)).cuda(), iter(range(STEPS))
        options = {"max_new_tokens": STEPS, "do_sample": samples, "pad_token_id": 0}
        text = model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
        assert text.shape[1] == PROMPT + STEPS
        return text.cpu()

    model._has_unfinished_sequences = goes_on
    return generate


def diffusion() -> Callable[[], object]:
    from diffusers import DDPMScheduler, UNet2DModel

    model, scheduler = UNet2DModel(block_out_channels=(32, 64, 64, 128)).cuda().eval(), DDPMScheduler()
    scheduler.set_timesteps(STEPS)

    @torch.no_grad()
    def denoise() -> object:
        images = torch.randn(ROWS, 3, 32, 32, device="cuda")
        for level in scheduler.timesteps:
            images = scheduler.step(model(images, level).sample, level, images).prev_sample
        return images.cpu()

    return denoise


CASES = {"greedy": lambda: gpt2(samples=False), "sampled": lambda: gpt2(samples=True), "diffusion": diffusion}


def take_turns(case: str) -> None:
    """For each line that is read, make some calls. Print the least milliseconds a step, and the work's shares."""
    call = CASES[case]()
    for _ in sys.stdin:
        before, times = abreast.explain(), []
        for _ in range(_CALLS_IN_TURN):
            start = time.perf_counter()
            call()
            times.append(1000 * (time.perf_counter() - start) / STEPS)
        report = abreast.explain(since=before)
        print(json.dumps([min(times), report.split_share, report.replayed_share]), flush=True)


def print_row(case: str, options: argparse.Namespace) -> None:
    environment = os.environ if options.card else stand_in.environment(cards=options.n)

    def start(*launcher: str) -> subprocess.Popen[str]:
        command = [sys.executable, *launcher, __file__, "--contend", case]
        return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def turn_of(contender: subprocess.Popen[str]) -> list[float]:
        print(file=contender.stdin, flush=True)
        return json.loads(contender.stdout.readline())

    theirs, ours = [], []
    with start() as plain, start("-m", "abreast", "run", f"-n={options.n}") as split:
        while sum(ours) * STEPS * _CALLS_IN_TURN < 1000 * options.seconds or len(ours) < 2 * _TURNS_COUNTED:
            theirs.append(turn_of(plain)[0])
            milliseconds, split_share, replayed_share = turn_of(split)
            ours.append(milliseconds)
    ratios = [own / other for own, other in zip(ours, theirs, strict=True)]
    early, late = map(statistics.median, (ratios[:_TURNS_COUNTED], ratios[-_TURNS_COUNTED:]))
    cells = f"{statistics.median(theirs):.1f} | {early:.2f} | {late:.2f} | {split_share:.0%} | {replayed_share:.0%}"
    print(f"| {case} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"any of {', '.join(CASES)}")
    parser.add_argument("-n", type=int, default=2, help="ranks (default: 2)")
    parser.add_argument("--seconds", type=float, default=60, help="for which abreast samples (default: 60)")
    parser.add_argument("--card", action="store_true")
    parser.add_argument("--contend", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.contend:
        return take_turns(*options.cases)
    print("| | Plain, ms a step | At first | At the end | Split | Replayed |\n" + "|---" * 6 + "|")
    for case in options.cases:
        print_row(case, options)


if __name__ == "__main__":
    main()
