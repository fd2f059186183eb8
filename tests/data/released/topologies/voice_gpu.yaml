# The voice model with larger checkpoints, on one GPU. It has not been run on a GPU.
version: 1
model: voice

checkpoints:
  whisper: openai/whisper-large-v3-turbo  # any size of Whisper
  llm: Qwen/Qwen3-4B-Instruct-2507        # any Llama, Qwen2 or Qwen3 model
  piper: en_US-ljspeech-high              # any Piper voice

partitions:
  listener: {nodes: [listener], device: cuda}
  thinker: {nodes: [thinker], device: cuda}
  talker: {nodes: [talker], device: cuda}
  code2wav: {nodes: [code2wav], device: cuda}

nodes:
  listener: {kv_cache_tokens: 32768, shortest_window_seconds: 30}
  thinker: {kv_cache_tokens: 32768, prefill_tokens: 2048, temperature: 0.7, top_p: 0.8, top_k: 20}
  # Chunks start small, so that sound starts soon, and double up to the maximum. A frame is 11.6 ms.
  talker: {first_frames: 48, max_frames: 384}
  code2wav: {first_frames: 24, max_frames: 192}
