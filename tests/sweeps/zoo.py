"""Model architectures at toy sizes, with random weights and random batches. Nothing is downloaded.

Each entry builds a `Workload`. The sizes are cut down, and the other settings, dropout included, are the defaults.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

BATCH, LENGTH, VOCABULARY, CLASSES = 4, 12, 96, 10


class Workload(NamedTuple):
    model: nn.Module
    batch: Callable[[], dict]
    loss: Callable[[nn.Module, dict], torch.Tensor]


def _ids(*shape, high=VOCABULARY):
    return torch.randint(3, high, shape)


def _text(labels="tokens"):
    ids, mask = _ids(BATCH, LENGTH), torch.ones(BATCH, LENGTH, dtype=torch.int64)
    mask[0, -3:] = 0
    targets = {
        "tokens": ids.masked_fill(mask == 0, -100),
        "classes": torch.randint(2, (BATCH,)),
        "target": _ids(BATCH, 7),
    }
    return {"input_ids": ids, "attention_mask": mask, "labels": targets[labels]}


def _images(size=32):
    return {"pixel_values": torch.randn(BATCH, 3, size, size), "labels": torch.randint(2, (BATCH,))}


def _captions():
    return {"input_ids": _ids(BATCH, LENGTH), "pixel_values": torch.randn(BATCH, 3, 32, 32), "return_loss": True}


def _spectrograms():
    return {"input_features": torch.randn(BATCH, 8, 32), "labels": _ids(BATCH, 7)}


def _waves(labels):
    return {"input_values": torch.randn(BATCH, 400), "labels": _ids(BATCH, *labels, high=8)}


_SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_TEXT = _SMALL | _TOKENS
_DECODER = _TEXT | {"num_key_value_heads": 2, "head_dim": 8}
_EXPERTS = _DECODER | {"num_experts_per_tok": 2, "output_router_logits": True}
_SIZES = {"layers": 1, "attention_heads": 4, "ffn_dim": 64}
_TWO_SIDED = _TOKENS | {"d_model": 32, "decoder_start_token_id": 1}
_TWO_SIDED |= {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in _SIZES.items()}
_T5 = _TOKENS | {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 4, "decoder_start_token_id": 0}
_PATCHES = _SMALL | {"image_size": 32, "patch_size": 8}
_SPEECH = _TEXT | {"conv_dim": (16, 16), "conv_stride": (5, 2), "conv_kernel": (10, 3), "num_conv_pos_embeddings": 8}
_SPEECH |= {"num_conv_pos_embedding_groups": 2, "layerdrop": 0.0, "num_labels": 8, "classifier_proj_size": 16}
_STAGES = {"hidden_sizes": [16, 32], "depths": [1, 1]}
_classes, _pairs = partial(_text, "classes"), partial(_text, "target")

_HUGGING_FACE = {
    "BertForMaskedLM": (_TEXT, _text),
    "RobertaForSequenceClassification": (_TEXT, _classes),
    "DistilBertForMaskedLM": (_TOKENS | {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 64}, _text),
    "AlbertForMaskedLM": (_TEXT | {"embedding_size": 16}, _text),
    "ElectraForMaskedLM": (_TEXT | {"embedding_size": 16}, _text),
    "DebertaV2ForMaskedLM": (
        _TEXT | {"relative_attention": True, "pos_att_type": ["c2p", "p2c"], "position_buckets": 8},
        _text,
    ),
    "MPNetForMaskedLM": (_TEXT, _text),
    "ModernBertForMaskedLM": (_TEXT | {"cls_token_id": 1, "sep_token_id": 2, "local_attention": 8}, _text),
    "ConvBertForMaskedLM": (_TEXT | {"embedding_size": 32}, _text),
    "RoFormerForMaskedLM": (_TEXT, _text),
    "XLNetLMHeadModel": (_TOKENS | {"d_model": 32, "n_layer": 2, "n_head": 4, "d_inner": 64}, _text),
    "GPT2LMHeadModel": (_TOKENS | {"n_embd": 32, "n_layer": 2, "n_head": 4}, _text),
    "GPTNeoXForCausalLM": (_TEXT, _text),
    "GPTJForCausalLM": (_TOKENS | {"n_embd": 32, "n_layer": 2, "n_head": 4, "rotary_dim": 4}, _text),
    "OPTForCausalLM": (_TEXT | {"ffn_dim": 64, "word_embed_proj_dim": 32}, _text),
    "BloomForCausalLM": (_TOKENS | {"hidden_size": 32, "n_layer": 2, "n_head": 4}, _text),
    "FalconForCausalLM": (_TEXT, _text),
    "LlamaForCausalLM": (_DECODER, _text),
    "MistralForCausalLM": (_DECODER | {"sliding_window": 8}, _text),
    "Qwen3ForCausalLM": (_DECODER, _text),
    "Gemma2ForCausalLM": (_DECODER, _text),
    "Phi3ForCausalLM": (_TEXT, _text),
    "Olmo2ForCausalLM": (_DECODER, _text),
    "MambaForCausalLM": (_TOKENS | {"hidden_size": 16, "num_hidden_layers": 1, "state_size": 4}, _text),
    "MixtralForCausalLM": (_EXPERTS | {"num_local_experts": 4}, _text),
    "Qwen3MoeForCausalLM": (_EXPERTS | {"num_experts": 4, "moe_intermediate_size": 16}, _text),
    "T5ForConditionalGeneration": (_T5, _pairs),
    "BartForConditionalGeneration": (_TWO_SIDED, _pairs),
    "MarianMTModel": (_TWO_SIDED, _pairs),
    "WhisperForConditionalGeneration": (_TWO_SIDED | {"num_mel_bins": 8, "max_source_positions": 16}, _spectrograms),
    "Wav2Vec2ForCTC": (_SPEECH, partial(_waves, (5,))),
    "HubertForSequenceClassification": (_SPEECH | {"apply_spec_augment": False}, partial(_waves, ())),
    "ViTForImageClassification": (_PATCHES, _images),
    "SwinForImageClassification": (
        {"image_size": 32, "embed_dim": 16, "depths": [2, 1], "num_heads": [2, 4], "window_size": 4},
        _images,
    ),
    "ConvNextV2ForImageClassification": (_STAGES | {"num_stages": 2}, _images),
    "ResNetForImageClassification": (_STAGES | {"embedding_size": 8}, _images),
    "CLIPModel": ({"text_config": _TEXT, "vision_config": _PATCHES, "projection_dim": 16}, _captions),
}

_ONE_EACH = (1, 1, 1, 1)
_NARROW = (16, 16, 32, 32)
_VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 2}

# The name of a model or its class, the size of an image, and what makes the model small.
_TIMM = {
    "resnet18": (64, {"layers": _ONE_EACH, "channels": _NARROW}),
    "seresnext26d_32x4d": (64, {"layers": _ONE_EACH, "channels": _NARROW, "cardinality": 2, "base_width": 32}),
    "resnest14d": (64, {"channels": _NARROW}),
    "res2net50_26w_4s": (64, {"layers": _ONE_EACH, "channels": _NARROW}),
    "resnetv2_50d_gn": (64, {"layers": (1, 1), "channels": (128, 128)}),
    "densenet121": (32, {"growth_rate": 8, "block_config": (2, 2)}),
    "test_efficientnet": (64, {"drop_path_rate": 0.2}),
    "mobilenetv3_small_050": (64, {}),
    "test_nfnet": (64, {}),
    "test_byobnet": (64, {}),
    "convnext_atto": (64, {"depths": _ONE_EACH, "dims": _NARROW, "drop_path_rate": 0.2}),
    "inception_next_atto": (64, {"depths": _ONE_EACH, "dims": _NARROW}),
    "MetaFormer": (64, {"depths": _ONE_EACH, "dims": _NARROW}),
    "ConvMixer": (28, {"dim": 16, "depth": 2}),
    "test_mambaout": (64, {}),
    "FocalNet": (32, {"depths": (1, 1), "embed_dim": 16}),
    "vit_tiny_patch16_224": (32, _VIT),
    "deit3_small_patch16_224": (32, _VIT),
    "beit_base_patch16_224": (32, _VIT),
    "eva02_tiny_patch14_224": (32, _VIT),
    "cait_xxs24_224": (32, _VIT),
    "xcit_nano_12_p16_224": (32, _VIT),
    "swinv2_tiny_window8_256": (
        32,
        {"img_size": 32, "embed_dim": 16, "depths": (2, 1), "num_heads": (2, 4), "window_size": 4},
    ),
    "pvt_v2_b0": (64, {"depths": _ONE_EACH, "embed_dims": _NARROW, "num_heads": (1, 1, 2, 2)}),
    "MlpMixer": (32, {"img_size": 32, "patch_size": 8, "embed_dim": 32, "num_blocks": 2}),
}


def _hugging_face(name):
    import transformers

    settings, batch = _HUGGING_FACE[name]
    kind = getattr(transformers, name)
    return Workload(kind(kind.config_class(**settings)), batch, lambda model, batch: model(**batch).loss)


def _timm(name):
    import timm

    size, settings = _TIMM[name]

    def loss(model, batch):
        return functional.cross_entropy(model(batch["pixel_values"]), batch["labels"], label_smoothing=0.1)

    build = partial(timm.create_model, name) if timm.is_model(name) else getattr(timm.models, name)
    return Workload(build(num_classes=CLASSES, **settings), partial(_images, size), loss)


def _recurrent(kind, **options):
    layers = {"embed": nn.Embedding(VOCABULARY, 16), "core": kind(16, 16, 2, batch_first=True, dropout=0.1, **options)}
    model = nn.ModuleDict(layers | {"head": nn.LazyLinear(VOCABULARY)})

    def loss(model, batch):
        scores = model.head(model.core(model.embed(batch["input_ids"]))[0])
        return functional.cross_entropy(scores.transpose(1, 2), batch["labels"])

    loss(model, _text())
    return Workload(model, _text, loss)


def _gan(penalty):
    """Both players' losses in one backward. With `penalty`, the critic's gradient is differentiated again."""
    maker = nn.Sequential(
        *(nn.ConvTranspose2d(8, 16, 4), nn.BatchNorm2d(16), nn.ReLU(inplace=True), nn.Upsample(scale_factor=2)),
        *(nn.ReflectionPad2d(1), nn.Conv2d(16, 12, 3), nn.PixelShuffle(2), nn.Tanh()),
    )
    critic = nn.Sequential(
        *(nn.utils.parametrizations.spectral_norm(nn.Conv2d(3, 8, 4, 2, 1)), nn.LeakyReLU(0.2), nn.AvgPool2d(2)),
        *(nn.Conv2d(8, 8, 3, padding=1), nn.InstanceNorm2d(8, affine=True), nn.LeakyReLU(0.2), nn.Conv2d(8, 1, 4)),
    )

    def loss(model, batch):
        real, fake = batch["real"].detach().requires_grad_(penalty), model.maker(batch["noise"])
        scores = [model.critic(images) for images in (real, fake.detach(), fake)]
        wanted = torch.ones_like(scores[0]), torch.zeros_like(scores[0]), torch.ones_like(scores[0])
        total = sum(map(functional.binary_cross_entropy_with_logits, scores, wanted))
        if penalty:
            (slope,) = torch.autograd.grad(scores[0].sum(), real, create_graph=True)
            total = total + (slope.flatten(1).norm(dim=1) - 1).square().mean()
        return total

    def batch():
        """In a small one, bfloat16's error is mostly the luck of the few activations at a LeakyReLU's corner."""
        return {"real": torch.randn(128, 3, 16, 16), "noise": torch.randn(128, 8, 1, 1)}

    return Workload(nn.ModuleDict({"maker": maker, "critic": critic}), batch, loss)


class _GraphConvolution(nn.Linear):
    def forward(self, x, sources, targets):
        degrees = torch.ones_like(x[:, 0]).index_add_(0, targets, torch.ones_like(targets, dtype=x.dtype))
        x = super().forward(x) * degrees.rsqrt()[:, None]
        return x.index_add(0, targets, x[sources]) * degrees.rsqrt()[:, None]


class _GraphAttention(nn.Linear):
    def forward(self, x, sources, targets):
        x = super().forward(x)
        scores = functional.leaky_relu((x[sources] * x[targets]).mean(1), 0.2)
        peaks = scores.new_zeros(len(x)).scatter_reduce(0, targets, scores.detach(), "amax", include_self=False)
        weights = (scores - peaks[targets]).exp()
        weights = weights / weights.new_zeros(len(x)).scatter_add(0, targets, weights)[targets]
        return x.scatter_add(0, targets[:, None].expand(-1, x.shape[1]), x[sources] * weights[:, None])


def _graph_network(layer):
    def loss(model, batch):
        hidden = functional.dropout(functional.elu(model[0](batch["nodes"], *batch["edges"])), 0.2)
        return functional.cross_entropy(model[1](hidden, *batch["edges"]), batch["labels"])

    def batch():
        return {
            "nodes": torch.randn(40, 8),
            "edges": torch.randint(40, (2, 150)),
            "labels": torch.randint(CLASSES, (40,)),
        }

    return Workload(nn.ModuleList([layer(8, 16), layer(16, CLASSES)]), batch, loss)


def _routed_experts():
    """Each expert takes the rows that chose it, so the sizes depend on the data."""
    experts = nn.ModuleList(nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16)) for _ in range(2))

    def loss(model, batch):
        x = batch["x"]
        gates, choices = model.router(x).softmax(-1).max(-1)
        mixed = torch.zeros_like(x)
        for number, expert in enumerate(model.experts):
            (rows,) = torch.where(choices == number)
            mixed = mixed.index_add(0, rows, (expert(x[rows]) * gates[rows, None]).to(x.dtype))
        return functional.mse_loss(mixed, x)

    return Workload(
        nn.ModuleDict({"router": nn.Linear(16, 2), "experts": experts}), lambda: {"x": torch.randn(24, 16)}, loss
    )


WORKLOADS = {
    **{f"transformers/{name}": partial(_hugging_face, name) for name in _HUGGING_FACE},
    **{f"timm/{name}": partial(_timm, name) for name in _TIMM},
    "torch/lstm": partial(_recurrent, nn.LSTM, bidirectional=True),
    "torch/gru": partial(_recurrent, nn.GRU),
    "torch/gan": partial(_gan, penalty=False),
    "torch/gan_with_gradient_penalty": partial(_gan, penalty=True),
    "torch/graph_convolution": partial(_graph_network, _GraphConvolution),
    "torch/graph_attention": partial(_graph_network, _GraphAttention),
    "torch/routed_experts": _routed_experts,
}
