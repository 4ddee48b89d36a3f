"""aimNet's equations and its concept detector."""

import torch
from torch import nn

from cefhri.grounding.nn.aimnet import ATTENTION_GAIN, FEED_FORWARD_GAIN, ConceptDetector, SharedModules
from cefhri.grounding.schema import AimNetConfig


def run_reference_block(block, x, context):
    """Compute `block(x, context)` with PyTorch's MultiheadAttention."""
    attention = nn.MultiheadAttention(32, 8, batch_first=True)
    attention.in_proj_weight.data = torch.cat([block.query.weight, block.key.weight, block.value.weight])
    attention.in_proj_bias.data = torch.cat([block.query.bias, block.key.bias, block.value.bias])
    attention.out_proj = block.out
    x = x + ATTENTION_GAIN * attention(block.norm1(x), block.norm1(context), block.norm1(context))[0]
    assert block.fc1.out_features == 2048
    return x + FEED_FORWARD_GAIN * block.fc2(block.fc1(block.norm2(x)).relu())


def test_shared_modules_compute_equations_1_to_4():
    torch.manual_seed(0)
    shared = SharedModules(AimNetConfig(width=32), patch_width=8).eval()
    visual, textual = torch.randn(2, 3, 36, 32)
    aligned = [
        run_reference_block(shared.aligning[0], visual, textual),
        run_reference_block(shared.aligning[1], textual, visual),
    ]
    expected = [
        run_reference_block(block, x, x) for block, x in zip(shared.integrating, aligned, strict=True)
    ]
    torch.testing.assert_close(list(shared(visual, textual)), expected)


def test_concept_probability_is_the_noisy_or_of_the_patches():
    torch.manual_seed(0)
    detector = ConceptDetector(5)
    detector.initialize_bias(torch.full((5,), 0.2))
    patches = torch.randn(2, 36, 8)
    embeddings = torch.randn(5, 8) / 3
    is_present = torch.rand(2, 5) < 0.5
    evidence = detector(patches, embeddings)

    probabilities = 1 - (1 - torch.sigmoid(patches @ embeddings.T + detector.bias)).prod(dim=1)
    torch.testing.assert_close(detector.compute_probabilities(evidence), probabilities)
    expected_loss = nn.functional.binary_cross_entropy(probabilities, is_present.float(), reduction="sum") / 2
    torch.testing.assert_close(detector.compute_loss(evidence, is_present), expected_loss)
