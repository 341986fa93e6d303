"""abreast beside DDP, Accelerate and Fabric on the CPU: two ranks, one thread each, the same global batch.

One ratio, quickly: python benchmarks/speed.py wide_mlp --contenders ddp,abreast
"""

import torch
from race import TITLES, Track, parser_for, report
from workloads import WORKLOADS

if __name__ == "__main__":
    # The example is a diffusion model already, so the DDPM is left to the cards.
    workloads = [*(name for name in WORKLOADS if name != "ddpm"), "transformer+compile"]
    options = parser_for(__doc__, workloads, [name for name in TITLES if name != "one-part"]).parse_args()
    print(f"2 ranks on the CPU, torch {torch.__version__}\n")
    report(options.contenders, options.workloads, Track("cpu", "fp32", 2), options.rounds)
