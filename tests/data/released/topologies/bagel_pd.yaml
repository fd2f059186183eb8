# BAGEL with prompts and pictures read on one GPU of 24 GB, text written on another, and images made on a third of 40.
version: 1
model: bagel

checkpoints:
  bagel: ByteDance-Seed/BAGEL-7B-MoT

partitions:
  context: {nodes: [vit, llm], walks: [prefill_text, prefill_vit], device: "cuda:0"}
  prompt: {nodes: [llm.prompt, llm.prefill], device: "cuda:0"}
  decode: {nodes: [llm], device: "cuda:1"}
  flow: {nodes: [main, cfg_text, cfg_img], device: "cuda:2"}
  vae: {nodes: [vae_encoder, vae_decoder], device: "cuda:2"}

nodes:
  llm: {prefill_tokens: 1024}
