"""abreast beside DDP on all visible cards, if there are several. Then its overhead on one, beside the plain step.

The contenders stay alive together, so a card needs the memory for two: about 40 GiB for the default workloads.
"""

import torch
from race import Track, parser_for, report

if __name__ == "__main__":
    parser = parser_for(__doc__, ["ddpm", "resnet", "transformer"], ["ddp", "abreast"])
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16", help="bf16, the default, is autocast")
    options = parser.parse_args()
    cards = torch.cuda.device_count()
    if not cards:
        raise SystemExit("No CUDA card is visible. benchmarks/speed.py runs on the CPU.")
    for count, names in {cards: options.contenders, 1: ["one", "one-part"]}.items():
        print(f"{count} × {torch.cuda.get_device_name()}, {options.precision}, torch {torch.__version__}\n")
        report(names, options.workloads, Track("cuda", options.precision, count), options.rounds)
