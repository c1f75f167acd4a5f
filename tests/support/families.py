"""Tiny random language models of each family, and their files from onnxruntime-genai's builder."""

import contextlib
import io

from support.peers import perturbed

VOCABULARY, WINDOW = 64, 4
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.1,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
_SLIDING = {
    "head_dim": 16,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"],
}
_GEMMA = {**_SLIDING, "query_pre_attn_scalar": 16}
_LINEAR = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_CONVOLVING = {"layer_types": ["conv", "full_attention"]}
# The class in transformers, and what its configuration has besides the sizes.
FAMILIES = {
    "gemma2": ("Gemma2ForCausalLM", _GEMMA),
    "gemma3": ("Gemma3ForCausalLM", {**_GEMMA, "num_hidden_layers": 6, "layer_types": None}),
    "qwen3": ("Qwen3ForCausalLM", {"head_dim": 16}),
    "qwen3.5": ("Qwen3_5ForConditionalGeneration", _LINEAR),
    "qwen3.5-moe": (
        "Qwen3_5MoeForConditionalGeneration",
        {**_LINEAR, **_EXPERTS, "shared_expert_intermediate_size": 32},
    ),
    "lfm2": ("Lfm2ForCausalLM", {**_CONVOLVING, "block_multiple_of": 32}),
    "lfm2-moe": ("Lfm2MoeForCausalLM", {**_CONVOLVING, **_EXPERTS, "num_dense_layers": 1}),
    "gpt-oss": (
        "GptOssForCausalLM",
        {**_SLIDING, "num_local_experts": 4, "num_experts_per_tok": 2},
    ),
}


def tiny_model(family):
    import torch
    import transformers

    name, own = FAMILIES[family]
    kind, options = getattr(transformers, name), {**_SIZES, **own}
    if name.endswith("ConditionalGeneration"):
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
        options = {"text_config": options, "vision_config": {**vision, "out_hidden_size": 64}}
    torch.manual_seed(0)
    model = kind(kind.config_class(**options))
    model.set_attn_implementation("eager")
    return perturbed(model, 0.05)


def build(model, folder, precision="fp32", provider="cpu", **options):
    """Run the builder as its command line does, and return the path of the model that it wrote."""
    import tokenizers
    import transformers
    from onnxruntime_genai.models import builder

    source = str(folder / "source")
    model.save_pretrained(source)
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w0")
    tokenizer = tokenizers.Tokenizer(words)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(source)
    arguments = None, source, str(folder / "built"), precision, provider, str(folder / "cache")
    typed = [f"{name}={value}" for name, value in {"hf_token": "false", **options}.items()]
    with contextlib.redirect_stdout(io.StringIO()):
        builder.create_model(*arguments, **builder.parse_extra_options(*arguments, typed))
    return folder / "built" / "model.onnx"
