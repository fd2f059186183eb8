# Orpheus on two machines, each with a GPU: `streamflow up orpheus_two_hosts --ray HEAD:6379`.
# Each has a replica of the language model, and the first also has the codec.
version: 1
model: orpheus

checkpoints:
  llm: canopylabs/orpheus-3b-0.1-ft
  snac: hubertsiuzdak/snac_24khz

partitions:
  llm: {nodes: [llm], device: cuda, replicas: 2, host: [first, second]}
  snac: {nodes: [snac], device: cuda, host: first}

nodes:
  llm: {kv_cache_tokens: 32768, prefill_tokens: 512}
