"""A tiny LLaVA with its real processor, and rows with images."""

import functools
import tempfile

import torch
import transformers
from PIL import Image

from integrations import proof, vocabularies

TOKENS_FOR_AN_IMAGE = 16
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for c in m.content %}{% if c.type == 'image' %}<image>"
    "{% else %}{{ c.text }}{% endif %}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@functools.cache
def processor(template=TEMPLATE):
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
    words = vocabularies.extended(additional_special_tokens=["<image>"])
    options = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    return transformers.LlavaProcessor(images, words, chat_template=template, **options)


@functools.cache
def _folder():
    words, sizes = processor().tokenizer, {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    ids = {f"{name}_token_id": getattr(words, f"{name}_token_id") for name in ("pad", "bos", "eos")}
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(vocab_size=len(words), num_attention_heads=2, **sizes, **ids),
        vision_config=transformers.CLIPVisionConfig(num_attention_heads=2, image_size=16, patch_size=4, **sizes),
        image_token_index=words.convert_tokens_to_ids("<image>"),
        vision_feature_layer=-1,
    )
    torch.manual_seed(0)
    folder = tempfile.mkdtemp(dir=proof.SCRATCH.name)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    return folder


def model():
    return transformers.LlavaForConditionalGeneration.from_pretrained(_folder())


def row(form, question="What is it?", answer="A red square.", images=1):
    """The `form` is a trainer's name, or "messages"."""
    asked, said = proof.chat(question, answer)
    columns = {
        "messages": {"messages": [asked, said]},
        "SFT": {"prompt": [asked], "completion": [said]},
        "DPO": {"prompt": [asked], "chosen": [said], "rejected": [said | {"content": "No idea."}]},
        "KTO": {"prompt": [asked], "completion": [said], "label": True},
    }.get(form, {"prompt": [asked]})
    pictures = [Image.new("RGB", (16, 16), (200, 0, 0))] * images
    return columns | ({"image": pictures[0]} if form == "GRPO" else {"images": pictures})
