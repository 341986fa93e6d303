"""Compilers, DataLoader workers and kernels whose bits vary, on real ranks."""

import json

import pytest
from support import run_script

SCRIPT = """
    import json, torch, abreast
    from abreast._split.session import Session

    class Noisy(torch.utils.data.Dataset):
        features = torch.nn.Linear(4, 4).requires_grad_(False)

        def __len__(self):
            return 10

        def __getitem__(self, index):
            return self.features(torch.randn(3, 4)).mean(0)

    if __name__ == "__main__":
        devices, facts = Session.current.devices, {}
        model, x = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.GELU()), torch.randn(6, 4)
        facts["compiled"] = torch.equal(torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x))
        facts["share"] = abreast.explain().split_share

        from torch.nn.attention.flex_attention import flex_attention

        heads = model(x).detach().view(6, 1, 2, 4)
        fused = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads)
        results = [flex_attention(each, each, each) for each in (heads, abreast.whole(heads))]
        facts["flex"] = [torch.allclose(result, fused, atol=1e-5) for result in results]

        loader = torch.utils.data.DataLoader(Noisy(), 5, shuffle=True, num_workers=1)
        batches = devices.exchange([(batch.tolist(), model(batch).sum().item()) for batch in loader])
        facts["batches"] = [len(batches[0]), batches[0] == batches[1]]

        own = torch.full([3], devices.rank + 0.5)
        devices.take_leads(own)
        facts["leads"] = devices.exchange(own.tolist())
        facts["meta"] = model(x).to("meta").cumsum(0).sum().shape
        print(json.dumps(facts))
"""


@pytest.fixture(scope="module")
def facts(tmp_path_factory):
    done = run_script(tmp_path_factory.mktemp("machinery"), SCRIPT)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_model_with_another_compiler_is_exact_and_split(facts):
    assert (facts["compiled"], facts["share"]) == (True, 1)


def test_workers_give_every_rank_the_same_batches_and_split_nothing_themselves(facts):
    assert facts["batches"] == [2, True]


def test_every_rank_can_take_the_leads_bits(facts):
    assert facts["leads"] == [[0.5] * 3] * 2


def test_meta_tensors_need_no_collective(facts):
    assert facts["meta"] == []


def test_a_higher_order_operator_takes_split_and_plain_tensors(facts):
    assert facts["flex"] == [True, True]
