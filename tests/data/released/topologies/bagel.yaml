# BAGEL on one GPU of 48 GB or more. For understanding alone, which fits in 24 GB, add `tasks: [chat]`.
version: 1
model: bagel

checkpoints:
  bagel: ByteDance-Seed/BAGEL-7B-MoT

partitions:
  # Each partition has its own CUDA stream, so text flows while an image is made.
  text: {nodes: [vit, llm], device: cuda}
  # In one partition, the three branches of guidance run as one batch.
  flow: {nodes: [main, cfg_text, cfg_img], device: cuda}
  vae: {nodes: [vae_encoder, vae_decoder], device: cuda}

nodes:
  llm: {prefill_tokens: 1024}
