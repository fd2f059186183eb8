# Orpheus on one GPU of 16 GB or more. Its repository is gated: accept the terms, then `hf auth login`.
version: 1
model: orpheus

checkpoints:
  llm: canopylabs/orpheus-3b-0.1-ft
  snac: hubertsiuzdak/snac_24khz

partitions:
  llm: {nodes: [llm], device: cuda}
  snac: {nodes: [snac], device: cuda}

nodes:
  llm: {kv_cache_tokens: 32768, prefill_tokens: 512}
  # A frame is 85 ms. With fewer than 3 of look-ahead, sound starts sooner and only approximates whole decoding.
  snac: {first_frames: 1, max_frames: 8, look_ahead_frames: 3}
