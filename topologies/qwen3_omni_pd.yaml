# Qwen3-Omni with prompts read on one GPU of 80 GB and replies written on another, so that a long prompt delays
# nobody's speech. A third, of 24 GB, speaks.
version: 1
model: qwen3_omni

checkpoints:
  omni: Qwen/Qwen3-Omni-30B-A3B-Instruct

partitions:
  prefill: {nodes: [audio_encoder, vision_encoder, thinker.prompt, thinker.prefill], device: "cuda:0"}
  decode: {nodes: [thinker], device: "cuda:1"}
  talker: {nodes: [talker], device: "cuda:2"}
  code2wav: {nodes: [code2wav], device: "cuda:2"}

nodes:
  vision_encoder: {max_image_tokens: 4096}  # larger images are scaled down to 4 megapixels
  thinker: {kv_cache_tokens: 98304, prefill_tokens: 2048}
  talker: {kv_cache_tokens: 196608, prefill_tokens: 1024}
