"""One device, hand-written DDP and abreast on the CPU: two ranks, one thread each, the same global batch."""

import torch
from race import parse_options, report

if __name__ == "__main__":
    options = parse_options(__doc__)
    print(f"2 ranks on the CPU, torch {torch.__version__}\n")
    report(["one device", "DDP", "abreast"], "cpu", 2, options)
