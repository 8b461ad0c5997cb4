"""Small models of transformers and timm, with random weights."""

import torch
import transformers
from torch.nn import functional

_TEXT_SIZES = {
    "vocab_size": 101, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 4, "head_dim": 8, "max_position_embeddings": 64, "pad_token_id": 0, "bos_token_id": 1,
    "eos_token_id": 2, "decoder_start_token_id": 0, "moe_intermediate_size": 16, "num_experts": 4, "rotary_dim": 4,
    "num_local_experts": 4, "num_experts_per_tok": 2, "ffn_dim": 48, "word_embed_proj_dim": 32, "embedding_size": 32,
    "encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "decoder_layers": 2, "decoder_attention_heads": 4, "d_ff": 48,
    "num_decoder_layers": 2, "hidden_dim": 48, "use_cache": False,
}  # fmt: skip
_CAUSAL = (
    "gpt2", "llama", "qwen2", "qwen3", "mistral", "mixtral", "qwen3_moe", "gemma", "gemma2", "gemma3_text", "phi",
    "phi3", "olmo", "olmo2", "gpt_neox", "gptj", "opt", "bloom", "stablelm", "starcoder2", "cohere", "granite",
    "nemotron", "mamba",
)  # fmt: skip
_MASKED = ("bert", "roberta", "albert", "electra", "distilbert", "deberta-v2", "mpnet", "convbert")
_TRANSLATING = ("t5", "bart")
_STAGES = {"depths": [1, 1], "num_labels": 10}
_VISION = {
    "bit": {**_STAGES, "hidden_sizes": [32, 64], "embedding_size": 16, "num_groups": 4},
    "convnextv2": {**_STAGES, "hidden_sizes": [8, 16], "num_stages": 2},
    "poolformer": {**_STAGES, "hidden_sizes": [8, 16], "num_encoder_blocks": 2},
    "resnet": {**_STAGES, "hidden_sizes": [16, 32], "embedding_size": 8},
    "swin": {**_STAGES, "embed_dim": 8, "num_heads": [1, 2], "window_size": 4, "image_size": 64},
}
TIMM = (
    "poolformerv2_s12", "poolformer_s12", "resnetv2_50x1_bit", "resnet50_gn", "resnet10t", "seresnet18", "regnety_002",
    "efficientnet_b0_gn", "tf_efficientnet_lite0", "mobilenetv2_050", "mobilenetv3_small_050", "ghostnet_050",
    "convnext_atto", "convnextv2_atto", "densenet121", "nf_resnet26", "repvgg_a0", "dla34", "resnest14d", "skresnet18",
    "edgenext_xx_small", "mobilevit_xxs", "mobilevitv2_050", "pvt_v2_b0", "xcit_nano_12_p16_224", "davit_tiny",
    "convformer_s18", "focalnet_tiny_srf", "resnetv2_50d_evos", "resnetv2_50d_frn",
)  # fmt: skip
TEXT_MODELS = (*_CAUSAL, *_MASKED, *_TRANSLATING)
IMAGE_MODELS = (*_VISION, *TIMM)


def _text_model(name):
    defaults = transformers.AutoConfig.for_model(name)
    sizes = {key: value for key, value in _TEXT_SIZES.items() if hasattr(defaults, key) or key.endswith("_id")}
    config = transformers.AutoConfig.for_model(name, **sizes)
    kind = "CausalLM" if name in _CAUSAL else "MaskedLM" if name in _MASKED else "Seq2SeqLM"
    options = {"experts_implementation": "eager"} if hasattr(config, "num_experts_per_tok") else {}
    return getattr(transformers, f"AutoModelFor{kind}").from_config(config, **options)


def build(name):
    """In training mode, but with no dropout, whose mask would differ between dtypes and layouts."""
    torch.manual_seed(0)
    if name in TEXT_MODELS:
        model = _text_model(name)
    elif name in _VISION:
        config = transformers.AutoConfig.for_model(name, **_VISION[name])
        model = transformers.AutoModelForImageClassification.from_config(config)
    else:
        import timm

        model = timm.create_model(name, num_classes=10)
    for module in model.modules():
        module.training = isinstance(module, torch.nn.modules.batchnorm._BatchNorm)
    for weight in model.parameters():
        weight.detach().add_(torch.randn_like(weight), alpha=0.02)  # a scale that starts at 0 would hide its branch
    return model


def loss_of(name, model, memory_format):
    """On a fixed batch."""
    generator, like = torch.Generator().manual_seed(0), next(model.parameters())
    if name in TEXT_MODELS:
        tokens = torch.randint(3, _TEXT_SIZES["vocab_size"], (3, 11), generator=generator).to(like.device)
        return model(input_ids=tokens, labels=tokens).loss
    images = torch.randn(4, 3, 64, 64, generator=generator).to(like, memory_format=memory_format)
    logits = model(images) if name in TIMM else model(images).logits
    return functional.cross_entropy(logits, torch.arange(4, device=like.device))
