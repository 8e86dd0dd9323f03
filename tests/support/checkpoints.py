"""Tiny random checkpoints, written by Transformers."""

import json
import shutil

import tokenizers
import torch
import transformers

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|{{ message.role }}|>{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
# No size is a multiple of the kernels' 16 lanes, and the weights are large enough that a wrong mask or angle shows.
TINY = {
    "vocab_size": 301,
    "hidden_size": 54,
    "intermediate_size": 75,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 18,
    "max_position_embeddings": 2048,
    "initializer_range": 0.2,
    "bos_token_id": 0,
    "eos_token_id": 1,
}


def write_tiny_model(folder, dtype=torch.bfloat16, shard_size="1GB", **overrides):
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY | overrides))
    for parameter in model.parameters():
        if parameter.ndim == 1:  # norms and biases start as constants, which would hide a mix-up
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)

    tokenizer = tokenizers.ByteLevelBPETokenizer()
    text = ["the quick brown fox jumps over the lazy dog, naïve café 日本語"] * 2
    tokenizer.train_from_iterator(text, vocab_size=290, special_tokens=["<s>", "</s>"], show_progress=False)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def copy_model(source, target, file="config.json", **changes):
    """A copy with some keys of one JSON file changed."""
    shutil.copytree(source, target, dirs_exist_ok=True)
    (target / file).write_text(json.dumps(json.loads((target / file).read_text()) | changes))
    return target


def reference_logprobs(model, token_ids):
    """Every position's log-probabilities from Transformers in float32."""
    reference = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():
        return reference(torch.tensor([token_ids])).logits[0].log_softmax(-1)
