# Qwen3-Omni on one GPU of 80 GB. The partitions share the device, so they share one worker.
# For text alone, which loads neither the Talker nor Code2Wav, add `tasks: [chat]`.
version: 1
model: qwen3_omni

checkpoints:
  omni: Qwen/Qwen3-Omni-30B-A3B-Instruct

partitions:
  thinker: {nodes: [audio_encoder, vision_encoder, thinker], device: cuda}
  talker: {nodes: [talker], device: cuda}
  code2wav: {nodes: [code2wav], device: cuda}

nodes:
  vision_encoder: {max_image_tokens: 4096}  # larger images are scaled down to 4 megapixels
  thinker: {kv_cache_tokens: 32768, prefill_tokens: 1024}
  talker: {kv_cache_tokens: 65536, prefill_tokens: 1024}
  # Chunks start small, so that sound starts soon, and double up to the maximum. A frame is 80 ms.
  code2wav: {first_frames: 1, max_frames: 8}
