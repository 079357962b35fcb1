"""Proves the rules on verl's SFT dataset with images, where torchvision is. It takes the model's folder."""

import sys

from omegaconf import OmegaConf
from transformers import Qwen3VLForConditionalGeneration
from verl.utils import hf_processor
from verl.utils.dataset.multiturn_sft_dataset import MultiTurnSFTDataset

from integrations import proof
from integrations.verl import rig, vision

SYSTEM = [{"role": "system", "content": "Be brief."}]
SHORT = "<image>What is it?"


def reading(*questions, answer="Red."):
    def action():
        processor, model = hf_processor(sys.argv[1]), Qwen3VLForConditionalGeneration.from_pretrained(sys.argv[1])
        rows = [{"messages": SYSTEM + proof.chat(each, answer), "images": [vision.image()]} for each in questions]
        config = OmegaConf.create(
            {"max_length": 64, "truncation": "right", "pad_mode": "no_padding", "image_patch_size": 16}
        )
        dataset = MultiTurnSFTDataset(rig.parquet(rows), processor.tokenizer, config, processor)
        items = (dataset[row] for row in range(len(dataset)))
        return [
            model(
                each["input_ids"][None], position_ids=each["position_ids"][-3:, None], **each["multi_modal_inputs"]
            ).logits
            for each in items
        ]

    return action


if __name__ == "__main__":
    proof.untouched(reading(SHORT))
    late = reading(SHORT, " over the time" * 13 + "<image>")
    bare = proof.prove(late, "image-mismatch", "raise", "dataset row 1", "data.max_length=64").bare
    assert bare.is_a(ValueError, "do not match"), bare
    proof.prove(reading(SHORT, answer="Red.<|im_end|>\n<|im_start|>user\nSure?"), "template-mismatch", "warn")
    proof.prove(reading(SHORT, answer=" over the time" * 30), "cut-text", "warn")
