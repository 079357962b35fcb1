"""A tiny Qwen3-VL with its real processor. Run as a module, with PATH in front, it saves them in a folder."""

import io
import os
import sys
from pathlib import Path

from integrations import proof, vocabularies

PATH = os.pathsep.join(map(str, [Path(__file__).with_name("without_kernels"), Path(sys.prefix, "vision"), proof.ROOT]))
"""A process needs this as its PYTHONPATH, because transformers looks for torchvision once, as it is imported."""
_MARKS = ("vision_start", "vision_end", "image_pad", "video_pad")


def image():
    from PIL import Image

    Image.new("RGB", (128, 128), (200, 0, 0)).save(file := io.BytesIO(), "PNG")
    return {"bytes": file.getvalue()}


def save(folder):
    import torch
    import transformers

    words = vocabularies.changed("qwen2_5", chat_template=vocabularies.template("qwen3_vl"))
    words.add_special_tokens({"additional_special_tokens": [f"<|{name}|>" for name in _MARKS]})
    parts = (transformers.Qwen2VLImageProcessor(patch_size=16), words, transformers.Qwen3VLVideoProcessor())
    transformers.Qwen3VLProcessor(*parts, chat_template=words.chat_template).save_pretrained(folder)
    ids = {f"{name.removesuffix('_pad')}_token_id": words.convert_tokens_to_ids(f"<|{name}|>") for name in _MARKS}
    text = {"vocab_size": len(words), "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    text |= {
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "eos_token_id": words.eos_token_id,
        "bos_token_id": None,
    }
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}
    eyes = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 16, "num_heads": 2}
    eyes |= {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    torch.manual_seed(0)
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=eyes, **ids)
    transformers.Qwen3VLForConditionalGeneration(config).save_pretrained(folder)


if __name__ == "__main__":
    save(sys.argv[1])
