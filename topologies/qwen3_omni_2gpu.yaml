# Qwen3-Omni on two GPUs: the Thinker on one of 80 GB, and speech on one of 24.
version: 1
model: qwen3_omni

checkpoints:
  omni: Qwen/Qwen3-Omni-30B-A3B-Instruct

partitions:
  thinker: {nodes: [audio_encoder, vision_encoder, thinker], device: "cuda:0"}
  talker: {nodes: [talker], device: "cuda:1"}
  code2wav: {nodes: [code2wav], device: "cuda:1"}

nodes:
  vision_encoder: {max_image_tokens: 4096}  # larger images are scaled down to 4 megapixels
  thinker: {kv_cache_tokens: 98304, prefill_tokens: 2048}
  talker: {kv_cache_tokens: 196608, prefill_tokens: 1024}
