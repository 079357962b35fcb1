"""OpenRLHF's own `train_ppo_ray` on a CPU, with real DeepSpeed: on Ray, or for speed in one process.

vLLM, NCCL and CUDA are stood in for. The model runs with eager attention, and without packing.
"""
