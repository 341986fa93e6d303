"""Replay: a module's call that repeats is recorded as a program for each device, and then runs without its Python.

1. Dynamo proves that the call is one pure graph, and guards that (`_torch/tracing.py`).
2. The real Python runs once more, and a fingerprint is taken of its operators (`fingerprint.py`).
3. The graph and its backward run once through the ordinary plans, and each device notes its own operators and
   collectives (`recording.py`, `recorder.py`). The graph must have the same fingerprint.
4. Each device's notes are its program (`program.py`), and on a card a CUDA graph each way (`graphs.py`). Both must give
   the values of step 3.
5. From then on the call is one instruction each way, and one node to autograd (`replayed_call.py`).
"""
