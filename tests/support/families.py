"""Tiny random language models of each family, and their files from onnxruntime-genai's builder."""

import contextlib
import io

from support.peers import perturbed

# The builder takes any layer that is as wide as the vocabulary for the head.
VOCABULARY, WINDOW = 80, 4
# The numbers of MXFP4 by their codes. Matrices hold those up to 3, and -4 once in each block, so
# that 4-bit integers hold them exactly too.
_LEVELS = [sign * level for sign in (1, -1) for level in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
_BLOCK, _EXPONENT = 32, -4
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
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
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
# Those whose operators are as Llama's, and whose modules may not be.
PLAIN_FAMILIES = {
    "llama": ("LlamaForCausalLM", {}),
    "mistral": ("MistralForCausalLM", {}),
    "qwen2": ("Qwen2ForCausalLM", {}),
    "gemma": ("GemmaForCausalLM", {"head_dim": 16}),
    "granite": ("GraniteForCausalLM", {"residual_multiplier": 0.5}),
    "smollm3": ("SmolLM3ForCausalLM", {}),
    "phi": ("PhiForCausalLM", {"num_key_value_heads": 4, "partial_rotary_factor": 1.0}),
    "phi3": ("Phi3ForCausalLM", {"original_max_position_embeddings": 64}),
}


def tiny_model(family):
    import torch
    import transformers

    name, own = (FAMILIES | PLAIN_FAMILIES)[family]
    kind, options = getattr(transformers, name), {**_SIZES, **own}
    if name.endswith("ConditionalGeneration"):
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
        options = {"text_config": options, "vision_config": {**vision, "out_hidden_size": 64}}
    torch.manual_seed(0)
    model = kind(kind.config_class(**options))
    model.set_attn_implementation("eager")
    perturbed(model, 0.05)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            # gpt-oss stores the matrices of its experts transposed.
            rows = weight.mT if family == "gpt-oss" and weight.ndim == 3 else weight
            if rows.ndim > 1 and rows.shape[-1] % _BLOCK == 0 and "visual" not in name:
                codes = torch.randint(0, 6, rows.shape) + 8 * torch.randint(0, 2, rows.shape)
                codes[..., ::_BLOCK] = 14
                rows.copy_(torch.tensor(_LEVELS)[codes] * 2.0**_EXPONENT)
    return model


def _add_mxfp4_experts(model, path):
    """The builder quantises gpt-oss only from the packed tensors that its checkpoints have."""
    import torch
    from safetensors.torch import load_file, save_file

    tensors = load_file(path)
    for name, weight in model.named_parameters():
        if weight.ndim == 3:
            levels = weight.detach().mT.unflatten(-1, (-1, _BLOCK)) / 2.0**_EXPONENT
            codes = (levels[..., None] == torch.tensor(_LEVELS)).byte().argmax(-1).byte()
            tensors[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).contiguous()
            tensors[f"{name}_scales"] = torch.full(codes.shape[:-1], 127 + _EXPONENT).byte()
    save_file(tensors, path, {"format": "pt"})


def build(model, folder, precision="fp32", provider="cpu", **options):
    """Run the builder as its command line does, and return the path of the model that it wrote."""
    import tokenizers
    import transformers
    from onnxruntime_genai.models import builder

    source = str(folder / "source")
    model.save_pretrained(source)
    if model.config.model_type == "gpt_oss" and precision == "int4":
        _add_mxfp4_experts(model, f"{source}/model.safetensors")
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w0")
    tokenizer = tokenizers.Tokenizer(words)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(source)
    arguments = None, source, str(folder / "built"), precision, provider, str(folder / "cache")
    typed = [f"{name}={value}" for name, value in {"hf_token": "false", **options}.items()]
    with contextlib.redirect_stdout(io.StringIO()):
        parsed = builder.parse_extra_options(*arguments, typed)
        config = parsed["hf_details"]["hf_config"]
        if config.model_type == "gemma3_text":
            # The builder still reads these as transformers 4 stated them.
            config.rope_local_base_freq = config.rope_parameters["sliding_attention"]["rope_theta"]
            config.rope_parameters = config.rope_parameters["full_attention"]
        builder.create_model(*arguments, **parsed)
    return folder / "built" / "model.onnx"
