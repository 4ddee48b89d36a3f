"""Random-weight checkpoints of each backbone type, in the format that transformers saves."""

import json
import re
import string

import safetensors.torch
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import (
    DetrConfig,
    DetrForObjectDetection,
    Dinov2Config,
    Dinov2Model,
    ResNetConfig,
    VideoMAEConfig,
    VideoMAEForVideoClassification,
    XCLIPConfig,
    XCLIPModel,
)

from dev_support.synthetic import FRAME_SIZE

_LAYER_CONFIG = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
_VISION_CONFIG = {"num_hidden_layers": 5, "image_size": FRAME_SIZE, "patch_size": 16}
# These convert transformers' tensor names to those of facebook/detr-resnet-50, which has timm's ResNet.
_DETR_RENAMINGS = (
    (r"backbone\.(conv_encoder\.)?model\.", "backbone.conv_encoder.model."),
    (r"embedder\.embedder\.convolution", "conv1"),
    (r"embedder\.embedder\.normalization", "bn1"),
    (r"encoder\.stages\.(\d)\.layers", lambda match: f"layer{int(match[1]) + 1}"),
    (r"layer\.(\d)\.convolution", lambda match: f"conv{int(match[1]) + 1}"),
    (r"layer\.(\d)\.normalization", lambda match: f"bn{int(match[1]) + 1}"),
    (r"shortcut\.convolution", "downsample.0"),
    (r"shortcut\.normalization", "downsample.1"),
    (r"\.o_proj", ".out_proj"),
    (r"mlp\.fc", "fc"),
)


def write_xclip(directory, **vision_overrides):
    """Write a tiny X-CLIP checkpoint, and return `directory`."""
    integration_config = {"mit_hidden_size": 16, "mit_intermediate_size": 32, "mit_num_attention_heads": 2}
    config = XCLIPConfig(
        text_config=_write_clip_processor_files(directory),
        vision_config=_LAYER_CONFIG | integration_config | _VISION_CONFIG | vision_overrides,
        projection_dim=16,
        prompt_num_attention_heads=2,
    )
    return _write_random_model(XCLIPModel, config, directory)


def write_xclip_b32(directory):
    """Write an X-CLIP whose vision tower has transformers' default shape (B/32) and initialisation."""
    torch.manual_seed(0)
    XCLIPModel(XCLIPConfig(text_config=_write_clip_processor_files(directory))).save_pretrained(directory)


def write_videomae(directory, **config_overrides):
    """Write a tiny VideoMAE checkpoint, and return `directory`."""
    config = VideoMAEConfig(**_LAYER_CONFIG | _VISION_CONFIG | config_overrides)
    return _write_random_model(VideoMAEForVideoClassification, config, directory)


def write_dinov2(directory):
    """Write a tiny DINOv2 checkpoint, and return `directory`."""
    config = Dinov2Config(hidden_size=32, num_attention_heads=2, **_VISION_CONFIG)
    return _write_random_model(Dinov2Model, config, directory)


def write_detr(directory):
    """Write a tiny DETR checkpoint whose class 1 is `person`, and return transformers' model of it."""
    resnet_config = ResNetConfig(
        embedding_size=8, hidden_sizes=[16, 24, 32, 40], depths=[1, 2, 1, 1], out_features=["stage4"]
    )
    sizes = {"layers": 2, "ffn_dim": 24, "attention_heads": 2}
    config = DetrConfig(
        backbone_config=resnet_config,
        d_model=16,
        num_queries=6,
        id2label={0: "robot", 1: "person", 2: "box"},
        **{f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()},
    )
    torch.manual_seed(0)
    model = DetrForObjectDetection(config).eval()
    weights = {}
    for name, tensor in model.state_dict().items():
        if "query_position" in name:
            # With smaller values, all queries give almost the same output.
            tensor.normal_(0, 2)
        elif tensor.ndim > 1:
            tensor.normal_(0, 1.3 * tensor[0].numel() ** -0.5)
        else:
            tensor += 0.1 * torch.randn_like(tensor)
        for pattern, replacement in _DETR_RENAMINGS:
            name = re.sub(pattern, replacement, name)
        weights[name] = tensor
    config.save_pretrained(directory)
    safetensors.torch.save_file(weights, directory / "model.safetensors")
    return model


def _write_clip_processor_files(directory):
    """Write a character tokenizer and a preprocessor config, and return a text config that fits them."""
    vocabulary = {token: index for index, token in enumerate(["<unk>", *string.ascii_lowercase, "<end>"])}
    end_id = vocabulary["<end>"]
    tokenizer = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("$A <end>", special_tokens=[("<end>", end_id)])
    tokenizer.save(str(directory / "tokenizer.json"))
    normalization = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
    (directory / "preprocessor_config.json").write_text(json.dumps(normalization))
    return {**_LAYER_CONFIG, "num_hidden_layers": 1, "vocab_size": len(vocabulary), "eos_token_id": end_id}


def _write_random_model(model_class, config, directory):
    """Save a `model_class` with seeded random weights, and return `directory`."""
    torch.manual_seed(0)
    model = model_class(config)
    for name, parameter in model.named_parameters():
        if "norm" not in name and parameter.ndim:
            parameter.data.normal_(0, 0.15)
    for name, parameter in model.named_parameters():
        if "norm" in name and model_class is not XCLIPModel:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(directory)
    return directory
