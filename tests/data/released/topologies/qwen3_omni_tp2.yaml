# Qwen3-Omni on two GPUs of 48 GB or more. The Thinker is sharded over both, and its rank 0 also runs the rest.
version: 1
model: qwen3_omni

checkpoints:
  omni: Qwen/Qwen3-Omni-30B-A3B-Instruct

partitions:
  thinker: {nodes: [audio_encoder, vision_encoder, thinker], device: ["cuda:0", "cuda:1"]}
  talker: {nodes: [talker], device: "cuda:0"}
  code2wav: {nodes: [code2wav], device: "cuda:0"}

nodes:
  vision_encoder: {max_image_tokens: 4096}  # larger images are scaled down to 4 megapixels
  thinker: {tp_size: 2, kv_cache_tokens: 32768, prefill_tokens: 2048}
  talker: {kv_cache_tokens: 65536, prefill_tokens: 1024}
