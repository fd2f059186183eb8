# BAGEL with a GPU for each branch of guidance. The first needs 48 GB, and the others 40.
version: 1
model: bagel

checkpoints:
  bagel: ByteDance-Seed/BAGEL-7B-MoT

partitions:
  text: {nodes: [vit, llm], device: "cuda:0"}
  flow: {nodes: [main], device: "cuda:0"}
  vae: {nodes: [vae_encoder, vae_decoder], device: "cuda:0"}
  cfg_text: {nodes: [cfg_text], device: "cuda:1"}
  cfg_img: {nodes: [cfg_img], device: "cuda:2"}

nodes:
  llm: {prefill_tokens: 1024}
