# Orpheus with prompts read on one GPU and codes written on another. The first also decodes them into sound.
# Its repository is gated: accept the terms, then `hf auth login`.
version: 1
model: orpheus

checkpoints:
  llm: canopylabs/orpheus-3b-0.1-ft
  snac: hubertsiuzdak/snac_24khz

partitions:
  prefill: {nodes: [llm.read, llm.prefill], device: "cuda:0"}
  decode: {nodes: [llm], device: "cuda:1"}
  snac: {nodes: [snac], device: "cuda:0"}

nodes:
  llm: {kv_cache_tokens: 32768, prefill_tokens: 512}
