# Qwen3-Omni with a GPU for each partition. The Thinker's needs 80 GB, the Talker's 16 and Code2Wav's 8.
version: 1
model: qwen3_omni

checkpoints:
  omni: Qwen/Qwen3-Omni-30B-A3B-Instruct

partitions:
  thinker: {nodes: [audio_encoder, vision_encoder, thinker], device: "cuda:0"}
  talker: {nodes: [talker], device: "cuda:1"}
  code2wav: {nodes: [code2wav], device: "cuda:2"}

nodes:
  vision_encoder: {max_image_tokens: 4096}  # larger images are scaled down to 4 megapixels
  thinker: {kv_cache_tokens: 98304, prefill_tokens: 2048}
  talker: {kv_cache_tokens: 196608, prefill_tokens: 1024}
  # Chunks start small, so that sound starts soon, and double up to the maximum. A frame is 80 ms.
  code2wav: {first_frames: 1, max_frames: 8}
