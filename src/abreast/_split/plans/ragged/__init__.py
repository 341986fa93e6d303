"""Batches whose examples differ in length. Each device needs lengths and offsets of its own, which no rule can give."""

from collections.abc import Callable
from typing import Any

from abreast._ops.operators import aten
from abreast._ops.rules.notation import Table, named
from abreast._split.plans.ragged import bags, ctc, packed
from abreast._split.plans.samples.planning import Way

WAYS: Table[Way] = Table()
WAYS.add(named("_embedding_bag _embedding_bag_forward_only"), bags.forward)
WAYS |= {aten._embedding_bag_backward: bags.backward, aten._embedding_bag_per_sample_weights_backward: bags.of_weights}
WAYS |= {aten._ctc_loss.default: ctc.forward, aten._ctc_loss_backward.default: ctc.backward}
WAYS.add(named("_use_cudnn_ctc_loss _use_miopen_ctc_loss"), ctc.uses_cudnn)
WAYS |= {aten._cudnn_rnn: packed.forward, aten._cudnn_rnn_backward: packed.backward}


def ragged_handlers() -> dict[Any, Callable[..., Any]]:
    """For what torch spells in other operators, above autograd."""
    return packed.packing() | ctc.listing_lengths()
