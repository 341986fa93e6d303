"""The host's time for sampling, beside plain Python, on the stand-in for CUDA. It needs a CUDA build of torch.

Each contender is a process that samples again and again for some seconds, since replay has to earn its cost first. A
figure is the least of its first calls, and then of its last. With --card it runs on real cards.
"""

import argparse
import json
import os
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
_CALLS_COUNTED = 7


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


def time_calls(case: str, seconds: float) -> None:
    """Print the milliseconds of a step, early and late, and what the last call split and replayed."""
    call, times = CASES[case](), []
    call()
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or len(times) < 2 * _CALLS_COUNTED:
        before, start = abreast.explain(), time.perf_counter()
        call()
        times.append(1000 * (time.perf_counter() - start) / STEPS)
    report = abreast.explain(since=before)
    early, late = map(min, (times[:_CALLS_COUNTED], times[-_CALLS_COUNTED:]))
    print(json.dumps({"early": early, "late": late, "split": report.split_share, "replayed": report.replayed_share}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"any of {', '.join(CASES)}")
    parser.add_argument("-n", type=int, default=2, help="ranks (default: 2)")
    parser.add_argument("--seconds", type=float, default=60, help="for which abreast samples (default: 60)")
    parser.add_argument("--card", action="store_true")
    parser.add_argument("--contend", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.contend:
        return time_calls(*options.cases, options.seconds)
    environment = os.environ if options.card else stand_in.environment(cards=options.n)

    def contender(case: str, seconds: float, *launcher: str) -> dict[str, float]:
        command = [sys.executable, *launcher, __file__, "--contend", f"--seconds={seconds}", case]
        return json.loads(subprocess.check_output(command, env=environment))

    print("| | Plain, ms a step | At first | Once settled | Split | Replayed |\n" + "|---" * 6 + "|")
    for case in options.cases:
        before, ours = contender(case, 0), contender(case, options.seconds, "-m", "abreast", "run", f"-n={options.n}")
        early, late = ours["early"] / before["late"], ours["late"] / (plain := contender(case, 0)["late"])
        print(f"| {case} | {plain:.1f} | {early:.2f} | {late:.2f} | {ours['split']:.0%} | {ours['replayed']:.0%} |")


if __name__ == "__main__":
    main()
