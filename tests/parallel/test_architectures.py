"""transformers' and diffusers' models under npu_dp: exact, and shared evenly.

`pytest -m release -s` on this file prints each architecture's outcome, and the tally.
"""

import logging

import pytest
import torch
from torch import nn

from tests.parallel import architectures
from tests.parallel.architectures import MOST_FLOPS, MOST_GATHERED, TOLERANCE
from tests.parallel.support import DEVICES, FIRST
from tests.support import architectures as tiny
from tests.support.architectures.inputs import text
from tests.support.versions import is_older

pytestmark = pytest.mark.skipif(
    is_older("transformers", "5.27") or is_older("torch", "2.9"),
    reason="it lacks these models, or a grouped product",
)


@pytest.mark.release
@pytest.mark.no_device
@pytest.mark.timeout(3600)
def test_nearly_all_architectures_share_evenly_and_none_is_wrong(tmp_path, caplog):
    caplog.set_level(logging.CRITICAL, "transformers")
    outcomes = architectures.sweep(tiny.names(), tmp_path / "outcomes.jsonl")
    print(architectures.tally(outcomes))
    built = [outcome for outcome in outcomes if outcome.verdict != "unbuilt"]
    uneven = [str(outcome) for outcome in built if outcome.verdict == "uneven"]
    assert [str(outcome) for outcome in built if outcome.verdict == "wrong"] == []
    assert len(uneven) <= 0.03 * len(built), "\n".join(uneven)
    # A fault in building the models, or in comparing them, must not pass for success.
    assert sum(outcome.is_compared for outcome in built) >= 400
    assert sum(tiny.task_of(outcome.name) == "vlm" for outcome in built) >= 95


@pytest.mark.full
@pytest.mark.one_lane
@pytest.mark.parametrize(
    "name",
    [
        pytest.param("bert", id="attention with dropout"),
        pytest.param("qwen2_5_vl", id="patches in windows"),
        pytest.param("mistral3", id="all images in one sequence"),
    ],
)
def test_an_architecture(name):
    outcome = architectures.examine(name)
    assert (outcome.verdict, outcome.is_compared) == ("even", True), outcome


@pytest.mark.full
@pytest.mark.one_lane
def test_images_of_several_sizes_may_lie_across_devices():
    model = tiny.build("qwen2_vl")
    grids = torch.tensor([[1, 4, 6], [1, 2, 2], [1, 6, 6], [1, 2, 4], [1, 4, 4]])
    batch = text()
    for sample, patches in zip([0, 1, 3, 6, 7], grids.prod(1), strict=True):  # Some have none.
        batch["input_ids"][sample, 1 : 1 + patches // 4] = model.config.image_token_id
    batch["mm_token_type_ids"] = (batch["input_ids"] == model.config.image_token_id).long()
    batch |= {"pixel_values": torch.randn(88, 1176), "image_grid_thw": grids}
    busiest, gathered = compare_and_measure(model, batch)
    assert busiest <= MOST_FLOPS
    assert gathered <= MOST_GATHERED


def compare_and_measure(model, batch=None, **options):
    """Compare a step with the CPU's. Return the busiest device's share, and the share gathered."""
    batch = batch or text() | {"use_cache": False}
    found = architectures.step(model, batch, FIRST, device_ids=DEVICES, **options)
    assert architectures.error(found, architectures.step(model, batch, "cpu")) <= TOLERANCE / 2
    busiest, gathers = architectures.measure(model, batch)
    return busiest, sum(gathers.values())


def assert_exact_and_even(model, **options):
    busiest, gathered = compare_and_measure(model, **options)
    assert busiest <= MOST_FLOPS
    assert gathered <= MOST_GATHERED


def mixtral():
    return tiny.build("mixtral", num_hidden_layers=1)


@pytest.mark.smoke
def test_each_device_runs_the_experts_on_its_own_tokens():
    assert_exact_and_even(mixtral(), verify=True)


@pytest.mark.full
@pytest.mark.one_lane
@pytest.mark.parametrize("reentrant", [False, True])
def test_experts_can_be_recomputed(reentrant):
    model = mixtral()
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    assert_exact_and_even(model)


@pytest.mark.full
@pytest.mark.one_lane
def test_lora_on_the_experts_weights():
    import peft

    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=2, target_parameters=targets, init_lora_weights=False)
    busiest, gathered = compare_and_measure(peft.get_peft_model(mixtral(), config))
    assert busiest <= MOST_FLOPS
    # The devices also share the merging of the weights, of which each then gets a whole copy.
    assert gathered <= 2 * MOST_GATHERED


class Centred(nn.Module):
    def forward(self, x):
        return torch.tanh(x - x.mean(0))


@pytest.mark.one_lane
@pytest.mark.parametrize("change", ["activation", "hook"])
def test_experts_whose_tokens_may_meet_are_exact_and_still_share_their_products(change):
    model = mixtral()
    experts = model.model.layers[0].mlp.experts
    if change == "hook":
        experts.act_fn.register_forward_hook(lambda _, __, output: Centred()(output))
    else:
        experts.act_fn = Centred()
    busiest, gathered = compare_and_measure(model)
    assert busiest <= MOST_FLOPS
    assert gathered > 0
