"""verl's own `main_ppo` command on a CPU: Ray, the FSDP2 engine, the agent and reward loops, and either trainer.

vLLM, torch.cuda and NCCL are stood in for through verl's own registries, so none of its functions is replaced. The
model runs in fp32 with SDPA on padded inputs, where verl's defaults are FSDP1, bf16, FlashAttention and packing.
"""
