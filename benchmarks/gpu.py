"""One card, hand-written DDP and abreast on all visible cards. With a single card: abreast's overhead on it."""

import torch
from race import parse_options, report

if __name__ == "__main__":
    options = parse_options(__doc__)
    cards = torch.cuda.device_count()
    if not cards:
        raise SystemExit("No CUDA card is visible. benchmarks/speed.py runs on the CPU.")
    print(f"{cards} × {torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    report(["one device", "DDP", "abreast"] if cards > 1 else ["one device", "one part"], "cuda", cards, options)
