"""An ordinary script that trains a Llama of 7 billion parameters from its config, for `plan_speed.py` to plan."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

BATCH, LENGTH = 4, 2048

config = LlamaConfig()  # its defaults are the 7B model's
model = LlamaForCausalLM(config).to("cuda", torch.bfloat16)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
for step in range(1000):
    tokens = torch.randint(config.vocab_size, (BATCH, LENGTH), device="cuda")
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.3f}")
