# Each key is a flag of `relight serve`.
model: HuggingFaceTB/SmolLM2-360M-Instruct
host: 127.0.0.1
port: 8000
served-model-name: [smol, HuggingFaceTB/SmolLM2-360M-Instruct]
max-model-len: 8K
enable-prefix-caching: true
override-generation-config:
  temperature: 0.7
