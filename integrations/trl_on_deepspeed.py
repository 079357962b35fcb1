"""`python -m` this with a model's folder and a micro-batch size. It takes one SFT step on ZeRO-2.

Prints whether the weights are finite, and the gradient norm.
"""

import sys
import tempfile

if __name__ == "__main__":
    import deepspeed  # noqa: F401
    import trl
    from datasets import Dataset

    from integrations import unstable  # noqa: F401

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it needs a compiler
    folder, micro = sys.argv[1], int(sys.argv[2])
    zero = {"zero_optimization": {"stage": 2, "reduce_bucket_size": 10**5}, "gradient_accumulation_steps": "auto"}
    zero |= {"train_micro_batch_size_per_gpu": "auto", "gradient_clipping": "auto"}
    with tempfile.TemporaryDirectory() as output:
        sizes = {"per_device_train_batch_size": micro, "gradient_accumulation_steps": 4 // micro, "max_steps": 1}
        settings = trl.SFTConfig(
            output, deepspeed=zero, bf16=False, optim="adamw_torch", report_to=[], save_strategy="no", **sizes
        )
        rows = Dataset.from_list([{"text": f"Door {number} is on the left"} for number in range(4)])
        trainer = trl.SFTTrainer(folder, settings, train_dataset=rows)
        trainer.train()
    print(
        all(each.isfinite().all() for each in trainer.model.parameters()),
        float(trainer.model_wrapped.get_global_grad_norm()),
    )
