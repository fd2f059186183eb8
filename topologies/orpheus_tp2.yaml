# Orpheus sharded over two GPUs. Its repository is gated: accept the terms, then `hf auth login`.
version: 1
model: orpheus

checkpoints:
  llm: canopylabs/orpheus-3b-0.1-ft
  snac: hubertsiuzdak/snac_24khz

partitions:
  llm: {nodes: [llm], tp_size: 2, device: ["cuda:0", "cuda:1"]}
  snac: {nodes: [snac], device: "cuda:0"}

nodes:
  llm: {kv_cache_tokens: 32768, prefill_tokens: 512}
